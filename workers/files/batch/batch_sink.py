"""Writes a batch: its requests, each under an id that the provider takes, and its side file.

Every id ends in a digest of the whole batch (marks.py). So the requests wait on disk until the last has come.
"""

import hashlib
import pickle
from contextlib import closing

import msgspec

from milena.workers.exchanges.exchange import json_line
from milena.workers.exchanges.readers import BATCHES
from milena.workers.files.batch import marks, side_file
from milena.workers.files.batch.earlier_batches import name_to_keep
from milena.workers.files.batch.id_tables import IdTable
from milena.workers.files.batch.parts import BatchParts
from milena.workers.files.batch.side_file import SideFileEntry, SideFileHeader
from milena.workers.files.exceptions import JobError
from milena.workers.files.outcome import BatchRequest, CallSummary
from milena.workers.files.records import FileRecord
from milena.workers.files.run.options import Job
from milena.workers.files.wording import counted, printable
from milena.workers.files.write.output_files import OutputFiles, beside, is_regular


class BatchSink:
    def __init__(self, outputs: OutputFiles, job: Job, name: str, target: str) -> None:
        if (path := job.output) is None or not is_regular(path):
            raise JobError("a batch may be split, and has a side file, so it needs a file name: add -o FILE")
        self._outputs, self._name, self._batch, self._target = outputs, name, BATCHES[name], target
        self._keep_ids = job.keep_ids
        self._parts = BatchParts(outputs, path, self._batch, job.max_requests, job.max_bytes)
        self._side_path = job.side_file or beside(path, "side", ".jsonl")
        self._side = outputs.open(self._side_path)
        self._waiting = outputs.nameless_file(path)  # It is private, so what is unpickled is this run's own.
        self._hash = hashlib.sha256(json_line([name, target]))
        if job.earlier_parts:  # A folder's batch is a new night's, even if it asks the same as the last.
            self._hash.update(json_line(job.earlier_parts))
        self._renamed = self._copies = 0

    def write(self, record: FileRecord, request: BatchRequest, body: bytes) -> None:
        entry = request.entry
        entry.file, entry.line = printable(record.file), record.line
        self._hash.update(json_line([request.digest, entry.log_kind, entry.format, entry.model]))
        self._hash.update(body)
        pickle.dump((entry, body, request.digest, request.inputs), self._waiting)

    def note_rejected(self, record: FileRecord, call: CallSummary, code: str) -> None:
        """So that the way back can say that this request has no result."""
        key = call.key or f"record-{record.number}"
        entry = SideFileEntry(id=call.id, key=key, log_kind=call.log_kind, format=call.format, rejected=code)
        entry.file, entry.line = printable(record.file), record.line
        pickle.dump((entry, b"", "", 0), self._waiting)

    def finish(self) -> list[str]:
        digest = marks.batch_digest(self._hash.digest())
        header = SideFileHeader(side_file.VERSION, self._name, self._target, digest, marked=not self._keep_ids)
        self._side.write(json_line(header))
        end = self._waiting.tell()
        self._waiting.seek(0)
        with closing(IdTable()) as taken:
            while self._waiting.tell() < end:
                entry, body, request_digest, inputs = pickle.load(self._waiting)
                if not entry.rejected:
                    entry.sent_id = self._sent_id(entry.key, request_digest + digest, taken)
                    line = self._batch.request_line(entry.sent_id, msgspec.Raw(body), self._target, entry.operation)
                    entry.part = self._parts.write(msgspec.json.encode(line), entry.model, entry.operation, inputs)
                self._side.write(json_line(entry))
        lines = self._parts.finish()
        if lines and (note := self._batch.job_notes.get(self._target)):
            lines.append(note)
        renamed = f"{counted(self._renamed, 'id')} replaced; " if self._renamed else ""
        lines.append(f"{self._side_path}: the side file; {renamed}keep it for --back")
        if kept := name_to_keep(self._side_path, header):
            self._outputs.keep_earlier(self._side_path, kept)
            lines.append(f"{kept}: the side file of the batch before; delete it once that has come back")
        return lines

    def _sent_id(self, key: str, mark: str, taken: IdTable) -> str:
        """As much of the id as the provider allows, and then the mark."""
        illegal, limit = self._batch.illegal_in_id, self._batch.max_id_length
        stem = illegal.sub("_", key) if illegal else key
        if self._keep_ids:
            if stem[:limit] == key and taken.add(key):
                return key
            self._renamed += 1
        ending = f"-{mark}"
        while not taken.add(sent_id := (stem[: limit - len(ending)] if limit else stem) + ending):
            self._copies += 1  # The input has this request, with this id, more than once.
            ending = f"-{self._copies}-{mark}"
        return sent_id
