"""Writes a caller's requests to its route, and reads their answers.

A `Connection` takes one partition of the responses topics as its own, and names that in each request, so the workers
write its answers there. A body that is too large for its topic goes through the store, if there is one (bodies.py).
"""

import asyncio
import random
import uuid
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

from milena import ir
from milena.topics.bodies import StoredBodies, request_body
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE, InputTopic, as_names
from milena.topics.contract import (
    CALLER,
    JOB,
    MAX_JOB_BYTES,
    Envelope,
    Header,
    Priority,
    call_id,
    encode_value,
    last_header,
    read_envelope,
)
from milena.topics.exceptions import SetupError
from milena.topics.kafka.describe import require_existing
from milena.topics.kafka.reader import TopicReader
from milena.topics.kafka.sender import OutgoingRecord, Sender
from milena.topics.references import LEAST_BYTES, TAKES_REFERENCES, TAKES_REFERENCES_AT_ONCE, Owner

RequestBody = bytes | str | Mapping[str, Any]


class Connection:
    """Writes requests to one route, and reads their answers. Use it as an asynchronous context manager.

    It reads one partition of the responses topic of each of `formats`, by default a random one. It starts at their
    ends, or else at the offsets in `start`, which lets a caller collect the answers that came while it was away.
    """

    def __init__(
        self,
        config: Config,
        formats: str | Sequence[str],
        *,
        route: str = DEFAULT_ROUTE,
        partition: int | None = None,
        start: Mapping[tuple[str, int], int] | None = None,
    ) -> None:
        self.route, self.partition = route, partition
        self._config, self._start = config, start
        self._formats = [formats] if isinstance(formats, str) else formats
        self.input, self._replies = self._topics()
        self.sender = Sender(config, [self.input.topic, *([config.cancellations_topic] if config.providers else [])])
        self.bodies = StoredBodies(config)
        self._chores: set[asyncio.Task[None]] = set()  # cancellations, and removals from the store
        self._resources = AsyncExitStack()

    def _topics(self) -> tuple[InputTopic, list[str]]:
        """The one that it writes to, and those that it reads."""
        config, inputs = self._config, as_names(self._config.route(self.route).requests)
        if not inputs:
            raise SetupError(f"The route {self.route} has no input topic for requests.")
        return config.inputs[inputs[0]], [config.output_topic(self.route, name, "responses") for name in self._formats]

    async def __aenter__(self) -> Self:
        if self.partition is None:
            topics = await require_existing(self._config.kafka, self._replies, "Read")
            self.partition = random.randrange(min(topic.partitions for topic in topics.values()))
        self.reader = TopicReader(
            self._config,
            self._replies,
            partition=self.partition,
            start=self._start or "end",
            is_patient=self._start is None,
        )
        async with AsyncExitStack() as resources:
            await resources.enter_async_context(self.reader)
            await resources.enter_async_context(self.sender)
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        if self._chores:
            for task in (await asyncio.wait(self._chores, timeout=2))[1]:
                task.cancel()
        await self._resources.__aexit__(*exception)

    def envelope(
        self,
        to: str | Sequence[str] | None,
        model: str | None,
        headers: Mapping[str, str | bytes] | None,
        *,
        stream: bool | None,
        operation: ir.Operation = "chat",
        format: str | None = None,
        priority: Priority | None = None,
        job: str | None = None,
    ) -> Envelope:
        """A request's headers, checked. `format` is by default the first."""
        targets = as_names(to) if isinstance(to, str) else tuple(to or ())
        written = Envelope(
            "request", format or self._formats[0], targets, model=model, stream=stream, operation=operation
        )
        written.call.priority = priority
        written.others = [(name, encode_value(value)) for name, value in (headers or {}).items()]
        if job:
            if len(job.encode()) > MAX_JOB_BYTES:
                raise ValueError(f"a job's name must be at most {MAX_JOB_BYTES} bytes long")
            written.others.append((JOB, job.encode()))
        envelope = read_envelope(written.headers(), "requests", self.input.defaults, self._config.providers)
        if not (envelope.to or self.input.to or self._config.models):
            raise ValueError("a call needs exactly one target: pass `to`")
        return envelope

    def record(self, key: bytes, body: RequestBody, request: Envelope) -> OutgoingRecord:
        """The request of a call whose key is from `new_key`. Send what `fitted` makes of it. Raises Unsendable."""
        if self._config.store and TAKES_REFERENCES_AT_ONCE not in request.others:
            request.others = [*request.others, TAKES_REFERENCES]
        request.call.id, request.call.reply_partition = call_id(self.input.id_scope, key), self.partition
        record = OutgoingRecord(self.input.topic, key, encode_value(body), request.headers())
        self.bodies.check(self.sender, record)
        return record

    async def fitted(self, record: OutgoingRecord, patience: float = 0) -> OutgoingRecord:
        """With a reference as its value, if the topic would refuse it. Raises StoreError after `patience` seconds."""
        if len(record.value) < LEAST_BYTES or not self.bodies.check(self.sender, record):
            return record
        body = request_body(self.owner_of(record.headers), record.key or b"", record.value)
        try:
            await self.bodies.put(body, patience)
        except BaseException:
            self._remove_soon(body.owner, body.reference)  # The store may take it all the same.
            raise
        return record._replace(value=body.reference)

    def _remove_soon(self, owner: Owner, reference: bytes) -> None:
        self._start_chore(self.bodies.try_to_remove(owner, reference))

    def _start_chore(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    def owner_of(self, request_headers: Sequence[Header]) -> Owner:
        """Whose the bodies of that request's call are."""
        named = last_header(request_headers, CALLER) if self.input.of_gateway else None
        return Owner(self.route, named.decode(errors="replace") if named else None)


def new_key() -> bytes:
    return uuid.uuid4().hex.encode()
