"""What an answer cost, in US dollars. A cost that is not known is None, and never a guess.

The first of these that exists decides: the provider's `prices` in the configuration, the cost that the answer itself
states, and the list that genai-prices ships with for the provider's address. Nothing is fetched.

Counts include their parts: cached audio is within both the audio and the cached tokens, and all three are within the
input. Each token is priced once, at the rate of the narrowest unit that has one. genai-prices does the same, but checks
its whole table each time, which takes longer than the rest of a call. So only its data is used, and a test compares.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Final, NamedTuple
from urllib.parse import urlsplit

from milena.ir import Usage
from milena.topics.config.providers import Price, Provider, is_loopback
from milena.workers.calls.metering import Charges

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# Tokens cost more where they stay in one region, since Claude 4.5 and Gemini 3. The list has that for Bedrock alone.
_REGIONAL_PREMIUM: Final = 1.1
_REGION_OF_VERTEX: Final = re.compile(r"\.googleapis\.com/.*/locations/(?!global\b)")
_HAS_PREMIUM: Final = re.compile(r"claude-(?!3|(opus|sonnet)-4(-[01])?(@|-20|$))|gemini-[3-9](?!.*-preview)")
_ON_BEDROCK: Final = re.compile(r"([a-z-]+\.)?(anthropic|amazon|meta|mistral|cohere|deepseek|openai|qwen)\.")
_LONGEST_MODEL_NAME: Final = 512
_AFTER_EVERY_CHANGE: Final = datetime(9999, 1, 1, tzinfo=UTC)  # of a listed price
# What is charged on top of the tokens, or above their usual rate. With no rate for it, a cost is not known.
_SURCHARGES: Final = frozenset(
    {
        *("web_searches", "storage_searches", "code_executions", "generated_images", "other_grounding"),
        *("cache_write_1h_tokens", "cache_write_12h_tokens", "input_audio_seconds"),
    }
)
# These cost many times what text does, so a list that has no rate for them is incomplete. But many of Google's models
# have one price for text and audio.
_DEARER_THAN_TEXT: Final = ("output_image_tokens", "input_audio_tokens", "output_audio_tokens")
_DEARER_AT_GOOGLE: Final = ("output_image_tokens",)


class _Rate(NamedTuple):
    dollars: float
    """For one of the unit."""
    steps: tuple[tuple[int, float], ...] = ()
    """Above so many input tokens, all of the unit has another price. The highest is first."""
    parts: tuple[str, ...] = ()
    """The narrower units that have rates of their own."""


_Rates = dict[str, _Rate]  # By unit, the narrowest first.


class _Listing(NamedTuple):
    model: "ModelInfo"
    is_resold: bool
    """The prices are those of the model's maker, whose tiers say nothing of the reseller's."""


def has_price(provider: Provider, model: str) -> bool:
    """Whether a plain answer's cost will be known. Some tiers and hosted tools may have no price all the same."""
    return bool(_own_price(provider, model) or _listing(_price_list(provider), model))


def context_window(provider: Provider, model: str) -> int | None:
    """In tokens, if the list has it."""
    listing = _listing(_price_list(provider), model)
    return listing.model.context_window if listing else None


@lru_cache(maxsize=1024)
def maker_of(model: str) -> tuple[Provider, str] | None:
    """A provider with the list prices of whoever makes a model, and its name there, with no `openai/`."""
    name = model.rpartition("/")[2]
    if _ON_BEDROCK.match(name):
        makers = ["aws"]
    else:
        makers = [each.id for each in _sellers().values() if each.model_match and each.model_match.is_match(name)]
        makers = makers or ["openai", "google"]  # Their patterns leave out embeddings and fine-tuned models.
    maker = next((each for each in makers if _listing(each, name)), None)
    return (Provider(format="", base_url="", price_list=maker), name) if maker else None


