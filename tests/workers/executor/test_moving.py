"""A call that moves from one executor to the next, on a virtual clock, with Kafka and the provider in memory."""

import asyncio
import gc
import json
import weakref
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
from aiokafka import TopicPartition

from milena.ir import Context
from milena.topics import load_config
from milena.topics.attempts import Account
from milena.topics.contract import CallFacts, Envelope, write_context
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.sender import Unsendable
from milena.workers.executor.answer import Gatherer
from milena.workers.executor.call import ProviderCall, ProviderServices
from milena.workers.executor.lanes import lane_of
from milena.workers.executor.notices import Notices, handover_record
from milena.workers.executor.partition import OwnedPartition
from milena.workers.executor.progress import PartitionProgress, Stage, Started
from milena.workers.executor.quotas import Quotas
from milena.workers.executor.saving import ProgressSaver
from milena.workers.executor.throttle import Throttle
from tests.support.pipeline import provider_table
from tests.support.virtual_time import run_in_virtual_time
from tests.topics.samples import chat_request, chat_response

NAME = TopicPartition("milena.p.requests", 0)
USAGE = {"usage": {"prompt_tokens": 900, "completion_tokens": 100, "total_tokens": 1000}}
GOOD = (200, chat_response({"content": "Hi"}) | USAGE)
BILLED = (200, [{"object": "chat.completion.chunk", "choices": []} | USAGE, {"error": {"type": "server_error"}}])
REFUSED = (503, {"error": {"message": "Later."}})


class Fleet:
    """It stands in for Kafka and for the provider, and `take_over` starts the next executor."""

    def __init__(self, config, *answers, stream=False, headers=()):
        self.config, self.notices, self.quotas = config, Notices(config), Quotas(config)
        self.quotas.is_counting, self.quotas._log._write = True, lambda key, entry: None
        self.answers, self.endings, self.progress = list(answers), [], PartitionProgress(0, False, 1, 1)
        self.credentials, self.liveness = SimpleNamespace(secrets=()), SimpleNamespace(waiting_calls=0)
        call = CallFacts("id", "default", provider="p")
        request = Envelope("request", "openai-chat", model="m", stream=stream, call=call, others=list(headers))
        request.context = write_context(Context("openai-chat"), call)
        body = json.dumps(chat_request("word " * 600, max_tokens=100)).encode()
        self.record = TopicRecord(*NAME, 0, 1, b"key", body, tuple(request.headers()))

    @asynccontextmanager
    async def post(self, *request):
        await asyncio.sleep(1)
        status, body = self.answers.pop(0)

        async def events():
            yield [json.dumps(event).encode() for event in body]

        answer = SimpleNamespace(status=status, request_id=None, retry_after=10, should_retry=None)
        answer.is_stream, answer.events = isinstance(body, list), events
        answer.read = AsyncMock(return_value=json.dumps(body).encode())
        yield answer

    def check(self, record):
        if sum(len(value) for _, value in record.headers) > 10_000:
            raise Unsendable("too large")

    async def enqueue(self, record):
        if record.topic == self.config.handovers_topic:
            self.notices.note(TopicRecord(record.topic, 0, 0, 1, record.key, record.value, ()))
        elif account := dict(record.headers).get("llm-account"):
            self.endings.append(Account.decode(account))
        return asyncio.create_task(asyncio.sleep(0))

    enqueue_checked = enqueue

    async def take_over(self, slots=1):
        loop, provider, last = asyncio.get_running_loop(), self.config.providers["p"], self.progress
        throttle = self.throttle = Throttle("p", provider)
        throttle.set_share(1, slots)
        shared = (self, Gatherer(0), self.notices, None, self.quotas, MagicMock())
        services, owned = ProviderServices("p", self.config, provider, self, throttle, *shared), {}
        self.saver = ProgressSaver(services, AsyncMock(), owned, loop)
        self.progress = replace(last.for_next_owner(last.epoch + 1), unfinished={0: last.unfinished.get(0)})
        partition = self.partition = owned[NAME] = OwnedPartition(NAME, self.progress, self.saver.wake)
        call = ProviderCall(services, partition, self.record)
        self.call, self.saving = weakref.ref(call), loop.create_task(self.saver.run())
        self.task = partition.tasks[0] = loop.create_task(call.run())
        self.task.add_done_callback(lambda task: partition.tasks.clear())
        await asyncio.sleep(0)
        partition.review_claims(self.notices, 0)

    async def stop(self):
        self.saving.cancel()
        self.partition.hand_over(9000)
        await self.saver.hand_over([self.partition])
        await asyncio.wait([self.task])
        await self.partition.saved(self.partition.version)  # The next owner waits for that report.

    def report_late(self, progress):
        record = handover_record(self.config, NAME, replace(progress, handed_over=True))
        self.notices.note(TopicRecord(record.topic, 0, 0, 1, record.key, record.value, ()))

    async def go_on(self, seconds):
        self.throttle.set_share(1, 1)
        for _ in range(seconds):
            await asyncio.sleep(1)
            self.partition.review_claims(self.notices, 0)
        await asyncio.sleep(0)

    def crash(self):
        self.saving.cancel()
        self.task.cancel()


@pytest.fixture
def config(tmp_path):
    tables = provider_table("p", "http://127.0.0.1:1", more="attempts = 3\nprices.m = { input = 100, output = 100 }")
    (tmp_path / "m.toml").write_text(tables + "[callers.default]\ndollars_per_day = 1")
    return load_config(tmp_path / "m.toml")


