"""Chooses who gets a request, and makes the record that they read. A worker does this, and an executor on failover.

A request has a list of *choices*: a first one, and fallbacks. Each is translated from the caller's own request, because
a translation of a translation would have lost too much. The first choice that the loss policy allows is taken. The
record for it names the choices that are left, and where the caller's request lies, so that an executor can go on.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

import msgspec

from milena.ir import LossError, Result
from milena.ir.jsonio import decoder
from milena.ir.losses.loss import loss_codes
from milena.topics.config import Config
from milena.topics.config.providers import choices_for, choices_for_operation, split_target
from milena.topics.contract import Envelope, last_header, reply_partition
from milena.workers.files.transfer.label import HEADER as SENT_FROM_FILE

_KEPT_TRANSLATORS = 1024  # A record may name any model, so they cannot all be kept.


class Origin(NamedTuple):
    """Where the caller's own request lies."""

    topic: str
    partition: int
    offset: int

    def __str__(self) -> str:
        return f"{self.topic}/{self.partition}/{self.offset}"

    @classmethod
    def parse(cls, text: str | None) -> "Origin | None":
        try:
            topic, partition, offset = (text or "").split("/")
            return cls(topic, int(partition), int(offset))
        except ValueError:
            return None


class Dispatch(msgspec.Struct, gc=False):
    """A translated request, ready to be written."""

    name: str  # of the provider, or of the format
    format: str
    result: Result
    envelope: Envelope


class _NamesModel(msgspec.Struct):
    model: Any = None
    request: "_NamesModel | None" = None  # The IR wraps its request.
    count_request: "_NamesModel | None" = None
    embedding_request: "_NamesModel | None" = None


_decode_model: Final = decoder(_NamesModel)


def model_asked_for(envelope: Envelope, body: bytes) -> str | None:
    """The body's model wins over the header's, as it does in translation."""
    try:
        named = _decode_model(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return envelope.model  # The translation will say what is wrong with the body.
    inner = named.request or named.count_request or named.embedding_request or named
    return choose_model(inner.model, envelope.model)


def choose_model(in_body: object, beside_body: str | None) -> str | None:
    """Gemini's bodies may repeat the URL's model, with a prefix."""
    is_own_name = isinstance(in_body, str) and in_body not in ("", f"models/{beside_body}")
    return str(in_body) if is_own_name else beside_body


def is_to_be_executed(request: Envelope) -> bool:
    """What `milena send` read from a log has been answered already. Release 0.1 marked that with its label alone."""
    if request.execute is not None:
        return request.execute
    return last_header(request.others, SENT_FROM_FILE) is None


class Dispatcher:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._translator = lru_cache(maxsize=_KEPT_TRANSLATORS)(config.request_translator)

    def dispatch(
        self,
        choices: Sequence[str],
        source: str,
        body: bytes,
        envelope: Envelope,
        origin: Origin,
        branch: str | None,
        created: int | None,
    ) -> Dispatch:
        """`envelope` is that of the caller's request. If no choice is allowed, the first one's LossError is raised."""
        route = self._config.inputs[origin.topic].route
        if envelope.operation != "chat":  # If none has the operation, the first one's translation says so.
            choices = choices_for_operation(choices, envelope.operation, self._config.providers) or choices[:1]
        refusals = []
        for position, choice in enumerate(choices):
            translator = self._translator(route, source, self._with_model(choice, envelope, body))
            try:
                result = translator.request(
                    body, model=envelope.model, stream=envelope.stream, operation=envelope.operation
                )
            except LossError as refusal:
                refusals.append(refusal)
                continue
            name = split_target(choice)[0]
            is_provider = name in self._config.providers
            context = result.context
            assert context is not None
            losses = loss_codes(result.losses)
            if is_provider:
                context.provider, context.created, context.losses = name, created, losses
            context.branch, context.reply_partition = branch, reply_partition(envelope.others)
            translated = Envelope(
                "request",
                format=translator.target,
                attempt=envelope.attempt,
                model=result.model,
                stream=result.stream,
                context=context.encode(),
                losses=losses,
                others=envelope.others,
                deadline=envelope.deadline,
                execute=envelope.execute,
                operation=envelope.operation,
                fallbacks=tuple(choices[position + 1 :]),
                origin=str(origin) if is_provider else None,
            )
            return Dispatch(name, translator.target, result, translated)
        raise refusals[0]

    def _with_model(self, choice: str, envelope: Envelope, body: bytes) -> str:
        """A target that names only a provider gets the model that `[models]` gives that provider, if there is one."""
        if choice not in self._config.providers or not self._config.models:
            return choice
        listed = choices_for(self._config.models, model_asked_for(envelope, body))
        return next((each for each in listed if split_target(each)[0] == choice), choice)
