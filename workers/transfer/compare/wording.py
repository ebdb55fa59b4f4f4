"""The report in words, for the terminal and the page alike."""

from collections.abc import Callable, Iterator
from math import floor, log10
from typing import Final, NamedTuple

from milena.ir.model import Json
from milena.workers.files.wording import counted

UNKNOWN: Final = "unknown"
MOST_WORKLOADS: Final = 50
OUTCOMES: Final = {
    "same": "the same",
    "better": "judged better",
    "tie": "judged a tie",
    "unchecked": "unchecked",
    "differs": "different",
    "worse": "judged worse",
    "broke": "broken",
}
AGREEMENTS: Final = {
    "same_tools": "Same tools",
    "same_arguments": "Same tools and arguments",
    "same_without_tools": "No tool where the log had none",
    "same_structure": "Same structured answer",
    "valid_arguments": "Arguments fit their schema",
    "valid_structure": "Structured answer fits",
}
_FAULTS: Final = {
    "failed": "Failed",
    "refused": "Refused",
    "cut": "Cut",
    "empty": "Empty",
    "lossy": "Request had losses",
}
_OPINIONS: Final = {
    "better": "New answer is better",
    "tie": "Tie",
    "worse": "New answer is worse",
    "disagreed": "Ties as the orders disagreed",
    "unusable": "Unusable verdicts",
}


class Cell(NamedTuple):
    value: str = ""
    detail: str = ""


class Section(NamedTuple):
    """Each row has a cell for the log, and then one for each target."""

    title: str
    rows: dict[str, list[Cell]]


def shortened(text: str, length: int) -> str:
    """The end of a conversation matters most."""
    if len(text) <= length:
        return text
    opening = length // 3
    return f"{text[:opening]}\n[… the middle is left out …]\n{text[opening - length :]}"


