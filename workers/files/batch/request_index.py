"""Joining results to their requests by id, for `--back` and `--requests`. Never by line: providers reorder."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec

from milena.ir.model import Json
from milena.workers.files.batch.id_tables import IdSet, Index
from milena.workers.files.batch.side_file import SideFileEntry, SideFileHeader, read_side_file
from milena.workers.files.exceptions import JobError, Rejected
from milena.workers.files.exchange import Exchange
from milena.workers.files.read.inputs import Inputs
from milena.workers.files.read.json_text import parse
from milena.workers.files.read.parsing import file_records, read_calls
from milena.workers.files.records import FileRecord
from milena.workers.files.wording import printable

_UNSENT = "\x01unsent "  # begins no id that a provider takes


class _Indexed(SideFileEntry, kw_only=True, omit_defaults=True):
    rival: str | None = None  # the place of a different request with the same id


def index_side_files(paths: tuple[str, ...], into: Path) -> str:
    """Returns the format that the batch was sent in."""
    sent_format = ""
    side_files = 0
    with closing(Index(into)) as index, closing(IdSet()) as sent:
        for path in paths:
            for item in read_side_file(path):
                if isinstance(item, SideFileHeader):
                    sent_format, side_files = item.format, side_files + 1
                elif not item.rejected:
                    sent.add(f"{side_files} {item.key}")
                    if not index.add(item.sent_id, msgspec.json.encode(item)):
                        cause = f"the id {item.sent_id!r} is in two side files; bring them back one by one"
                        raise JobError(f"{path}: {cause}")
        _index_unsent(paths, index, sent, side_files)
    return sent_format


def _index_unsent(paths: tuple[str, ...], index: Index, sent: IdSet, side_files: int) -> None:
    """The requests that were rejected on the way out, unless another batch, made of the rejects, has sent them."""
    number = 0
    for position, item in enumerate(item for path in paths for item in read_side_file(path)):
        if isinstance(item, SideFileHeader):
            number += 1
        elif item.rejected:
            others = [each for each in range(1, side_files + 1) if each != number]
            is_known = any(f"{each} {item.key}" in sent for each in others)
            if not is_known:
                sent.add(f"{number} {item.key}")  # so that a second rejection of it is not listed again
                index.add(f"{_UNSENT}{position}", msgspec.json.encode(item))


def index_requests(inputs: Inputs, paths: tuple[str, ...], into: Path) -> None:
    """A record that is no usable request is left out. A result that needed it is then rejected by name."""
    inputs = replace(inputs, paths=paths)
    with closing(Index(into)) as index:
        for record in file_records(inputs):
            for _, exchange in read_calls(record, inputs):
                if isinstance(exchange, Exchange) and exchange.request is not None:
                    _add_request(index, record, exchange)


def _add_request(index: Index, record: FileRecord, exchange: Exchange) -> None:
    entry = SideFileEntry(
        id=exchange.id,
        key=exchange.key,
        file=printable(record.file),
        line=record.line,
        envelope=exchange.envelope,
        format=exchange.format,
        operation=exchange.operation,
        model=exchange.model,
        request=exchange.request,
    )
    if not index.add(exchange.key, msgspec.json.encode(entry)):
        _note_repeat(index, entry, record.place)


def _note_repeat(index: Index, repeat: SideFileEntry, place: str) -> None:
    """A copy does no harm. Between different requests, a guess could pair one with the other's answer."""
    first = _find(index, repeat.key)
    if first and not first.rival and (first.request, first.model) != (repeat.request, repeat.model):
        first.rival = place
        index.replace(first.key, msgspec.json.encode(first))


def _find(index: Index, key: str) -> _Indexed | None:
    found = index.get(key)
    return None if found is None else msgspec.convert(parse(found), _Indexed)


def entry_for(index: Index, exchange: Exchange) -> SideFileEntry:
    if (entry := _find(index, exchange.key) if exchange.id is not None else None) is None:
        raise Rejected("unknown-id", "no request has this result's id")
    if entry.rival:
        places = f"{entry.file}:{entry.line} and {entry.rival}"
        raise Rejected("duplicate-id", f"different requests have this result's id, at {places}")
    return entry


def with_request(exchange: Exchange, entry: SideFileEntry) -> Exchange:
    answer_format = exchange.answer_format
    return msgspec.structs.replace(
        exchange,
        request=entry.request,
        format=entry.format,
        operation=entry.operation,
        model=entry.model or exchange.model,
        response_format=answer_format if answer_format != entry.format else None,
    )


def missing(index_path: Path, answered: IdSet) -> Iterator[tuple[str, Json]]:
    """The requests that have no usable result, each after the id that a result would name."""
    with closing(Index(index_path)) as index:
        for key, value in index:
            if key not in answered:
                entry = msgspec.json.decode(value, type=SideFileEntry)
                request = {"id": entry.key if entry.id is None else entry.id, "file": entry.file, "line": entry.line}
                yield key, request | ({"rejected": entry.rejected} if entry.rejected else {})
