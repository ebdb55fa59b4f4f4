"""One batch, from wherever it stands to its end. After any failure, a new run starts from Kafka and the store.

Each round reads the answers that have come, stores them if that is due, and sends more requests. Only a *window* of
requests is out at a time: enough to keep the providers busy for some seconds. So a later batch's requests never lie
behind many, a store that takes no results stops the spending, and no backlog has to outlast a topic's retention.

A batch that is cancelled or has expired sends no more, and cancels its job. Each call that was out still gets its own
ending, so an answer that came in time is kept.
"""

import asyncio
import hashlib
import time
from collections import deque
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from milena.ir import ErrorClass
from milena.topics import CallFailed, Client, Config
from milena.topics.answers import AnswerReader
from milena.topics.bodies import BodyMissing, as_error
from milena.topics.cancellations import CANCELLED_MESSAGE, DEADLINE_MESSAGE, Job
from milena.topics.contract import ANTHROPIC_BETA, CALLER
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.records import Partition
from milena.topics.kafka.sender import OutgoingRecord, TransactionalSender, Unsendable
from milena.topics.kafka.transactional import LATEST, Cluster, FetchCursor, read_up_to
from milena.topics.references import Owner, is_reference
from milena.topics.store import CallerStore
from milena.workers.gateway.batches.position import Position, PositionWriter, new_sender
from milena.workers.gateway.batches.requests import Request, StoredRequests
from milena.workers.gateway.batches.results import Results
from milena.workers.gateway.batches.stored import Cancellation, Ending, Outcome, Progress, StoredBatch, StoredFile
from milena.workers.gateway.presence import Presence

HEARTBEAT_SECONDS = 2.0

_WINDOW_SECONDS = 5  # A window holds at least as many requests as were answered in this time.
_LEAST_WINDOW, _MOST_WINDOW = 64, 20_000
_TRANSACTION_REQUESTS, _TRANSACTION_BYTES = 500, 1 << 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
_LOOK_SECONDS = 1.0  # for a cancellation
_CANCEL_AGAIN_SECONDS = 30  # A job's cancellation goes by the clock, and an earlier gateway's may have been ahead.
_LONGEST_SAVE_SECONDS = 60
_SILENCE_SECONDS = 3600  # for which a batch that has stopped waits for an ending, while workers run
_LOST = (
    "No answer came, or Kafka deleted it before a gateway could store it. The request may have been billed, so it was "
    "not sent again."
)


