"""Signatures in a request: unwrapped for their issuer, and sent to no one else.

A provider signs its reasoning, and refuses a signature that it did not issue. On the way to a caller of another format,
Milena wraps the signature with its issuer's name and the text that it signs (../signatures.py). When the caller sends
it back, it is unwrapped here. If this target's provider issued it, the reasoning goes on exactly as it was signed.
Otherwise the signature is dropped, and the text too unless the target takes unsigned reasoning.
"""

from typing import Final

from milena.ir.model import Message, Part, Reasoning, Signature, Text, ToolCall, ToolResult
from milena.ir.passes.fitting import Fitting
from milena.ir.signatures import UNSIGNED, WRAPPED_PREFIX, unwrap

ID_WITH_SIGNATURE: Final = "__thought__"
"""LiteLLM appends Gemini's signature to the call's id, after this."""
_FULL_SEARCHES: Final = 64
# What Gemini's clients send when they have no signature, as text and in base64.
_PLACEHOLDERS: Final = (
    "skip_thought_signature",
    "c2tpcF90aG91Z2h0X3NpZ25hdHVy",
    "context_engineering_is",
    "Y29udGV4dF9lbmdpbmVlcmluZ19pc",
)


def fit_signatures(fit: Fitting, message: Message) -> bool:
    """Keep the reasoning that the target's provider takes back. False if that leaves the message empty."""
    if fit.mode == "restore":
        _drop_made_up_citations(fit, message)
        if not any(_is_wrapped(part) for part in message.parts):
            return True
    else:
        _split_ids(message)

    unwrapped = {id(part) for part in message.parts if _unwrap(fit, part)}
    kept: list[Part] = []
    shown: list[Reasoning] = []
    for part in message.parts:
        if type(part) is not Reasoning:
            kept.append(part)
            continue
        signature = part.signature
        if signature and (
            signature.issuer in fit.rules.signatures or (fit.mode == "restore" and id(part) not in unwrapped)
        ):
            fit.count_signature("restored")
            kept.append(part)
            continue
        if signature and signature.value.startswith(_PLACEHOLDERS):
            fit.report.add("bookkeeping", signature.path or part.path, "The signature is only a placeholder.")
        elif signature:
            fit.report.add("signature", signature.path or part.path)
            fit.count_signature("dropped")
        part.signature = None
        if part.text and fit.rules.reasoning_member:
            kept.append(part)
        shown.append(part)

    # A client shows the reasoning beside the wrapper that holds it whole. That copy is neither kept nor a loss.
    whole = "".join(part.text for part in message.parts if type(part) is Reasoning and id(part) in unwrapped)
    copies = _found_in(whole, [part for part in shown if id(part) not in unwrapped]) if whole else set()
    for part in shown:
        if not (part.text and fit.rules.reasoning_member):
            if fit.mode == "fit":
                fit.sweep(part)
            fit.drop_marker(part)
            if part.text and id(part) not in copies:
                fit.report.add("reasoning", part.path)
    message.parts = [part for part in kept if id(part) not in copies]
    return bool(message.parts)


def _found_in(whole: str, parts: list[Reasoning]) -> set[int]:
    """Copies come in order. Searching the whole again for each part that does not would take quadratic time."""
    found, start, searches = set(), 0, _FULL_SEARCHES
    for part in parts:
        place = start if whole.startswith(part.text, start) else -1
        if place < 0 and searches:
            place, searches = whole.find(part.text), searches - 1
        if place >= 0:
            found.add(id(part))
            start = place + len(part.text)
    return found


def lead_with_reasoning(parts: list[Part]) -> list[Part]:
    """Gemini's clients bring a signature back on the first call. Its issuer wants it where it was, at the start."""
    for index, part in enumerate(parts):
        if type(part) is ToolCall:
            break
        if type(part) is Reasoning and part.signature and part.signature.signs == "self":
            return [part, *parts[:index], *parts[index + 1 :]]
    return parts


def add_placeholders(fit: Fitting) -> None:
    """Gemini wants a signature on the first call of each step. Earlier turns get one too, to keep the prefix."""
    is_settled = False
    for message in fit.request.messages:
        if message.role != "assistant":
            is_settled = False
            continue
        for index, part in enumerate([] if is_settled else message.parts):
            if type(part) is Reasoning and part.signature and not fit.rules.signature_on_call:
                is_settled = True
                break
            if type(part) is ToolCall:
                is_settled = True
                before = message.parts[index - 1] if index else None
                if not (type(before) is Reasoning and before.signature and before.signature.signs == "next"):
                    placeholder = Signature(fit.rules.signatures[0], fit.rules.placeholder_signature, signs="next")
                    message.parts.insert(index, Reasoning("", placeholder))
                    fit.report.add("signature-placeholder", part.path)
                    fit.count_signature("placeholder")
                break


def id_without_signature(result: ToolResult) -> str:
    call_id = result.call_id
    return call_id.partition(ID_WITH_SIGNATURE)[0] if ID_WITH_SIGNATURE in call_id else call_id


def _is_wrapped(part: Part) -> bool:
    return type(part) is Reasoning and part.signature is not None and part.signature.value.startswith(WRAPPED_PREFIX)


def _unwrap(fit: Fitting, part: Part) -> bool:
    """True if the part now has the signature and text that a wrapper held."""
    if type(part) is not Reasoning or not _is_wrapped(part):
        return False
    wrapper = part.signature  # If `part.signature` itself were tested here, compiled code would go on trusting that.
    if wrapper and not unwrap(part, wrapper):
        fit.report.add("signature", wrapper.path, "The wrapped signature is damaged, or from a newer release.")
        fit.count_signature("dropped")
    return part.signature is not None


def _split_ids(message: Message) -> None:
    parts: list[Part] = []
    for part in message.parts:
        if type(part) is ToolCall and ID_WITH_SIGNATURE in part.id:
            part.id, _, value = part.id.partition(ID_WITH_SIGNATURE)
            if not (parts and type(parts[-1]) is Reasoning and parts[-1].signature):
                parts.append(Reasoning("", Signature("gemini", value, signs="next", path=part.path), path=part.path))
        parts.append(part)
    message.parts = parts


def _drop_made_up_citations(fit: Fitting, message: Message) -> None:
    """A citation that came from another provider lacks the token that this one would verify."""
    for part in message.parts:
        if type(part) is Text and part.citations:
            made_up = [citation for citation in part.citations if UNSIGNED in (citation.rest or {}).values()]
            for citation in made_up:
                fit.report.add("citation", citation.path, "A citation from another provider is not replayed.")
            if made_up:
                part.citations = None
