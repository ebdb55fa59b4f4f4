"""How a user's other commands find the Kafka of `milena up --dir`: its login, and the configuration that it serves.

While it runs, `up` keeps a note in the user's state folder, named after the broker's port, and holds a lock beside it.
A note whose lock is free was left by a `kill -9`, and the port may now be another broker's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from platformdirs import user_state_path

from milena.topics.config.kafka_settings import KafkaSettings


class RunningUp(msgspec.Struct, frozen=True):
    """The values of the flags that `up` prints. The paths are absolute."""

    config: str
    prefix: str
    group: str
    kafka_config: str | None = None


@contextmanager
def announce(up: RunningUp, port: int) -> Iterator[None]:
    """Raises OSError if the user has no state folder to write to."""
    from filelock import FileLock  # It takes longer to import than a configuration does to load.

    note = _note(str(port))
    note.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(note.with_suffix(".lock"), timeout=5, mode=0o600):
        note.write_bytes(msgspec.json.encode(up))
        try:
            yield
        finally:
            note.unlink(missing_ok=True)


def running_up(kafka: KafkaSettings) -> RunningUp | None:
    """This user's `milena up --dir`, if these settings name its broker and no other."""
    host, _, port = kafka.bootstrap_servers.partition(":")
    if host not in ("localhost", "127.0.0.1") or len(kafka.servers) > 1:
        return None
    note = _note(port or "9092")
    try:
        up = msgspec.json.decode(note.read_bytes(), type=RunningUp)
    except (OSError, msgspec.DecodeError):
        return None
    from filelock import FileLock, Timeout

    try:
        with FileLock(note.with_suffix(".lock"), timeout=0, mode=0o600):
            return None
    except Timeout:
        return up


def _note(port: str) -> Path:
    return user_state_path("milena") / f"up-{port}.json"