@dataclass
class Run:
    _config: Config
    _cluster: Cluster
    _presence: Presence
    _client: Client
    _store: CallerStore
    _batch: StoredBatch

    def __post_init__(self) -> None:
        self._requests, self._results = StoredRequests(self._store, self._batch.id), Results(self._store, self._batch)
        self._out: dict[bytes | None, tuple[int, str]] = {}  # The number and custom_id of each call, by its key.
        self._answered_at: deque[float] = deque(maxlen=_MOST_WINDOW)
        self._heard_at = time.monotonic()
        self._save_at = self._look_at = self._cancel_at = 0.0
        self._cancellation: Cancellation | None = None
        self._owner = Owner(self._client.route, self._batch.caller if self._client.input.of_gateway else None)
        self._references: list[bytes] = []  # to the large answers that are taken, and may not be stored yet

    async def to_its_end(self) -> None:
        """Takes the batch from whichever gateway had it."""
        async with new_sender(self._config, self._batch, self._client.input.topic) as sender:
            position = await Position.of(self._config, self._cluster, self._batch, stable=True)
            progress = await Progress.find(self._store, self._batch.id)
            if await Ending.find(self._store, self._batch.id):
                return
            # Where Kafka has forgotten the position of a batch that had begun, any request may have been sent.
            sent = position.sent if position else self._batch.total if progress else 0
            self._position = PositionWriter(sender, self._batch, sent)
            self._progress = progress or Progress(began_at=time.time())
            await self._position.commit()
            try:
                async with asyncio.TaskGroup() as tasks:
                    heartbeat = tasks.create_task(self._position.keep_alive(HEARTBEAT_SECONDS))
                    await self._resume()
                    await self._run(sender)
                    await self._end()
                    heartbeat.cancel()
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _resume(self) -> None:
        await self._results.load()
        self._position.offset = self._results.offset
        while self._requests.taken < self._position.sent:
            request = await self._requests.take()
            if request.number not in self._results.outcomes:
                self._out[self._key(request)] = request.number, request.custom_id

    async def _run(self, sender: TransactionalSender) -> None:
        while len(self._results.outcomes) < self._batch.total:
            await self._collect()
            if time.monotonic() >= self._save_at:
                await self._save()
            if why := await self._why_stopped():
                await self._stop(why)
            elif await self._send_more(sender):
                continue
            if self._out:
                quiet = time.monotonic() - self._heard_at
                await asyncio.sleep(min(max(quiet / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    async def _send_more(self, sender: TransactionalSender) -> bool:
        """Returns whether there was room and anything to send."""
        room = min(self._window() - len(self._out), self._batch.total - self._requests.taken, _TRANSACTION_REQUESTS)
        if room <= 0:
            return False
        records, size, has_refused = [], 0, False
        while room and size < _TRANSACTION_BYTES:
            request = await self._requests.take()
            room, size = room - 1, size + len(request.body)
            if request.number in self._results.outcomes:
                continue
            try:
                record = await self._record(request)
                sender.check(record)
            except Unsendable as error:
                message, has_refused = f"The request is too large: {error}.", True
                await self._results.add_error(request.number, request.custom_id, message, ErrorClass.TOO_LARGE)
            else:
                records.append(record)
                self._out[record.key] = request.number, request.custom_id
        if has_refused:  # No answer will come for those, so the position may pass them only once they are stored.
            await self._results.save()
        await self._position.commit(records, self._requests.taken)
        return True

    def _window(self) -> int:
        while self._answered_at and self._answered_at[0] < time.monotonic() - _WINDOW_SECONDS:
            self._answered_at.popleft()
        at_once = max((provider.concurrency for provider in self._config.providers.values()), default=0)
        return min(max(_LEAST_WINDOW, 2 * at_once, len(self._answered_at)), _MOST_WINDOW)

    def _key(self, request: Request) -> bytes:
        return hashlib.sha256(f"{self._batch.secret}/{request.number}".encode()).hexdigest()[:32].encode()

    async def _record(self, request: Request) -> OutgoingRecord:
        batch, order, client = self._batch, self._batch.order, self._client
        headers = {ANTHROPIC_BETA: order.betas} if order.betas else {}
        if client.input.of_gateway:
            headers[CALLER] = batch.caller
        envelope = client.envelope(
            None, None, headers, stream=False, operation=order.operation, format=order.format, job=batch.id
        )
        envelope.call.priority, envelope.call.deadline = "batch", int(1000 * batch.expires_at)
        record = client.record(self._key(request), request.body, envelope)
        envelope.call.reply_partition = batch.partition
        return await client.fitted(record._replace(headers=envelope.headers()))

    async def _collect(self) -> None:
        partition, position = Partition(self._batch.topic, self._batch.partition), self._position
        end = (await self._cluster.offsets([partition], LATEST))[partition]
        if end < position.offset:  # The topic has lost records, or has been made again.
            position.offset = self._batch.offset if self._batch.offset <= end else 0
        # A gateway that has lost the batch passes over the next one's answers, and no part may say that it has them.
        self._results.offset = min(position.offset, position.confirmed_offset)
        cursor = FetchCursor(position.offset)
        async with aclosing(read_up_to(self._cluster, partition, cursor, end)) as fetches:
            async for records in fetches:
                for each in records:
                    if each.key in self._out:
                        headers = tuple(each.headers)
                        await self._take(
                            TopicRecord(*partition, each.offset, each.timestamp, each.key, each.value, headers)
                        )
        position.offset = cursor.position

    async def _take(self, record: TopicRecord) -> None:
        if is_reference(record.value):
            self._references.append(record.value or b"")
            try:
                record = await self._client.bodies.resolved(self._owner, record)
            except BodyMissing as cause:
                record = as_error(record, cause)
        envelope, answer = AnswerReader().read(record)
        if envelope.kind == "chunk":
            return
        number, custom_id = self._out.pop(record.key)
        self._heard_at = time.monotonic()
        self._answered_at.append(self._heard_at)
        message = CallFailed(envelope, answer).message if envelope.kind == "error" else None
        has_expired = max(time.time(), record.timestamp / 1000) >= self._batch.expires_at
        if envelope.kind == "end":
            await self._results.add_error(number, custom_id, "The answer came as a stream.", ErrorClass.SERVER)
        elif message == CANCELLED_MESSAGE:
            if not has_expired:  # Unless its caller has cancelled the batch, an operator has cancelled its job.
                self._cancellation = self._cancellation or await cancel(self._store, self._batch)
            await self._results.add_not_run(number, custom_id, "canceled" if self._cancellation else "expired")
        elif message == DEADLINE_MESSAGE:
            await self._results.add_not_run(number, custom_id, "expired")
        else:
            status = envelope.status or (200 if message is None else 500)
            await self._results.add_answer(number, custom_id, answer.data, status)

    async def _save(self) -> None:
        """The older the batch, the more seldom, so that a slow one does not leave many parts."""
        await self._results.save()
        while self._references:
            await self._client.bodies.remove(self._owner, self._references.pop())
        counts = self._results.counts
        if counts != self._progress.counts or not self._save_at or self._progress.finalizing_at:
            self._progress.counts = counts
            await self._progress.save(self._store, self._batch.id)
        age = time.time() - self._progress.began_at
        self._save_at = time.monotonic() + min(max(age / 50, 1), _LONGEST_SAVE_SECONDS)

    async def _why_stopped(self) -> Outcome | None:
        if not self._cancellation and time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            self._cancellation = await Cancellation.find(self._store, self._batch.id)
        if self._cancellation:
            return "canceled"
        return "expired" if time.time() >= self._batch.expires_at else None

    async def _stop(self, why: Outcome) -> None:
        if not self._cancel_at:
            self._heard_at = time.monotonic()
            await self._position.commit()  # This shows that no other gateway has sent more.
        if time.monotonic() >= self._cancel_at:
            self._cancel_at = time.monotonic() + _CANCEL_AGAIN_SECONDS
            if self._out and self._config.providers:
                await self._client.sender.add_topics([self._config.handovers_topic])
                await self._client.sender.deliver(Job(self._batch.id).cancellation(self._config))
        while self._requests.taken < self._batch.total:
            request = await self._requests.take()
            if request.number not in self._results.outcomes:
                await self._results.add_not_run(request.number, request.custom_id, why)
        if self._presence.absent_for_new_call(None):  # Answers that are paid for may be waiting for the workers.
            self._heard_at = time.monotonic()
        while self._out and time.monotonic() - self._heard_at > _SILENCE_SECONDS:
            await self._results.add_error(*self._out.popitem()[1], _LOST, ErrorClass.SERVER)

    async def _end(self) -> None:
        batch, store = self._batch, self._store
        self._progress.finalizing_at = self._progress.finalizing_at or time.time()
        await self._save()
        output, errors = await self._results.join()
        await self._position.commit()  # A gateway that has lost the batch stops here.
        self._progress.counts, now = self._results.counts, time.time()
        for name, content in (("output", output), ("error", errors)):
            if batch.order.api == "openai-batch" and content.size:
                file = StoredFile(
                    content=content,
                    filename=f"{batch.id}_{name}.jsonl",
                    purpose="batch_output",
                    created_at=int(now),
                    expires_at=int(now + min(batch.order.output_seconds or store.seconds, store.seconds)),
                )
                await file.save(store, content.id)
        cancellation = await Cancellation.find(store, batch.id)
        cancelled_at = cancellation.at if cancellation else None
        ending = Ending(at=now, progress=self._progress, cancelled_at=cancelled_at, output=output, errors=errors)
        await ending.save(store, batch.id)


async def cancel(store: CallerStore, batch: StoredBatch) -> Cancellation:
    """The gateway that runs the batch finds this within seconds."""
    if not (cancellation := await Cancellation.find(store, batch.id)):
        cancellation = Cancellation(at=time.time())
        await store.mark(Cancellation.kind, batch.id, msgspec.json.encode(cancellation))
    return cancellation
