"""What a caller makes of the worker's output."""

import json
from collections import defaultdict

from tests.workers.translator.traffic import DONE


def by_key(records):
    grouped = defaultdict(list)
    for record in records:
        grouped[record.key and record.key.decode()].append(record)
    return grouped


def answers_in(records):
    """One key's output, split after each `end`."""
    answers = [[]]
    for record in records:
        answers[-1].append(record)
        if record.headers["llm-kind"] == "end":
            answers.append([])
    return answers if answers[-1] else answers[:-1]


def outcome_of(records):
    """Checks that these are one whole output stream: chunks numbered from 0, then one `end`."""
    assert [record.headers["llm-seq"] for record in records] == [str(seq) for seq in range(len(records))]
    assert [record.headers["llm-kind"] for record in records] == ["chunk"] * (len(records) - 1) + ["end"]
    assert not records[-1].value
    assert len({record.partition for record in records}) == 1
    return records[-1].headers["llm-outcome"]


def chat_events(records):
    return [json.loads(record.value) for record in records if record.value and record.value != DONE]


def chat_text(records):
    choices = (choice for event in chat_events(records) for choice in event.get("choices", ()))
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def chat_failure(records):
    """The outcome and message of a Chat stream that ends in an error, and has no normal finish."""
    events = chat_events(records)
    assert not any(choice.get("finish_reason") for event in events for choice in event.get("choices", ()))
    return outcome_of(records), events[-1]["error"]["message"]


def heard(records):
    """The outcome and text of each answer in one key's Chat output."""
    return [(outcome_of(answer), chat_text(answer)) for answer in answers_in(records)]
