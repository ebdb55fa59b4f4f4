"""`milena up`"""

import json
import os
import re
import shlex
import signal
import socket
import struct
import subprocess
import sys
import threading
import tomllib
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path

import openai
import pytest
from confluent_kafka import Consumer, Producer
from google import genai

from milena.topics.broker import free_port
from tests.support.forked import MILENA
from tests.support.kafka import PATIENCE, milena, wait_for
from tests.support.pipeline import Scripted, provider_table, until
from tests.support.provider.server import Provider
from tests.topics.samples import chat_request


def bare_environment():
    """With none of a developer's own keys or addresses."""
    kept = ("PATH", "HOME", "JAVA_HOME", "PYTHONPATH", "XDG_CACHE_HOME", "MILENA_CACHE_DIR", "SSL_CERT_FILE")
    return {name: value for name, value in os.environ.items() if name in kept}


@contextmanager
def running_up(folder, *arguments, **variables):
    """Gives the gateway's address, and what the command printed. Its temporary folder is in `folder`."""
    port = free_port()
    command = [*MILENA, "up", "--port", str(port), *arguments]
    environment = bare_environment() | {"TMPDIR": str(folder)} | variables
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, cwd=folder, umask=0o022) as up:
        try:
            yield f"http://127.0.0.1:{port}", "".join(takewhile(lambda line: "Ctrl-C" not in line, up.stdout))
        finally:
            up.send_signal(signal.SIGINT)


@pytest.mark.kafka
def test_one_command_starts_it_all_and_ctrl_c_leaves_nothing(tmp_path):
    scratch, port = tmp_path / "scratch", free_port()
    scratch.mkdir()
    with Scripted() as provider:
        (tmp_path / "m.toml").write_text(provider_table("p", provider.url) + '[models]\n"*" = "p"')
        command = [*MILENA, "up", "--config", "m.toml", "--port", str(port)]
        options = {"stdout": subprocess.PIPE, "text": True, "cwd": tmp_path, "start_new_session": True}
        with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, **options) as up:
            try:
                url = next(line.partition("=")[2].strip() for line in up.stdout if "OPENAI_BASE_URL" in line)
                with openai.OpenAI(base_url=url, api_key="any", max_retries=0) as sdk:
                    assert sdk.responses.create(model="m", input="Echo").output_text == "Echo"
            finally:
                os.killpg(up.pid, signal.SIGINT)
            assert up.wait(PATIENCE) == 0
    assert subprocess.run(["pgrep", "--session", str(up.pid)], check=False).returncode == 1
    assert list(scratch.iterdir()) == []


@pytest.mark.kafka
def test_with_no_file_a_proxy_gets_its_key_and_only_the_names_that_are_its_own(tmp_path, kafka, prefix):
    with Provider("openai-responses") as proxy:
        environment = {"OPENAI_API_KEY": proxy.key, "OPENAI_BASE_URL": f"{proxy.url}/v1"}
        with running_up(tmp_path, "-b", kafka.bootstrap_servers, "--prefix", prefix, **environment) as (url, banner):
            assert re.search(rf"openai at {proxy.url}\n.*gpt-", banner)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0) as sdk:
                for model in ("gpt-6-sol", "llama3:8b@openai"):
                    assert sdk.responses.create(model=model, input="Hello").output_text == proxy.says
                with pytest.raises(openai.NotFoundError, match="MODEL@openai"):
                    sdk.responses.create(model="gpt-oss:20b", input="Hello")
            assert (Path(re.search("Store: (.*), which is deleted", banner)[1]) / "milena-store.json").exists()
            with genai.Client(api_key="any", http_options={"base_url": url}) as sdk:
                assert sdk.models.generate_content(model="qwen3@openai", contents="Hello").text == proxy.says
    assert [prompt.model for prompt in proxy.prompts] == ["gpt-6-sol", "llama3:8b", "qwen3"]


