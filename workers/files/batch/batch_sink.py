"""Writes a batch: its requests, each under an id that the provider takes, and its side file."""

import hashlib
from pathlib import Path

import msgspec

from milena.workers.files.batch import side_file
from milena.workers.files.batch.id_tables import IdSet
from milena.workers.files.batch.parts import BatchParts
from milena.workers.files.exceptions import JobError
from milena.workers.files.exchange import json_line
from milena.workers.files.outcome import RecordOutcome
from milena.workers.files.read.sources import BATCHES
from milena.workers.files.records import FileRecord
from milena.workers.files.wording import counted, printable
from milena.workers.files.write.output_files import OutputFiles, beside, is_regular

_DIGEST_LENGTH = 12


class BatchSink:
    def __init__(
        self,
        outputs: OutputFiles,
        path: Path | None,
        *,
        name: str,
        target: str,
        side_path: Path | None,
        max_requests: int | None,
        max_bytes: int | None,
    ) -> None:
        if path is None or not is_regular(path):
            raise JobError("a batch may be split, and has a side file, so it needs a file name: add -o FILE")
        self._batch, self._target = BATCHES[name], target
        self._parts = BatchParts(outputs, path, self._batch, max_requests, max_bytes)
        self._ids = IdSet()
        self._renamed = 0
        self._side_path = side_path or beside(path, "side", ".jsonl")
        self._side = outputs.open(self._side_path)
        self._side.write(json_line(side_file.SideFileHeader(side_file.VERSION, name, target)))

    def write(self, record: FileRecord, outcome: RecordOutcome) -> None:
        entry = outcome.entry
        assert entry is not None
        entry.sent_id = self._legal_id(entry.key)
        body = msgspec.Raw(outcome.data)
        line = msgspec.json.encode(self._batch.request_line(entry.sent_id, body, self._target, outcome.operation))
        entry.part = self._parts.write(line, entry.model, entry.operation)
        entry.file, entry.line = printable(record.file), record.line
        self._side.write(json_line(entry))

    def note_rejected(self, record: FileRecord, outcome: RecordOutcome) -> None:
        """So that the way back can say that this request has no result."""
        entry = side_file.SideFileEntry(
            id=outcome.id,
            key=outcome.key or f"record-{record.number}",
            file=printable(record.file),
            line=record.line,
            envelope=outcome.envelope or "",
            format=outcome.format or "",
            rejected=outcome.code,
        )
        self._side.write(json_line(entry))

    def finish(self) -> list[str]:
        self._ids.close()
        lines = self._parts.finish()
        if lines and (note := self._batch.job_notes.get(self._target)):
            lines.append(note)
        renamed = f"{counted(self._renamed, 'id')} replaced; " if self._renamed else ""
        return [*lines, f"{self._side_path}: the side file; {renamed}keep it for --back"]

    def _legal_id(self, key: str) -> str:
        """The id itself if the provider takes it. Otherwise its legal characters and a digest, which stays readable."""
        illegal, limit = self._batch.illegal_in_id, self._batch.max_id_length
        is_legal = not (illegal and illegal.search(key)) and not (limit and len(key) > limit)
        if is_legal and self._ids.add(key):
            return key
        self._renamed += 1
        stem = illegal.sub("_", key) if illegal else key
        stem = stem[: limit - _DIGEST_LENGTH - 1] if limit else stem
        seed = key
        while not self._ids.add(candidate := f"{stem}-{hashlib.sha256(seed.encode()).hexdigest()[:_DIGEST_LENGTH]}"):
            seed = f"{self._renamed}:{seed}"  # the source has this id more than once
        return candidate
