"""The closed list of loss codes. Severity is decided here and nowhere else."""

from typing import Final, Literal, TypeAlias

from msgspec import Struct

Severity: TypeAlias = Literal["material", "advisory", "info"]
LossKind: TypeAlias = Literal["unsupported", "dropped", "approximated", "renamed", "synthesized"]


class LossCode(Struct, frozen=True):
    severity: Severity
    kind: LossKind
    """The class that a loss of this code has unless it says otherwise."""
    meaning: str
    advice: str


_MATERIAL: dict[str, tuple[LossKind, str, str]] = {
    "broken-call": (
        "dropped",
        "A call's arguments are cut off or are not a JSON object, or its provider withdrew it. It cannot be run.",
        "Retry, with a higher output limit if the answer reached it.",
    ),
    "data-policy": (
        "unsupported",
        "A limit on where the call runs, or on who may keep its prompt, does not apply at the target.",
        "Choose a target that has it. Allow the loss only if your terms with the target give the same.",
    ),
    "duplicate-key": (
        "dropped",
        "An answer gives this member twice, with different values. Only the last is read.",
        "Mend the server or proxy that wrote it.",
    ),
    "extra-choices": (
        "unsupported",
        "Only the first of several alternative answers is asked for or delivered.",
        "Send one request for each answer.",
    ),
    "finish-reason": (
        "approximated",
        "The source did not say that the answer ended normally, and the target has no word for how it ended.",
        "Treat the answer as unfinished, and retry.",
    ),
    "guardrail": (
        "unsupported",
        "A guardrail, safety setting or moderation policy of the source's provider does not apply at the target.",
        "Set up the target's own, then allow the loss.",
    ),
    "hosted-tool": (
        "unsupported",
        "A tool that the provider defines or runs, or a limit on one, has no counterpart.",
        "Offer a function tool that you run yourself.",
    ),
    "logprobs-unavailable": (
        "unsupported",
        "The request asks for log probabilities, and the target or its model gives none.",
        "Choose a model that has them.",
    ),
    "media": (
        "unsupported",
        "The target cannot take this image, sound, video or file.",
        "Send it inline, in a type that the target takes. Milena never fetches a URL or a file id.",
    ),
    "model-missing": (
        "unsupported",
        "The target needs a model's name, and the source has none.",
        "Name the model: `--model` on the command line, `model` in a route or in the library.",
    ),
    "output-constraint": (
        "unsupported",
        "A constraint on the output (a schema, a grammar, a modality) is gone or was not met.",
        "Check the answer yourself, or choose a model that has it.",
    ),
    "provider-content": (
        "unsupported",
        "Content that only the source's provider understands, such as the steps of a hosted tool, is gone.",
        "Allow it where the text around it tells enough.",
    ),
    "provider-state": (
        "unsupported",
        "History, a prompt or a container that the source's provider holds is out of the target's reach.",
        "Send the whole conversation in each request. Many clients do that when given `store: false`. "
        "A gateway with a `[store]` keeps the conversations of Responses and Interactions for them.",
    ),
    "tool-choice": (
        "unsupported",
        "The target cannot force, limit or forbid tool calls in this way.",
        "Send only the tools that may be called.",
    ),
    "tool-limit": (
        "unsupported",
        "The target refuses any tools, so many tools, or the name of one of this tool's arguments.",
        "Choose another model or format, offer fewer tools, or rename the argument. If allowed, the tool is left out.",
    ),
    "training-weight": (
        "unsupported",
        "A turn that was kept out of training would be learned.",
        "Split the example so that it needs no weights.",
    ),
}

