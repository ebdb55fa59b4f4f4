"""`milena broker`"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from milena.topics import SetupError, load_config
from milena.topics.broker import KAFKA_VERSION, LocalKafka, free_port, install
from milena.topics.kafka.describe import describe
from milena.topics.kafka.reader import TopicReader
from milena.topics.kafka.sender import Sender
from tests.support.forked import MILENA
from tests.support.kafka import PATIENCE, consume, milena, produce, wait_for
from tests.topics.samples import provision


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.kafka
def test_the_broker_keeps_its_data_and_never_outlives_the_command(tmp_path):
    port = free_port()
    servers = f"127.0.0.1:{port}"
    command = [*MILENA, "broker", "--port", str(port), "--dir", tmp_path / "zoë's data", "--heap-mb", "256"]

    for ending in (signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, encoding="utf-8", env=os.environ | {"LC_ALL": "C"}, umask=0o022
        ) as broker:
            try:
                assert f"ready on {servers}" in broker.stdout.readline()
                if ending == signal.SIGTERM:
                    provision(servers, "kept", partitions=1)
                    produce(servers, [("kept.requests", "key", b"value", {})])
                    assert f"Port {port}" in milena("broker", "--port", port, check=False).stderr
                    second = milena("broker", "--port", free_port(), "--dir", tmp_path / "zoë's data", check=False)
                    assert "Another broker" in second.stderr
                assert [record.value for record in consume(servers, "kept.requests")] == [b"value"]
            finally:
                broker.send_signal(ending if os.uname().sysname == "Linux" else signal.SIGTERM)
            assert broker.wait(PATIENCE) in (0, -signal.SIGKILL)
        wait_for(lambda: refuses_connections(port), "Kafka to stop")
        assert [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == []


@pytest.mark.kafka
def test_no_topic_is_created_unasked_even_where_the_broker_would(tmp_path):
    async def use(client):
        async with client:
            pytest.fail("a missing topic was accepted")

    with LocalKafka(tmp_path, properties={"auto.create.topics.enable": True}, heap_mb=256) as kafka:
        config = load_config(bootstrap_servers=kafka.bootstrap_servers)
        for client in (Sender(config, ["milena.requests"]), TopicReader(config, ["milena.requests"])):
            with pytest.raises(SetupError, match="milena topics create"):
                asyncio.run(use(client))
        for command in (["check"], ["worker", "--metrics-port", free_port()]):
            run = milena(*command, "-b", kafka.bootstrap_servers, check=False)
            assert run.returncode == 1
            assert "milena topics create" in run.stdout + run.stderr
        assert asyncio.run(describe(config.kafka, config.inputs)).topics == {}


def test_no_other_process_is_given_a_port_that_is_yet_to_be_used():
    port = free_port()
    only_that_port = f"import random; random.SystemRandom.sample = lambda *_: [{port}]"
    ask = "from milena.topics.broker import free_port; free_port()"
    other = subprocess.run([sys.executable, "-c", f"{only_that_port}; {ask}"], capture_output=True, text=True)
    assert "No free port" in other.stderr


def test_a_folder_that_an_earlier_release_left_open_is_closed(tmp_path):
    node = LocalKafka(tmp_path).nodes[0]
    node.data.mkdir(parents=True)
    (node.data / "meta.properties").touch()
    node.directory.chmod(0o755)
    node.prepare("any", ())
    assert node.directory.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("java_says", "advice"),
    [
        (None, "needs Java, and there is no `java` on PATH. Install Java 17"),
        ('java version "1.8.0_402"', "is Java 8, which is too old"),
        ("Unable to locate a Java Runtime.", "Install Java 17"),
        ('openjdk version "21.0.2"', "no `mvn` on PATH. Install it"),
    ],
)
def test_what_to_install_is_named(tmp_path, java_says, advice):
    if java_says:
        (tmp_path / "java").write_text(f"#!/bin/sh\necho '{java_says}' >&2")
        (tmp_path / "java").chmod(0o755)
    bare = {"PATH": str(tmp_path), "MILENA_CACHE_DIR": str(tmp_path / "cache")}
    run = milena("broker", "--port", free_port(), env=bare, check=False)
    assert run.returncode == 1
    assert advice in run.stderr


def test_maven_and_compose_ask_for_the_version_that_the_code_names():
    assert (
        f"image: apache/kafka:{KAFKA_VERSION}\n"
        in Path(__file__).parents[2].joinpath("deploy/compose.yaml").read_text()
    )
    assert f"<version>{KAFKA_VERSION}</version>" in install._POM.read_text()
