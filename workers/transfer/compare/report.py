"""The figures of a comparison, as `--json` prints them. The terminal and the page show the same ones."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, get_args

import msgspec

from milena.ir.model import Json
from milena.workers.transfer.compare import amounts
from milena.workers.transfer.compare.calls import Call, Outcome, Pair, Sample
from milena.workers.transfer.compare.intervals import Share, share_of
from milena.workers.transfer.compare.replies import Reply
from milena.workers.transfer.compare.verdicts import overall_verdict, verdict_of
from milena.workers.transfer.compare.workloads import Workload
from milena.workers.transfer.run_output import Totals

_AGREEMENTS: Final = ("same_tools", "same_arguments", "same_without_tools", "same_structure")
_BAD_ENDINGS: Final = ("refused", "cut", "empty")


def report_of(sample: Sample, workloads: Sequence[Workload], judge: Json | None) -> Json:
    report = _figures(sample.calls, sample.targets, sample.log_totals, sample.log_totals.calls)
    report["unreadable_lines"] = [call.line for call in sample.calls if call.is_unreadable]
    report["left_out"] = sample.log_totals.left_out
    report["groups"] = [
        {"name": each.name, "tools": each.tools} | _figures(each.calls, sample.targets, each.totals, each.log_calls)
        for each in workloads
    ]
    for target, figures in report["targets"].items():
        of_workloads = {group["targets"][target]["verdict"] for group in report["groups"]}
        figures["verdict"] = overall_verdict(figures["verdict"], of_workloads)
        if sum(each.totals.calls for each in workloads) == sample.log_totals.calls:
            parts = [group["targets"][target]["projected"] for group in report["groups"]]
            figures["projected"] |= amounts.known_sums(parts)
    plain: Json = msgspec.to_builtins(report | {"judge": judge})
    return plain


def _figures(calls: Sequence[Call], targets: Sequence[str], totals: Totals, log_calls: int) -> Json:
    logged = [call.logged for call in calls if call.logged]
    projected = amounts.logged_projection(logged, totals, log_calls)
    by_target = {}
    for target in targets:
        pairs = [call.pairs[target] for call in calls if target in call.pairs]
        not_made = len(calls) - len(pairs)
        by_target[target] = _of_target(pairs) | {
            "verdict": verdict_of(pairs, not_made),
            "not_made": not_made,
            # A cap leaves out the dearest calls, so the others are no sample of the log.
            "projected": amounts.projection([] if not_made else pairs, totals, log_calls),
        }
    return {
        "calls": len(calls),
        "log_calls": log_calls,
        "targets": by_target,
        "logged": _of_answers(logged, {}) | {"projected": projected},
    }


def _of_answers(replies: Sequence[Reply], agreements: dict[str, Share]) -> Json:
    """What both sides have."""
    answered = [reply for reply in replies if reply.ending != "failed"]
    fits = {
        "valid_arguments": share_of(reply.valid_arguments for reply in answered),
        "valid_structure": share_of(reply.valid_structure for reply in answered),
    }
    endings = {"failed": share_of(reply.ending == "failed" for reply in replies)}
    endings |= {ending: share_of(reply.ending == ending for reply in answered) for ending in _BAD_ENDINGS}
    return {
        "calls": len(replies),
        "answered": len(answered),
        **{name: share.count for name, share in endings.items()},
        **{name: share.share for name, share in (agreements | fits).items()},
        **amounts.sums(replies),
        **amounts.times(replies),
        "priced": sum(reply.facts.cost_dollars is not None for reply in answered),
        "models": sorted({reply.facts.provider_model for reply in replies if reply.facts.provider_model}),
        "shares": agreements | fits | endings,
    }


def _of_target(pairs: Sequence[Pair]) -> Json:
    agreements = {name: share_of(getattr(pair, name) for pair in pairs) for name in _AGREEMENTS}
    figures = _of_answers([pair.new for pair in pairs], agreements)
    losses = [set(pair.new.losses) for pair in pairs]
    figures["shares"]["lossy"] = share_of(map(bool, losses))
    outcomes = Counter(pair.outcome for pair in pairs)
    return figures | {
        "outcomes": {outcome: outcomes[outcome] for outcome in get_args(Outcome)},
        "losses": dict(Counter(code for codes in losses for code in sorted(codes)).most_common()),
        "like_calls": amounts.like_calls(pairs),
        "judge": _of_opinions(pairs),
    }


def _of_opinions(pairs: Sequence[Pair]) -> Json | None:
    opinions = [pair.opinion for pair in pairs if pair.opinion]
    if not opinions:
        return None
    usable = [opinion for opinion in opinions if opinion.result != "unusable"]
    return {
        **{result: share_of(each.result == result for each in usable) for result in ("better", "tie", "worse")},
        "disagreed": share_of(opinion.disagreed for opinion in usable),
        "unusable": share_of(opinion.result == "unusable" for opinion in opinions),
        "not_judged": sum(pair.needs_judge for pair in pairs) - len(opinions),
    }