_NOTHING = "Nothing."
_ADVISORY: dict[str, tuple[LossKind, str, str]] = {
    "after-end": ("dropped", "The source sent more after its error.", _NOTHING),
    "broken-character": ("approximated", "Half of a surrogate pair, such as a cut emoji, was replaced.", _NOTHING),
    "cache-control": (
        "dropped",
        "The target has no such prompt-cache marker or setting.",
        "Watch the cached tokens. OpenAI and Gemini cache unasked.",
    ),
    "citation": ("dropped", "The target has no place for this citation, or for all of it.", _NOTHING),
    "content-reshaped": (
        "approximated",
        "A search result, a summary or guarded content arrives in the nearest form that the target has.",
        _NOTHING,
    ),
    "context-missing": (
        "synthesized",
        "The answer came without its request's context, so tool names and the caller's wishes were not restored.",
        "Copy `llm-context` from the request onto each record of the answer.",
    ),
    "emulated": (
        "approximated",
        "The model lacks JSON mode or these stop sequences, so Milena enforces them on the answer.",
        "Pass the context back. Tokens after a stop sequence are still billed.",
    ),
    "empty-content": ("dropped", "Blank text or an empty turn, which the target refuses, is gone.", _NOTHING),
    "finish-detail": ("dropped", "A detail of how the answer ended is gone.", _NOTHING),
    "logprobs": ("unsupported", "The target has no place for these log probabilities.", _NOTHING),
    "max-tokens": (
        "approximated",
        "The output limit was added or moved into the target's range.",
        "Set a limit in the request, or the model's range in a profile.",
    ),
    "media-detail": ("dropped", "A medium arrives without its name or a hint about it.", _NOTHING),
    "media-reshaped": ("approximated", "A medium arrives in another place or form.", _NOTHING),
    "metadata": ("dropped", "A label or note that a caller might use has no place in the target.", _NOTHING),
    "null-or-padding": (
        "dropped",
        "In a table's struct, a null argument, result or constant cannot be told from the padding of other rows.",
        "Keep bodies in tables as JSON text.",
    ),
    "reasoning": (
        "dropped",
        "Earlier reasoning is not replayed to a provider that did not write it, or an answer's was not asked for.",
        "To see an answer's reasoning, ask for thinking.",
    ),
    "reasoning-setting": (
        "approximated",
        "The reasoning effort or budget became the nearest that the model takes.",
        "Describe the model in a profile.",
    ),
    "refusal": ("approximated", "A refusal arrives as plain text.", _NOTHING),
    "setting": (
        "dropped",
        "The target or its model does not take this setting, or not this value.",
        "Describe the model in a profile, if it does.",
    ),
    "signature": ("dropped", "A signature is not sent to a provider that did not issue it.", _NOTHING),
    "signature-placeholder": (
        "synthesized",
        "A call has no signature, so the provider's placeholder stands in.",
        "Have the client echo the answer whole.",
    ),
    "system-position": ("approximated", "A system message arrives in its place, as the user's text.", _NOTHING),
    "tool-arguments": (
        "approximated",
        "A call's arguments are not a JSON object.",
        "Look for an output limit that cut the call short.",
    ),
    "tool-error-flag": ("approximated", "A failed result says in its text that it failed.", _NOTHING),
    "tool-id": ("renamed", "A call's id was illegal or used before, and is replaced on call and result.", _NOTHING),
    "tool-name": ("renamed", "A tool has another name at the target.", "Pass the context back to restore it."),
    "tool-result-missing": (
        "synthesized",
        "A call has no result, so a placeholder stands in.",
        "Answer every call in the history.",
    ),
    "tool-result-orphaned": (
        "approximated",
        "A result has no call, and arrives as the user's text.",
        "Keep calls and results together when you shorten a history.",
    ),
    "tool-schema": (
        "approximated",
        "A schema was fitted to the target, or is no longer enforced.",
        "Validate what the model returns.",
    ),
    "tool-shape": ("approximated", "A tool is offered in another form or place.", "Pass the context back."),
    "turn-order": ("approximated", "A turn was added or moved to give the order that the target needs.", _NOTHING),
    "unknown-member": (
        "dropped",
        "A member that Milena does not know is gone.",
        "Look at it: the provider may have changed its API.",
    ),
    "usage-missing": (
        "synthesized",
        "The source reported no usage and the target requires it, so the counts are zero.",
        "Do not bill from this answer.",
    ),
    "vector-scaled": (
        "approximated",
        "An embedding was scaled to length one, which the caller's format promises. Its direction is the same.",
        _NOTHING,
    ),
    "usage-total": (
        "approximated",
        "The source counts more cached tokens than input tokens, so the cached ones were added to the input.",
        "Compare one answer with the provider's bill.",
    ),
}

_INFO: dict[str, tuple[LossKind, str, str]] = {
    "billing-line": ("dropped", "A line for Anthropic's billing, which would defeat prompt caches, is gone.", _NOTHING),
    "bookkeeping": ("dropped", "An id, fingerprint, tier, timing or setting that changes nothing is gone.", _NOTHING),
    "usage-detail": ("dropped", "A detail beside the usage totals is gone. The totals are whole.", _NOTHING),
}

LOSS_CODES: Final[dict[str, LossCode]] = {
    **{code: LossCode("material", *entry) for code, entry in _MATERIAL.items()},
    **{code: LossCode("advisory", *entry) for code, entry in _ADVISORY.items()},
    **{code: LossCode("info", *entry) for code, entry in _INFO.items()},
}
