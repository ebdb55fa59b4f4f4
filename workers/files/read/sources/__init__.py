"""Sources: the kinds of log that Milena can read. A source knows how one program wraps a call in a record.

Reports and error codes call that wrapping the record's *envelope*, and name it after the source.

To add a source, write a module that defines `SOURCE` (see base.py), and list it in `_MODULES` below. Each record is
offered to the sources in turn, and the first that recognises it reads it.
"""

from milena.ir.model import Json
from milena.workers.files.exceptions import Rejected
from milena.workers.files.exchange import Exchange
from milena.workers.files.read.sources import (
    anthropic_batch,
    bare,
    bedrock_batch,
    bedrock_log,
    fine_tuning,
    gemini_batch,
    har,
    litellm,
    log,
    openai_batch,
    vertex_batch,
)
from milena.workers.files.read.sources.base import Batch, Source

# The first match wins, so sources that share the log's `request` and `response` come before it.
_MODULES = (har, litellm, openai_batch, anthropic_batch, vertex_batch, gemini_batch, bedrock_batch, bedrock_log)
SOURCES: tuple[Source, ...] = tuple(module.SOURCE for module in (*_MODULES, log, fine_tuning, bare))
BATCHES: dict[str, Batch] = {source.name: source.batch for source in SOURCES if source.batch}

# The batch API of the provider that each format belongs to.
OWN_BATCH = {
    "openai-chat": "openai-batch",
    "openai-responses": "openai-batch",
    "anthropic": "anthropic-batch",
    "gemini": "gemini-batch",
    "bedrock": "bedrock-batch",
}


def unwrap(record: Json, file: str) -> Exchange:
    # A line that names its format is an exchange log, whatever other members it carries.
    is_exchange_log = "format" in record and log.SOURCE.matches(record)
    candidates = (log.SOURCE,) if is_exchange_log else SOURCES
    for source in candidates:
        if source.matches(record):
            exchange = source.read(record, file)
            exchange.envelope = source.name
            return exchange
    raise Rejected(
        "unknown-envelope",
        "found no request, response or chunks here; if the bodies are inside a wrapper, use --field request=PATH",
    )
