"""The walk in docs/operations.md, over SASL_SSL, with the topics, ACLs and pod settings of deploy/kubernetes."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from confluent_kafka import admin

from tests.deploy.prometheus import running_prometheus
from tests.deploy.support import ROOT, log_lines, mount_pod, named
from tests.support.kafka import PATIENCE, consume, milena, produce, running_worker, wait_for
from tests.topics.secure_kafka import PASSWORD, secure_kafka

pytestmark = pytest.mark.kafka

CLEAN = {"model": "claude-sonnet-4-5", "max_tokens": 64, "messages": [{"role": "user", "content": "Hello"}]}
DENIED = CLEAN | {"n": 2}
LOGINS = {"milena": "worker", "milena-tools": "reader"}  # the manifests' users, and the test broker's


def constant(name):
    """`DescribeConfigs` as `DESCRIBE_CONFIGS`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper()


def apply_as_strimzi(broker, manifests):
    """Creates the ACLs, and then the topics, at a size for one broker."""
    client = admin.AdminClient({"bootstrap.servers": broker.bootstrap_servers})
    bindings = [
        admin.AclBinding(
            constant(acl["resource"]["type"]),
            acl["resource"]["name"],
            {"literal": "LITERAL", "prefix": "PREFIXED"}[acl["resource"]["patternType"]],
            f"User:{login}",
            "*",
            constant(operation),
            "ALLOW",
        )
        for user, login in LOGINS.items()
        for acl in named(manifests, "KafkaUser", user)["spec"]["authorization"]["acls"]
        for operation in acl["operations"]
    ]
    topics = [
        admin.NewTopic(spec["topicName"], 2, 1, config=spec["config"] | {"min.insync.replicas": "1"})
        for spec in (topic["spec"] for topic in manifests["KafkaTopic"])
    ]
    for create, wanted in ((client.create_acls, bindings), (client.create_topics, topics)):
        for future in create(wanted).values():
            future.result(PATIENCE)


@pytest.fixture
def broker(manifests, tmp_path):
    with secure_kafka(tmp_path) as broker:
        apply_as_strimzi(broker, manifests)
        yield broker


@pytest.fixture
def pods(broker, manifests, tmp_path):
    """Each Deployment's environment, pointed at the broker."""
    secrets = {user: {"password": PASSWORD} for user in LOGINS}
    secrets["kafka-cluster-ca-cert"] = {"ca.crt": (tmp_path / "ca.crt").read_text()}
    return {
        user: os.environ
        | mount_pod(manifests, user, tmp_path / user, secrets)
        | {"MILENA_KAFKA_BOOTSTRAP_SERVERS": broker.address("SASL"), "MILENA_KAFKA_SASL_USERNAME": login}
        for user, login in LOGINS.items()
    }


def test_from_an_alert_to_the_record_and_its_replay(broker, pods, tool, tmp_path):
    def tools(*arguments, **options):
        return milena(*arguments, env=pods["milena-tools"], **options)

    wait_for(lambda: milena("check", env=pods["milena"], check=False).returncode == 0, "`milena check` to pass")
    # The workers' user may not see the executors' group, which must not pass for an empty one.
    assert "not known whether anyone reads milena.claude.requests" in milena("check", env=pods["milena"]).stdout
    log, bodies = tmp_path / "worker.log", [CLEAN, CLEAN, DENIED, CLEAN]
    with (
        running_worker(log, env=pods["milena"]) as worker,
        running_prometheus(tool("prometheus"), tmp_path, worker) as prometheus,
    ):
        headers = {"llm-format": "openai-chat", "llm-to": "anthropic"}
        produce(broker.bootstrap_servers, [("milena.requests", "key", body, headers) for body in bodies])
        [alert] = wait_for(lambda: prometheus.alerts("MilenaNewLossCode"), "the alert")
        [sample] = log_lines(log, "loss sample", code=alert["code"], source=alert["source"])
        consume(
            broker.bootstrap_servers, "milena.losses", count=1
        )  # a commit becomes visible a moment after it returns
        report = json.loads(tools("tail", "milena.losses").stdout)
        assert all(report[name] == sample[name] for name in ("topic", "partition", "offset"))

        place = ["--partition", sample["partition"], "--offset", sample["offset"], "-n", 1]
        line = tools("tail", sample["topic"], *place).stdout
        assert json.loads(line)["request"] == DENIED
        refused = tools("translate", "--to", alert["target"], "-", input=line, check=False)
        assert refused.returncode == 1 and alert["code"] in refused.stderr
        allowed = tools("translate", "--to", alert["target"], "--allow-loss", alert["code"], "-", input=line)
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(PATIENCE) == 0

    [policy] = re.findall(r"```toml\n(\[routes.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)
    with Path(pods["milena"]["MILENA_CONFIG"]).open("a") as config:
        config.write(policy)
    with running_worker(log, env=pods["milena"]):
        assert alert["code"] in tools("dead-letters", "list", "--code", "loss-denied").stdout
        tools("dead-letters", "replay", "--code", "loss-denied")
        delivered = consume(broker.bootstrap_servers, "milena.anthropic.requests", count=len(bodies))
    assert delivered[-1].json == json.loads(allowed.stdout)["request"]
