"""Reads from a provider's answer what it bills for, beyond the totals of `Usage`.

Translation has no use for these details, so the IR leaves them in remainders, and a stream's state drops them. A meter
therefore sees the provider's own bytes: a whole answer, or each chunk. No two formats give one name different meanings,
so it need not know the format. Counts are named as genai-prices names its units.
"""

import re
from collections import Counter
from functools import reduce
from typing import Any, Final

import msgspec

from milena.ir.model import Json
from milena.ir.wire.reading import first_object, object_at, objects_at

_REFUSALS: Final = ("refusal", "content_filtered", "content_filter")
_REFUSAL: Final = rb'(?:%b)"\s*[,}]' % "|".join(_REFUSALS).encode()
_NAMES_A_REFUSAL: Final = re.compile(b'"' + _REFUSAL)
_MAY_BE_BILLED: Final = re.compile(rb'"(?:(?:usage|usageMetadata|groundingMetadata|trigger)"\s*:\s*\{|%b)' % _REFUSAL)
_MEMBERS: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])  # It skips the content, which may be large.
_EVENT_BODIES: Final = ("message", "response", "interaction", "messageStop", "metadata")
_ABOUT_THE_BILL: Final = (
    *("usage", "usageMetadata", "model", "modelVersion"),
    *("service_tier", "serviceTier", "performanceConfig"),
)
_ABOUT_A_REFUSAL: Final = (
    *("stop_reason", "stop_details", "delta", "content", "content_block"),
    *("stopReason", "additionalModelResponseFields", "choices"),
)
_OUTPUT_COUNTS: Final = ("output_tokens", "outputTokens", "completion_tokens")
_STANDARD_TIERS: Final = frozenset({"", "auto", "default", "standard", "on_demand", "unspecified"})
_MODALITIES: Final = {"audio": "audio", "image": "image", "document": "image", "video": "video"}
_BY_MODALITY: Final = {  # Gemini's names, and those of its embeddings and of Interactions.
    ("promptTokensDetails", "promptTokenDetails", "input_tokens_by_modality"): "input_{}_tokens",
    ("toolUsePromptTokensDetails", "tool_use_tokens_by_modality"): "input_{}_tokens",
    ("cacheTokensDetails", "cached_tokens_by_modality"): "cache_{}_read_tokens",
    ("candidatesTokensDetails", "output_tokens_by_modality"): "output_{}_tokens",
}
_COUNTS: Final = {
    ("prompt_tokens_details", "audio_tokens"): "input_audio_tokens",
    ("prompt_tokens_details", "image_tokens"): "input_image_tokens",
    ("completion_tokens_details", "audio_tokens"): "output_audio_tokens",
    ("completion_tokens_details", "image_tokens"): "output_image_tokens",
    ("input_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens"): "cache_write_12h_tokens",
    ("server_tool_use", "web_search_requests"): "web_searches",
}
# Whether Claude bills for a refusal that comes before any output, by its category.
_IS_REFUSAL_BILLED: Final = {
    **dict.fromkeys(("bio", "frontier_llm", "reasoning_extraction"), True),
    **dict.fromkeys(("cyber", "cryptanalysis", "general_harms", "none"), False),
}
_BILLED_ITEMS: Final = {  # Responses counts no use of a hosted tool, but lists each.
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
    "image_generation_call": "generated_images",
}
_TICKS_IN_A_DOLLAR: Final = 1e10  # xAI's unit
_MOST_DOLLARS: Final = 1e5  # A figure comes from outside, and an absurd one would swamp every sum.
_MOST_UNITS: Final = 10**9


class Charges(msgspec.Struct, kw_only=True):
    counts: dict[str, int] = {}
    """Parts of the totals, such as `input_audio_tokens`, and uses of hosted tools, such as `web_searches`."""
    tier: str | None = None
    """Such as `flex`, `priority`, `fast` or `batch`. None is the standard one."""
    model: str | None = None
    """The model that answered, which an alias or the name of a deployment does not tell."""
    is_us_only: bool = False
    advisors: list[tuple[str, dict[str, int]]] = []
    """Other models that Claude consulted, and their shares of the totals."""
    declined: list[tuple[str, dict[str, int]]] = []
    """Models that refused before Claude fell back to another, and are billed. The totals leave their counts out."""
    is_waived: bool = False
    """The answer is a refusal whose tokens are reported, but not billed."""
    is_in_doubt: bool = False
    """There was a refusal, and it is not known whether it is billed."""
    dollars: float | None = None
    """What the provider itself says that it charged."""

    def add_earlier(self, earlier: "Charges") -> None:
        """`earlier` is what another meter had read of the same stream."""
        self.counts = earlier.counts | self.counts
        self.dollars = earlier.dollars if self.dollars is None else self.dollars
        for name in ("tier", "model", "is_us_only", "advisors", "declined", "is_waived", "is_in_doubt"):
            setattr(self, name, getattr(self, name) or getattr(earlier, name))


