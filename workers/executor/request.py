"""Reads a translated request's headers and its call's facts."""

from contextlib import suppress
from typing import NamedTuple

from milena.ir import Context, TranslationError
from milena.topics.config import Config
from milena.topics.contract import (
    CONTEXT,
    Envelope,
    RecordLocation,
    last_header,
    read_context,
    read_envelope,
    write_context,
)
from milena.topics.exceptions import ContractError
from milena.topics.kafka.reader import TopicRecord


class TranslatedRequest(NamedTuple):
    envelope: Envelope
    context: Context | None  # if it can be read
    fault: str | None  # in its headers. The envelope then has only enough to tell its caller.


def read_request(record: TopicRecord, config: Config) -> TranslatedRequest:
    context, fault = None, None
    try:
        envelope = read_envelope(record.headers, "requests", None, config.providers)
    except ContractError as error:
        encoded, fault = last_header(record.headers, CONTEXT), str(error)
        envelope = Envelope("request", context=encoded.decode(errors="replace") if encoded else None)
    with suppress(TranslationError):  # The worker will name the fault when the answer comes.
        context, call = read_context(envelope.context or "")
        names_priority = call.priority is not None
        call.take_headers_of(envelope.call)
        if not (names_priority or call.is_batch):  # An older worker left it out, and the ledger needs it.
            envelope.context = write_context(context, call)
        # Release 0.2 named no route, but the request's origin shows it.
        if (
            call.route is None
            and (origin := RecordLocation.parse(envelope.call.origin))
            and origin.topic in config.inputs
        ):
            call.route, call.origin = config.inputs[origin.topic].route, str(origin)
            envelope.context = write_context(context, call)
        envelope.call = call
    return TranslatedRequest(envelope, context, fault)
