"""Helpers for tests on the real broker. They use confluent-kafka, a client that shares no code with Milena."""

import contextlib
import json
import time
import urllib.request
import uuid
from dataclasses import dataclass

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition

from milena.topics.broker import free_port
from tests.support.forked import run_command, start_service

PATIENCE = 120
LARGEST_MESSAGE = 70 * 1024 * 1024


@dataclass
class Record:
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: dict[str, str]
    timestamp: int = 0

    @property
    def json(self):
        return json.loads(self.value)


def milena(*arguments, check=True, **options):
    """Runs the command to its end, and gives the CompletedProcess with its output as text."""
    run = run_command(arguments, 5 * PATIENCE, **options)
    assert "Traceback" not in run.stderr, run.stderr
    assert not check or run.returncode == 0, run.stdout + run.stderr
    return run


def wait_for(condition, what="the condition", timeout=PATIENCE, pause=0.1):
    """Polls until `condition()` is truthy, and gives its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what} after {timeout} s"
        time.sleep(pause)
    return value


def produce(servers, records, partition=-1, **settings):
    """Sends (topic, key, value, headers) tuples. A value that is a dict or a list goes as JSON. -1 is any partition."""
    failures = []
    # A new partition may refuse a first batch and take the second. The first is then lost as a supposed duplicate.
    in_order = {"enable.idempotence": True, "max.in.flight.requests.per.connection": 1}
    producer = Producer({"bootstrap.servers": servers, "message.max.bytes": LARGEST_MESSAGE, **in_order, **settings})
    for topic, key, value, headers in records:
        data = json.dumps(value).encode() if isinstance(value, dict | list) else value
        while len(producer) > 50_000:
            producer.poll(0.05)
        producer.produce(
            topic, data, key, partition, headers=headers, on_delivery=lambda error, _: error and failures.append(error)
        )
    assert producer.flush(PATIENCE) == 0
    assert not failures, failures[0]


def consume(servers, *topics, count=None, until=None, timeout=PATIENCE, **settings):
    """Committed records from the topics' start: `count` of them, or `until(records)` holds, or else all there are."""
    consumer = Consumer(
        {
            "bootstrap.servers": servers,
            "group.id": f"test-{uuid.uuid4()}",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 50,
            **settings,
        }
    )
    with contextlib.closing(consumer):
        unread = {(topic, number) for topic in topics for number in _partitions(consumer, topic)}
        consumer.assign([TopicPartition(*partition, OFFSET_BEGINNING) for partition in unread])
        records = []
        deadline = time.monotonic() + timeout
        while not (until(records) if until else len(records) >= count if count else not unread):
            assert time.monotonic() < deadline, f"only {len(records)} records in {topics} after {timeout} s"
            for message in consumer.consume(5000, 0.1):
                if not message.error():
                    records.append(_record(message))
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unread.discard((message.topic(), message.partition()))
                elif message.error().fatal():
                    raise KafkaException(message.error())
        return records


def _partitions(consumer, topic):
    return wait_for(lambda: consumer.list_topics(topic, timeout=PATIENCE).topics[topic].partitions, f"topic {topic}")


def _record(message):
    headers = {name: (value or b"").decode(errors="replace") for name, value in message.headers() or ()}
    place = message.topic(), message.partition(), message.offset()
    return Record(*place, message.key(), message.value(), headers, message.timestamp()[1])


@contextlib.contextmanager
def running_worker(log, *arguments, **options):
    """A `milena worker` process that is ready for records. Its output goes to the file `log`."""
    port = free_port()
    process = start_service(["worker", "--metrics-port", port, *arguments], log, **options)

    def ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/readyz", timeout=5).status == 200

    try:
        wait_for(ready, f"the worker that logs to {log}")
        yield process
    finally:
        process.kill()
        process.wait()
