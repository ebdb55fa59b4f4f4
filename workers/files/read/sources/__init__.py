"""Sources: the kinds of log that Milena can read. A source knows how one program wraps a call in a record.

Reports and error codes call that wrapping the record's *envelope*, and name it after the source.

To add a source, write a module that defines `SOURCE` (see base.py), and list it in `_MODULES` below. Each record is
offered to the sources in turn, and the first that recognises it reads it.
"""

import re
from collections.abc import Iterator

from milena.ir.model import Json
from milena.workers.files.exceptions import Rejected
from milena.workers.files.exchange import Exchange
from milena.workers.files.read.json_text import parse
from milena.workers.files.read.sources import (
    alpaca,
    anthropic_batch,
    bare,
    bedrock_batch,
    bedrock_log,
    braintrust,
    claude_code,
    cloudevents,
    codex,
    fine_tuning,
    flat,
    gemini_batch,
    gemini_cli,
    har,
    kcat,
    langfuse,
    langsmith,
    litellm,
    llama_factory,
    log,
    mlflow,
    openai_batch,
    otel,
    sharegpt,
    trl,
    vertex_batch,
)
from milena.workers.files.read.sources.base import Batch, Session, Source, Wrapper

# The first match wins. So the sources with marks of their own come first, and those that go by common names last.
_MODULES = (
    *(har, litellm, openai_batch, anthropic_batch, vertex_batch, gemini_batch, bedrock_batch, bedrock_log),
    *(cloudevents, kcat, mlflow, otel, langfuse, langsmith, braintrust),
    *(sharegpt, llama_factory, alpaca, trl, flat, fine_tuning, log),
    *(gemini_cli, codex, claude_code, bare),
)
SOURCES: tuple[Source | Wrapper | Session, ...] = tuple(module.SOURCE for module in _MODULES)
BATCHES: dict[str, Batch] = {each.name: each.batch for each in SOURCES if isinstance(each, Source) and each.batch}

# The batch API of the provider that each format belongs to.
OWN_BATCH = {
    "openai-chat": "openai-batch",
    "openai-responses": "openai-batch",
    "anthropic": "anthropic-batch",
    "gemini": "gemini-batch",
    "bedrock": "bedrock-batch",
}

_LIKE_A_NAME = re.compile(r"[\w$@.-]{1,40}")  # any other member's name may be someone's text
_NAMES_SHOWN = 12


def source_of(record: Json) -> Source | Wrapper | Session | None:
    # A line that names its format is an exchange log, whatever other members it carries.
    if "format" in record and log.SOURCE.matches(record) and not flat.SOURCE.matches(record):
        return log.SOURCE
    return next((source for source in SOURCES if source.matches(record)), None)


def split(record: Json) -> Iterator[Json] | None:
    """If the record may hold several calls, a record for each that can be read on its own."""
    source = source_of(record)
    if isinstance(source, Wrapper):
        inner = split(_content(source, record))
        return None if inner is None else (record | {source.member: each} for each in inner)
    return source.split(record) if isinstance(source, Source) and source.split else None


def unwrap(record: Json, file: str) -> Exchange:
    source = source_of(record)
    if source is None:
        advice = "if the bodies are inside a wrapper, use --field request=PATH"
        raise Rejected("unknown-envelope", f"found no request, response or chunks among {names_in(record)}; {advice}")
    if isinstance(source, Session):
        cause = f"this is a line of a {source.name} session, which is read only from a file that holds the session"
        raise Rejected("unknown-envelope", cause)
    if isinstance(source, Wrapper):
        exchange = unwrap(_content(source, record), file)
        exchange.id = source.id(record) if exchange.id is None else exchange.id
        return exchange
    exchange = source.read(record, file)
    exchange.envelope = source.name
    return exchange


def names_in(record: Json) -> str:
    """The record's members, for a message."""
    names = [name for name in record if _LIKE_A_NAME.fullmatch(name)][:_NAMES_SHOWN]
    if len(names) < len(record):
        names.append(f"{len(record) - len(names)} more" if names else "with other names")
    return f"the members {', '.join(names)}" if record else "no members at all"


def _content(wrapper: Wrapper, record: Json) -> Json:
    content = wrapper.content(record)
    content = parse(content, wrapper.member) if isinstance(content, str) else content
    if not isinstance(content, dict):
        raise Rejected("invalid-shape", f"{wrapper.member}: expected a JSON object")
    return content
