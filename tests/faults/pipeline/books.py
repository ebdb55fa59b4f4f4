"""Holds a run's ledger against its topics and the providers' bill.

A call is *comparable* if each of its charges bought an answer. Its tokens and dollars must then equal the bill. Any
other was repeated after a crash, or ended before its provider had reported. It may show less than the bill, never more.
"""

import math
from collections import Counter, defaultdict

from milena.topics.ledger import CallRecord
from tests.support.billing_provider import PROMPT

LEDGER_VIOLATIONS = ("no record", "second record", "wrong record")


def audit(requests, ledger, calls):
    """Gives the figures, and the violations as (prompt, which of LEDGER_VIOLATIONS). `calls` are from `gather`."""
    prompts = {
        f"{each.topic}/{each.partition}/{each.offset}": PROMPT.search(each.value)[0].decode() for each in requests
    }
    records, by_prompt = [CallRecord.decode(each.value) for each in ledger], defaultdict(list)
    for record in records:
        by_prompt[prompts[record.request]].append(record)
    counts = Counter(record.request for record in records)
    violations = [(prompt, "no record") for place, prompt in prompts.items() if not counts[place]]
    violations += [(prompts[place], "second record") for place, count in counts.items() if count > 1]
    figures = Counter()
    for prompt, own in by_prompt.items():
        call, answered = calls[prompt], sum(record.outcome == "answered" for record in own)
        noted, billed = _sums([_bill_in(record) for record in own]), _sums([each.bill for each in call.charges])
        is_comparable = len(call.charges) == answered
        agrees = all(
            math.isclose(ours, theirs) or (ours < theirs and not is_comparable)
            for ours, theirs in zip(noted, billed, strict=True)
        )
        if not agrees or answered != sum(ending.text is not None for ending in call.endings):
            violations.append((prompt, "wrong record"))
        if is_comparable:
            figures.update({"dollars in the ledger": noted[-1], "dollars billed": billed[-1]})
        else:
            figures["calls not comparable"] += 1
    return {name: round(value, 6) for name, value in figures.items()}, violations


def _bill_in(record):
    tokens = (record.usage.input_tokens, record.usage.output_tokens) if record.usage else (0, 0)
    return *tokens, record.cost_dollars or 0


def _sums(bills):
    return [sum(column) for column in zip((0, 0, 0), *bills, strict=True)]
