"""The worker beside its peers: on a backlog, on live traffic and idle."""

import contextlib
import re
import statistics
import time

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from tests.benchmarks.files import exchange
from tests.benchmarks.worker.harness import PARTITIONS, cpu_seconds, streams, warm_up
from tests.workers.translator.traffic import encode, interleave

LIVE_RATE = 2000
JAVA_WARM_UP_ROUNDS = 4
_STAMP = b"@" * 19  # as long as a time in nanoseconds


def backlog(place, rounds):
    """Chunks for each second of the contestant's own CPU time."""

    def chunks(name, round_number):
        count = 30 if name == "idiomatic_agent" else 3000
        return list(interleave(streams(count, 100, f"round{round_number}"), width=200))

    _compare(place, rounds, ("worker", "kafka_streams", "copy_loop", "idiomatic_agent"), "responses", chunks)


def requests(place, rounds):
    """The same for Chat requests of 2 to 6 kB, with tools and calls, which the worker translates to Anthropic."""
    headers = {"llm-format": "openai-chat", "llm-to": "anthropic"}
    records = [(f"{number:032x}", encode(exchange(number)["request"]), headers) for number in range(30_000)]
    _compare(place, rounds, ("worker", "kafka_streams"), "requests", lambda name, round_number: records)


def _compare(place, rounds, names, side, make_records):
    """The contestants take turns, so that a change in the machine's speed falls on them all.

    Java is slow until it has compiled itself, so it first gets some rounds that do not count. Its rate varies widely
    even then, so this takes three times the usual rounds.
    """
    rounds *= 3
    prefixes, rates = {name: place.new_topics() for name in names}, {name: [] for name in names}
    with contextlib.ExitStack() as running:
        processes = {name: running.enter_context(place.contestant(name, prefixes[name])) for name in names}
        for round_number, name in enumerate(["kafka_streams"] * JAVA_WARM_UP_ROUNDS + [*names] * rounds):
            records = make_records(name, round_number)
            rates[name].append(len(records) / place.drain(prefixes[name], processes[name], records, side))
    for name in names:
        counted = rates[name][-rounds:]
        ratios = [ours / theirs for ours, theirs in zip(rates["worker"], counted, strict=True)]
        rate = f"{statistics.median(counted):>9,.0f} records per CPU second"
        spread = f"{min(counted):,.0f} to {max(counted):,.0f}"
        print(f"  {name:<16} {rate}  ({spread}); the worker does {statistics.median(ratios):.2f} times")


def live(place, rounds):
    """From `produce` to a read_committed consumer."""
    results = {"worker": [], "copy_loop": []}
    for _ in range(rounds):
        for name, found in results.items():
            prefix = place.new_topics()
            with place.contestant(name, prefix) as process:
                warm_up(place, prefix)
                _paced(place, prefix, "warm", seconds=4)
                before, started = cpu_seconds(process), time.monotonic()
                cuts = statistics.quantiles(_paced(place, prefix, "timed", seconds=15), n=100)
                found.append((cuts[49], cuts[98], (cpu_seconds(process) - before) / (time.monotonic() - started)))
    median = {
        name: [statistics.median(column) for column in zip(*found, strict=True)] for name, found in results.items()
    }
    for name, (p50, p99, share) in median.items():
        print(f"  {name:<16} p50 {p50:5.1f} ms   p99 {p99:5.1f} ms   {share:.0%} of a core")
    p50, p99, _ = (ours / limit for ours, limit in zip(median["worker"], median["copy_loop"], strict=True))
    print(f"  the worker's p50 is {p50:.2f} times the copy loop's, and its p99 {p99:.2f} times")


def idle(place, rounds):
    prefix = place.new_topics()
    with place.worker(prefix) as worker:
        warm_up(place, prefix)
        before, seconds = cpu_seconds(worker.process), 5 * rounds
        time.sleep(seconds)
        print(f"  {(cpu_seconds(worker.process) - before) / seconds:.1%} of a core")


def _paced(place, prefix, name, seconds):
    """Sends LIVE_RATE records a second, each text delta holding its time of sending. Gives delays in milliseconds."""
    count = LIVE_RATE * seconds // 100
    records = list(interleave(streams(count, 100, name, _STAMP.decode()), width=100))
    stamped = sum(_STAMP in value for _, value, _ in records)
    connection = {"bootstrap.servers": place.servers, "socket.nagle.disable": True}
    producer = Producer(connection | {"enable.idempotence": True, "linger.ms": 1, "partitioner": "murmur2_random"})
    reading = {"group.id": "latency", "enable.auto.commit": False, "isolation.level": "read_committed"}
    with contextlib.closing(Consumer(connection | reading)) as consumer:
        output = f"{prefix}.openai-chat.responses"
        consumer.assign([TopicPartition(output, number, OFFSET_BEGINNING) for number in range(PARTITIONS)])
        producer.list_topics(f"{prefix}.responses")
        while consumer.consume(10_000, 1):
            pass
        delays, sent, started = [], 0, time.monotonic()
        while len(delays) < stamped:
            assert time.monotonic() - started < seconds + 60, "the contestant has fallen behind"
            due = min(int((time.monotonic() - started) * LIVE_RATE), len(records))
            for key, value, headers in records[sent:due]:
                now = b"%019d" % time.monotonic_ns()
                producer.produce(f"{prefix}.responses", value.replace(_STAMP, now), key, headers=headers)
            sent = due
            producer.poll(0)
            for message in consumer.consume(10_000, 0.001):
                if stamp := re.search(rb"\d{19}", message.value() or b""):
                    delays.append((time.monotonic_ns() - int(stamp[0])) / 1e6)
        producer.flush()
    return delays