@pytest.mark.kafka
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_gateway_with_keys_has_a_broker_that_only_its_owner_can_use(tmp_path):
    key, jmx_port = "caller-key-0123456789", free_port()
    jmx = {"host": "127.0.0.1", "port": jmx_port, "authenticate": "false", "ssl": "false"}
    java_options = " ".join(f"-Dcom.sun.management.jmxremote.{name}={value}" for name, value in jmx.items())
    with Scripted() as provider:
        tables = '[models]\n"*" = "p"\n[gateway.keys]\napp.env = "APP_KEY"'
        (tmp_path / "m.toml").write_text(provider_table("p", provider.url) + tables)
        with running_up(tmp_path, "--config", "m.toml", APP_KEY=key, JAVA_TOOL_OPTIONS=java_options) as (url, banner):
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as sdk:
                assert sdk.responses.create(model="m", input="Echo").output_text == "Echo"
            flags = shlex.split(re.search(r"`milena run`: (.*)", banner)[1])
            inputs = ["milena.gateway.default.requests"]
            assert "Echo" in milena("tail", *inputs, "--lines", 1, *flags, cwd=tmp_path).stdout

            (folder,) = tmp_path.glob("milena-up-*")
            settings = (folder / "kafka/node-1/server.properties").read_text()
            ports = re.findall(r":(\d+)", re.search(r"^listeners=(.*)", settings, re.MULTILINE)[1])
            assert len(ports) == 2 and not any(answers_a_stranger(int(port)) for port in ports)
            with socket.socket() as probe:
                assert probe.connect_ex(("127.0.0.1", jmx_port)) != 0

            assert [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077] == []
            password = tomllib.loads((folder / "up-settings/kafka.toml").read_text())["sasl"]["password"]
            commands = subprocess.check_output(["pgrep", "--list-full", "--full", str(tmp_path)], text=True)
            assert "kafka.Kafka" in commands and password not in commands + banner

            # Whoever took the dead broker's port would get the password from the services.
            os.kill(int(re.search(r"^(\d+) .*kafka\.Kafka", commands, re.MULTILINE)[1]), signal.SIGKILL)
            wait_for(lambda: not folder.exists(), "`milena up` to stop with its broker")


@pytest.mark.kafka
@pytest.mark.slow
@pytest.mark.end_to_end
def test_stopping_a_run_or_its_pipeline_loses_no_answer_that_was_paid_for(tmp_path):
    """Each `up` has a new Kafka."""
    prompts = [f"Tram {number}" for number in range(12)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(chat_request(prompt)) + "\n" for prompt in prompts))

    may_answer = threading.Event()

    async def answer_when_let(call):
        await until(may_answer)
        return await call.answer()

    def run(banner, **options):
        flags = shlex.split(re.search(r"`milena run`: (.*)", banner)[1])
        command = [*MILENA, "run", "in.jsonl", "-o", "out.jsonl", "--at-once=4", "--resend", *flags]
        return subprocess.Popen(command, cwd=tmp_path, **options)

    with Scripted(answer_when_let) as provider:
        (tmp_path / "m.toml").write_text(provider_table("p", provider.url) + '[models]\n"*" = "p"')
        with running_up(tmp_path, "--config", "m.toml") as (_, banner), run(banner, stderr=subprocess.PIPE) as stopped:
            wait_for(lambda: len(provider.calls) == 4)
            stopped.send_signal(signal.SIGINT)
            assert any(b"Stopping once" in line for line in stopped.stderr)
            may_answer.set()
            stopped.communicate(timeout=PATIENCE)
        assert stopped.returncode and len(provider.calls) == 4
        provider.script = lambda call: call.answer(pause=2)  # However many are under way when the pipeline stops.
        with running_up(tmp_path, "--config", "m.toml") as (_, banner):
            left = run(banner)
            wait_for(lambda: len(set(provider.calls) - set(prompts[:4])) >= 4)
            left.kill()
            left.wait()
        provider.script = answer_when_let
        with running_up(tmp_path, "--config", "m.toml") as (_, banner):
            assert run(banner).wait(PATIENCE) == 0
    assert provider.calls == dict.fromkeys(prompts, 1)
    assert list(tmp_path.glob("milena-up-*")) == []


@pytest.mark.kafka
@pytest.mark.slow
@pytest.mark.end_to_end
def test_a_folder_keeps_the_topics_across_a_restart_and_is_private(tmp_path):
    prompts = [f"Tram {number}" for number in range(4)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(chat_request(prompt)) + "\n" for prompt in prompts))
    may_answer, port = threading.Event(), str(free_port())
    up = ("--config", "m.toml", "--dir", "kept", "--broker-port", port, "--prefix", "own")
    state = {"XDG_STATE_HOME": str(tmp_path / "state")}

    async def answer_when_let(call):
        await until(may_answer)
        return await call.answer()

    def run(banner, *more):
        flags = shlex.split(re.search(r"`milena run`: (.*)", banner)[1])
        assert f"--bootstrap-servers=127.0.0.1:{port}" in flags
        return subprocess.Popen([*MILENA, "run", "in.jsonl", "-o", "out.jsonl", *more, *flags], cwd=tmp_path)

    with Scripted(answer_when_let) as provider:
        (tmp_path / "m.toml").write_text(provider_table("p", provider.url) + '[models]\n"*" = "p"')
        with running_up(tmp_path, *up, **state) as (_, banner), run(banner, "--at-once=3") as killed:
            wait_for(lambda: len(provider.calls) == 3)
            killed.kill()
            may_answer.set()
        with running_up(tmp_path, *up, **state) as (_, banner):
            assert run(banner, "--resend").wait(PATIENCE) == 0
            listed = milena("calls", "list", "--json", "-b", f"localhost:{port}", env=bare_environment() | state)
            assert [json.loads(line)["outcome"] for line in listed.stdout.splitlines()] == ["answered"] * 4
    assert provider.calls == dict.fromkeys(prompts, 1)
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "kept", *tmp_path.glob("kept/**/*")))


