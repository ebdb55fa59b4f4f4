"""Takes the requests in a run's journal through the pipeline, and puts their answers into it.

Only so many calls are in the pipeline at a time. They are batch calls, with no deadline: a run that is asked to stop
waits for them. One that is killed leaves them to finish, and the next run collects their answers.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from milena.ir import ErrorClass, error_result
from milena.topics.answers import AnswerReader
from milena.topics.bodies import BodyMissing, as_error
from milena.topics.config import Config
from milena.topics.connection import Connection, new_key
from milena.topics.contract import CALL_ID, REPEATS, call_id, last_header
from milena.topics.exceptions import SetupError, Unreachable
from milena.topics.kafka.reader import TopicReader, TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Unsendable
from milena.topics.ledger import CallRecord
from milena.topics.references import is_reference
from milena.topics.reports import ReportError
from milena.topics.store import StoreError
from milena.workers.transfer.run_accounts import add_account, json_of
from milena.workers.transfer.run_journal import RunAnswer, RunJournal, RunLine
from milena.workers.transfer.run_output import Answer
from milena.workers.transfer.run_patience import Patience

_SENT_AT_ONCE = 100
_STORE_SECONDS = 60  # For which a run waits for a store that is away.


class PipelineRun:
    def __init__(
        self, config: Config, route: str, journal: RunJournal, headers: Mapping[str, bytes], resend: bool
    ) -> None:
        """With `resend`, the calls of earlier runs that still have no answer are made again."""
        self._config, self._route, self._journal, self._headers, self._resend = config, route, journal, headers, resend
        self._pending: set[bytes] = set()
        self._has_seen_error = False
        self.is_stopping = False

    async def run(self, at_once: int, patience: Patience, on_answers: Callable[[int], None]) -> bool:
        """False if it gave up waiting."""
        answered = self._journal.count("answered")
        await self.catch_up()
        on_answers(self._journal.count("answered") - answered)
        has_all = await self._ask(at_once, patience, on_answers)
        await self.read_ledger()
        return has_all

    async def catch_up(self) -> None:
        """Saves the answers to earlier runs' calls, and cancels those that are no longer wanted. It makes no call."""
        journal = self._journal
        async with self._connect() as connection:
            with suppress(SetupError):  # A caller need not have the permission to read it.
                async with self._ledger() as ledger:
                    journal.note_offsets(ledger.starts)
            journal.note_partition(connection.partition)
            journal.note_offsets(connection.reader.starts)
            repeats = await self._find_out_what_was_sent(connection.input.topic)
            self._pending = journal.pending_keys()
            async for records in connection.reader.snapshot():
                await self._take(connection, records)
            for key, failed_call in repeats:
                if journal.last_error(key) == failed_call:  # Or else that repeat has failed too.
                    journal.note_repeat(key)
            self._pending, self._has_seen_error = journal.pending_keys(), False
            await self._cancel_unwanted(connection)
        journal.commit()

    async def _ask(self, at_once: int, patience: Patience, on_answers: Callable[[int], None]) -> bool:
        journal = self._journal
        async with self._connect() as connection:
            unsent, batches = journal.unsent(), connection.reader.follow()
            patience.note_answer()
            while await self._send(connection, unsent, at_once, on_answers) or self._pending:
                if answers := await self._take(connection, await anext(batches)):
                    patience.note_answer()
                    on_answers(answers)
                elif not await patience.goes_on(len(self._pending)):
                    return False
        return True

    async def collect(self) -> None:
        """Saves the answers that are there, and sends nothing."""
        async with self._connect() as connection:
            async for records in connection.reader.snapshot():
                await self._take(connection, records)
        await self.read_ledger()

    async def read_ledger(self) -> None:
        """Gives the answers their costs and times. A worker commits an answer and its record in the ledger together."""
        journal = self._journal
        if not journal.awaits_ledger():
            return
        try:
            async with self._ledger() as ledger:
                async for records in ledger.snapshot():
                    for record in records:
                        self._account_for(record)
                    if not journal.has_calls_out():  # Or else their records might be passed over for good.
                        journal.note_offsets({(each.topic, each.partition): each.offset + 1 for each in records})
        except Unreachable:
            return  # The next run looks again.
        except SetupError:
            pass  # Their costs stay unknown.
        journal.give_up_on_ledger()
        journal.commit()

    def _account_for(self, record: TopicRecord) -> None:
        if record.key and (saved := self._journal.awaiting_account(record.key)):
            with suppress(ReportError):
                answer = saved.as_answer()
                add_account(answer, CallRecord.decode(record.value or b""))
                self._journal.note_account(record.key, RunAnswer.of(answer))

    def _ledger(self) -> TopicReader:
        return TopicReader(self._config, [self._config.ledger_topic], start=self._journal.offsets())

    def _connect(self) -> Connection:
        journal = self._journal
        return Connection(
            self._config, journal.formats(), route=self._route, partition=journal.partition(), start=journal.offsets()
        )

    async def _cancel_unwanted(self, connection: Connection) -> None:
        """Earlier calls that this run replaces may be waiting out an outage, and would be paid for beside its own."""
        if self._resend:
            self._pending = set()
        for key in set(self._journal.unanswered_keys()) - self._pending if self._config.providers else ():
            named = [(CALL_ID, call_id(self._route, key).encode())]
            await connection.sender.send(OutgoingRecord(self._config.cancellations_topic, key, b"", named))
        await connection.sender.flush()
        if self._resend:
            self._journal.forget_unanswered("sent")

    async def _find_out_what_was_sent(self, topic: str) -> list[tuple[bytes, bytes]]:
        """Gives the repeats of failed calls that others have sent: each key, and the id of the call that it repeats."""
        journal, repeats = self._journal, []
        doubtful, failed = journal.doubtful_keys(), journal.failed_keys()
        async with TopicReader(
            self._config, [topic], start=journal.offsets() if doubtful or failed else "end"
        ) as reader:
            async for records in reader.snapshot():
                journal.note_sent(record.key for record in records if record.key and record.key in doubtful)
                for record in records:
                    if record.key and record.key in failed and (named := last_header(record.headers, REPEATS)):
                        repeats.append((record.key, named))
        journal.forget_unanswered("sending")
        journal.note_offsets(reader.starts)
        return repeats

    async def _send(
        self,
        connection: Connection,
        unsent: Iterator[tuple[RunLine, str]],
        at_once: int,
        on_answers: Callable[[int], None],
    ) -> bool:
        """Fill the pipeline. False once there is nothing left to send."""
        journal, sender = self._journal, connection.sender
        while (room := min(at_once - len(self._pending), _SENT_AT_ONCE)) > 0:
            calls = [] if self.is_stopping else list(islice(unsent, room))
            if not calls:
                return False
            records = [(record, line) for line, target in calls if (record := self._record(connection, line, target))]
            on_answers(len(calls) - len(records))
            journal.commit()
            keys = []
            fitted, refusal = await _fitted(connection, [record for record, _ in records])
            for (record, line), fault in zip(records, await sender.send_each(fitted), strict=False):
                if fault:
                    self._reject(record.key or b"", line, fault)
                else:
                    keys.append(record.key or b"")
            on_answers(len(fitted) - len(keys))
            self._pending.update(keys)
            journal.note_sent(keys)
            if not self._has_seen_error:  # From then on, the next run must look for repeats.
                journal.note_offsets({partition: offset + 1 for partition, offset in sender.last_offsets.items()})
            journal.commit()
            if refusal:
                raise SetupError(f"A large request needs the store. {refusal} Run again to go on.")
        return True

    def _record(self, connection: Connection, line: RunLine, target: str) -> OutgoingRecord | None:
        key, headers = new_key(), self._headers
        if failed := self._journal.failed_key(line, target):
            failed_call = self._journal.last_error(failed) or call_id(connection.input.id_scope, failed).encode()
            headers = {**headers, REPEATS: failed_call}
        request = connection.envelope(
            target, line.model, headers, stream=False, operation=line.operation, format=line.format
        )
        request.execute = True
        self._journal.note_sending(line, target, key)
        try:
            return connection.record(key, line.body, request)
        except Unsendable as cause:
            self._reject(key, line, cause)
            return None

    def _reject(self, key: bytes, line: RunLine, cause: Unsendable) -> None:
        error = error_result(line.format, f"Milena rejected the request: {cause}", ErrorClass.TOO_LARGE)
        answer = Answer(status=error.status, response=json_of(error.data), rejected="too-large", cost_dollars=0.0)
        self._journal.note_answer(key, RunAnswer.of(answer))

    async def _take(self, connection: Connection, records: list[TopicRecord]) -> int:
        """As `_save`. A large answer is removed from the store once the journal has it."""
        answers, start, owner = 0, 0, connection.owner_of(())
        for index, record in enumerate(records):
            if is_reference(record.value) and self._journal.awaits(record.key or b""):
                try:
                    whole = await connection.bodies.resolved(owner, record, _STORE_SECONDS)
                except BodyMissing as cause:
                    whole = as_error(record, cause)
                except StoreError as cause:
                    raise SetupError(f"A large answer is in the store. {cause} Run again to go on.") from None
                answers, start = answers + self._save([*records[start:index], whole]), index + 1
                await connection.bodies.try_to_remove(owner, record.value or b"")
        return answers + self._save(records[start:])

    def _save(self, records: list[TopicRecord]) -> int:
        """Returns how many of the pending calls these answer. An earlier run's answer is kept too: it is paid for."""
        waiting, reader = len(self._pending), AnswerReader()
        for record in records:
            envelope, answer = reader.read(record)
            if record.key and envelope.kind in ("response", "error"):
                status = envelope.status or (500 if envelope.kind == "error" else 200)
                saved = Answer(
                    status=status,
                    response=json_of(answer.data),
                    provider=answer.provider,
                    provider_model=answer.model,
                    loss_codes=sorted({*answer.request_losses, *answer.losses}),
                    request_losses=list(answer.request_losses),
                    rejected=envelope.rejected,
                )
                self._journal.note_answer(record.key, RunAnswer.of(saved), (answer.call_id or "").encode() or None)
                if status >= 400 and envelope.call.id:
                    self._journal.note_error(record.key, envelope.call.id.encode())
                    self._has_seen_error |= record.key in self._pending
                self._pending.discard(record.key)
        self._journal.note_offsets({(record.topic, record.partition): record.offset + 1 for record in records})
        self._journal.commit()
        return waiting - len(self._pending)


async def _fitted(
    connection: Connection, records: list[OutgoingRecord]
) -> tuple[list[OutgoingRecord], StoreError | None]:
    """Those before the first that the store refuses. They must be sent, or their bodies would keep the store full."""
    fitted = []
    for record in records:
        try:
            fitted.append(await connection.fitted(record, _STORE_SECONDS))
        except StoreError as refusal:
            return fitted, refusal
    return fitted, None
