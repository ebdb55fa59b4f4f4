"""`milena topics`, `milena topics create` and `milena check`."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
import yaml
from confluent_kafka.admin import AdminClient, NewTopic

from milena.topics import SetupError, load_config
from milena.topics.broker import free_port
from milena.topics.kafka.describe import describe
from milena.topics.provision import cluster_check
from milena.topics.provision.create import create_topics
from milena.topics.provision.requirements import require_topics
from tests.support.kafka import milena, wait_for
from tests.topics.samples import flags


def make_topic(kafka, name, partitions, **settings):
    client = AdminClient({"bootstrap.servers": kafka.bootstrap_servers})
    config = {setting.replace("_", "."): value for setting, value in settings.items()}
    client.create_topics([NewTopic(name, partitions, config=config)])[name].result()
    settings = load_config(bootstrap_servers=kafka.bootstrap_servers).kafka
    wait_for(lambda: not asyncio.run(describe(settings, [name])).missing, name)


def test_create_makes_what_check_asks_for_and_can_run_again(kafka, prefix):
    config = load_config(bootstrap_servers=kafka.bootstrap_servers, prefix=prefix)
    before = milena("check", *flags(config), check=False)
    assert before.returncode == 1
    assert f"{prefix}.requests" in before.stdout
    assert "milena topics create" in before.stdout

    first = milena("topics", "create", *flags(config), "--partitions", 3).stdout
    assert milena("topics", "create", *flags(config)).stdout == first.replace("created", "exists ")
    assert {line.split()[0] for line in milena("check", *flags(config)).stdout.splitlines()} == {"ok"}

    topics = asyncio.run(require_topics(config))
    assert {topic.partitions for topic in topics.values()} == {3}
    assert all(topic.max_message_bytes > 20_000_000 * 4 / 3 for topic in topics.values())
    assert [name for name, topic in topics.items() if topic.settings["cleanup.policy"] == "compact"] == [
        f"{prefix}.changelog"
    ]


def test_existing_topics_are_kept_and_the_changelog_fits_the_widest(kafka, prefix):
    config = load_config(bootstrap_servers=kafka.bootstrap_servers, prefix=prefix)
    make_topic(kafka, f"{prefix}.responses", 5, max_message_bytes="1000000", cleanup_policy="compact")
    assert f"{prefix}.responses" not in asyncio.run(create_topics(config, partitions=1))
    topics = asyncio.run(require_topics(config))
    assert [topics[f"{prefix}.{name}"].partitions for name in ("requests", "responses", "changelog")] == [1, 5, 5]

    warnings = [line for line in milena("check", *flags(config)).stdout.splitlines() if line.startswith("warning")]
    assert len(warnings) == 2
    assert f"max.message.bytes is below {config.limits.message_bytes} on {prefix}.responses" in warnings[0]
    assert f"Compaction is on for {prefix}.responses" in warnings[1]


def test_a_changelog_that_would_lose_state_is_refused(kafka, prefix):
    config = load_config(bootstrap_servers=kafka.bootstrap_servers, prefix=prefix)
    make_topic(kafka, f"{prefix}.changelog", 1)
    with pytest.raises(SetupError, match=r"(?s)Set cleanup.policy=compact.*has 1 partitions.*which has 2"):
        asyncio.run(create_topics(config, partitions=2))


def test_check_warns_of_a_kafka_line_that_loses_transaction_markers(kafka, prefix, monkeypatch):
    async def about_brokers():
        config = load_config(bootstrap_servers=kafka.bootstrap_servers, prefix=prefix)
        return [finding async for finding in cluster_check.check_cluster(config) if finding.subject == "brokers"]

    monkeypatch.setitem(cluster_check._LINES_THAT_LOSE_MARKERS, 29, "4.2")  # the local broker stands in for one
    (finding,) = asyncio.run(about_brokers())
    assert finding.level == "warning" and "Broker 1 runs Kafka 4.2" in finding.message


def test_check_fails_on_a_compacted_output_as_a_worker_would(kafka, prefix):
    config = load_config(bootstrap_servers=kafka.bootstrap_servers, prefix=prefix)
    make_topic(kafka, f"{prefix}.ir.responses", 1, cleanup_policy="compact")
    run = milena("check", *flags(config), check=False)
    assert f"error   topics         {prefix}.ir.responses is compacted" in run.stdout


def test_the_brokers_own_refusal_is_passed_on(kafka, prefix):
    config = load_config(bootstrap_servers=kafka.bootstrap_servers, prefix=prefix)
    with pytest.raises(SetupError, match=r"would not create .*replication factor of 3"):
        asyncio.run(create_topics(config, replication_factor=3))


@pytest.mark.parametrize(
    "command", [["topics", "create"], ["tail", "a"], ["dead-letters", "list"], ["dead-letters", "replay"]]
)
def test_an_absent_broker_gets_one_line(command):
    run = milena(*command, "-b", f"127.0.0.1:{free_port()}", check=False)
    assert run.returncode == 1
    assert run.stderr.count("\n") == 1
    assert "milena broker" in run.stderr


def test_help_loads_no_kafka_client_and_no_format():
    program = (
        "from milena.workers.cli import main; import sys; main(['-h'], standalone_mode=False); print(*sys.modules)"
    )
    words = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "milena.workers.cli.worker" in words
    assert {"faust", "aiokafka", "milena.ir"}.isdisjoint(words)


def test_options_before_create_are_not_ignored():
    run = milena("topics", "--prefix", "meant", "create", check=False)
    assert run.returncode == 2
    assert "after `create`" in run.stderr


def test_every_form_of_the_plan_says_the_same(tmp_path):
    (tmp_path / "milena.toml").write_text("[routes.own]\nrequests = ['My_Topic', 'my-topic']")
    user = "it's $(me)"
    table, as_json, script, strimzi = (
        milena("topics", "--config", tmp_path / "milena.toml", "--user", user, "--as", form).stdout
        for form in ("table", "json", "shell", "strimzi")
    )
    plan = json.loads(as_json)
    names = [topic["name"] for topic in plan["topics"]]
    assert {"My_Topic", "milena.changelog", "milena.anthropic.responses"} < set(names)
    assert all(name in table for name in names)

    *topics, account = yaml.safe_load_all(strimzi)
    assert [(topic["spec"]["topicName"], topic["spec"]["config"]) for topic in topics] == [
        (topic["name"], topic["config"]) for topic in plan["topics"]
    ]
    resource_names = {topic["metadata"]["name"] for topic in topics}
    assert len(resource_names) == len(names)
    assert not any("_" in name or name != name.lower() for name in resource_names)
    assert [acl["operations"] for acl in account["spec"]["authorization"]["acls"]] == [
        acl["operations"] for acl in plan["acls"]
    ]

    for tool in ("kafka-topics.sh", "kafka-acls.sh"):
        (tmp_path / tool).write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
        (tmp_path / tool).chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = subprocess.run(
        ["sh"], input=script, env=path, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert words.count("--create") == len(names)
    assert words.count(f"User:{user}") == len(plan["acls"])
