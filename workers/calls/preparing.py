"""Makes the record that a provider's executors read, for a new call or for one that has failed over.

Each choice is translated from the caller's own request, because a translation of a translation would have lost too
much. The first choice that the loss policy allows is taken, and its record names the choices that are left.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Final

import msgspec

from milena.ir import Loss, LossError, Result, TranslationError, Translator
from milena.ir.context_text import MAX_CONTEXT_BYTES
from milena.ir.losses.report import loss_codes
from milena.ir.native import replace
from milena.topics.config import Config
from milena.topics.config.providers import split_target
from milena.topics.contract import CallFacts, Envelope, write_context
from milena.workers.calls.choosing import model_in
from milena.workers.calls.permissions import why_body_is_forbidden
from milena.workers.calls.pricing import has_price
from milena.workers.calls.record_errors import RecordError
from milena.workers.calls.shared_accounts import for_shared_account, shares_account

_KEPT_TRANSLATORS: Final = 1024  # A record may name any model, so they cannot all be kept.
_LONGEST_CONTEXT: Final = MAX_CONTEXT_BYTES - 4096  # An executor adds a little.


class PreparedRequest(msgspec.Struct, gc=False):
    name: str  # of the provider, or of the format
    format: str
    result: Result
    envelope: Envelope


class _Choice:
    def __init__(self, name: str, is_provider: bool, translator: Translator) -> None:
        self.name, self.is_provider, self.translator = name, is_provider, translator


class Preparer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._choice = lru_cache(maxsize=_KEPT_TRANSLATORS)(self._look_up)

    def _look_up(self, route: str, source: str, choice: str) -> _Choice:
        name = split_target(choice)[0]
        return _Choice(name, name in self._config.providers, self._config.request_translator(route, source, choice))

    def prepare(
        self, route: str, source: str, body: bytes, request: Envelope, call: CallFacts, choices: Sequence[str]
    ) -> PreparedRequest:
        """Notes the choice in `call`. If none can take the request, this raises the first one's error."""
        refusals: list[RecordError] = []  # The originals' tracebacks would hold this frame, and so the body.
        for position, choice in enumerate(choices):
            if position:  # The signatures may be this choice's own.
                call = replace(call, signatures=None)
            try:
                chosen: _Choice = self._choice(route, source, choice)
                name, is_provider, translator = chosen.name, chosen.is_provider, chosen.translator
                result = translator.request(
                    body,
                    model=request.model,
                    stream=request.stream,
                    operation=request.operation,
                    signatures=call.signatures is None,
                    sending=is_provider,
                    usage=is_provider,  # Or the call could not be priced.
                )
            except TranslationError as refusal:
                # A request that has been translated once is sound, so then any error is this choice's own.
                if not (isinstance(refusal, LossError) or call.failovers):
                    raise
                refusals.append(RecordError.of(refusal))
                continue
            if self._config.callers and (
                cause := why_body_is_forbidden(self._config, call.caller_name, route, name, result.data)
            ):
                raise RecordError("not-allowed", cause)
            keeps_state = is_provider and translator.target == "openai-responses" and request.operation != "embeddings"
            if keeps_state and call.caller and shares_account(self._config):
                result.data = for_shared_account(result.data, request.operation)
            call.fallbacks = tuple(choices[position + 1 :])
            if call.fallbacks and request.operation != "count_tokens" and self._has_budget(call):
                asked = model_in(body, request.model)
                call.fallbacks = tuple([each for each in call.fallbacks if self._is_priced(route, source, each, asked)])
            envelope = self._envelope(request, call, name, result)
            envelope.format = translator.target
            return PreparedRequest(name, translator.target, result, envelope)
        raise refusals.pop(0)

    def _has_budget(self, call: CallFacts) -> bool:
        caller = self._config.callers.get(call.caller_name)
        return caller is not None and bool(caller.budgets)

    def _is_priced(self, route: str, source: str, choice: str, asked: str | None) -> bool:
        """A fallback with no price would refuse a caller with a budget, whose call could have waited out the outage."""
        provider = self._config.providers.get(split_target(choice)[0])
        return provider is None or has_price(provider, self.provider_model(route, source, choice, asked))

    def provider_model(self, route: str, source: str, choice: str, asked: str | None) -> str:
        """The model that this choice is asked for, in a request for `asked`."""
        return split_target(choice)[1] or self._choice(route, source, choice).translator.provider_model(asked) or ""

    def _envelope(self, request: Envelope, call: CallFacts, name: str, result: Result) -> Envelope:
        context, losses = result.context, loss_codes(result.losses)
        assert context is not None
        call.provider, call.losses, call.uncounted_losses = None, (), ()
        if name in self._config.providers:
            call.provider, call.losses = name, losses
            if call.route in self._config.steps and self._has_budget(call):
                call.step_budgets = self._config.callers[call.caller_name].budgets
            context.created = call.sent_at // 1000 if call.sent_at else None
            if call.fallbacks and call.id:
                call.uncounted_losses = _counted(result.losses)
        encoded = write_context(context, call)
        if call.provider and call.id and len(encoded) > _LONGEST_CONTEXT:
            # Nobody could read it, so the call would be paid for with no caller, no budget and no record.
            raise RecordError("too-large", "the names of the request's model and tools are too long for llm-context")
        return Envelope(
            "request",
            attempt=None if call.failovers else request.attempt,
            model=result.model,
            stream=result.stream,
            context=encoded,
            losses=losses,
            others=request.others,
            call=call,
            execute=request.execute,
            operation=request.operation,
            provider_ms=request.provider_ms,
        )


def _counted(losses: Sequence[Loss]) -> tuple[tuple[str, str, int], ...]:
    counts: Counter[tuple[str, str]] = Counter()
    for loss in losses:
        counts[loss.code, loss.severity] += 1 + len(loss.repeats)
    return tuple([(code, severity, count) for (code, severity), count in counts.items()])
