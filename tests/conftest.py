"""Fixtures that every folder of tests can use. Kafka is imported and started only by a test that asks for it."""

import os
import uuid

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if "kafka" in item.fixturenames:
            item.add_marker(pytest.mark.kafka)


@pytest.fixture(scope="session", autouse=True)
def _no_ambient_settings():
    """A developer's own MILENA_* variables must not point a test at a real cluster."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MILENA_KAFKA_")]:
            patch.delenv(name)
        for name in ("MILENA_CONFIG", "MILENA_PREFIX", "MILENA_GROUP"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """One broker for the whole run. A test that stops brokers starts a LocalKafka of its own."""
    from milena.topics.broker import LocalKafka

    with LocalKafka(tmp_path_factory.mktemp("kafka"), heap_mb=1024) as cluster:
        yield cluster


@pytest.fixture
def prefix():
    """A topic prefix, and so a consumer group, that no other test uses."""
    return f"t{uuid.uuid4().hex[:10]}"
