"""From the outcomes of a sample to a verdict. It goes by the ends of confidence intervals, never by a bare share."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Final, Literal, TypeAlias

from milena.workers.transfer.compare.calls import Pair
from milena.workers.transfer.compare.intervals import difference_interval, interval

Verdict: TypeAlias = Literal["stay", "differs", "move", "unjudged", "unclear", "partly"]

TOLERANCE: Final = 0.1
TITLES: Final[dict[Verdict, str]] = {
    "stay": "Do not move",
    "differs": "Answers differ",
    "move": "Can move",
    "unjudged": "Quality not checked",
    "unclear": "Not clear yet",
    "partly": "Some can move",
}
RULES: Final[dict[Verdict, str]] = {
    "stay": "Over 10% of calls break, or the judge's worse answers outnumber its better ones by over 10% of calls.",
    "differs": "Over 10% of calls break, or have other tools, arguments or JSON values. Read them, or ask a judge.",
    "move": "Under 10% of calls break, differ or are unchecked, and any judge's worse answers lead by under 10%.",
    "unjudged": "Under 10% of calls break or differ, but too many answers are unchecked. Text needs a judge.",
    "unclear": "The sample is too small to decide. Finish the run, or take a larger one: it takes 35 calls or more.",
    "partly": "Some calls can move, but others must stay or get different answers. Decide for each workload.",
}


def verdict_of(pairs: Sequence[Pair], not_made: int) -> Verdict:
    """The calls that were `not_made` are no random ones: a cap leaves out the last, or those with files."""
    if not pairs:
        return "unclear"
    # A judge that mostly contradicts itself goes by position, and its ties then show nothing.
    opinions = [pair.opinion for pair in pairs if pair.opinion and pair.opinion.result != "unusable"]
    is_erratic = 2 * sum(opinion.disagreed for opinion in opinions) > len(opinions)
    counts = Counter(
        pair.unjudged_outcome if is_erratic and pair.opinion and pair.opinion.disagreed else pair.outcome
        for pair in pairs
    )
    # Against each rule, the calls that were not made count as whatever would keep it from holding.
    total, changed = len(pairs) + not_made, counts["broke"] + counts["differs"]
    least_worse = difference_interval(counts["worse"], counts["better"] + not_made, total)[0]
    most_worse = difference_interval(counts["worse"] + not_made, counts["better"], total)[1]
    if max(interval(counts["broke"], total)[0], least_worse) > TOLERANCE:
        return "stay"
    if interval(changed, total)[0] > TOLERANCE:
        return "differs"
    if max(interval(changed + not_made, total)[1], most_worse) > TOLERANCE:
        return "unclear"
    return "unjudged" if interval(changed + not_made + counts["unchecked"], total)[1] > TOLERANCE else "move"


def overall_verdict(of_all_calls: Verdict, of_workloads: Collection[Verdict]) -> Verdict:
    """A large workload must not hide a small one that goes the other way."""
    verdicts = {of_all_calls, *of_workloads}
    return "partly" if "move" in verdicts and verdicts & {"stay", "differs"} else of_all_calls
