"""From a record's text to an exchange whose bodies are parsed and whose format is known."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from milena.ir import TranslationError, detect_format
from milena.ir.model import Json
from milena.workers.files import rejects
from milena.workers.files.exceptions import COMMAND_LINE, Rejected, Skipped
from milena.workers.files.exchange import Exchange, id_text
from milena.workers.files.read.containers import FileRecords
from milena.workers.files.read.containers.sse import looks_like_sse, sse_chunks
from milena.workers.files.read.inputs import Inputs, list_files
from milena.workers.files.read.json_text import parse, parsed
from milena.workers.files.read.recognition import is_error
from milena.workers.files.read.sources import unwrap
from milena.workers.files.read.sources.fields import read_fields
from milena.workers.files.read.syntax_errors import why_unparsed
from milena.workers.files.records import FileRecord, UnusableRecord

UNUSABLE = (Rejected, Skipped, TranslationError)

_Clue = tuple[Any, Literal["request", "response", "error", "chunk"]]


def read_exchanges(inputs: Inputs) -> Iterator[Exchange | UnusableRecord]:
    """Every record of the inputs, in order."""
    for record in FileRecords(list_files(inputs.paths).files, inputs.encoding):
        try:
            yield read_record(record, inputs)
        except UNUSABLE as error:
            yield problem_of(record, error)


def problem_of(record: FileRecord, error: Rejected | Skipped | TranslationError) -> UnusableRecord:
    if isinstance(error, Skipped):
        return UnusableRecord(record, "skipped", str(error), skipped=True)
    cause = error.explain(COMMAND_LINE) if isinstance(error, TranslationError) else str(error)
    return UnusableRecord(record, error.code, cause)


def read_record(record: FileRecord, inputs: Inputs) -> Exchange:
    """Parse the text, take the bodies out of their envelope, and settle their format. Raises one of UNUSABLE."""
    value = _parse(record, inputs.encoding)
    origin = rejects.take_origin(value, record)
    exchange = read_fields(value, inputs.fields, origin.file) if inputs.fields else unwrap(value, origin.file)
    exchange.key = f"record-{origin.number}" if exchange.id in (None, "") else id_text(exchange.id)
    _parse_bodies(exchange)
    if exchange.request is None and not exchange.answered:
        raise Rejected("invalid-shape", "the record's request and response are both empty")
    exchange.format = exchange.format or inputs.format or _detect(exchange)
    if exchange.response_format == exchange.format:
        exchange.response_format = None
    return exchange


def _parse(record: FileRecord, encoding: str | None) -> Json:
    if record.fault:
        raise Rejected(*record.fault)
    try:
        value = parse(record.text.encode())
    except (UnicodeEncodeError, TranslationError) as error:
        raise why_unparsed(error, record, encoding) from None
    if isinstance(value, str):  # a record that was encoded twice
        value = parsed(value)
    if not isinstance(value, dict):
        raise Rejected("invalid-shape", "expected a JSON object")
    return value


def _parse_bodies(exchange: Exchange) -> None:
    """Logs hold bodies as strings, and streams as SSE text or as an array in place of the response."""
    if isinstance(exchange.request, str):
        exchange.request = parse(exchange.request, "request")
    if isinstance(exchange.chunks, str):
        exchange.chunks = _parse_answer(exchange.chunks, "chunks")
    if isinstance(exchange.response, str):
        text = exchange.response
        exchange.response = parsed(text) if exchange.failed else _parse_answer(text, "response")
    if isinstance(exchange.response, list) and not exchange.failed:
        exchange.response, exchange.chunks = None, exchange.response
        exchange.members.pop("response", None)
    if not isinstance(exchange.chunks, list | None):
        raise Rejected("invalid-shape", "chunks: expected a list")


def _parse_answer(text: str, path: str) -> Any:
    return sse_chunks(text) if looks_like_sse(text.lstrip("\ufeff\r\n ")) else parse(text, path)


def _detect(exchange: Exchange) -> str:
    """The format of the first body that shows one. If none does, the last body's error says why."""
    clues = _clues(exchange)
    if not clues:
        raise Rejected("unknown-format", "nothing in this record shows its format; name it with --from")
    for body, kind in clues[:-1]:
        with suppress(TranslationError):
            return detect_format(body, kind)
    try:
        return detect_format(*clues[-1])
    except TranslationError as error:
        if exchange.training and error.code == "ambiguous-format":
            return "openai-chat"  # the only one of the candidates that has fine-tuning files of this shape
        raise


def _clues(exchange: Exchange) -> list[_Clue]:
    """The bodies to ask, best first. A simple request is valid in two formats, and an answer in only one."""
    clues: list[_Clue] = []
    failed = exchange.failed or is_error(exchange.response)
    if not exchange.response_format:  # An answer that was logged in another format says nothing of the request's.
        for chunk in (exchange.chunks or [])[:3]:
            clues.append((parsed(chunk) if isinstance(chunk, str) else chunk, "chunk"))
        if not failed:
            clues.append((exchange.response, "response"))
    clues.append((exchange.request, "request"))
    if failed:
        clues.append((exchange.response, "error"))
    return [(body, kind) for body, kind in clues if isinstance(body, dict | list)]
