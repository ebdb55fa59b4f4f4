"""Times every contender on the same bodies, in turns, and prints medians and ratios."""

import gc
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field

import orjson

from tests.benchmarks.core.contenders import DONE, MODELS

KINDS = ("request", "response", "stream")
MIN_ROUNDS = 3
SHORT = {"openai-chat": "Chat", "openai-responses": "Responses", "anthropic": "Anthropic"}


@dataclass
class Sample:
    source: str
    target: str
    kind: str
    payload: bytes | list[bytes]
    best: dict[str, list[int]] = field(default_factory=dict)
    """By contender, the least nanoseconds seen: for the body, or for each chunk and then the end."""


def read_samples(logs):
    for log in logs:
        for line in log.read_bytes().splitlines():
            exchange = orjson.loads(line) if line.strip() else {}
            source = exchange.get("format")
            if source not in MODELS:
                continue
            payloads = {kind: orjson.dumps(exchange[kind]) for kind in ("request", "response") if exchange.get(kind)}
            if (exchange.get("status") or 200) >= 400:
                payloads.pop("response", None)
            if exchange.get("chunks"):
                payloads["stream"] = [
                    DONE if chunk == "[DONE]" else orjson.dumps(chunk) for chunk in exchange["chunks"]
                ]
            for target in MODELS:
                if target != source:
                    yield from (Sample(source, target, kind, payload) for kind, payload in payloads.items())


def run_once(contender, sample, clock=time.perf_counter_ns):
    prepared = getattr(contender, sample.kind)(sample.source, sample.target)
    step, end = prepared if sample.kind == "stream" else (prepared, None)
    times = []
    for data in sample.payload if end else [sample.payload]:
        start = clock()
        step(data)
        times.append(clock() - start)
    if end:
        start = clock()
        end()
        times.append(clock() - start)
    return times


def measure(samples, contenders, seconds):
    """A body's time is its least over the rounds, since other work on the machine can only add to it."""
    refusals = Counter()
    for sample in samples:
        for contender in contenders:
            if contender.takes(sample.source, sample.target, sample.kind, sample.payload):
                try:
                    sample.best[contender.name] = run_once(contender, sample)
                except contender.refusal:
                    refusals[contender.name] += 1
    gc.freeze()  # The samples are no contender's garbage.

    deadline, rounds = time.monotonic() + seconds, 0
    kinds = [[sample for sample in samples if sample.kind == kind] for kind in KINDS]
    turns = [alike[start : start + 50] for alike in kinds for start in range(0, len(alike), 50)]
    while rounds < MIN_ROUNDS or time.monotonic() < deadline:
        for turn in turns:
            for contender in contenders:
                for sample in turn:
                    if best := sample.best.get(contender.name):
                        best[:] = map(min, best, run_once(contender, sample))
        rounds += 1
    return rounds, refusals


def each_body(times):
    return times


def each_chunk(times):
    return times[:-1]


def mean_chunk(times):
    return [sum(times) / (len(times) - 1)]


MEASURES = [
    ("request", "request", each_body),
    ("response", "response", each_body),
    ("chunk", "stream", each_chunk),
    ("a stream's mean chunk", "stream", mean_chunk),
]


def print_comparison(samples, peer):
    """Only bodies that both translated are compared."""
    print(f"\n{'median µs':28}{'count':>7}{'orjson':>9}{'Milena':>9}{peer:>13}{'times faster':>14}{'times orjson':>14}")
    for title, kind, figures in MEASURES:
        shared = [sample for sample in samples if sample.kind == kind and {"Milena", peer} <= sample.best.keys()]
        routes = sorted({(sample.source, sample.target) for sample in shared})
        if shared:
            _print_row(title, shared, figures, peer)
        for route in routes:
            on_route = [sample for sample in shared if (sample.source, sample.target) == route]
            _print_row(f"  {SHORT[route[0]]} → {SHORT[route[1]]}", on_route, figures, peer)


def _print_row(title, samples, figures, peer):
    columns = [
        [time for sample in samples for time in figures(sample.best[name])] for name in ("orjson", "Milena", peer)
    ]
    limit, own, other = (statistics.median(column) / 1000 for column in columns)
    print(f"{title:28}{len(columns[0]):7}{limit:9.1f}{own:9.1f}{other:13.1f}{other / own:14.2f}{own / limit:14.1f}")
