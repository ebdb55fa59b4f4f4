"""`milena run`, from files to answers."""

import json
import subprocess
import threading

import pytest

from tests.support.forked import MILENA
from tests.support.kafka import consume, milena, produce, wait_for
from tests.support.pipeline import Pipeline, Scripted, chat_error, provider_table, until
from tests.topics.samples import AUDIO, chat_request

MAY_ANSWER = threading.Event()


async def script(call):
    if call.prompt.startswith("once bad") and call.number == 1:
        return chat_error(400, kind="invalid_request_error")
    if call.prompt == "once bad slow":
        await until(MAY_ANSWER)
    if call.prompt == "moved" and call.number == 1:
        return chat_error(401)
    return await call.answer(pause=0.02)


@pytest.fixture(scope="module")
def provider():
    with Scripted(script) as server:
        yield server


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory, provider):
    toml = provider_table("a", provider.url, more="concurrency = 4")
    toml += provider_table("b", provider.url, more="prices.chosen = { input = 1000, output = 2000 }")
    toml += provider_table("unserved", provider.url) + '[models]\n"*" = "b/chosen"'
    with Pipeline(kafka, tmp_path_factory.mktemp("run"), toml, partitions=2) as pipeline:
        for service in (pipeline.start("worker"), pipeline.start("execute", "--provider", "a", "--provider", "b")):
            service.ready()
        yield pipeline


