"""An executor as a user would write one from the contract of release 0.1, with confluent-kafka and nothing of Milena's.

Such programs must keep working, so it does not learn of later headers.
"""

import argparse
import json
import os
import signal
import sys
import threading
import time
import urllib.error
import urllib.request
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from http.client import HTTPException
from queue import SimpleQueue
from typing import Any
from urllib.parse import quote

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer

# For each format: the path, the path for a stream, and the header that carries the key.
APIS = {
    "openai-chat": ("/v1/chat/completions", None, "Authorization"),
    "openai-responses": ("/v1/responses", None, "Authorization"),
    "anthropic": ("/v1/messages", None, "x-api-key"),
    "gemini": (
        "/v1beta/models/{model}:generateContent",
        "/v1beta/models/{model}:streamGenerateContent?alt=sse",
        "x-goog-api-key",
    ),
}
MAX_BODY_BYTES = 31 * 1024 * 1024  # With its headers, a record stays within Milena's default limit.

Reply = tuple[bytes, dict[str, str]]  # A record's value, and the headers that differ from record to record.


def call_provider(options: argparse.Namespace, body: bytes, headers: dict[str, bytes]) -> Any:
    path, stream_path, key_header = APIS[options.format]
    if stream_path and headers.get("llm-stream") == b"true":
        path = stream_path
    url = options.base_url.rstrip("/") + path.format(model=quote(headers.get("llm-model") or b"", safe=""))
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    if options.format == "anthropic":
        request.add_header("anthropic-version", "2023-06-01")
    if key := os.environ.get("PROVIDER_API_KEY", "").strip():
        request.add_unredirected_header(key_header, f"Bearer {key}" if key_header == "Authorization" else key)
    try:
        return urllib.request.urlopen(request, timeout=options.timeout)
    except urllib.error.HTTPError as response:
        return response


def server_sent_data(lines: Iterable[bytes]) -> Iterator[bytes]:
    """The data of each whole event. One that the connection cut short is dropped."""
    data = []
    for line in lines:
        if line.startswith(b"data:"):
            data.append(line[5:].strip())
        elif data and not line.strip():
            yield b"\n".join(data)
            data = []


def fitting(body: bytes) -> bytes:
    """A record that Kafka refused would stop the executor, and its call would be paid for again at each restart."""
    if len(body) > MAX_BODY_BYTES:
        raise OverflowError
    return body


def replies(options: argparse.Namespace, body: bytes, headers: dict[str, bytes]) -> Iterator[Reply]:
    """One response, one error, or numbered chunks and an `end`. Whatever goes wrong, the caller hears of it."""
    chunks = 0
    try:
        with call_provider(options, body, headers) as response:
            failed = response.status >= 400
            if failed or response.headers.get_content_type() != "text/event-stream":
                facts = {"llm-status": str(response.status), "llm-retry-after": response.headers["Retry-After"] or ""}
                yield fitting(response.read()), {"llm-kind": "error" if failed else "response", **facts}
                return
            for data in server_sent_data(response):
                yield fitting(data), {"llm-kind": "chunk", "llm-seq": str(chunks)}
                chunks += 1
    except (OSError, HTTPException, OverflowError) as error:
        if not chunks:
            message = f"The provider gave no usable answer ({type(error).__name__})."
            yield json.dumps({"error": {"message": message}}).encode(), {"llm-kind": "error", "llm-status": "502"}
            return
        yield b"", {"llm-kind": "end", "llm-seq": str(chunks), "llm-outcome": "cut"}
        return
    yield b"", {"llm-kind": "end", "llm-seq": str(chunks)}  # Milena judges whether the stream was whole.


def execute(options: argparse.Namespace, producer: Producer, request: Message) -> None:
    """Answers one request, and returns once Kafka holds every record of the answer."""
    headers: dict[str, Any] = dict(request.headers() or [])
    kept = ("llm-context", "llm-format", "llm-model")
    copied = {name: value for name, value in headers.items() if name in kept or not name.startswith("llm-")}
    # After a crash the request is read again. The clock gives that second call a higher attempt than the first.
    copied["llm-attempt"] = str(time.time_ns() // 1000)

    receipts: SimpleQueue[KafkaError | None] = SimpleQueue()
    sent = 0
    for value, own in replies(options, request.value() or b"", headers):
        sent += 1
        producer.produce(
            options.responses_topic,
            value,
            request.key(),
            headers=copied | {name: text for name, text in own.items() if text},
            on_delivery=lambda error, _: receipts.put(error),
        )
    for _ in range(sent):
        if error := receipts.get():
            raise KafkaException(error)


def serve(options: argparse.Namespace, stopping: threading.Event) -> None:
    kafka = {"bootstrap.servers": options.bootstrap_servers, **dict(pair.split("=", 1) for pair in options.settings)}
    producer = Producer({"enable.idempotence": True, "linger.ms": 0, "message.max.bytes": 2 * MAX_BODY_BYTES, **kafka})
    group = {"group.id": f"{options.requests_topic}.executor", "auto.offset.reset": "earliest"}
    consumer = Consumer({**group, "isolation.level": "read_committed", "enable.auto.offset.store": False, **kafka})
    consumer.subscribe([options.requests_topic])

    calls: deque[tuple[Message, Future[None]]] = deque()
    with ThreadPoolExecutor(options.concurrency) as pool:
        try:
            while calls or not stopping.is_set():
                producer.poll(0)
                # An offset is stored only once its call and all before it are answered, so a crash loses no request.
                while calls and calls[0][1].done():
                    request, call = calls.popleft()
                    call.result()
                    store_offset(consumer, request)
                busy = stopping.is_set() or sum(not call.done() for _, call in calls) >= options.concurrency
                (consumer.pause if busy else consumer.resume)(consumer.assignment())
                if (message := consumer.poll(0.05)) is None:
                    continue
                if error := message.error():
                    if error.fatal():
                        raise KafkaException(error)
                    print(error.str(), file=sys.stderr)  # librdkafka recovers by itself.
                    continue
                calls.append((message, pool.submit(execute, options, producer, message)))
        finally:
            while not all(call.done() for _, call in calls):
                producer.poll(0.05)
            consumer.close()


def store_offset(consumer: Consumer, request: Message) -> None:
    if any(owned.partition == request.partition() for owned in consumer.assignment()):  # Else its new owner redoes it.
        consumer.store_offsets(request)


def main() -> None:
    parser = argparse.ArgumentParser(description="Calls a provider for each translated request on a Kafka topic.")
    parser.add_argument("--format", required=True, choices=APIS, help="the format that the provider speaks")
    parser.add_argument("--base-url", required=True, help="the provider's address, without /v1")
    parser.add_argument("--bootstrap-servers", default="localhost:9092")
    parser.add_argument("--prefix", default="milena")
    parser.add_argument("--requests-topic", help="default: PREFIX.FORMAT.requests")
    parser.add_argument("--responses-topic", help="default: PREFIX.responses")
    parser.add_argument("--concurrency", type=int, default=16, help="calls at a time")
    parser.add_argument("--timeout", type=float, default=240, help="seconds of silence from the provider")
    parser.add_argument("-X", dest="settings", action="append", default=[], metavar="NAME=VALUE", help="for librdkafka")
    options = parser.parse_args()
    options.requests_topic = options.requests_topic or f"{options.prefix}.{options.format}.requests"
    options.responses_topic = options.responses_topic or f"{options.prefix}.responses"

    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    serve(options, stopping)


if __name__ == "__main__":
    main()
