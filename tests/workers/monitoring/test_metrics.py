import asyncio
import logging
import random
import time

import pytest
from prometheus_client import Histogram

from milena.ir import LOSS_CODES, Translator
from milena.topics.contract import RecordLocation
from milena.topics.ledger import CallRecord
from milena.workers.monitoring.metrics import DURATION_BOUNDS, MAX_MODELS, Metrics, PartitionStatus, WorkerStatus
from milena.workers.monitoring.step_metrics import StepMetrics, StepStatus
from milena.workers.monitoring.transaction_stats import TransactionStats
from tests.deploy.support import samples, summed

TRANSLATOR = Translator("openai-chat", "anthropic", allow_loss="all")
LOSSES = TRANSLATOR.request({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "novelty": 1}).losses
USAGE = TRANSLATOR.response(
    {
        "id": "c1",
        "model": "m",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}},
    }
).usage


@pytest.fixture
def metrics():
    return Metrics(["default"], ["invalid-json"])


def test_known_series_start_at_zero_and_are_few(metrics):
    scrape = asyncio.run(metrics.render())
    assert summed(scrape, "milena_records_total", route="default", kind="request", outcome="rejected") == 0
    assert summed(scrape, "milena_dead_letters_total", reason="invalid-json") == 0
    assert summed(scrape, "milena_translate_duration_seconds_count", kind="chunk") == 0
    assert {s.labels["code"] for s in samples(scrape) if s.name == "milena_losses_total"} == set(LOSS_CODES)
    assert len(samples(scrape)) < 1000


def test_a_transaction_counts_when_it_commits(metrics):
    stats = TransactionStats()
    counts = stats.of_records("default", "openai-chat", "anthropic", "request")
    counts.clean, counts.lossy = 3, 1
    stats.losses("default", "openai-chat", "anthropic", LOSSES, RecordLocation("milena.requests", 0, 7))
    stats.tokens("default", "gpt-5", USAGE)
    stats.signatures("default", {"restored": 2})
    metrics.aborted()
    assert summed(asyncio.run(metrics.render()), "milena_records_total") == 0

    metrics.committed(stats, 0.004)
    scrape = asyncio.run(metrics.render())
    assert summed(scrape, "milena_records_total", kind="request", outcome="clean") == 3
    assert summed(scrape, "milena_translations_total", source="openai-chat", target="anthropic", unit="body") == 4
    assert summed(scrape, "milena_losses_total") == len(LOSSES) > 0
    assert summed(scrape, "milena_signatures_total", outcome="restored") == 2
    tokens = [summed(scrape, "milena_tokens_total", model="gpt-5", type=t) for t in ("input", "output", "cache_read")]
    assert tokens == [9, 2, 4]
    assert summed(scrape, "milena_transactions_total") == 2


def test_a_step_counts_when_it_commits_and_has_gauges_only_while_it_is_served():
    status = WorkerStatus(steps={"sort": StepStatus(in_hand=2, waiting=5, oldest=time.time() - 600)})
    metrics = Metrics(["default"], [], status=lambda: status, steps=StepMetrics(["sort", "moved"], ["answer-cut"]))
    stats = TransactionStats()
    counts = stats.of_step("sort")
    counts.enriched, counts.passed, counts.repairs, counts.timestamps = 3, 1, 2, [1000, -1]
    stats.step_failed("sort", "answer-cut")
    for caller, cost in ("sort", 0.25), ("sort", 0.5), ("sort", None), ("default", 8.0):
        stats.calls.append(
            CallRecord(call_id="c", caller=caller, route=caller, outcome="answered", received_at="", cost_dollars=cost)
        )
    assert summed(asyncio.run(metrics.render()), "milena_step_failures_total", step="sort", reason="answer-cut") == 0

    metrics.committed(stats, 0.004)
    scrape = asyncio.run(metrics.render())
    outcomes = [summed(scrape, "milena_step_events_total", outcome=each) for each in ("enriched", "passed", "failed")]
    assert outcomes == [3, 1, 1]
    expected = {"failures_total": 1, "repairs_total": 2, "cost_dollars_total": 0.75, "unpriced_calls_total": 1}
    expected |= {"delay_seconds_count": 1, "events_in_hand": 2, "events_waiting": 5}
    assert {name: summed(scrape, f"milena_step_{name}") for name in expected} == expected
    [age] = [sample for sample in samples(scrape) if sample.name == "milena_step_oldest_event_age_seconds"]
    assert age.labels == {"step": "sort"} and age.value >= 600