@pytest.mark.kafka
def test_what_it_prints_reaches_its_topics_and_reloads_its_file(tmp_path, kafka, prefix):
    file = tmp_path / "m.toml"
    with Scripted() as provider:
        file.write_text(provider_table("p", provider.url) + '[models]\nold = "p"')
        with (
            running_up(tmp_path, "-c", file, "-b", kafka.bootstrap_servers, "--prefix", prefix) as (url, banner),
            openai.OpenAI(base_url=f"{url}/v1", api_key="any") as sdk,
        ):
            assert f"--prefix={prefix}" in re.search(r"`milena run`: (.*)", banner)[1].split()
            file.write_text(file.read_text().replace("old =", "new ="))
            subprocess.run(re.search(r"kill -HUP.*", banner)[0], shell=True, check=True)
            logs = list(tmp_path.glob("milena-up-*/*.log"))
            wait_for(lambda: ["configuration reloaded" in log.read_text() for log in logs] == [True] * 3)
            assert sdk.responses.create(model="new", input="Echo").output_text == "Echo"


@pytest.mark.kafka
def test_the_readmes_step_runs_with_no_gateway(tmp_path, kafka, prefix):
    table = re.search(r"```toml\n(.*?)```", (Path(__file__).parents[3] / "README.md").read_text(), re.DOTALL)[1]
    with Provider("anthropic", says='{"urgency": 4}') as provider:
        table = table.replace("https://api.anthropic.com", provider.url).replace('"tickets', f'"{prefix}.tickets')
        (tmp_path / "m.toml").write_text(table)
        flags = ("-c", tmp_path / "m.toml", "-b", kafka.bootstrap_servers, "--prefix", prefix)
        with running_up(tmp_path, *flags, ANTHROPIC_API_KEY=provider.key) as (_, banner):
            assert f"triage reads {prefix}.tickets, asks claude/claude-opus-5" in banner and "BASE_URL" not in banner
            producer = Producer({"bootstrap.servers": re.search(r"Steps, on Kafka at (\S+):\n", banner)[1]})
            producer.produce(f"{prefix}.tickets", b'{"body": "Help"}')
            assert producer.flush(PATIENCE) == 0
            settings = {"bootstrap.servers": kafka.bootstrap_servers, "group.id": f"{prefix}-reader"}
            with closing(Consumer(settings | {"auto.offset.reset": "earliest"})) as consumer:
                consumer.subscribe([f"{prefix}.tickets.triaged"])
                assert json.loads(consumer.poll(PATIENCE).value()) == {"body": "Help", "triage": {"urgency": 4}}


def answers_a_stranger(port):
    """Sends DescribeCluster, which both a broker and a controller serve, with no login."""
    request = struct.pack(">hhihb?b", 60, 0, 1, -1, 0, False, 0)
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        return connection.recv(1) != b""


def test_a_file_cannot_make_the_gateway_its_own_provider(tmp_path):
    port = free_port()
    (tmp_path / "m.toml").write_text(provider_table("p", f"http://localhost:{port}") + '[models]\n"*" = "p"')
    refused = milena("up", "-c", tmp_path / "m.toml", "--port", port, "-b", f"127.0.0.1:{free_port()}", check=False)
    assert (refused.returncode, "providers.p.base_url names this gateway" in refused.stderr) == (1, True)


def test_a_kept_folder_keeps_the_users_own_file(tmp_path):
    (tmp_path / "milena.toml").write_text("# my providers")
    environment = bare_environment() | {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    with socket.create_server(("127.0.0.1", 0)) as taken:  # So it stops once it has written its settings.
        arguments = ("--dir", tmp_path, "--broker-port", taken.getsockname()[1])
        stopped = milena("up", *arguments, check=False, env=environment)
    assert (stopped.returncode, "Starting Apache Kafka" in stopped.stdout) == (1, True)
    assert (tmp_path / "milena.toml").read_text() == "# my providers"


def test_with_no_file_and_no_key_it_says_what_to_set():
    refused = milena("up", check=False, env=bare_environment())
    assert (refused.returncode, "ANTHROPIC_API_KEY" in refused.stderr) == (1, True)