def cost_in_dollars(
    provider: Provider, model: str, usage: Usage | None, at: float, charges: Charges | None = None
) -> float | None:
    """`model` is the one that the provider was asked for, and `at` is when, in seconds since 1970."""
    charges = charges or Charges()
    own = _own_price(provider, model)
    if own and not (own.input or own.output or own.web_searches):
        return 0.0
    if charges.dollars is not None and not own:
        return charges.dollars
    if usage is None or not (usage.input_tokens or usage.output_tokens):  # Some servers write zeros for "not counted".
        return None
    if charges.is_in_doubt:
        return None

    counts, tier, minute = _counts(usage, charges), charges.tier or usage.service_tier, int(at // 60)
    if not own:
        model = _model_billed(_price_list(provider), model, charges.model)
    costs = [_cost_of_model(provider, *declined, tier, minute, charges.is_us_only) for declined in charges.declined]
    for advisor, share in charges.advisors:
        costs.append(_cost_of_model(provider, advisor, share, None, minute, charges.is_us_only))
        counts |= {unit: counts[unit] - count for unit, count in share.items()}
    if not charges.is_waived:
        costs.append(_cost_of_model(provider, model, counts, tier, minute, charges.is_us_only))
    return None if None in costs else round(sum(filter(None, costs), 0.0), 12)


def _model_billed(price_list: str | None, asked: str, answered: str | None) -> str:
    """An alias or a deployment may be called anything. But on Bedrock only the name asked for tells the region."""
    if price_list == "aws" and _listing(price_list, asked):
        return asked
    return answered if answered and _listing(price_list, answered) else asked


def _counts(usage: Usage, charges: Charges) -> dict[str, int]:
    long_lived = (usage.cache_write_lifetimes or {}).get("1h", 0) + charges.counts.get("cache_write_1h_tokens", 0)
    return charges.counts | {
        "requests": 1,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "output_reasoning_tokens": usage.reasoning_tokens or 0,
        "cache_read_tokens": usage.cache_read_tokens or 0,
        "cache_write_tokens": usage.cache_write_tokens or 0,
        "cache_write_1h_tokens": long_lived,
    }


def _cost_of_model(
    provider: Provider, model: str, counts: dict[str, int], tier: str | None, minute: int, is_us_only: bool
) -> float | None:
    if counts.get("web_searches") and model.removeprefix("models/").startswith(("gemini-1", "gemini-2")):
        counts = counts | {"web_searches": 1}  # Before Gemini 3, Google bills a grounded prompt and not its queries.
    own = _own_price(provider, model)
    if not own:
        rates = _listed_rates(_price_list(provider), model, tier, minute)
        dearer = _DEARER_AT_GOOGLE if _price_list(provider) == "google" else _DEARER_THAN_TEXT
        if rates is None or any(counts.get(unit) and unit not in rates for unit in dearer):
            return None
        is_regional = is_us_only or (_REGION_OF_VERTEX.search(provider.base_url) and _HAS_PREMIUM.match(model))
        return _total(rates, counts, _REGIONAL_PREMIUM if is_regional else 1.0)
    if tier and tier not in own.tiers:
        return None
    rates = _own_rates(own)
    if counts.get("web_searches") or counts.get("storage_searches"):
        listed = _listed_rates(_price_list(provider), model, None, minute) or {}
        rates = {unit: rate for unit, rate in listed.items() if unit.endswith("_searches")} | rates
    return _total(rates, counts, own.tiers[tier] if tier else 1.0)


def _total(rates: _Rates, counts: Mapping[str, int], token_factor: float) -> float | None:
    if any(counts[unit] and unit not in rates for unit in _SURCHARGES.intersection(counts)):
        return None
    if counts["cache_read_tokens"] and _has_unknown_overlap(rates, counts):
        return None
    dollars, priced = 0.0, dict[str, int]()
    for unit, (price, steps, parts) in rates.items():
        count = priced[unit] = counts.get(unit, 0) - sum([priced[part] for part in parts])
        if count < 0:  # The provider's counts contradict each other.
            return None
        if count:
            price = next((higher for start, higher in steps if counts["input_tokens"] > start), price)
            dollars += count * price * (token_factor if unit.endswith("_tokens") else 1.0)
    return dollars


def _has_unknown_overlap(rates: _Rates, counts: Mapping[str, int]) -> bool:
    """Whether the price depends on how much of the audio, say, was cached, and the provider has not told."""
    for modality in ("audio", "image", "video"):
        cached = f"cache_{modality}_read_tokens"
        if counts.get(f"input_{modality}_tokens") and cached in rates and cached not in counts:
            return True
    return False


def _own_price(provider: Provider, model: str) -> Price | None:
    prices = provider.prices
    return prices.get(model) or next((price for glob, price in prices.items() if fnmatchcase(model, glob)), None)


def _own_rates(price: Price) -> _Rates:
    long_lived = price.cache_write_1h
    if long_lived is None:  # Wherever cache writes have a price and two lifetimes, this is the rule.
        long_lived = price.input if price.cache_write is None else 2 * price.input
    return _rates_of_numbers(
        input_mtok=price.input,
        output_mtok=price.output,
        cache_read_mtok=price.cache_read,
        cache_write_mtok=price.cache_write,
        cache_write_1h_mtok=long_lived,
        input_audio_mtok=price.input_audio,
        cache_audio_read_mtok=None if price.input_audio is None else price.cache_read,
        output_audio_mtok=price.output_audio,
        output_image_mtok=price.output_image,
        web_searches_kcount=price.web_searches,
    )


@lru_cache(maxsize=1024)
def _rates_of_numbers(**prices: float | None) -> _Rates:
    return _rates(prices)


def _price_list(provider: Provider) -> str | None:
    return provider.price_list or _price_list_at(provider.base_url, provider.cloud)


@lru_cache(maxsize=1024)
def _price_list_at(base_url: str, cloud: str | None) -> str | None:
    """A cloud that signs the calls also bills them, whatever private address they go to."""
    if is_loopback(urlsplit(base_url).hostname or ""):
        return None
    return next((name for name, seller in _sellers().items() if re.match(seller.api_pattern, base_url)), cloud)


@cache
def _sellers() -> dict[str, Any]:
    from genai_prices.data import providers  # It takes a fifth of a second, which most commands need not spend.

    return {seller.id: seller for seller in providers}


def _listing(price_list: str | None, model: str) -> _Listing | None:
    return _find_listing(price_list, model) if price_list and len(model) <= _LONGEST_MODEL_NAME else None


@lru_cache(maxsize=4096)
def _find_listing(price_list: str, model: str) -> _Listing | None:
    if price_list == "openai" and "-search-" in model:  # Each call has a fee that is neither listed nor reported.
        return None
    seller, name = _sellers()[price_list], model.rpartition("/")[2] if model.startswith(("arn:", "models/")) else model
    found = seller.find_model(name, all_providers=list(_sellers().values()))
    if found is None or _lacks_token_prices(found):
        return None
    return _Listing(found, not any(found is each for each in seller.models))


def _lacks_token_prices(model: "ModelInfo") -> bool:
    """It is listed only by the hour, the page or the character. One that is listed with no price at all is free."""
    units = _rates(vars(model.get_prices(_AFTER_EVERY_CHANGE)))
    return "input_tokens" not in units and any(unit != "requests" for unit in units)


@lru_cache(maxsize=4096)
def _listed_rates(price_list: str | None, model: str, tier: str | None, minute: int) -> _Rates | None:
    """Prices change on a date, and some with the time of day."""
    listing = _listing(price_list, model)
    if listing is None:
        return None
    when = datetime.fromtimestamp(minute * 60, UTC)
    context = dict.fromkeys(("service_tier", "speed", "processing"), tier) if tier else {}
    has_tier = not listing.is_resold and any(
        variant.when.items() <= context.items() and (variant.constraint is None or variant.constraint.active(when))
        for variant in listing.model.price_variants or ()
    )
    return _rates(vars(listing.model.get_prices(when, context))) if has_tier or not tier else None


def _rates(prices: Mapping[str, Any]) -> _Rates:
    """From prices as genai-prices names and holds them."""
    from genai_prices.data_units import unit_data

    priced = {name: unit for name, unit in unit_data.items() if prices.get(unit.get("price_key", name)) is not None}
    rates: _Rates = {}
    for name, unit in sorted(priced.items(), key=lambda each: -len(each[1]["dimensions"])):
        price, per = prices[unit.get("price_key", name)], unit["per"]
        steps = tuple((step.start, float(step.price) / per) for step in reversed(getattr(price, "tiers", ())))
        parts = tuple(part for part in rates if unit["dimensions"].items() < priced[part]["dimensions"].items())
        rates[name] = _Rate(float(getattr(price, "base", price)) / per, steps, parts)
    return rates