def write(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def answers_written(config):
    topics = [f"{config.prefix}.{name}.responses" for name in ("openai-chat", "gemini")]
    return len(consume(config.kafka.bootstrap_servers, *topics))


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_request_gets_its_answer_in_its_own_format(pipeline, provider, tmp_path):
    gemini = {"contents": [{"role": "user", "parts": [{"text": "from gemini"}]}]}
    example = {"messages": [{"role": "user", "content": "taught"}, {"role": "assistant", "content": "Old."}]}
    log = write(
        tmp_path / "in.jsonl",
        {
            "id": 7,
            "team": "x",
            "request": chat_request("twice", stream=True),
            "status": 500,
            "response": {"error": "Old."},
        },
        {"id": 8, "request": chat_request("twice", stream=True)},
        {"model": "gemini-3.8-flash", "request": gemini},
        example,
    )
    done = milena("run", *pipeline.flags, log, "-o", tmp_path / "out.jsonl")
    first, second, third, fourth = read(tmp_path / "out.jsonl")
    assert {name: first[name] for name in ("id", "team", "status", "provider", "provider_model")} == {
        "id": 7,
        "team": "x",
        "status": 200,
        "provider": "b",
        "provider_model": "chosen",
    }
    assert [line["response"]["choices"][0]["message"]["content"] for line in (first, second, fourth)] == [
        "twice",
        "twice",
        "taught",
    ]
    assert third["response"]["candidates"][0]["content"]["parts"] == [{"text": "from gemini"}]
    assert (provider.calls["twice"], "4 answered, 0 failed, 0 missing; 12 input and 8 output" in done.stderr) == (
        2,
        True,
    )
    assert milena("translate", "--to", "anthropic", "--model", "m", tmp_path / "out.jsonl").stdout.count("\n") == 4


def test_several_providers_stand_side_by_side_and_a_second_run_pays_only_for_what_failed(pipeline, provider, tmp_path):
    log = write(tmp_path / "in.jsonl", chat_request("fine"), chat_request("once bad"))
    command = ["run", *pipeline.flags, log, "--to", "a,b/other", "-o", tmp_path / "out.jsonl"]
    assert milena(*command, check=False).returncode == 1
    assert sorted(answer["status"] for answer in read(tmp_path / "out.jsonl")[1]["answers"].values()) == [200, 400]

    write(log, chat_request("added"), chat_request("once bad"), chat_request("fine"))
    milena(*command)
    models = [
        {name: answer["provider_model"] for name, answer in line["answers"].items()}
        for line in read(tmp_path / "out.jsonl")
    ]
    assert models == [{"a": "gpt-4.1", "b/other": "other"}] * 3
    assert [provider.calls[prompt] for prompt in ("fine", "once bad", "added")] == [2, 3, 2]


@pytest.mark.parametrize("resends", [True, False])
def test_a_killed_run_goes_on_without_paying_again(pipeline, provider, tmp_path, resends, monkeypatch):
    async def hold_the_last_until_the_kill(call):
        if call.prompt == prompts[-1]:
            await until(killed)
        return await script(call)

    prompts, killed = [f"{resends} {number}" for number in range(300)], threading.Event()
    monkeypatch.setattr(provider, "script", hold_the_last_until_the_kill)
    log = write(tmp_path / "in.jsonl", *map(chat_request, prompts))
    command = [*map(str, ["run", *pipeline.flags, log, "--to", "a", "--at-once", 50, "-o", tmp_path / "out.jsonl"])]
    with subprocess.Popen([*MILENA, *command], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: provider.calls[prompts[60]])
        process.kill()
    killed.set()
    assert not (tmp_path / "out.jsonl").exists()
    if resends:  # What has been answered meanwhile is not among what is sent again.
        config = pipeline.config
        wait_for(
            lambda: len(consume(config.kafka.bootstrap_servers, f"{config.prefix}.requests")) == answers_written(config)
        )
        command.append("--resend")
    milena(*command)
    assert [line["response"]["choices"][0]["message"]["content"] for line in read(tmp_path / "out.jsonl")] == prompts
    assert {provider.calls[prompt] for prompt in prompts} == {1}


def test_a_missing_answer_or_an_unreadable_line_is_exit_status_1(pipeline, tmp_path):
    log = write(tmp_path / "in.jsonl", chat_request("nobody"))
    done = milena(
        "run", *pipeline.flags, log, "--to", "unserved", "--timeout", 1, "-o", tmp_path / "a.jsonl", check=False
    )
    assert (done.returncode, "an executor running" in done.stderr, "1 missing" in done.stderr) == (1, True, True)
    assert "response_missing" in read(tmp_path / "a.jsonl")[0]

    log.write_text(log.read_text() + "{oops\n")
    done = milena("run", *pipeline.flags, log, "-o", tmp_path / "b.jsonl", check=False)
    assert (done.returncode, "in.jsonl:2" in done.stderr, "1 answered" in done.stderr) == (1, True, True)


def test_another_file_is_never_taken_for_the_journal(pipeline, tmp_path):
    log, other = write(tmp_path / "in.jsonl", chat_request(AUDIO)), write(tmp_path / "precious.json", {"keep": "me"})
    done = milena("run", *pipeline.flags, log, "-o", tmp_path / "out.jsonl", "--journal", other, check=False)
    assert (done.returncode, "not a run's journal" in done.stderr, read(other)) == (2, True, [{"keep": "me"}])


def test_tail_exits_1_when_a_worker_rejected_an_answer(pipeline, tmp_path):
    config = pipeline.config
    headers = {"llm-format": "openai-chat", "llm-to": "bedrock"}
    produce(config.kafka.bootstrap_servers, [(f"{config.prefix}.responses", b"k", {"choices": 7}, headers)])
    done = wait_for(lambda: (run := milena("tail", *pipeline.flags, "--format", "bedrock", check=False)).stdout and run)
    assert (done.returncode, "1 rejected by a worker" in done.stderr) == (1, True)


def test_tail_finds_a_call_by_its_id_and_shows_its_failover_as_the_callers_request(pipeline, tmp_path):
    request = {"contents": [{"role": "user", "parts": [{"text": "moved"}]}], "generationConfig": {"topK": 3}}
    log = write(tmp_path / "in.jsonl", {"model": "m", "request": request}, chat_request("another call"))
    milena("run", *pipeline.flags, log, "--to", "a/m", "-H", "llm-fallbacks=b/m", "-o", tmp_path / "out.jsonl")
    topic = f"{pipeline.config.prefix}.responses"
    written = consume(pipeline.config.kafka.bootstrap_servers, topic)
    (call_id,) = {each.headers["llm-call-id"] for each in written if each.headers.get("llm-kind") == "failover"}

    def tail(topic):
        return list(map(json.loads, milena("tail", *pipeline.flags, topic, "--call-id", call_id).stdout.splitlines()))

    failover, answer = tail(topic)
    assert [failover[name] for name in ("failover", "format", "model", "request")] == [True, "gemini", "m", request]
    assert answer["status"] == 200
    assert {report["call_id"] for report in tail(pipeline.config.losses_topic)} == {call_id}


def test_a_line_lists_what_its_request_lost(pipeline, tmp_path):
    request = {"contents": [{"role": "user", "parts": [{"text": "lossy"}]}], "generationConfig": {"topK": 3}}
    log = write(tmp_path / "in.jsonl", {"model": "m", "request": request})
    milena("run", *pipeline.flags, log, "-o", tmp_path / "out.jsonl")
    assert "setting" in read(tmp_path / "out.jsonl")[0].get("loss_codes", [])


def test_a_failure_is_paid_for_once_whether_a_run_or_calls_retry_makes_it_again(pipeline, provider, tmp_path):
    def run(job, check=True):
        log = write(tmp_path / f"{job}.jsonl", chat_request(f"once bad {job}"))
        milena("run", *pipeline.flags, log, "--job", job, "-o", tmp_path / f"{job}.out.jsonl", check=check)
        return read(tmp_path / f"{job}.out.jsonl")[0]["status"]

    def outcomes(job):
        ledger = consume(pipeline.config.kafka.bootstrap_servers, pipeline.config.ledger_topic)
        return [call["outcome"] for record in ledger if (call := json.loads(record.value))["job"] == job]

    assert run("retried", check=False) == 400
    milena("calls", "retry", *pipeline.flags, "--job", "retried")
    wait_for(lambda: "answered" in outcomes("retried"))
    assert (run("retried"), provider.calls["once bad retried"]) == (200, 2)

    assert run("slow", check=False) == 400
    milena("calls", "retry", *pipeline.flags, "--job", "slow")
    wait_for(lambda: provider.calls["once bad slow"] == 2)
    log, output = tmp_path / "slow.jsonl", tmp_path / "slow.out.jsonl"
    assert "Stopped waiting" in milena("run", *pipeline.flags, log, "-o", output, "--timeout", "1", check=False).stderr
    MAY_ANSWER.set()
    assert (run("slow"), provider.calls["once bad slow"]) == (200, 2)

    assert (run("rerun", check=False), run("rerun")) == (400, 200)
    assert "Made again: 0" in milena("calls", "retry", *pipeline.flags, "--job", "rerun").stderr


@pytest.mark.end_to_end
def test_a_local_run_and_one_on_kafka_share_their_journal(pipeline, provider, tmp_path, monkeypatch):
    async def hold(call):
        if call.prompt == "shared 2":
            await until(may_answer)
        return await script(call)

    def run(count, *options):
        log = write(tmp_path / "in.jsonl", *(chat_request(f"shared {number}") for number in range(count)))
        return milena("run", *pipeline.flags, log, "-o", tmp_path / "out.jsonl", *options, check=False)

    may_answer = threading.Event()
    monkeypatch.setattr(provider, "script", hold)
    assert run(1, "--local").returncode == 0
    assert "Stopped waiting" in run(3, "--timeout", 0.5).stderr
    assert "still wait in Kafka" in run(4, "--local").stderr
    may_answer.set()
    wait_for(lambda: run(4, "--local").returncode == 0)
    assert [provider.calls[f"shared {number}"] for number in range(4)] == [1] * 4
    accounts = [line["milena_run"]["targets"][""] for line in read(tmp_path / "out.jsonl")]
    assert [(each["cost_dollars"], each["ms"] >= 20) for each in accounts] == [(0.007, True)] * 4
