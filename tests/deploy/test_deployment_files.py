"""The image, the Compose file and the manifests: real validators first, then agreement with Milena itself."""

import json
import re
from pathlib import Path

import click
import kubernetes_validate
import pytest
from cloudcoil.models.keda import v1alpha1 as keda

from milena.topics.config import load_config
from milena.workers.cli import main
from tests.deploy.support import DEPLOY, KUBERNETES, ROOT, mount_pod, named, pod_of, read_yaml
from tests.support.kafka import milena

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services(run):
    return json.loads(run("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"))["services"]


def parsed(arguments):
    """The options that the real command line makes of these arguments. Unknown ones raise."""
    command, arguments = main, list(arguments)
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), arguments.pop(0))
    return command.make_context("milena", arguments).params


def test_the_image_passes_hadolint_and_runs_a_worker_without_root(run):
    run("hadolint", DEPLOY / "Dockerfile")
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE) == ["10001"]
    options = parsed(json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1]))
    assert f"EXPOSE {options['metrics_port']}\n" in DOCKERFILE


def test_the_image_copies_files_that_exist_and_are_in_its_context():
    copied = {name for line in re.findall(r"^COPY (\w.*) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert [name for name in copied if not (ROOT / name).exists()] == []


def test_compose_publishes_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}


def test_compose_runs_commands_that_exist(services):
    options = {name: parsed(service["command"]) for name, service in services.items() if "build" in service}
    assert set(options) == {"topics", "worker", "traffic"}
    assert options["topics"]["partitions"] >= services["worker"]["deploy"]["replicas"] == 2
    [scraped] = read_yaml("prometheus/prometheus.yml")["scrape_configs"][0]["dns_sd_configs"]
    assert (scraped["names"], scraped["port"]) == (["worker"], options["worker"]["metrics_port"])
    bootstrap = services["worker"]["environment"]["MILENA_KAFKA_BOOTSTRAP_SERVERS"]
    assert f"://{bootstrap}" in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]


def test_grafana_finds_its_dashboards_and_prometheus(services):
    volumes = [volume for service in services.values() for volume in service.get("volumes", ())]
    mounts = {volume["target"]: Path(volume["source"]) for volume in volumes if volume["type"] == "bind"}
    assert all(source.is_dir() for source in mounts.values())
    [provider] = read_yaml("grafana/provisioning/dashboards/milena.yaml")["providers"]
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[provider["options"]["path"]] / home.relative_to(provider["options"]["path"])).is_file()
    [source] = read_yaml("grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_built_in_kinds_match_the_strict_kubernetes_schemas(manifests, version):
    kinds = ("ConfigMap", "Deployment", "PodDisruptionBudget", "Service")
    assert set(manifests) == {*kinds, "ScaledObject", "TriggerAuthentication", "KafkaTopic", "KafkaUser"}
    for manifest in (manifest for kind in kinds for manifest in manifests[kind]):
        kubernetes_validate.validate(manifest, version, strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(manifest | {"misspelt": 1}, version, strict=True)


@pytest.mark.parametrize("kind", ["ScaledObject", "TriggerAuthentication"])
def test_the_keda_kinds_match_its_schemas(manifests, kind):
    [manifest] = manifests[kind]
    # The models skip what they do not know, so a misspelt member shows as a difference.
    assert getattr(keda, kind).model_validate(manifest).model_dump(by_alias=True, exclude_unset=True) == manifest


def test_the_topics_are_those_that_milena_prints(manifests):
    arguments = re.search(r"`milena (topics .*)`", (KUBERNETES / "kustomization.yaml").read_text())[1].split()
    printed = milena(*arguments, cwd=KUBERNETES).stdout
    assert printed == (KUBERNETES / "topics.yaml").read_text(), "print it again, as kustomization.yaml says"
    partitions = {topic["spec"]["partitions"] for topic in manifests["KafkaTopic"]}
    assert partitions == {manifests["ScaledObject"][0]["spec"]["maxReplicaCount"]}


def test_the_probes_ask_the_port_that_the_worker_serves(manifests):
    pod = pod_of(manifests, "milena")
    [worker] = pod["containers"]
    options = parsed(worker["args"])
    assert options["metrics_host"] == "0.0.0.0"
    assert worker["ports"] == [{"name": "metrics", "containerPort": options["metrics_port"]}]
    assert worker["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": "metrics"}
    assert worker["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "metrics"}
    assert f"USER {pod['securityContext']['runAsUser']}\n" in DOCKERFILE


def test_the_pods_log_in_as_their_users_and_keda_watches_the_same_group(manifests, tmp_path):
    users = ("milena-tools", "milena")
    secrets = {"kafka-cluster-ca-cert": {"ca.crt": ""}} | {user: {"password": f"{user}'s"} for user in users}
    for user in users:
        environment = mount_pod(manifests, user, tmp_path / user, secrets)
        config = load_config(environment["MILENA_CONFIG"], environment=environment)
        assert config.kafka.security_protocol == "SASL_SSL"
        assert (config.kafka.sasl_username, config.kafka.sasl_password) == (user, f"{user}'s")
        authentication = named(manifests, "KafkaUser", user)["spec"]["authentication"]
        assert authentication["type"] == config.kafka.sasl_mechanism.lower()

    triggers = [trigger["metadata"] for trigger in manifests["ScaledObject"][0]["spec"]["triggers"]]
    assert {(t["topic"], t["consumerGroup"], t["bootstrapServers"], t["offsetResetPolicy"]) for t in triggers} == {
        (topic, config.group_id, config.kafka.bootstrap_servers, config.kafka.auto_offset_reset)
        for topic in config.inputs
    }
