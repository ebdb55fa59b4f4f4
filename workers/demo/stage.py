"""The processes that the demo runs on. Each is stopped when its `with` block ends, however it ends."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from milena.topics.broker import free_port
from milena.topics.broker.cluster import HOST
from milena.topics.broker.node import die_with_parent
from milena.topics.errors import SetupError

_START_SECONDS = 180
_CONFIG = """\
[kafka]
bootstrap.servers = "{servers}"

[routes.default.targets.anthropic]
model = {{ "gpt-*" = "claude-sonnet-4-5" }}
"""


def write_config(folder: Path, bootstrap_servers: str) -> Path:
    file = folder / "milena.toml"
    file.write_text(_CONFIG.format(servers=bootstrap_servers), encoding="utf-8")
    return file


def fetch(port: int, path: str) -> str | None:
    """A page of the worker's, or None unless it answers with 200."""
    connection = HTTPConnection(HOST, port, timeout=30)
    with suppress(OSError, HTTPException):
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == 200 else None
        finally:
            connection.close()
    return None


@contextmanager
def running_worker(config_file: Path, environment: dict[str, str]) -> Iterator[int]:
    """Gives the metrics port of a worker that is ready."""
    port, log = free_port(), config_file.with_name("worker.log")
    command = [sys.executable, "-m", "milena.workers", "worker", f"--config={config_file}", f"--metrics-port={port}"]
    with log.open("wb") as output:
        worker = subprocess.Popen(command, stdout=output, stderr=output, env=environment, preexec_fn=die_with_parent())
    try:
        deadline = time.monotonic() + _START_SECONDS
        while fetch(port, "/readyz") is None:
            if worker.poll() is not None or time.monotonic() > deadline:
                raise SetupError(f"The worker did not become ready.\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.1)
        yield port
    finally:
        worker.kill()
        worker.wait()
