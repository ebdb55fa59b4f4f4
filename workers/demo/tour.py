"""The demo's scenes. All that they show has been through Kafka and a worker."""

import asyncio
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from milena.topics.admin import create_topics
from milena.topics.broker import KAFKA_VERSION, LocalKafka
from milena.topics.config import Config
from milena.topics.config_file import load_config
from milena.topics.contract import read_envelope
from milena.topics.errors import SetupError
from milena.topics.plan import planned_topics
from milena.topics.reader import Reader, Record
from milena.topics.sender import Outgoing, Sender
from milena.workers.demo.screen import Screen
from milena.workers.demo.stage import fetch, running_worker, write_config
from milena.workers.demo.traffic import ANTHROPIC, CHAT, Traffic

_PATIENCE_SECONDS = 120
_METRICS = ("milena_records_total", "milena_losses_total", "milena_streams_total", "milena_dead_letters_total")


def run_demo() -> None:
    screen = Screen()
    # The demo has a cluster of its own, so settings meant for another must not reach it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MILENA_")}
    with tempfile.TemporaryDirectory(prefix="milena-demo-") as scratch:
        screen.say(f"Starting Apache Kafka {KAFKA_VERSION} and one worker.")
        with LocalKafka(Path(scratch, "kafka")) as kafka:
            config_file = write_config(Path(scratch), kafka.bootstrap_servers)
            config = load_config(config_file, environment=environment)
            created = asyncio.run(create_topics(config, partitions=2))
            with running_worker(config_file, environment) as port:
                screen.say(
                    f"Kafka is on {kafka.bootstrap_servers} with {len(created)} topics, and the worker is ready."
                )
                asyncio.run(_play(config, screen))
                _show_metrics(screen, port)
    screen.say("\nThe worker and Kafka have stopped, and their files are gone.")
    screen.say("Next: `milena translate --help` for files, or docs/kafka.md to run these parts yourself.")


async def send_traffic(config: Config, pause: float | None, sent: Callable[[int], None]) -> None:
    """Sends the samples to a cluster that is running already: once, or again after each `pause`."""
    async with Sender(config, Traffic(config).topics) as sender:
        while True:
            records = Traffic(config, f"-{time.time_ns()}").everything()
            for record in records:
                await sender.send(record)
            await sender.flush()
            sent(len(records))
            if pause is None:
                return
            await asyncio.sleep(pause)


async def _play(config: Config, screen: Screen) -> None:
    traffic = Traffic(config)
    outputs = [topic.name for topic in planned_topics(config) if topic.role not in ("input", "changelog")]
    async with Sender(config, traffic.topics) as sender, Reader(config, outputs) as reader:
        tour = _Tour(config, screen, traffic, sender, reader)
        for scene in (tour.tool_call, tour.streams, tour.cut_stream, tour.losses, tour.bad_record):
            await scene()


class _Tour:
    def __init__(self, config: Config, screen: Screen, traffic: Traffic, sender: Sender, reader: Reader) -> None:
        self._config = config
        self._screen = screen
        self._traffic = traffic
        self._sender = sender
        self._batches = reader.follow()
        self._seen: list[Record] = []

    async def tool_call(self) -> None:
        self._screen.scene(
            "A tool-calling request",
            "A Chat Completions caller is served by Claude. Anthropic allows no dot in a tool's name, so it changes.",
        )
        request = self._traffic.tool_request()
        [translated] = await self._translate([request], f"milena.{ANTHROPIC}.requests")
        self._screen.scene(
            "The way back",
            "The demo plays the provider, and copies the request's llm-context header onto the answer. The caller gets "
            "its own format and its own tool name, with the cached tokens counted as OpenAI counts them.",
        )
        context = read_envelope(translated.headers).context
        answer = self._traffic.tool_answer(msgspec.json.decode(translated.value or b""), context)
        await self._translate([answer], f"milena.{CHAT}.responses")

    async def streams(self) -> None:
        self._screen.scene(
            "Interleaved streams",
            "Two streams are sent chunk about, in opposite directions. Each comes out whole, numbered and in order. "
            "(The members that every Chat chunk repeats are not shown.)",
        )
        records = self._traffic.interleaved_streams()
        await self._send(records)
        for key in dict.fromkeys(record.key for record in records):
            stream = [record for record in records if record.key == key]
            target = read_envelope(stream[0].headers).to[0]
            self._screen.side_by_side(stream, await self._receive(f"milena.{target}.responses", key))

    async def cut_stream(self) -> None:
        self._screen.scene(
            "A cut stream", "The provider's connection drops in mid-sentence. The caller gets an error, not a finish."
        )
        await self._translate(self._traffic.cut_stream(), f"milena.{CHAT}.responses")

    async def losses(self) -> None:
        self._screen.scene("A lossy request", "Whatever does not arrive is named, at its path in the source.")
        request = self._traffic.lossy_request()
        await self._translate([request], f"milena.{ANTHROPIC}.requests")
        self._screen.losses(*await self._receive(self._config.losses_topic, request.key))

        self._screen.scene(
            "A loss that changes the meaning",
            "Claude takes no audio. By default such a request is rejected, and the caller is told in its own format.",
        )
        request = self._traffic.audio_request()
        await self._translate([request], f"milena.{CHAT}.responses")
        self._screen.losses(*await self._receive(self._config.losses_topic, request.key))

    async def bad_record(self) -> None:
        self._screen.scene("A bad record", "It blocks nothing. It is kept as a dead letter, and its caller is told.")
        record = self._traffic.bad_record()
        await self._translate([record], f"milena.{CHAT}.responses")
        self._screen.dead_letter(*await self._receive(self._config.dead_letters_topic, record.key))

    async def _translate(self, records: Sequence[Outgoing], topic: str) -> list[Record]:
        await self._send(records)
        received = await self._receive(topic, records[0].key)
        self._screen.side_by_side(records, received)
        return received

    async def _send(self, records: Sequence[Outgoing]) -> None:
        for record in records:
            await self._sender.send(record)
        await self._sender.flush()

    async def _receive(self, topic: str, key: bytes | None) -> list[Record]:
        """One whole record, or a stream up to its end."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            found = [record for record in self._seen if (record.topic, record.key) == (topic, key)]
            if found and read_envelope(found[-1].headers).kind != "chunk":
                return found
            self._seen += await anext(self._batches)
        raise SetupError(f"The worker wrote nothing to {topic} within {_PATIENCE_SECONDS} s.")


def _show_metrics(screen: Screen, port: int) -> None:
    screen.scene("Metrics", f"Some of what Prometheus would scrape from http://127.0.0.1:{port}/metrics:")
    # The worker counts a transaction only once it has committed, which a reader may learn of first.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not any("invalid-json" in line for line in _counted(port)) and time.monotonic() < deadline:
        time.sleep(0.1)
    for line in _counted(port):
        screen.say(f"  {line}")


def _counted(port: int) -> list[str]:
    lines = (fetch(port, "/metrics") or "").splitlines()
    return [line for line in lines if line.startswith(_METRICS) and not line.endswith(" 0.0")]