def shortened_list(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def target_name(target: str) -> str:
    return target or "[models]"


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    rounded = round(100 * share)
    return "<1%" if rounded == 0 and share > 0 else ">99%" if rounded == 100 and share < 1 else f"{rounded}%"


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    return f"${amount:,.{max(2, 1 - floor(log10(amount))) if amount > 0 else 0}f}"


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    for unit, size, above in (("h", 3_600_000, 2), ("min", 60_000, 2), ("s", 1000, 1)):
        if ms >= above * size:
            return f"{ms / size:,.1f} {unit}"
    return f"{ms:.0f} ms"


def _number(count: float | None) -> str:
    return UNKNOWN if count is None else f"{count:,}"


def share_cell(share: Json | None) -> Cell:
    if not share or not share["of"]:
        return Cell()
    ends = f"{percent(share['low'])} to {percent(share['high'])}"
    return Cell(percent(share["share"]), f"{share['count']:,} of {share['of']:,}; {ends}")


def outcomes_in_words(figures: Json) -> str:
    counts = [f"{count:,} {words}" for name, words in OUTCOMES.items() if (count := figures["outcomes"][name])]
    counts += [f"{figures['not_made']:,} not made"] if figures["not_made"] else []
    return ", ".join(counts)


def workloads_in_words(report: Json, target: str) -> str:
    """How many workloads can move to it, and how much of the log they are."""
    groups = report["groups"]
    movable = [group for group in groups if group["targets"][target]["verdict"] == "move"]
    if not movable or len(groups) == 1:
        return ""
    part = sum(group["log_calls"] for group in movable) / sum(group["log_calls"] for group in groups)
    return f"{len(movable):,} of {len(groups):,} workloads can move, with {percent(part)} of the log's calls."


def cost_change(figures: Json) -> str:
    ratio = figures["like_calls"]["cost_ratio"]
    if ratio is None:
        return UNKNOWN
    if ratio == 1:
        return "the same"
    return f"{ratio:,.1f} times" if ratio >= 2 else f"{percent(abs(1 - ratio))} {'less' if ratio < 1 else 'more'}"


def scope(report: Json) -> str:
    calls = counted(report["calls"], "call")
    of_log = f"A sample of {calls} from {report['log_calls']:,}" if report["calls"] < report["log_calls"] else calls
    return f"{of_log}, in {counted(len(report['groups']), 'workload')}."


def remarks(report: Json) -> Iterator[str]:
    """What the reader must know before trusting the figures."""
    targets, judge = report["targets"], report["judge"]
    if not report["logged"]["answered"]:
        yield "The log holds no answers, so this shows only what breaks and what it costs."
    elif not judge and any(each["outcomes"]["unchecked"] for each in targets.values()):
        yield "The quality of text answers has not been checked. Read them, or add --judge."
    if left_out := report["left_out"]:
        yield f"The run could not use {counted(left_out, 'record')} of the log, which no figure here includes."
    if lines := report["unreadable_lines"]:
        yield f"Answers are not checked where the request cannot be read: line {shortened_list(list(map(str, lines)))}."
    for target, figures in targets.items():
        if figures["not_made"]:
            yield (
                f"{target_name(target)} has not been asked {counted(figures['not_made'], 'call')}, so its cost for the "
                "whole log is unknown. Run again, with a higher --max-dollars or none."
            )
    for name, figures in {"the log": report["logged"], **targets}.items():
        if unpriced := figures["answered"] - figures["priced"]:
            yield f"The cost of {counted(unpriced, 'answer')} from {target_name(name)} is unknown."
    if len(report["groups"]) > MOST_WORKLOADS:
        yield f"The {MOST_WORKLOADS} largest workloads are listed. --json has them all."
    if judge:
        up_to = "" if judge["is_cost_exact"] else "up to "
        yield (
            f"Judged answers, and the verdicts that rest on them, are the opinion of a model, {judge['target']}. "
            f"Its {counted(judge['calls'], 'call')} cost {up_to}{dollars(judge['cost_dollars'])}, "
            f"of which {up_to}{dollars(judge['new_cost_dollars'])} was spent now."
        )
        for target, figures in targets.items():
            if figures["judge"] and (disagreed := figures["judge"]["disagreed"]["count"]):
                answers = f"{counted(disagreed, 'answer')} from {target_name(target)}"
                yield f"The judge changed its mind with the order on {answers}. Those count as ties."
        if judge["capped"]:
            yield f"The judge stopped at its cap of {dollars(judge['max_dollars'])}. Compare again to go on."
        if judge["failed"]:
            yield f"{counted(judge['failed'], 'call')} to the judge failed: {judge['error'][:300]}"


def sections(report: Json) -> list[Section]:
    targets = list(report["targets"].values())
    sides = [report["logged"], *targets]

    def shares(labels: dict[str, str], member: str) -> dict[str, list[Cell]]:
        return {
            label: [share_cell((side.get(member) or {}).get(name)) for side in sides] for name, label in labels.items()
        }

    def amounts(name: str, written: Callable[[float | None], str], holders: list[Json]) -> list[Cell]:
        return [Cell(written(holder[name])) for holder in holders]

    def totals(holders: list[Json]) -> dict[str, list[Cell]]:
        return {
            "Cost": amounts("cost_dollars", dollars, holders),
            "Input tokens": amounts("input_tokens", _number, holders),
            "Output tokens": amounts("output_tokens", _number, holders),
            "Time, added up": amounts("total_ms", duration, holders),
        }

    losses = {
        f"Loss: {code}": [Cell(), *(Cell(counted(each["losses"].get(code, 0), "call")) for each in targets)]
        for figures in targets
        for code in figures["losses"]
    }
    like = [Cell(cost_change(each), f"on {counted(each['like_calls']['calls'], 'like call')}") for each in targets]
    of_sample = {
        "Calls": [Cell(_number(side["calls"])) for side in sides],
        **totals(sides),
        "Median time": amounts("median_ms", duration, sides),
        "95th percentile": amounts("p95_ms", duration, sides),
        "Cost against the log": [Cell(), *like],
    }
    every = {
        "Agreement": shares(AGREEMENTS, "shares"),
        "Faults": shares(_FAULTS, "shares") | losses,
        "A model's opinion": shares(_OPINIONS, "judge"),
        "The sample": of_sample,
        f"Projected to {counted(report['log_calls'], 'call')}": totals([side["projected"] for side in sides]),
    }
    filled = {
        title: {label: cells for label, cells in rows.items() if any(cell.value for cell in cells)}
        for title, rows in every.items()
    }
    return [Section(title, rows) for title, rows in filled.items() if rows]
