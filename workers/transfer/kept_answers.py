"""Keeps a run's answers from being deleted with the temporary Kafka of a `milena up`.

Before it sends anything, the run claims that Kafka's folder (up_folder.py) and notes it in its journal. If the run is
killed and `up` then stops, the folder stays. The next run starts that Kafka alone, with no executor that could make a
call, and reads the answers. Only then does it know which calls to make again.
"""

import asyncio
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec
from filelock import Timeout

from milena.topics.broker import LocalKafka
from milena.topics.config import Config
from milena.topics.config.kafka_settings import KafkaSettings
from milena.topics.kafka.describe import local_data_folder
from milena.workers.files.exceptions import JobError
from milena.workers.transfer.run_journal import RunJournal
from milena.workers.transfer.running import PipelineRun
from milena.workers.up_folder import UpFolder


class KeptAnswers:
    def __init__(self, config: Config, route: str, journal: RunJournal, journal_path: Path) -> None:
        self._config, self._route, self._journal = config, route, journal
        self._claim_name = hashlib.sha256(os.fsencode(journal_path.resolve())).hexdigest()

    def collect(self, say: Callable[[str], None]) -> None:
        """From a `milena up` that has stopped. One that still runs gives its answers in the usual way."""
        if (folder := self._claimed()) is None:
            return
        try:
            with folder.lock():
                if self._journal.unanswered_keys():
                    say(f"Reading the answers that an earlier `milena up` left in {folder.path}.")
                    self._read(folder)
        except Timeout:
            return
        if left := len(self._journal.unanswered_keys()):
            say(f"{left:,} calls had no answer there, and are made anew. One that a crash cut off may be billed twice.")
        self._journal.forget_kafka()
        self.release()

    def claim(self) -> None:
        data = asyncio.run(local_data_folder(self._config.kafka))
        folder = next((each for each in map(UpFolder, data.parents if data else ()) if each.is_temporary), None)
        if (earlier := self._claimed()) and (folder is None or folder.path != earlier.path):
            if self._has_calls_out():
                raise JobError(f"earlier calls are in the `milena up` of {earlier.path}; give its flags, or stop it")
            self.release()
        if folder:
            self._journal.note_up_folder(folder.path)
            self._journal.commit()
            (folder.claims / self._claim_name).touch(0o600)

    def release(self) -> None:
        """Unless calls are still out."""
        if (folder := self._claimed()) and not self._has_calls_out():
            self._journal.note_up_folder(None)
            self._journal.commit()
            (folder.claims / self._claim_name).unlink(missing_ok=True)
            folder.delete_if_unused()

    def _has_calls_out(self) -> bool:
        return bool(self._journal.count("sent") or self._journal.count("sending"))

    def _claimed(self) -> UpFolder | None:
        path = self._journal.up_folder()
        return UpFolder(path) if path and UpFolder(path).is_temporary else None

    def _read(self, folder: UpFolder) -> None:
        with LocalKafka(folder.kafka, needs_login=True) as kafka:
            settings = {"bootstrap.servers": kafka.bootstrap_servers, **kafka.login}
            kafka_settings = KafkaSettings.load({}, environment={}, overrides=settings)
            config = msgspec.structs.replace(self._config, kafka=kafka_settings)
            asyncio.run(PipelineRun(config, self._route, self._journal, {}, resend=False).collect())