@pytest.mark.parametrize(
    ("first", "seconds", "is_crash"), [(REFUSED, 0.5, False), (REFUSED, 1.1, False), (BILLED, 1.1, True)]
)
def test_a_call_keeps_its_attempts_from_one_executor_to_the_next(config, first, seconds, is_crash):
    async def main():
        fleet = Fleet(config, first, first, GOOD)
        for _ in range(2):
            await fleet.take_over()
            await asyncio.sleep(seconds)
            fleet.crash() if is_crash else await fleet.stop()
        await fleet.take_over()
        await fleet.task
        await asyncio.sleep(1)
        return fleet

    fleet = run_in_virtual_time(main())
    (account,) = fleet.endings
    expected = (200, 0.1) if first is BILLED else (503, None)
    assert [(each.status, each.cost_dollars) for each in account.attempts] == [expected, expected, (200, 0.1)]
    assert not fleet.notices._attempts


def test_a_billed_attempt_after_a_refused_one_is_handed_over_with_it(config):
    async def main():
        fleet = Fleet(config, (503, {}), BILLED, GOOD)
        await fleet.take_over()
        while len(fleet.answers) > 1:
            await asyncio.sleep(0.1)
        await fleet.stop()
        await fleet.take_over()
        await fleet.task
        return [each.status for each in fleet.endings[0].attempts]

    assert run_in_virtual_time(main()) == [503, 200, 200]


def test_a_call_that_keeps_moving_is_billed_no_more_often_than_its_attempts_allow(config):
    async def main():
        fleet = Fleet(config, *[BILLED] * 8)
        while fleet.answers and not fleet.endings:
            await fleet.take_over()
            await asyncio.sleep(0.5)
            await fleet.stop()
        return 8 - len(fleet.answers)

    assert run_in_virtual_time(main()) == 3


@pytest.mark.parametrize(
    ("stage", "stream", "dollars"),
    [(Stage.CALLING, False, 0.1), (Stage.ANSWERING, True, 0.1), (Stage.ANSWERING, False, 0)],
)
def test_an_attempt_that_a_crash_cut_off_counts_against_the_budget(config, stage, stream, dollars):
    async def main():
        fleet = Fleet(config, stream=stream)
        fleet.progress.unfinished[0] = Started(0, stage)
        await fleet.take_over()
        await asyncio.sleep(0.5)
        return fleet.quotas.status()["default"].spent["day"]

    assert run_in_virtual_time(main()) == pytest.approx(dollars, rel=0.2)


@pytest.mark.parametrize("owners_between", [0, 2])
@pytest.mark.parametrize("saved_mark", [Started(1), None], ids=["its start was saved", "it was not"])
@pytest.mark.parametrize(("last_report", "bills"), [({}, 0), ({0: None}, 1)], ids=["answered", "refused"])
def test_a_call_is_left_to_a_frozen_owner_that_wakes_before_it_is_made_again(
    config, owners_between, saved_mark, last_report, bills
):
    async def main():
        fleet = Fleet(config, GOOD)
        frozen = fleet.progress = PartitionProgress(1, False, 1, 1, {0: saved_mark}, first_epoch=1)
        for _ in range(owners_between):
            await fleet.take_over(slots=0)
            await asyncio.sleep(1)
            await fleet.stop()
        await fleet.take_over(slots=0)
        fleet.report_late(replace(frozen, unfinished={0: Started(1)}))
        await fleet.go_on(3)
        assert fleet.answers and fleet.throttle.running == 0
        fleet.report_late(replace(frozen, unfinished=last_report))
        await fleet.go_on(3)
        assert fleet.task.done() and not fleet.progress.unfinished
        return 1 - len(fleet.answers), len(fleet.endings)

    assert run_in_virtual_time(main()) == (bills, bills)


@pytest.mark.parametrize(
    ("report", "bills"),
    [
        (lambda lane: PartitionProgress(2, True, 1, 1, first_epoch=2), 0),
        (lambda lane: PartitionProgress(2, True, 1, 1, behind={lane + 1: 0}, first_epoch=2), 0),
        (lambda lane: PartitionProgress(2, True, 1, 1, behind={lane: 0}, first_epoch=2), 1),
        (lambda lane: PartitionProgress(2, True, 0, 1, first_epoch=2), 1),
        (lambda lane: PartitionProgress(2, True, 1, 0, first_epoch=2), 1),
        (lambda lane: PartitionProgress(1, True, 1, 1, first_epoch=1), 1),
        (lambda lane: PartitionProgress(3, True, 1, 1, first_epoch=3), 1),
    ],
    ids=[
        *("finished", "another lane is behind", "passed over", "unread", "an older topic"),
        *("before a reset of offsets", "skipped by another group"),
    ],
)
def test_a_late_report_spares_only_a_call_that_its_owner_has_finished(config, report, bills):
    async def main():
        fleet = Fleet(config, GOOD)
        fleet.progress = PartitionProgress(4, False, 1, 1, first_epoch=2)
        fleet.report_late(report(lane_of(fleet.record)))
        await fleet.take_over()
        await fleet.go_on(3)
        assert fleet.task.done()
        return 1 - len(fleet.answers)

    assert run_in_virtual_time(main()) == bills


def test_a_call_whose_headers_leave_no_room_for_its_answer_still_ends_with_its_bill(config):
    async def main():
        fleet = Fleet(config, GOOD, headers=[("note", b"x" * 10_000)])
        await fleet.take_over()
        await fleet.task
        return fleet.endings

    (account,) = run_in_virtual_time(main())
    assert (account.outcome, account.attempts[0].cost_dollars) == ("failed", 0.1)


def test_a_call_and_its_body_are_freed_without_a_collection(config):
    async def main():
        fleet = Fleet(config, REFUSED, GOOD)
        await fleet.take_over()
        await fleet.task
        return fleet.call()

    gc.disable()
    try:
        assert run_in_virtual_time(main()) is None
    finally:
        gc.enable()