class Meter:
    """For one attempt."""

    def __init__(self) -> None:
        self._usage: Json = {}
        self._tier: object = None
        self._model: object = None
        self._items: Counter[str] = Counter()
        self._queries: set[tuple[str, str]] = set()
        self._is_refused = False
        self._refusal: object = None  # its details
        self._fallback_triggers: list[object] = []

    def read(self, data: bytes) -> None:
        """Takes a whole answer, or the next chunk. What cannot be read is passed over."""
        if not _MAY_BE_BILLED.search(data):
            return
        try:
            body = _MEMBERS.decode(data)
            if "usage" not in body:
                body = next((_MEMBERS.decode(body[name]) for name in _EVENT_BODIES if name in body), body)
            self._read_body(body, data)
        except (ValueError, RecursionError):
            return

    def _read_body(self, members: dict[str, msgspec.Raw], data: bytes) -> None:
        body = _decoded(members, *_ABOUT_THE_BILL)
        # A stream's counts are running totals, but Anthropic names its tier only in the first.
        usage = object_at(body, "usage") or object_at(body, "usageMetadata")
        self._usage.update({name: value for name, value in usage.items() if value is not None})
        self._tier = body.get("service_tier") or object_at(body, "serviceTier").get("type") or self._tier
        if object_at(body, "performanceConfig").get("latency") == "optimized":  # Bedrock has other prices for it.
            self._tier = "optimized"
        self._model = body.get("model") or body.get("modelVersion") or self._model
        if "output" in members and b'_call"' in data:
            items = objects_at(_decoded(members, "output"), "output")
            self._items = Counter(filter(None, map(_billed_unit, items)))
        if b'"groundingMetadata"' in data:
            for candidate in objects_at(_decoded(members, "candidates"), "candidates"):
                self._read_grounding(object_at(candidate, "groundingMetadata"))
        if _NAMES_A_REFUSAL.search(data):
            self._read_refusal(_decoded(members, *_ABOUT_A_REFUSAL))

    def _read_refusal(self, body: Json) -> None:
        """Converse gives Claude's details only if the request asks for them, and Chat never does."""
        stop = object_at(body, "delta") or body
        reason = stop.get("stop_reason") or stop.get("stopReason")
        if "claude" in str(self._model):
            reason = reason or first_object(body, "choices").get("finish_reason")
        if reason in _REFUSALS:
            self._is_refused = True
            self._refusal = (object_at(body, "additionalModelResponseFields") or stop).get("stop_details")
        blocks = objects_at(body, "content") or [object_at(body, "content_block")]
        self._fallback_triggers += [block.get("trigger") for block in blocks if block.get("type") == "fallback"]

    def _read_grounding(self, grounding: Json) -> None:
        for kind in ("webSearchQueries", "imageSearchQueries"):
            if type(queries := grounding.get(kind)) is list:
                self._queries.update((kind, str(query)) for query in queries if query)
        has_places = any("maps" in chunk for chunk in objects_at(grounding, "groundingChunks"))
        if has_places or grounding.get("retrievalQueries"):
            self._items["other_grounding"] = 1

    def charges(self) -> Charges:
        usage = self._usage
        counts = {unit: count for path, unit in _COUNTS.items() if path[0] in usage and (count := _count(usage, *path))}
        counts |= _by_modality(usage)
        counts |= self._items
        if seconds := _count(usage, "prompt_audio_seconds"):  # Mistral
            counts["audio_seconds"] = counts["input_audio_seconds"] = seconds
        if self._queries:
            counts["web_searches"] = len(self._queries)
        for tool in objects_at(usage, "grounding_tool_count"):
            unit = "web_searches" if tool.get("type") == "google_search" else "other_grounding"
            counts[unit] = counts.get(unit, 0) + _count(tool, "count")
        charges = Charges(counts=counts, tier=self._tier_served(), dollars=_reported_dollars(usage))
        charges.model = self._model if type(self._model) is str else None
        charges.is_us_only = usage.get("inference_geo") == "us"
        iterations = objects_at(usage, "iterations")
        for iteration in iterations:
            _add_iteration(charges, iteration)
        if any(iteration.get("type") == "fallback_message" for iteration in iterations):
            _add_declined(charges, iterations, self._fallback_triggers)
        if self._is_refused and not any(_count(usage, name) for name in _OUTPUT_COUNTS):
            is_billed = _is_refusal_billed(self._refusal) if usage else None  # Converse counts after it has stopped.
            charges.is_waived = is_billed is False
            charges.is_in_doubt |= is_billed is None
        return charges

    def _tier_served(self) -> str | None:
        usage = self._usage
        in_usage = map(usage.get, ("service_tier", "serviceTier", "trafficType"))
        return tier_among((usage.get("speed"), self._tier, *in_usage))


