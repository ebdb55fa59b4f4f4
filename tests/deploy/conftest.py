import pytest
import yaml

from tests.deploy.support import KUBERNETES


@pytest.fixture(scope="session")
def manifests(run):
    """What `kubectl apply -k` would send, by kind."""
    by_kind = {}
    for manifest in yaml.safe_load_all(run("kustomize", "build", KUBERNETES)):
        by_kind.setdefault(manifest["kind"], []).append(manifest)
    return by_kind
