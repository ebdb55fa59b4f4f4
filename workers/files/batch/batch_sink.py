"""Writes a batch: its parts, each within the provider's limits, and its side file.

A part is full when one more request would pass the limit on requests or on bytes. Most providers take one model in a
file, and then one part for each model is being filled at a time. Nobody knows until the end whether there will be more
than one part, so the parts get their names last: the output's own name for a single part, and numbered names for
several.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from milena.workers.files.batch import side_file
from milena.workers.files.batch.id_tables import IdSet
from milena.workers.files.exceptions import JobError
from milena.workers.files.exchange import json_line
from milena.workers.files.outcome import RecordOutcome
from milena.workers.files.read.sources import BATCHES
from milena.workers.files.records import FileRecord
from milena.workers.files.wording import counted, printable
from milena.workers.files.write.output_files import OutputFile, OutputFiles, beside, is_regular

_DIGEST_LENGTH = 12


@dataclass
class _Part:
    number: int
    output: OutputFile
    model: str | None
    size: int
    requests: int = 0


class BatchSink:
    """Gives each request a legal id of its own, and starts a new part wherever the provider's limits demand one."""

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
        self._outputs, self._path, self._target = outputs, path, target
        self._batch = BATCHES[name]
        suffixes = {suffix.lower() for suffix in path.suffixes}
        if self._batch.needs_jsonl_name and ".jsonl" not in suffixes:
            raise JobError(f"the provider takes only a batch whose name ends in .jsonl; rename -o {path}")
        self._max_requests = max_requests or self._batch.max_requests
        self._max_bytes = max_bytes or self._batch.max_bytes
        # A name that promises one record a line is kept to.
        named_as_lines = bool({".jsonl", ".ndjson"} & suffixes)
        if self._batch.wrapper and not named_as_lines:
            self._opening, self._closing = self._batch.wrapper
            self._separator = b",\n"
        else:
            self._opening, self._separator, self._closing = b"", b"\n", b"\n"
        self._ids = IdSet()
        self._renamed = 0
        self._parts: list[_Part] = []
        self._filling: dict[str | None, _Part] = {}  # by model
        self._earlier_parts = self._supersede_earlier_run()
        self._side_path = side_path or beside(path, "side", ".jsonl")
        self._side = outputs.open(self._side_path)
        self._side.write(json_line(side_file.SideFileHeader(side_file.VERSION, name, target)))

    def write(self, record: FileRecord, outcome: RecordOutcome) -> None:
        entry = outcome.entry
        assert entry is not None
        entry.sent_id = self._legal_id(entry.key)
        line = msgspec.json.encode(self._batch.request_line(entry.sent_id, msgspec.Raw(outcome.data), self._target))
        part = self._part_for(entry.model if self._batch.one_model_per_file else None, len(line))
        data = self._separator + line if part.requests else line
        part.output.write(data)
        part.size += len(data)
        part.requests += 1
        entry.file, entry.line, entry.part = printable(record.file), record.line, part.number
        self._side.write(json_line(entry))

    def finish(self) -> list[str]:
        self._ids.close()
        for part in self._filling.values():
            self._close(part)
        if len(self._parts) > 1:
            self._number_parts()
        lines = [
            f"{part.output.path}: {counted(part.requests, 'request')}" + (f" for {part.model}" if part.model else "")
            for part in self._parts
        ]
        if self._parts and (note := self._batch.job_notes.get(self._target)):
            lines.append(note)
        renamed = f"{counted(self._renamed, 'id')} replaced; " if self._renamed else ""
        return [*lines, f"{self._side_path}: the side file; {renamed}keep it for --back"]

    def _number_parts(self) -> None:
        for part in self._parts:
            part.output.path = self._part_path(part.number)
            if part.output.path not in self._earlier_parts:  # Those were claimed at the start.
                self._outputs.claim(part.output.path)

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

    def _part_for(self, model: str | None, size: int) -> _Part:
        part = self._filling.get(model)
        if part and self._has_room(part, size):
            return part
        if part:
            self._close(part)
        output = self._outputs.open(self._path, claimed=True)
        output.write(self._opening)
        part = self._filling[model] = _Part(len(self._parts) + 1, output, model, len(self._opening + self._closing))
        self._parts.append(part)
        return part

    def _has_room(self, part: _Part, size: int) -> bool:
        return part.requests != self._max_requests and part.size + len(self._separator) + size <= self._max_bytes

    def _close(self, part: _Part) -> None:
        part.output.write(self._closing)
        part.output.close()

    def _part_path(self, number: int) -> Path:
        return beside(self._path, f"part-{number:04}")

    def _supersede_earlier_run(self) -> list[Path]:
        """A part left by an earlier, longer run would be submitted along with this one's."""
        before, _, after = self._part_path(0).name.rpartition("0000")
        is_part = re.compile(re.escape(before) + r"[0-9]{4,}" + re.escape(after)).fullmatch
        folder = self._path.parent
        parts = [path for path in folder.iterdir() if is_part(path.name)] if folder.is_dir() else []
        for path in (self._path, *parts):
            self._outputs.supersede(path)
        return parts
