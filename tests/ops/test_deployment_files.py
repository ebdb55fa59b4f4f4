"""The image, the Compose file and the manifests: real validators first, then agreement with Milena itself."""

import json
import re
from pathlib import Path

import click
import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.keda import v1alpha1 as keda

from milena.topics.config_file import load_config
from milena.workers.cli import main
from tests.ops.support import DEPLOY, ROOT, read_yaml
from tests.support.kafka import milena

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
KUBERNETES = DEPLOY / "kubernetes"


@pytest.fixture(scope="module")
def services(run):
    return json.loads(run("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"))["services"]


@pytest.fixture(scope="module")
def manifests(run):
    by_kind = {}
    for manifest in yaml.safe_load_all(run("kustomize", "build", KUBERNETES)):
        by_kind.setdefault(manifest["kind"], []).append(manifest)
    return by_kind


@pytest.fixture(scope="module")
def pod(manifests):
    return manifests["Deployment"][0]["spec"]["template"]["spec"]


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
    for kind in ("ConfigMap", "Deployment", "PodDisruptionBudget", "Service"):
        [manifest] = manifests[kind]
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
    assert milena(*arguments, cwd=KUBERNETES).stdout == (KUBERNETES / "topics.yaml").read_text()
    partitions = {topic["spec"]["partitions"] for topic in manifests["KafkaTopic"]}
    assert partitions == {manifests["ScaledObject"][0]["spec"]["maxReplicaCount"]}


def test_the_probes_ask_the_port_that_the_worker_serves(pod):
    [worker] = pod["containers"]
    options = parsed(worker["args"])
    assert options["metrics_host"] == "0.0.0.0"
    assert worker["ports"] == [{"name": "metrics", "containerPort": options["metrics_port"]}]
    assert worker["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": "metrics"}
    assert worker["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "metrics"}
    assert f"USER {pod['securityContext']['runAsUser']}\n" in DOCKERFILE


def test_the_pod_gives_settings_that_load_and_that_keda_shares(manifests, pod, tmp_path, monkeypatch):
    files = {"config/milena.toml": manifests["ConfigMap"][0]["data"]["milena.toml"], "user/password": "pw\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    for variable in pod["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"].replace("/etc/milena", str(tmp_path)))
    config = load_config(parsed(["worker"])["config_file"])

    assert (config.kafka.security_protocol, config.kafka.sasl_password) == ("SASL_SSL", "pw")
    [user] = manifests["KafkaUser"]
    assert user["metadata"]["name"] == config.kafka.sasl_username
    assert user["spec"]["authentication"]["type"] == config.kafka.sasl_mechanism.lower()
    triggers = [trigger["metadata"] for trigger in manifests["ScaledObject"][0]["spec"]["triggers"]]
    assert {(t["topic"], t["consumerGroup"], t["bootstrapServers"], t["offsetResetPolicy"]) for t in triggers} == {
        (topic, config.group_id, config.kafka.bootstrap_servers, config.kafka.auto_offset_reset)
        for topic in config.inputs
    }
