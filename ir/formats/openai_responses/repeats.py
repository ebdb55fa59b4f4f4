"""A stream gives each item up to four times. One copy is read, and the others are searched for what is new."""

from typing import Final

from milena.ir.streams.grammar import Sink

_LISTS: Final = ("content", "summary", "annotations", "logprobs", "top_logprobs")
_MEMBERS: Final = frozenset(
    """type id status role phase content summary encrypted_content call_id name namespace arguments input caller text
    refusal logprobs annotations url title start_index end_index token logprob bytes top_logprobs
    result revised_prompt size quality action output_format background execution""".split()  # noqa: SIM905
)
_KINDS: Final = frozenset(
    {
        *("message", "reasoning", "function_call", "custom_tool_call", "image_generation_call"),
        *("output_text", "refusal", "summary_text", "reasoning_text", "url_citation"),
    }
)


def leave_new_members(repeat: object, path: str, sink: Sink) -> None:
    """A hosted tool's item has no members that Milena knows, so the copy that is read stands for all."""
    if not isinstance(repeat, dict):
        return
    kind = repeat.get("type")
    if not ((isinstance(kind, str) and kind in _KINDS) or "logprob" in repeat):
        return
    if any(name not in _MEMBERS for name in repeat):
        sink.leftover({name: value for name, value in repeat.items() if name not in _MEMBERS}, path)
    for name, entries in repeat.items():
        if isinstance(entries, list) and name in _LISTS:
            for index, entry in enumerate(entries):
                leave_new_members(entry, f"{path}.{name}.{index}", sink)
