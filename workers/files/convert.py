"""Translating the bodies of one exchange."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from milena.ir import Context, Loss, Profiles, Result, Translator
from milena.ir.losses.policy import LossPolicy
from milena.workers.files.exchange import Exchange
from milena.workers.files.read.json_text import DONE

# Where HTTP keeps the model and the stream flag in the URL, so that a line of the log has to hold them.
_MODEL_IN_URL = ("gemini", "bedrock", "claude-bedrock", "claude-vertex")
_DONE_CHUNK = DONE.encode()


@dataclass(frozen=True)
class Policy:
    """The options of a `Translator`, as data that can be sent to another process."""

    model: str | Mapping[str, str] | None = None
    allow_loss: tuple[str, ...] = ()
    deny_loss: tuple[str, ...] = ()
    profile: str | None = None
    profiles: Path | None = None
    strip: bool = False
    auto_cache: bool = False


class AnswerForm(Enum):
    """The form that an answer is given."""

    AS_LOGGED = auto()
    WHOLE = auto()
    STREAMED = auto()


class Translation(msgspec.Struct):
    exchange: Exchange
    losses: list[Loss]
    model: str | None = None  # that the request now names
    context: Context | None = None
    stream_outcome: str | None = None


class Converter:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._translators: dict[tuple[str, str, bool], Translator] = {}

    @cached_property
    def _profiles(self) -> Profiles | None:
        return Profiles.load(self.policy.profiles) if self.policy.profiles else None

    @cached_property
    def loss_policy(self) -> LossPolicy:
        """For losses that a layout causes, which no translator sees."""
        return LossPolicy(self.policy.allow_loss, self.policy.deny_loss)

    @cached_property
    def unchanging(self) -> "Converter":
        """A converter with no options, for assembling an answer in its own format."""
        return Converter(Policy())

    def translator(self, source: str, target: str, training: bool = False) -> Translator:
        if (route := (source, target, training)) not in self._translators:
            policy = self.policy
            self._translators[route] = Translator(
                source,
                target,
                model=policy.model,
                allow_loss=policy.allow_loss,
                deny_loss=policy.deny_loss,
                profile=policy.profile,
                profiles=self._profiles,
                strip=policy.strip,
                auto_cache=policy.auto_cache,
                training=training,
            )
        return self._translators[route]

    def translate(self, source: Exchange, target: str, answer: AnswerForm = AnswerForm.AS_LOGGED) -> Translation:
        exchange = msgspec.structs.replace(
            source, format=target, response=None, chunks=None, response_format=None, context=None, losses=[]
        )
        assert exchange.losses is not None
        translation = Translation(exchange, exchange.losses)
        if source.request is not None:
            self._request(source, translation)
        if source.non_preferred is not None:
            self._non_preferred(source, translation)
        context = _answer_context(source, target, translation.context)
        if source.response is not None:
            self._response(source, translation, context, answer)
        if source.chunks is not None and (source.response is None or answer is AnswerForm.AS_LOGGED):
            self._chunks(source, translation, context, answer)
        return translation

    def _request(self, source: Exchange, translation: Translation) -> None:
        exchange = translation.exchange
        stream = source.stream
        if stream is None and source.chunks is not None and source.format in _MODEL_IN_URL:
            stream = True
        translator = self.translator(source.format, exchange.format, source.training)
        result = translator.request(source.request, model=source.model, stream=stream)
        exchange.request = _raw(result.data)
        translation.losses += result.losses
        translation.model, translation.context = result.model, result.context
        self._keep_model(exchange, result.model)
        if result.stream and self._model_in_url(exchange.format):
            exchange.stream = True

    def _non_preferred(self, source: Exchange, translation: Translation) -> None:
        """The two examples differ only in their endings, so the losses that they share are reported once."""
        translator = self.translator(source.format, translation.exchange.format, training=True)
        result = translator.request(source.non_preferred, model=source.model)
        translation.exchange.non_preferred = _raw(result.data)
        translation.losses += [
            moved(loss, "request", "non_preferred") for loss in result.losses if loss not in translation.losses
        ]

    def _response(
        self, source: Exchange, translation: Translation, context: Context | None, answer: AnswerForm
    ) -> None:
        exchange = translation.exchange
        translator = self.translator(source.answer_format, exchange.format)
        if source.status is not None and source.failed:
            result = translator.error(
                source.response, status=source.status, retry_after=source.retry_after, context=context
            )
        elif answer is AnswerForm.STREAMED:
            streamed = translator.response_as_stream(
                source.response, context=context, model=source.model, key=source.key
            )
            exchange.chunks = [_embedded(chunk) for chunk in streamed.data]
            translation.losses += streamed.losses
            return
        else:
            result = translator.response(source.response, context=context, model=source.model, key=source.key)
        self._keep_response(source, translation, result)

    def _keep_response(self, source: Exchange, translation: Translation, result: Result) -> None:
        exchange = translation.exchange
        exchange.response = _raw(result.data)
        translation.losses += result.losses
        if result.status >= 400:
            exchange.status, exchange.retry_after = result.status, result.retry_after
        if source.request is None:
            self._keep_model(exchange, result.model)

    def _chunks(self, source: Exchange, translation: Translation, context: Context | None, answer: AnswerForm) -> None:
        exchange = translation.exchange
        stream = self.translator(source.answer_format, exchange.format).stream(
            context=context, model=source.model, key=source.key, buffered=answer is AnswerForm.WHOLE
        )
        data: list[bytes] = []
        for step in (*map(stream.feed, source.chunks or ()), stream.end()):
            data += step.data
            translation.losses += step.losses
        translation.stream_outcome = stream.outcome
        if answer is AnswerForm.WHOLE:
            exchange.response, exchange.status = msgspec.Raw(data[0]), stream.status
        else:
            exchange.chunks = [_embedded(chunk) for chunk in data]
        if source.request is None:
            self._keep_model(exchange, source.model or model_named(source.chunks))

    def _keep_model(self, exchange: Exchange, model: str | None) -> None:
        if model and (exchange.model or exchange.format == "ir" or self._model_in_url(exchange.format)):
            exchange.model = model

    def _model_in_url(self, target: str) -> bool:
        return target in _MODEL_IN_URL or self.policy.profile in _MODEL_IN_URL


def _answer_context(source: Exchange, target: str, of_request: Context | None) -> Context | None:
    same_format = source.answer_format == target
    if of_request:
        # The request's renames apply to its answer even if that was logged in another format. Within one format
        # the translator would take the context for a way back, and undo them.
        return None if same_format else msgspec.structs.replace(of_request, format=source.answer_format)
    if source.context is None:
        return None
    way_back = Context.decode(source.context)
    way_back.model = None  # a file is a record of what happened, so it names the model that answered
    return way_back if way_back.tools or not same_format else None


def moved(loss: Loss, old: str, new: str) -> Loss:
    """The same loss with its path's start replaced."""

    def move(path: str) -> str:
        return new + path.removeprefix(old) if path == old or path.startswith(old + ".") else path

    return msgspec.structs.replace(loss, path=move(loss.path), repeats=tuple(map(move, loss.repeats)))


def model_named(body: Any) -> str | None:
    """The model that a body, or the first chunks of a stream, name."""
    if isinstance(body, list):
        return next(filter(None, map(model_named, body[:3])), None)
    if not isinstance(body, dict):
        return None
    model = body.get("model") or body.get("modelVersion")
    return model if isinstance(model, str) else model_named(body.get("message") or body.get("response"))


def _embedded(chunk: bytes) -> msgspec.Raw | str:
    return DONE if chunk == _DONE_CHUNK else _raw(chunk)


def _raw(data: bytes) -> msgspec.Raw:
    """A body that was held as text and needed no change comes back as it was, with any line breaks."""
    return msgspec.Raw(msgspec.json.format(data, indent=-1) if b"\n" in data or b"\r" in data else data)
