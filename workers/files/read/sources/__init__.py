"""Envelopes: what a record adds around the bodies. To add one, write a module with an `SOURCE` and list it here."""

from milena.workers.files.exceptions import Rejected
from milena.workers.files.exchange import Exchange, Json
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

# The first match wins, so envelopes that share the log's `request` and `response` come before it.
_MODULES = (har, litellm, openai_batch, anthropic_batch, vertex_batch, gemini_batch, bedrock_batch, bedrock_log)
SOURCES: tuple[Source, ...] = tuple(module.SOURCE for module in (*_MODULES, log, fine_tuning, bare))
BATCHES: dict[str, Batch] = {envelope.name: envelope.batch for envelope in SOURCES if envelope.batch}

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
    for envelope in (log.SOURCE,) if "format" in record and log.SOURCE.matches(record) else SOURCES:
        if envelope.matches(record):
            exchange = envelope.read(record, file)
            exchange.envelope = envelope.name
            return exchange
    raise Rejected(
        "unknown-envelope",
        "found no request, response or chunks here; if the bodies are inside a wrapper, use --field request=PATH",
    )
