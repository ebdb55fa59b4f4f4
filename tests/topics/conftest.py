import uuid

import pytest

from tests.support.kafka import running_worker
from tests.topics.samples import flags, provision


@pytest.fixture(scope="module")
def served(kafka, tmp_path_factory):
    """The configuration of topics that a worker is serving. One module's tests share them."""
    config = provision(kafka.bootstrap_servers, f"t{uuid.uuid4().hex[:10]}")
    with running_worker(tmp_path_factory.mktemp("worker") / "log", *flags(config)):
        yield config


@pytest.fixture
def config(kafka, prefix):
    """The configuration of empty topics with no worker."""
    return provision(kafka.bootstrap_servers, prefix)