def tier_among(names: tuple[object, ...]) -> str | None:
    """The first that is not the standard one."""
    for given in names:
        if type(given) is str:
            tier = given.lower().removeprefix("on_demand_").removeprefix("traffic_type_")  # as Vertex spells it
            if tier not in _STANDARD_TIERS:
                return tier
    return None


def _by_modality(usage: Json) -> dict[str, int]:
    """A list that leaves out a modality says that there was none of it."""
    counts: dict[str, int] = {}
    for names, unit in _BY_MODALITY.items():
        if entries := next((objects_at(usage, name) for name in names if usage.get(name)), None):
            for modality in _MODALITIES.values():
                counts.setdefault(unit.format(modality), 0)
            for entry in entries:
                if modality := _MODALITIES.get(str(entry.get("modality")).lower(), ""):
                    counts[unit.format(modality)] += _count(entry, "tokenCount") or _count(entry, "tokens")
    return counts


def _billed_unit(item: Json) -> str | None:
    """Opening a page that a search has found is free."""
    is_free = item.get("status") == "failed" or object_at(item, "action").get("type") in ("open_page", "find_in_page")
    return None if is_free else _BILLED_ITEMS.get(str(item.get("type")))


def _add_iteration(charges: Charges, iteration: Json) -> None:
    """`Usage` has the tokens of compactions and advisors in its totals, but not in its lifetimes."""
    kind, long_lived = iteration.get("type"), _count(iteration, "cache_creation", "ephemeral_1h_input_tokens")
    if kind == "fallback_message":
        charges.model = str(iteration.get("model"))
    if kind in ("compaction", "advisor_message") and long_lived:
        charges.counts["cache_write_1h_tokens"] = charges.counts.get("cache_write_1h_tokens", 0) + long_lived
    if kind == "advisor_message":
        charges.advisors.append((str(iteration.get("model")), _counts_of(iteration)))


def _add_declined(charges: Charges, iterations: list[Json], triggers: list[object]) -> None:
    """Each model that ran before the one that answered has its iterations, and a trigger that says why it refused."""
    by_model: dict[str, list[dict[str, int]]] = {}
    for iteration in iterations:
        if iteration.get("type") == "message" and iteration.get("model") != charges.model:
            by_model.setdefault(str(iteration.get("model")), []).append(_counts_of(iteration))
    if len(triggers) != len(by_model):  # Another worker may have read the stream's beginning.
        triggers = [None] * len(by_model)
    for (model, counted), trigger in zip(by_model.items(), triggers, strict=True):
        is_billed = any(counts["output_tokens"] for counts in counted) or _is_refusal_billed(trigger)
        charges.is_in_doubt |= is_billed is None
        if is_billed:
            charges.declined += [(model, counts) for counts in counted]


def _is_refusal_billed(refusal: object) -> bool | None:
    return _IS_REFUSAL_BILLED.get(str(refusal.get("category") or "none")) if type(refusal) is dict else None


def _counts_of(iteration: Json) -> dict[str, int]:
    read, written = _count(iteration, "cache_read_input_tokens"), _count(iteration, "cache_creation_input_tokens")
    return {
        "input_tokens": _count(iteration, "input_tokens") + read + written,
        "output_tokens": _count(iteration, "output_tokens"),
        "cache_read_tokens": read,
        "cache_write_tokens": written,
        "cache_write_1h_tokens": _count(iteration, "cache_creation", "ephemeral_1h_input_tokens"),
    }


def _reported_dollars(usage: Json) -> float | None:
    """xAI's, Perplexity's or OpenRouter's. With a key of your own, OpenRouter's `cost` is only its fee."""
    if (ticks := usage.get("cost_in_usd_ticks")) is not None:
        return _dollars(ticks, _TICKS_IN_A_DOLLAR)
    cost = usage.get("cost")
    dollars = _dollars(cost.get("total_cost") if type(cost) is dict else cost)
    if dollars is None or usage.get("is_byok") is not True:
        return dollars
    upstream = _dollars(object_at(usage, "cost_details").get("upstream_inference_cost"))
    return None if upstream is None else dollars + upstream


def _dollars(amount: Any, in_a_dollar: float = 1.0) -> float | None:
    is_plausible = type(amount) in (int, float) and 0 <= amount <= _MOST_DOLLARS * in_a_dollar
    return amount / in_a_dollar if is_plausible else None


def _decoded(members: dict[str, msgspec.Raw], *names: str) -> Json:
    return {name: msgspec.json.decode(members[name]) for name in names if name in members}


def _count(value: Json, *path: str) -> int:
    count = reduce(object_at, path[:-1], value).get(path[-1])
    return count if type(count) is int and 0 <= count <= _MOST_UNITS else 0