def test_bulk_buckets_equal_those_of_prometheus_client(metrics):
    rng = random.Random(6)
    reference = Histogram("reference", "", buckets=DURATION_BOUNDS, registry=None)
    for _ in range(3):
        stats = TransactionStats()
        durations = [*DURATION_BOUNDS, *(10 ** rng.uniform(-7, 1) for _ in range(200))]
        stats.of_records("default", "gemini", "anthropic", "chunk").durations += durations
        metrics.committed(stats, 0.001)
        for duration in durations:
            reference.observe(duration)
    scrape = asyncio.run(metrics.render())
    for sample in reference.collect()[0].samples[:-1]:  # the last is `_created`
        name = sample.name.replace("reference", "milena_translate_duration_seconds")
        assert summed(scrape, name, **sample.labels) == pytest.approx(sample.value)


def test_age_survives_a_fast_clock_and_a_missing_timestamp(metrics):
    stats, now = TransactionStats(), int(time.time() * 1000)
    stats.of_records("default", "gemini", "anthropic", "chunk").timestamps += [now + 10**7, -1, now - 400_000]
    metrics.committed(stats, 0.001)
    scrape = asyncio.run(metrics.render())
    counts = [summed(scrape, "milena_record_age_seconds_bucket", le=le) for le in ("0.001", "300.0", "3600.0", "+Inf")]
    assert counts == [1, 1, 2, 2]


def test_traffic_cannot_add_series_without_bound(metrics, run):
    def flood(numbers):
        stats = TransactionStats()
        for number in numbers:
            junk = f"a prompt {number}\n"
            counts = stats.of_records("default", junk, junk, junk)
            counts.rejected += 1
            counts.sizes.append(1)
            stats.losses("default", junk, junk, LOSSES, RecordLocation("milena.requests", 0, number))
            stats.dead_letter("default", junk)
            stats.stream_ended("default", junk)
            stats.tokens("default", junk, USAGE)
            stats.tokens("default", f"model-{number}", USAGE)
            metrics.produce_error(junk)
        metrics.committed(stats, 0.001)
        return asyncio.run(metrics.render())

    first, second = flood(range(100)), flood(range(100, 1000))
    assert len(samples(second)) == len(samples(first))
    assert b"a prompt" not in second
    assert len({s.labels["model"] for s in samples(second) if s.name == "milena_tokens_total"}) == MAX_MODELS + 1
    assert summed(second, "milena_records_total", kind="other") == 1000
    assert summed(second, "milena_tokens_total", type="output") == 2 * 2000
    run("promtool", "check", "metrics", input=second.decode())


def test_a_revoked_partition_leaves_no_series(metrics):
    metrics.status = lambda: WorkerStatus(partitions={("milena.requests", 2): PartitionStatus(5, 1.0)})
    assert summed(asyncio.run(metrics.render()), "milena_consumer_lag_records", partition="2") == 5
    metrics.status = WorkerStatus
    assert b'partition="2"' not in asyncio.run(metrics.render())


def test_each_loss_code_is_logged_once_with_a_record(metrics, caplog):
    caplog.set_level(logging.INFO, "milena")
    for offset in (7, 8):
        stats = TransactionStats()
        stats.losses("default", "openai-chat", "anthropic", LOSSES, RecordLocation("milena.requests", 1, offset))
        metrics.committed(stats, 0.001)
    lines = [(line.code, line.topic, line.partition, line.offset) for line in caplog.records]
    assert sorted(lines) == sorted({(loss.code, "milena.requests", 1, 7) for loss in LOSSES})
