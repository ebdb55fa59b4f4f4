import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.ops.support import KUBERNETES

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "milena/tools/bin"


@pytest.fixture(scope="session")
def tool():
    """Finds a program that scripts/install-test-tools.sh or the dev extra installed."""

    def find(name):
        path = shutil.which(name, path=os.pathsep.join([str(CACHE), sysconfig.get_path("scripts"), os.environ["PATH"]]))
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


@pytest.fixture(scope="session")
def manifests(run):
    """What `kubectl apply -k` would send, by kind."""
    by_kind = {}
    for manifest in yaml.safe_load_all(run("kustomize", "build", KUBERNETES)):
        by_kind.setdefault(manifest["kind"], []).append(manifest)
    return by_kind
