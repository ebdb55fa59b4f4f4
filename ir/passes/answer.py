"""Fitting an answer to its caller. Buffered answers and streams share every step, so they agree."""

from typing import Final

from milena.ir.context import CallerTool, Context
from milena.ir.format import Format
from milena.ir.jsonio import digest, parse_json
from milena.ir.losses.report import Report
from milena.ir.model import (
    Choice,
    Citation,
    Finish,
    FinishReason,
    Media,
    Node,
    Part,
    Raw,
    Reasoning,
    Refusal,
    Response,
    Signature,
    Text,
    ToolCall,
    Usage,
)
from milena.ir.passes.fitting import holds_content
from milena.ir.passes.media import standard_base64
from milena.ir.passes.names import flat_name
from milena.ir.passes.tools import CUSTOM_ARGUMENT, wrap_input
from milena.ir.signatures import UNSIGNED, WRAPPER, wrap
from milena.ir.wire.writing import is_json_object, parts_of

_NEAREST_REASON: Final[dict[FinishReason, FinishReason]] = {"stop_sequence": "stop", "context_window": "length"}


class AnswerFitter:
    def __init__(
        self, source: Format, target: Format, report: Report, context: Context | None, seed: str, model: str | None
    ) -> None:
        self.source, self.target, self.report, self.context = source, target, report, context
        self.forward = context is not None and context.format == source.name != target.name
        """The context is of a request that went the same way, as in a log: its renames apply, not their inverse."""
        self.seed = seed
        """What made-up ids derive from."""
        self.model = model
        """The model, as the caller will know it."""
        self.native = False

    def fit_response(self, response: Response) -> None:
        self.sweep(response)
        self.fit_head(response)
        if len(response.choices) > 1 and "Response.choices" in self.target.lacks:
            self.drop_extra_choices(response)
        if not response.choices:
            self.report.add("finish-reason", response.path, "The source holds no answer at all.", "synthesized")
            response.choices.append(Choice([], Finish("length"), path=response.path))
        calls = 0
        for choice in response.choices:
            calls = self._fit_choice(choice, calls)
        if response.usage:
            self.fit_usage(response.usage)
        else:
            response.usage = self.missing_usage(response.path)

    def restore_own_response(self, response: Response) -> bool:
        """Undo a request's renames in an answer that is already in the caller's format. True if there were any."""
        context = self.context
        if not context or not (context.tools or context.model != context.provider_model):
            return False
        if response.model and context.model:
            response.model = context.model
        for choice in response.choices:
            for part in parts_of(choice.messages):
                if type(part) is ToolCall and part.name in context.tools:
                    part.name = context.tools[part.name].name
        return True

    def _fit_choice(self, choice: Choice, calls_before: int) -> int:
        calls, refused = calls_before, False
        self.sweep(choice)
        for message in choice.messages:
            self.sweep(message)
            if message.name:
                self.report.add("metadata", self.report.place(message, "name"))
                message.name = None
            kept: list[Part] = []
            for part in message.parts:
                if type(part) is Text and not (part.citations or part.cache):
                    self.sweep(part)
                    if part.text:
                        kept.append(part)
                    continue
                refused = refused or (type(part) is Refusal and bool(part.text))
                fitted = self.begin(part, calls)
                if type(fitted) is ToolCall:
                    calls += 1
                    self.complete_call(fitted, self.wants_custom(fitted), False)
                elif type(fitted) is Reasoning:
                    self.sign(fitted)
                elif type(fitted) is Text and fitted.citations:
                    fitted.citations = [cited for cited in fitted.citations if self.keeps_citation(cited)]
                if fitted and not is_empty(fitted):
                    kept.append(fitted)
            message.parts = kept
        choice.finish = self.fit_finish(choice.finish, choice.path, calls > calls_before, refused)
        if choice.finish.reason == "length" and (last := parts_of(choice.messages)[-1:]) and type(last[0]) is ToolCall:
            last[0].broken = last[0].broken or last[0].custom or last[0].arguments == "{}"
        return calls

    def sweep(self, node: Node) -> None:
        if node.rest:
            self.source.answer_remainders.sweep(node.rest, node.path, self.report)

    def drop_extra_choices(self, response: Response) -> None:
        for choice in response.choices[1:]:
            self.report.add("extra-choices", choice.path)
        del response.choices[1:]

    def fit_head(self, response: Response) -> None:
        context = self.context
        if "Response.id" in self.target.lacks:
            for field in ("id", "model"):
                if getattr(response, field):
                    self.report.add("metadata", self.report.place(response, field))
        self.seed = f"{self.seed}/{context.turn if context else 0}/{response.id}"
        response.id = response.id or f"milena-{digest(self.seed, 24)}"
        if context and context.model and not self.forward:
            response.model = context.model
        self.model = response.model = response.model or self.model or "unknown"

    def begin(self, part: Part, calls_before: int) -> Part | None:
        """What can be settled before a part's text is known. None if the target has no place for it."""
        self.sweep(part)
        if part.cache:
            self.report.add("cache-control", part.cache.path)
            part.cache = None
        if type(part) is Text or type(part) is Reasoning:
            return part
        if type(part) is ToolCall:
            self._name_call(part, calls_before)
            return part
        if type(part) is Refusal:
            if "Refusal" not in self.target.lacks:
                return part
            self.report.add("refusal", part.path)
            return Text(part.text, path=part.path)
        if type(part) is Media:
            if self.target.rules.assistant_media and part.data:
                part.data = standard_base64(part.data)
                return part
            self.report.add("media", part.path, "The target's answers hold no media.")
        elif type(part) is Raw:
            if self.native:
                return part
            if holds_content(part):
                self.report.add(part.code, part.path)
        else:
            self.report.add("provider-content", part.path)
        return None

    def _name_call(self, call: ToolCall, calls_before: int) -> None:
        context, call.legacy = self.context, call.legacy and self.native
        reused = context is not None and not self.forward and call.id in context.call_ids
        if reused:
            self.report.add("tool-id", self.report.place(call, "id"), "The history already holds this id.")
        if reused or not (call.id or (self.native and self.target.optional_call_ids)):
            call.id = f"call_{digest(f'{self.seed}/{calls_before}/{call.name}', 24)}"
        if context and not self.forward and (tool := context.tools.get(call.name)):
            call.name, call.namespace, call.legacy = tool.name, tool.namespace, tool.legacy and not calls_before
        elif not self.native and (call.namespace or (context and self.forward and context.tools)):
            self._flatten_name(call)

    def _flatten_name(self, call: ToolCall) -> None:
        flat = flat_name(call.name, call.namespace)
        if self.context is None or flat in self.context.tools:
            self.report.add("tool-name", call.path)
            call.name = flat
        elif call.namespace:
            self.report.add("metadata", self.report.place(call, "namespace"), "The request declares no such namespace.")
        call.namespace = None

    def wants_custom(self, call: ToolCall) -> bool:
        """Whether the caller expects free text from a call that `begin` has named."""
        if self.native:
            return call.custom
        if self.context and not self.forward:
            return CallerTool(call.name, call.namespace, custom=True) in self.context.tools.values()
        return call.custom and "ToolCall.custom" not in self.target.lacks

    def complete_call(self, call: ToolCall, custom: bool, streamed: bool) -> None:
        """Formats that hold arguments as an object can have broken ones only in a stream."""
        if call.custom and not custom:
            self.report.add("tool-shape", call.path, "A custom call arrives with one string argument.")
            call.arguments = wrap_input(call.arguments)
        elif custom and not call.custom:
            text = parse_json(call.arguments).get(CUSTOM_ARGUMENT) if is_json_object(call.arguments) else None
            if type(text) is str:
                call.arguments = text
            else:
                call.broken = not is_json_object(call.arguments)
                self.report.add("tool-arguments", call.path, "The custom tool's input is the arguments as they came.")
        elif not custom and not call.arguments.strip():
            call.arguments = "{}"
        elif not custom and (streamed or "ToolCall.broken" not in self.source.lacks):
            call.broken = not is_json_object(call.arguments)
            if call.broken and "ToolCall.broken" in self.target.lacks:
                self.report.add("broken-call", call.path)
        call.custom = custom

    def sign(self, part: Reasoning) -> None:
        """Wrap a signature that is not the caller's provider's own."""
        signature = part.signature
        if signature is None:
            if part.text and self.target.needs_signature and not self.native:
                part.signature = Signature(WRAPPER, UNSIGNED)
        elif signature.issuer != self.target.issuer(self.model) and not (self.native and self.target.needs_signature):
            part.signature = wrap(signature, part.text, part.summary)

    def keeps_citation(self, citation: Citation) -> bool:
        if self.native:
            return True
        if not citation.url:
            self.report.add("citation", citation.path, "It points into something that only the provider holds.")
            return False
        self.sweep(citation)
        citation.rest = None
        lacks = self.target.lacks
        if (citation.quote and "Citation.quote" in lacks) or (citation.end and "Citation.end" in lacks):
            self.report.add("citation", citation.path, "It arrives without its quote or its span.", "approximated")
        return True

    def fit_usage(self, usage: Usage) -> None:
        self.sweep(usage)
        if usage.reasoning_tokens and "Usage.reasoning_tokens" in self.target.lacks:
            self.report.add("usage-detail", self.report.place(usage, "reasoning_tokens"))
        if usage.cache_write_tokens and "Usage.cache_write_tokens" in self.target.lacks:
            self.report.add("usage-detail", self.report.place(usage, "cache_write_tokens"))

    def missing_usage(self, path: str) -> Usage | None:
        if not self.target.needs_usage:
            return None
        self.report.add("usage-missing", f"{path}.usage")
        return Usage()

    def fit_finish(self, finish: Finish | None, path: str, called: bool, refused: bool) -> Finish:
        if finish is None:
            self.report.add("finish-reason", path, "The source gave no reason for ending.", "synthesized")
            finish = Finish("stop")
        if finish.sequence and "Finish.sequence" in self.target.lacks:
            self.report.add("finish-detail", self.report.place(finish, "sequence"))
            finish.sequence = None
        if finish.reason not in self.target.finish_reasons and not self.native:
            if finish.reason not in _NEAREST_REASON:
                self.report.add("finish-reason", self.report.place(finish, "reason"))
            finish.reason = _NEAREST_REASON.get(finish.reason, finish.reason)
        if finish.reason == "stop" or finish.reason == "tool_calls":
            finish.reason = "tool_calls" if called else "stop"
            if refused and not called and "Refusal" in self.target.lacks:
                finish.reason = "filter"
        return finish


def is_empty(part: Part) -> bool:
    if type(part) is Reasoning:
        return not (part.text or part.signature)
    return (type(part) is Text or type(part) is Refusal) and not part.text
