"""Fixtures that every folder of tests can use. Kafka is imported and started only by a test that asks for it."""

import os
import shutil
import signal
import subprocess
import sysconfig
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.forked import fork_from_now_on

TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "milena/tools/bin"
_HERE = Path(__file__).parent


def pytest_collection_modifyitems(items):
    for item in items:
        if "kafka" in item.fixturenames:
            item.add_marker(pytest.mark.kafka)
        if item.nodeid.startswith(("tests/ir/", "tests/properties/")):
            item.add_marker(pytest.mark.core)


@pytest.fixture(scope="session", autouse=True)
def _no_ambient_settings():
    """A developer's own MILENA_* variables must not point a test at a real cluster."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MILENA_KAFKA_")]:
            patch.delenv(name)
        for name in ("MILENA_CONFIG", "MILENA_PREFIX", "MILENA_GROUP"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_authority():
    """Reading the system's 150 takes each SDK's client 25 ms and each service 50 ms, and no test's server has any."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(_HERE / "support/authority.pem"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_is_heeded():
    """A background job ignores it, and so would the commands that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _services_are_forked(_one_authority, _ctrl_c_is_heeded):
    fork_from_now_on()


@pytest.fixture(scope="session")
def kafka(pytestconfig, tmp_path_factory):
    """The `bootstrap_servers` of one broker for the whole run. A test that stops brokers starts its own LocalKafka."""
    from milena.topics.broker import LocalKafka

    if hasattr(pytestconfig, "workerinput"):  # One of several processes: see tests/support/parallel.py.
        yield SimpleNamespace(bootstrap_servers=pytestconfig.workerinput["bootstrap_servers"])
        return
    with LocalKafka(tmp_path_factory.mktemp("kafka"), heap_mb=1024) as cluster:
        yield cluster


@pytest.fixture
def prefix():
    """A topic prefix, and so a consumer group, that no other test uses."""
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture(scope="module")
def served(kafka, tmp_path_factory):
    """The configuration of topics that a worker is serving. One module's tests share them."""
    from tests.support.kafka import running_worker
    from tests.topics.samples import flags, provision

    config = provision(kafka.bootstrap_servers, f"t{uuid.uuid4().hex[:10]}")
    with running_worker(tmp_path_factory.mktemp("worker") / "log", *flags(config)):
        yield config


@pytest.fixture
def config(kafka, prefix):
    """The configuration of empty topics with no worker."""
    from tests.topics.samples import provision

    return provision(kafka.bootstrap_servers, prefix)


@pytest.fixture
def site(kafka, prefix, tmp_path):
    """Empty topics of four partitions, with the means to feed them and to start workers on them."""
    from tests.workers.translator.process import make_topics
    from tests.workers.translator.site import Site

    make_topics(kafka.bootstrap_servers, prefix)
    return Site(kafka.bootstrap_servers, prefix, tmp_path)


@pytest.fixture(scope="session")
def tool():
    """Finds a program that scripts/install-test-tools.sh or the dev extra installed."""

    def find(name):
        path = shutil.which(name, path=os.pathsep.join([str(TOOLS), sysconfig.get_path("scripts"), os.environ["PATH"]]))
        if path is None:
            stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            stop(f"{name} is missing: run scripts/install-test-tools.sh")
        return path

    return find


@pytest.fixture(scope="session")
def run(tool):
    """Runs such a program, which must succeed, and gives its output."""

    def run_tool(name, *arguments, **options):
        done = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, encoding="utf-8", **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run_tool
