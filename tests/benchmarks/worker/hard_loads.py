"""Loads that are hard on a worker in other ways than by their rate."""

import statistics
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from confluent_kafka import Producer

from tests.benchmarks.worker.harness import PARTITIONS, cpu_seconds, memory_mb, streams
from tests.faults.test_overload import set_producer_quota, union_request
from tests.support.kafka import PATIENCE, produce, wait_for
from tests.workers.translator.site import OUT, Site
from tests.workers.translator.traffic import chat_request, encode, interleave

CHUNK_RATES = (100, 1000)


def _topics_of_width(place, count):
    """Only the topics that the traffic touches are widened, since the broker takes long to make partitions."""
    site = Site(place.servers, place.new_topics(), place.folder)
    for name in ("changelog", "requests", "responses", "openai-chat.responses") if count > PARTITIONS else ():
        site.widen(name, count)
    return site.prefix


def _send_paced(place, prefix, records, rate):
    producer = Producer(
        {"bootstrap.servers": place.servers, "enable.idempotence": True, "linger.ms": 1, "log_level": 0}
    )
    started = time.monotonic()
    for sent, (key, value, headers) in enumerate(records):
        time.sleep(max(started + sent / rate - time.monotonic(), 0))
        producer.produce(f"{prefix}.responses", value, key, headers=headers)
    assert producer.flush(PATIENCE) == 0


def _await_records(worker, count):
    while worker.metric("milena_records_total") < count:
        time.sleep(0.5)  # A scrape costs the worker CPU too.


def partitions(place, rounds):
    """The same light traffic, spread over few partitions and over many."""
    for rate in CHUNK_RATES:
        seconds = {4: [], 64: []}
        for _ in range(rounds):
            for count, found in seconds.items():
                prefix, records = _topics_of_width(place, count), list(interleave(streams(rate, 4), width=100))
                with place.worker(prefix) as worker:
                    worker.await_ready()
                    before = cpu_seconds(worker.process)
                    _send_paced(place, prefix, records, rate)
                    _await_records(worker, len(records))
                    found.append(cpu_seconds(worker.process) - before)
        few, many = map(statistics.median, seconds.values())
        print(
            f"  {rate:>5,} chunks a second: {few:.2f} CPU s on 4 partitions, {many:.2f} on 64: {many / few:.1f} times"
        )


def compressed_backlog(place, rounds):
    """Requests that share a 16 kB prompt, in zstd batches on 12 partitions."""
    prefix, count, prompt = _topics_of_width(place, 12), 150_000, "A shared prompt. " * 1000
    records = ((f"{prefix}.requests", f"k{n}", encode(chat_request(f"{prompt}{n}")), OUT) for n in range(count))
    produce(place.servers, records, **{"compression.type": "zstd", "linger.ms": 200, "log_level": 0})
    toml = place.folder / "zstd.toml"
    toml.write_text("kafka.compression.type = 'zstd'")  # only to spare the disk
    with place.worker(prefix, "-c", toml) as worker:
        _await_records(worker, count)
        peak = memory_mb(worker.process, "VmHWM")
    print(
        f"  {count * len(prompt) / 1e9:.1f} GB, packed into {place.log_bytes(f'{prefix}.requests') / 1e6:.0f} MB",
        end="",
    )
    print(f": peak memory {peak:.0f} MB")


def heavy_records(place, rounds):
    """How long chunks wait in other partitions, while a heavy request is translated and while none is."""
    turns = [{"role": role, "content": "Go on."} for _ in range(390_000) for role in ("user", "assistant")]
    requests = {"nothing": None, "a union": union_request("Hello"), "a history": encode(chat_request(messages=turns))}
    for name, request in requests.items():
        prefix, records = place.new_topics(), list(interleave(streams(40, 100), width=20))
        with place.worker(prefix) as worker:
            worker.await_ready()
            sending = threading.Thread(target=_send_paced, args=(place, prefix, records, 300))
            sending.start()
            if request:
                produce(place.servers, [(f"{prefix}.requests", "heavy", request, OUT)], log_level=0)
            sending.join()
            _await_records(worker, len(records) + bool(request))
            buckets = [
                one for one in worker.samples("milena_record_age_seconds_bucket") if one.labels["kind"] == "chunk"
            ]
            slowest = min(float(one.labels["le"]) for one in buckets if one.value == buckets[-1].value)
            seconds = worker.metric("milena_translate_duration_seconds_sum", kind="request")
            helpers = [
                int(pid)
                for tasks in Path(f"/proc/{worker.process.pid}/task").glob("*/children")
                for pid in tasks.read_text().split()
            ]
            peak = max((memory_mb(SimpleNamespace(pid=pid), "VmHWM") for pid in helpers), default=0)
        print(f"  {name:<10} {len(request or b'') / 1e6:4.1f} MB in {seconds:4.1f} s and {peak:4.0f} MB", end="")
        print(f": no chunk waited more than {slowest:g} s")


def quota(place, rounds):
    """A backlog of 8 MB under a producer quota of 100 kB/s, at default settings."""
    site = Site(place.servers, place.new_topics(), place.folder)
    site.send("requests", [(f"k{n}", chat_request("x" * 20_000), OUT) for n in range(400)], log_level=0)
    set_producer_quota(site, site.prefix, 100_000)
    with site.worker(toml=f"kafka.client.id = '{site.prefix}'") as worker:
        started = time.monotonic()
        wait_for(lambda: worker.metric("milena_records_total") == 400, "the backlog to drain", 5 * PATIENCE)
        seconds, aborted = time.monotonic() - started, worker.metric("milena_transactions_total", outcome="aborted")
    print(f"  {seconds / 80:.2f} times the 80 s that the quota needs, with {aborted:g} transactions aborted")
