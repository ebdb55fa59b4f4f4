"""Hands a request to the next provider on its list.

The fallback may speak another format, so it needs the caller's own request. That is read again from the input topic,
at the place that `llm-origin` names. When a provider is down, many calls ask at once for records that lie close
together. So one task serves them all: it reads from the lowest offset that is wanted, and answers every wish that it
passes.
"""

import asyncio
import logging
from collections import defaultdict
from typing import NamedTuple, Self

from aiokafka import AIOKafkaConsumer, TopicPartition, errors

from milena.ir import Context, TranslationError
from milena.topics.config import Config
from milena.topics.contract import ContractError, Envelope, read_envelope
from milena.topics.kafka.internals.shutdown import stop_consumer
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.security import connection_options
from milena.topics.kafka.sender import OutgoingRecord, Sender, Unsendable
from milena.topics.reports import LossReport
from milena.workers.monitoring.logs import at, describe
from milena.workers.providers.dispatch import Dispatcher, Origin

_FETCH_SECONDS = 15

log = logging.getLogger(__name__)


class Handoff(NamedTuple):
    """The request for the fallback, and the report of what its translation lost."""

    provider: str
    records: list[OutgoingRecord]


class Failover:
    """Use it as an asynchronous context manager, and run `serve` in a task."""

    def __init__(self, config: Config, sender: Sender) -> None:
        self._config, self._sender = config, sender
        self._dispatcher = Dispatcher(config)
        self._wanted: defaultdict[TopicPartition, dict[int, list[asyncio.Future[TopicRecord | None]]]]
        self._wanted = defaultdict(dict)
        self._has_work = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._consumer = AIOKafkaConsumer(
            **connection_options(self._config.kafka),
            enable_auto_commit=False,
            auto_offset_reset="none",
            fetch_max_wait_ms=10,
        )
        try:
            await self._consumer.start()
        except BaseException:
            await stop_consumer(self._consumer)
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await stop_consumer(self._consumer)

    async def prepare(self, key: bytes | None, failed: Envelope) -> Handoff | None:
        """None if no fallback can take the request. Nothing is written yet."""
        origin = Origin.parse(failed.origin)
        topic = self._config.inputs.get(origin.topic) if origin else None
        if origin is None or topic is None or failed.context is None:
            return None
        original = await self._fetch(origin)
        if original is None or original.key != key:
            log.warning("no failover, because the caller's request cannot be read", extra=at(*origin))
            return None
        try:
            context = Context.decode(failed.context)
            envelope = read_envelope(original.headers, "requests", topic.defaults, self._config.providers)
            envelope.others = failed.others
            dispatch = self._dispatcher.dispatch(
                failed.fallbacks,
                context.format,
                original.value or b"",
                envelope,
                origin,
                context.branch,
                context.created,
            )
            request_topic = self._config.provider_topic(dispatch.name)
            records = [OutgoingRecord(request_topic, key, dispatch.result.data, dispatch.envelope.headers())]
            if losses := dispatch.result.losses:
                report = LossReport(
                    **origin._asdict(),
                    route=topic.route,
                    kind="request",
                    source=context.format,
                    target=dispatch.format,
                    losses=losses,
                )
                records.append(OutgoingRecord(self._config.losses_topic, key, report.encode(), []))
            for record in records:
                self._sender.check(record)
        except (TranslationError, ContractError, Unsendable) as error:
            log.info("no fallback can take the request", extra=at(*origin, reason=describe(error)))
            return None
        return Handoff(dispatch.name, records)

    async def serve(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while self._wanted:
                partition = next(iter(self._wanted))
                await self._read(partition, self._wanted.pop(partition))

    async def _fetch(self, origin: Origin) -> TopicRecord | None:
        future: asyncio.Future[TopicRecord | None] = asyncio.get_running_loop().create_future()
        self._wanted[TopicPartition(origin.topic, origin.partition)].setdefault(origin.offset, []).append(future)
        self._has_work.set()
        return await future

    async def _read(
        self, partition: TopicPartition, wanted: dict[int, list[asyncio.Future[TopicRecord | None]]]
    ) -> None:
        if partition not in self._consumer.assignment():
            self._consumer.assign([*self._consumer.assignment(), partition])
        self._consumer.pause(*(self._consumer.assignment() - {partition}))
        self._consumer.resume(partition)
        while wanted:
            first = min(wanted)
            found: dict[int, TopicRecord | None] = {first: None}
            self._consumer.seek(partition, first)
            try:
                records = await self._consumer.getmany(partition, timeout_ms=1000 * _FETCH_SECONDS)
                found |= {record.offset: record for record in records.get(partition, ())}
            except errors.KafkaError as error:  # Most likely, retention has deleted it.
                log.warning(
                    "cannot read a request",
                    extra=at(partition.topic, partition.partition, first, reason=describe(error)),
                )
            for offset in wanted.keys() & found.keys():
                for future in wanted.pop(offset):
                    if not future.done():
                        future.set_result(found[offset])
        self._consumer.pause(partition)
