"""The order in which calls get their permits."""

import asyncio
import math
import time

import pytest

from milena.ir import ErrorClass
from milena.topics.config.providers import Provider
from milena.workers.cpu_share import CpuShare
from milena.workers.executor.throttle import Throttle, Ticket
from tests.support.virtual_time import run_in_virtual_time


async def test_a_backlog_starts_a_few_calls_at_a_time_so_that_an_interactive_call_gets_ahead_of_the_rest():
    throttle, started = Throttle("p", Provider(format="anthropic", base_url="http://127.0.0.1:1")), []
    throttle.set_share(1, slots=200)

    async def call(is_batch):
        await throttle.permit(Ticket("m", is_batch, 0, b""), has_fallback=False)
        started.append(is_batch)

    await asyncio.gather(*(call(is_batch) for is_batch in [True] * 100 + [False]))
    assert len(started) == 101
    assert started.index(False) < 10


async def test_the_log_names_each_cause_that_batch_calls_wait_for_however_few_they_are(caplog):
    throttle = Throttle("p", Provider(format="anthropic", base_url="http://127.0.0.1:1"))
    throttle.set_share(1, slots=200)
    ticket, causes = Ticket("m", True, 0, b""), [ErrorClass.OVERLOADED, ErrorClass.QUOTA, ErrorClass.AUTHENTICATION]
    for cause in causes * 2:
        throttle.note_failure(await throttle.permit(ticket, has_fallback=False), cause, None, may_be_own=True)
    assert [(line.provider, line.model, line.reason) for line in caplog.records] == [
        ("p", "m", each) for each in causes
    ]


async def test_a_rest_and_its_end_name_the_calls_that_caused_them(caplog):
    caplog.set_level("INFO")
    throttle = Throttle("p", Provider(format="anthropic", base_url="http://127.0.0.1:1"))
    throttle.set_share(1, slots=200)
    permits = [await throttle.permit(Ticket("m", False, 0, b"", f"call-{n}"), False) for n in range(9)]
    for permit in permits[:8]:
        throttle.note_failure(permit, ErrorClass.SERVER, None, may_be_own=False)
    throttle.note_content(permits[8])
    assert [line.call_id for line in caplog.records] == ["call-7", "call-8"]


async def test_the_longest_wait_is_of_the_oldest_call_of_its_priority_that_still_waits():
    throttle = Throttle("p", Provider(format="anthropic", base_url="http://127.0.0.1:1"))
    tickets = [Ticket("m", False, int(1000 * (time.time() - hours * 3600)), b"") for hours in (1, 5)]
    younger, older = (asyncio.create_task(throttle.permit(ticket, False)) for ticket in tickets)
    await asyncio.sleep(0)
    assert (throttle.longest_wait(is_batch=False) // 3600, throttle.longest_wait(is_batch=True)) == (5, 0)
    older.cancel()
    assert throttle.longest_wait(is_batch=False) // 3600 == 1
    younger.cancel()


@pytest.mark.parametrize(
    ("has_interactive_call", "cpu_of_a_call", "calls_a_second"),
    [(True, 0.001, 500), (True, 0.002, 250), (True, 1, 200), (False, 1, math.inf)],
)
def test_beside_interactive_calls_a_backlog_keeps_to_its_share_of_the_cpu_but_never_stops(
    has_interactive_call, cpu_of_a_call, calls_a_second
):
    started = []

    async def drain():
        cpu, loop = CpuShare(0.5, 0.02, lambda: cpu_of_a_call * len(started)), asyncio.get_running_loop()
        provider = Provider(format="anthropic", base_url="http://127.0.0.1:1")
        throttle, other = Throttle("p", provider, cpu), Throttle("other", provider, cpu)
        throttle.set_share(1, slots=5000)
        other.set_share(1, slots=1)

        async def call():
            await throttle.permit(Ticket("m", True, 0, b""), has_fallback=False)
            started.append(loop.time())

        if has_interactive_call:
            await other.permit(Ticket("m", False, 0, b""), has_fallback=False)
        await asyncio.gather(*(call() for _ in range(1000)))

    run_in_virtual_time(drain())
    assert started[-1] - started[0] == pytest.approx(1000 / calls_a_second, abs=0.1)
