"""Writes the topics and ACLs for whoever provisions the cluster: as a table, JSON, a script or Strimzi's YAML."""

import hashlib
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from milena.topics.config import Config
from milena.topics.provision.plan import ACLS, Acl, all_topics, caller_acls


class Sizing(msgspec.Struct, frozen=True, kw_only=True):
    """What the provisioner chooses, and the configuration does not say."""

    partitions: int
    replicas: int
    user: str
    cluster: str
    managed: bool = False
    service: str = "worker"  # whose ACLs are wanted
    caller: str | None = None  # a route, if they are for that one caller


class _SizedTopic(msgspec.Struct):
    """Its members are those of `--as json`."""

    name: str
    role: str
    partitions: int
    replicas: int
    config: dict[str, str]


def _sized_topics(config: Config, sizing: Sizing) -> Iterator[_SizedTopic]:
    for topic in all_topics(config):
        settings = topic.settings_for(sizing.replicas, sizing.managed)
        yield _SizedTopic(topic.name, topic.role, topic.partitions or sizing.partitions, sizing.replicas, settings)


def _acls(config: Config, sizing: Sizing) -> list[Acl]:
    return caller_acls(config, sizing.caller) if sizing.caller else ACLS[sizing.service](config)


def as_table(config: Config, sizing: Sizing) -> str:
    topics = [(topic.name, topic.role, " ".join(_assignments(topic.config))) for topic in _sized_topics(config, sizing)]
    acls = [
        (acl.resource, acl.name + ("*" if acl.pattern == "prefix" else ""), ", ".join(acl.operations))
        for acl in _acls(config, sizing)
    ]
    return "\n".join(
        [
            *_columns([("TOPIC", "ROLE", "SETTINGS"), *topics]),
            "",
            f"The changelog needs as many partitions as the widest input. Each {sizing.service} needs these ACLs:",
            "",
            *_columns([("RESOURCE", "NAME", "OPERATIONS"), *acls]),
        ]
    )


def as_json(config: Config, sizing: Sizing) -> str:
    topics = list(_sized_topics(config, sizing))
    return msgspec.json.format(msgspec.json.encode({"topics": topics, "acls": _acls(config, sizing)})).decode()


def as_shell(config: Config, sizing: Sizing) -> str:
    """A script that hands its own arguments, such as `--command-config admin.properties`, to each command."""
    server = ["--bootstrap-server", config.kafka.bootstrap_servers]
    commands = []
    for topic in _sized_topics(config, sizing):
        create = ["--create", "--if-not-exists", "--topic", topic.name]
        size = ["--partitions", str(topic.partitions), "--replication-factor", str(topic.replicas)]
        commands.append(
            ["kafka-topics.sh", *server, *create, *size, *_repeated("--config", _assignments(topic.config))]
        )
    for acl in _acls(config, sizing):
        grant = ["--add", "--allow-principal", f"User:{sizing.user}", *_repeated("--operation", acl.operations)]
        resource = ["--transactional-id" if acl.resource == "transactionalId" else f"--{acl.resource}", acl.name]
        pattern = ["--resource-pattern-type", "prefixed" if acl.pattern == "prefix" else "literal"]
        commands.append(["kafka-acls.sh", *server, *grant, *resource, *pattern])
    return "\n".join(["#!/bin/sh", "set -e", *(f'{shlex.join(command)} "$@"' for command in commands)])


def as_strimzi(config: Config, sizing: Sizing) -> str:
    def resource(kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
        metadata = {"name": _kubernetes_name(name), "labels": {"strimzi.io/cluster": sizing.cluster}}
        return {"apiVersion": "kafka.strimzi.io/v1", "kind": kind, "metadata": metadata, "spec": spec}

    topics = []
    for topic in _sized_topics(config, sizing):
        spec = {"topicName": topic.name, "partitions": topic.partitions, "replicas": topic.replicas}
        topics.append(resource("KafkaTopic", topic.name, spec | {"config": topic.config}))
    mutual_tls = config.kafka.ssl_certificate_location and not config.kafka.uses_sasl
    user = {
        "authentication": {"type": "tls" if mutual_tls else "scram-sha-512"},
        "authorization": {"type": "simple", "acls": [_strimzi_acl(acl) for acl in _acls(config, sizing)]},
    }
    documents = [*topics, resource("KafkaUser", sizing.user, user)]
    return "---\n".join(msgspec.yaml.encode(document).decode() for document in documents).rstrip()


WRITERS: dict[str, Callable[[Config, Sizing], str]] = {
    "table": as_table,
    "json": as_json,
    "shell": as_shell,
    "strimzi": as_strimzi,
}


def _strimzi_acl(acl: Acl) -> dict[str, Any]:
    resource = {"type": acl.resource, "name": acl.name, "patternType": acl.pattern}
    return {"resource": resource, "operations": list(acl.operations)}


def _kubernetes_name(name: str) -> str:
    """Kafka allows capitals and underscores, and Kubernetes does not. The hash keeps changed names apart."""
    label = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
    if re.fullmatch(rf"{label}(\.{label})*", name):
        return name
    legal = re.sub(r"[^a-z0-9]+", "-", name.lower())[:200]
    return f"{legal}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")


def _assignments(settings: dict[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in settings.items()]


def _repeated(flag: str, values: Sequence[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
