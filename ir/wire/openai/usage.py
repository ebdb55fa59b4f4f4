"""Usage. The two formats count alike under different names, and compatible servers add their own."""

from typing import Final

from milena.ir.model import Json, Usage
from milena.ir.wire.reading import spell, take, take_count, take_inside, take_usual
from milena.ir.wire.writing import put, restore, spelled, spelled_count

_OTHER_CACHE_COUNTS: Final = ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")

USAGE_DETAILS: Final = """audio_tokens image_tokens video_tokens text_tokens multimodal_tokens
    accepted_prediction_tokens rejected_prediction_tokens cached_tokens num_cached_tokens
    cost cost_details is_byok server_tool_use_details"""


class UsageNames:
    def __init__(self, input_word: str, output_word: str) -> None:
        self._input, self._output = f"{input_word}_tokens", f"{output_word}_tokens"
        self._input_details, self._output_details = f"{self._input}_details", f"{self._output}_details"
        self.containers = f"{self._input_details} {self._output_details}"
        self.members = {
            "Usage.cache_read_tokens": f"{self._input_details}.cached_tokens",
            "Usage.cache_write_tokens": f"{self._input_details}.cache_write_tokens",
            "Usage.reasoning_tokens": f"{self._output_details}.reasoning_tokens",
        }

    def read(self, source: Json, path: str) -> Usage:
        usage = Usage(path=path)
        usage.input_tokens = take_count(source, self._input, usage)
        usage.output_tokens = take_count(source, self._output, usage)
        other = None if source.keys().isdisjoint(_OTHER_CACHE_COUNTS) else self._other_cache_count(source)
        if other:
            usage.cache_read_tokens = take(source, other, int, path)
            spell(usage, "cache_read_tokens", other)
        else:
            usage.cache_read_tokens = take_inside(source, self._input_details, "cached_tokens", int, path)
        usage.cache_write_tokens = take_inside(source, self._input_details, "cache_write_tokens", int, path)
        usage.reasoning_tokens = take_inside(source, self._output_details, "reasoning_tokens", int, path)

        total, counted = source.get("total_tokens"), usage.input_tokens + usage.output_tokens
        if type(total) is int and total > counted and not usage.absent:
            # Google and xAI count reasoning in the total alone.
            usage.output_tokens += total - counted
            spell(usage, "uncounted", str(total - counted))
            if usage.reasoning_tokens is None:
                usage.reasoning_tokens = total - counted
                spell(usage, "reasoning_tokens", "total_tokens")
        take_usual(source, "total_tokens", usage.input_tokens + usage.output_tokens, usage)
        usage.rest = source or None
        return usage

    def _other_cache_count(self, source: Json) -> str | None:
        details = source.get(self._input_details)
        if type(details) is dict and details.get("cached_tokens"):
            return None
        return next((member for member in _OTHER_CACHE_COUNTS if source.get(member)), None)

    def write(self, usage: Usage, own: bool) -> Json:
        out: Json = {
            self._input: usage.input_tokens,
            self._output: usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }
        if not own:
            out[self._input_details] = {
                "cached_tokens": usage.cache_read_tokens or 0,
                "cache_write_tokens": usage.cache_write_tokens or 0,
            }
            out[self._output_details] = {"reasoning_tokens": usage.reasoning_tokens or 0}
            return out
        out[self._output] -= spelled_count(usage, "uncounted", own)
        for field in ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens"):
            member, count = spelled(usage, field, own), getattr(usage, field)
            if count is not None and member != "total_tokens":
                put(out, member if member in _OTHER_CACHE_COUNTS else self.members[f"Usage.{field}"], count)
        return restore(out, usage, own)
