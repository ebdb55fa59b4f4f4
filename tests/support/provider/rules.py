"""What every provider checks in a conversation: names, pairing and signatures."""

import base64
import hashlib
import re

from tests.support.provider import gemini, interactions
from tests.support.provider.talk import Call, Result, Text, Thought, require

_NONCE_BYTES = 9
_PLACEHOLDERS = {wire.ISSUER: wire.PLACEHOLDER for wire in (gemini, interactions)}


def sign(issuer, thought, nonce):
    """Claude's signature covers the text, and OpenAI's the item's id. It starts with `+/`, which base64url changes."""
    nonce = b"\xfb\xff" + hashlib.sha256(nonce.encode()).digest()[: _NONCE_BYTES - 2]
    return base64.b64encode(nonce + _seal(issuer, thought, nonce)).decode()


def _seal(issuer, thought, nonce):
    covered = {"claude": thought.text, "openai": thought.id}.get(issuer)
    return hashlib.sha256(f"{issuer}/{nonce.hex()}/{covered}".encode()).digest()


def _standard(issuer, signature):
    """Only Google treats a signature as bytes, and so reads both alphabets."""
    return signature.replace("-", "+").replace("_", "/") if issuer == "gemini" else signature


def _verifies(issuer, thought):
    try:
        data = base64.b64decode(_standard(issuer, thought.signature or ""), validate=True)
    except ValueError:
        return False
    return data[_NONCE_BYTES:] == _seal(issuer, thought, data[:_NONCE_BYTES])


def check_names(wire, prompt):
    calls = [call for turn in prompt.turns for call in turn.all(Call)]
    for name in [*prompt.tools, *(call.name for call in calls)]:
        require(re.fullmatch(wire.TOOL_NAME, name), f"A tool's name does not match {wire.TOOL_NAME}.")
    require(
        all(re.fullmatch(wire.CALL_ID, call.id or "") for call in calls), f"A call's id does not match {wire.CALL_ID}."
    )
    ids = [call.id for call in calls if call.id]
    require(len(ids) == len(set(ids)), "Call ids must be unique.")


def pair(prompt):
    """Every call with its result. Calls without ids are answered in order."""
    require(prompt.turns and prompt.turns[0].role == "user", "The conversation must open with a user turn.")
    pairs, calls = [], []
    for turn in prompt.turns:
        results = turn.all(Result)
        require(len(results) == len(calls), "Each call needs one result in the next turn, and each result its call.")
        require(turn.parts[: len(results)] == results, "Results must come first in their turn.")
        for call in calls:
            result = next((result for result in results if result.id == call.id), None)
            require(result and result.name in (None, call.name), "A call has no result with its id and name.")
            results.remove(result)
            pairs.append((call, result))
        calls = turn.all(Call)
    require(not calls, "The last turn's calls have no results.")
    return pairs


def open_steps(prompt):
    """The assistant's turns since the user last wrote."""
    steps = []
    for turn in prompt.turns:
        if turn.role == "assistant":
            steps.append(turn)
        elif turn.all(Text) and not turn.all(Result):
            steps = []
    return steps


def check_signatures(issuer, prompt, issued):
    """`issued` maps each call that was signed here to its signature.

    Such a call must bring its own back, in any turn. That is stricter than real providers, which would let a
    placeholder, or switching thinking off, hide a signature that was lost on the way.
    """
    for turn in prompt.turns:
        for thought in turn.all(Thought):
            excused = issuer in _PLACEHOLDERS and thought.signature == _PLACEHOLDERS[issuer]
            require(excused or _verifies(issuer, thought), "Invalid signature.")
        for call in turn.all(Call):
            if signatures := issued.get((call.name, call.json)):
                held = {_standard(issuer, thought.signature) for thought in _signing(issuer, turn, call)}
                require(held & signatures, "A call is missing the signature that it came with.")
    steps = [step for step in open_steps(prompt) if step.all(Call)]
    if issuer in _PLACEHOLDERS:
        require(all(_signing(issuer, step, step.all(Call)[0]) for step in steps), "A call is missing its signature.")
    if issuer == "claude" and prompt.thinking and steps:
        require(type(steps[0].parts[0]) is Thought, "With thinking on, a tool turn is missing its signature.")


def _signing(issuer, turn, call):
    """The thoughts that can vouch for a call: for Gemini the one on its own part, else any before it."""
    before = turn.parts[: turn.parts.index(call)]
    return [part for part in (before[-1:] if issuer == "gemini" else before) if type(part) is Thought]
