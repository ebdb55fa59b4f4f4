"""The demo's worker process and its configuration."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Self

from milena.topics.broker import free_port
from milena.topics.broker.kafka_node import die_with_parent
from milena.topics.broker.local_kafka import HOST
from milena.topics.exceptions import SetupError

TIMEOUT_SECONDS = 180

_CONFIG = """\
[kafka]
bootstrap.servers = "{servers}"
session.timeout.ms = 3000  # The viewer should not wait long for a killed worker to be missed.
heartbeat.interval.ms = 500

[routes.default.targets]
anthropic.model = "claude-opus-5"
gemini.model = "gemini-3.8-flash"
bedrock.model = "amazon.nova-pro-v1:0"
"""


def write_config(folder: Path, bootstrap_servers: str) -> Path:
    file = folder / "milena.toml"
    file.write_text(_CONFIG.format(servers=bootstrap_servers), encoding="utf-8")
    return file


class WorkerProcess:
    """A `milena worker`, which is stopped when its `with` block ends, however it ends."""

    def __init__(self, config_file: Path, environment: dict[str, str]) -> None:
        self.port = free_port()
        self._config_file = config_file
        self._environment = environment
        self._log = config_file.with_name("worker.log")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def start(self) -> None:
        options = [f"--config={self._config_file}", f"--metrics-port={self.port}"]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "milena.workers", "worker", *options],
                stdout=log,
                stderr=log,
                env=self._environment,
                preexec_fn=die_with_parent(),
            )

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def page(self, path: str, wanted: Callable[[str], bool] = bool) -> str:
        """Waits until the worker serves a page that is `wanted`."""
        started = time.monotonic()
        while True:
            with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, self.port, timeout=30)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                if response.status == 200 and wanted(text := response.read().decode()):
                    return text
            self.check_progress(path, started)
            time.sleep(0.1)

    def check_progress(self, awaited: str, since: float) -> None:
        """Gives up on a worker that has died or takes too long, and shows its log, which is about to be deleted."""
        if self._process.poll() is not None or time.monotonic() - since > TIMEOUT_SECONDS:
            log = self._log.read_text(encoding="utf-8", errors="replace")[-2000:]
            raise SetupError(f"The worker failed to deliver {awaited}. Its log ends:\n{log}")
