"""Batch calls at default settings, through the real throttle and state machine, on a virtual clock."""

import asyncio
import gc
import itertools
import math
import random
import time
import weakref
from collections import Counter

import pytest
from msgspec.structs import replace

from milena.ir import ErrorClass
from milena.topics.config.providers import Provider
from milena.workers.executor.state_machine import CallState, Failed, Phase, Remedy, decide
from milena.workers.executor.throttle import Throttle, Ticket
from tests.support.virtual_time import run_in_virtual_time

PROVIDER = Provider(format="openai-chat", base_url="http://127.0.0.1")
CAUSES = {
    401: ErrorClass.AUTHENTICATION,
    402: ErrorClass.QUOTA,
    403: ErrorClass.PERMISSION,
    500: ErrorClass.SERVER,
    502: ErrorClass.SERVER,
    503: ErrorClass.OVERLOADED,
}
SILENCE, BLACK_HOLE = 504, 522  # In the second, the provider's address is silent too.


def new_throttle(provider=PROVIDER):
    throttle = Throttle("p", provider)
    throttle.set_share(1, provider.concurrency)
    return throttle


def new_ticket(body=b""):
    return Ticket("m", True, time.time_ns() // 1_000_000, body)


def endings(rows, status_of, **settings):
    """Each row's status and when it ended. `status_of` takes a row and the time. An answer takes 50 ms."""

    async def call(throttle, row, clock, jitter):
        await asyncio.sleep(row / 100_000)
        ticket, state = new_ticket(), CallState(PROVIDER.attempts, 3600 * PROVIDER.wait_hours, math.inf, False, True)
        while True:
            if not (permit := await throttle.permit(ticket, False)):
                return SILENCE, clock()
            status = status_of(row, clock())
            timeout = settings.get("timeout", PROVIDER.timeout)
            await asyncio.sleep({200: 0.05, SILENCE: timeout, BLACK_HOLE: timeout}.get(status, 0.01))
            if status == 200:
                throttle.note_content(permit)
                throttle.release(permit)
                return status, clock()
            cause = CAUSES.get(status, ErrorClass.TIMEOUT)
            faults = throttle.note_failure(permit, cause, None, status in (403, 500))
            is_lost = status == BLACK_HOLE
            throttle.release(permit)
            remedy = Remedy.RETRY if 500 <= status < SILENCE else Remedy.FAIL_OVER
            state, _ = decide(state, Failed(cause, remedy, None, faults, clock(), jitter(), is_lost))
            if state.phase is Phase.ENDED:
                return status, clock()
            await asyncio.sleep(state.delay)

    async def main():
        loop, throttle, jitter = (
            asyncio.get_running_loop(),
            new_throttle(replace(PROVIDER, **settings)),
            random.Random(1),
        )
        began = loop.time()
        return await asyncio.gather(*(call(throttle, row, lambda: loop.time() - began, jitter.random) for row in rows))

    ended = run_in_virtual_time(main())
    return Counter(status for status, _ in ended), max(moment for _, moment in ended)


@pytest.mark.parametrize("status", CAUSES)
@pytest.mark.parametrize("count", [1, 3, 40])
def test_calls_wait_out_an_outage_and_go_on_within_30_s(status, count):
    statuses, last = endings(range(count), lambda row, now: status if now < 600 else 200)
    assert statuses == {200: count} and last < 630


@pytest.mark.parametrize("status", [401, 500, 503])
@pytest.mark.parametrize("settings", [{"concurrency": 1}, {"concurrency": 4}, {"requests_per_minute": 6}])
def test_calls_wait_out_outages_that_come_and_go_in_the_middle_of_a_backlog(status, settings):
    def status_of(row, now):
        return status if 0.1 < now < 300 or 316 < now < 900 else 200

    assert endings(range(400), status_of, **settings)[0] == {200: 400}


@pytest.mark.parametrize("status", [401, 402, 502, 503])
def test_the_last_call_of_a_backlog_waits_out_an_outage(status):
    assert endings(range(20), lambda row, now: status if row == 19 and now < 600 else 200)[0] == {200: 20}


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("concurrency", [1, 4, 256])
@pytest.mark.parametrize("last", [2, 3, 7])
def test_the_last_few_calls_of_a_backlog_wait_out_an_outage_that_fails_them_all(status, concurrency, last):
    def status_of(row, now):
        return status if next(arrivals) >= 50 - last and now < 1800 else 200

    arrivals = itertools.count()
    assert endings(range(50), status_of, concurrency=concurrency)[0] == {200: 50}


@pytest.mark.parametrize(("count", "ending"), [(1, 500), (7, 500), (8, 200)])
def test_a_few_calls_that_get_500s_for_an_hour_with_no_other_to_compare_are_bad_in_themselves(count, ending):
    statuses, last = endings(range(count), lambda row, now: 500 if now < 7200 else 200)
    assert statuses == {ending: count} and last > 3600


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("concurrency", [1, 4, 256])
@pytest.mark.parametrize("bad", [[0], [49], [3, 20, 49], [9, 47, 48, 49], range(10), range(0, 50, 5)], ids=str)
def test_requests_that_are_bad_in_themselves_end_wherever_they_stand(status, concurrency, bad):
    statuses, last = endings(range(50), lambda row, now: status if row in bad else 200, concurrency=concurrency)
    assert statuses == {200: 50 - len(bad), status: len(bad)} and last < 120


@pytest.mark.parametrize(
    ("count", "settings", "begins", "ends"),
    [
        (2, {}, 0, 30),
        (20, {}, 0, 3000),
        (20, {"timeout": 2}, 0, 300),
        (600, {}, 0.06, 3000),
        (600, {"timeout": 2}, 0.06, 300),
        (100, {"concurrency": 4}, 0.3, 30),
    ],
)
def test_calls_that_an_outage_swallows_are_made_again(count, settings, begins, ends):
    statuses, _ = endings(range(count), lambda row, now: BLACK_HOLE if begins <= now < ends else 200, **settings)
    assert statuses == {200: count}


@pytest.mark.parametrize("concurrency", [4, 256])
@pytest.mark.parametrize(("count", "slow"), [(1, [0]), (50, [49]), (50, [3, 4, 5, 20]), (50, range(0, 50, 5))], ids=str)
def test_a_request_that_takes_too_long_while_others_are_answered_is_made_only_once(concurrency, count, slow):
    def status_of(row, now):
        return SILENCE if next(arrivals) in slow else 200

    arrivals = itertools.count()
    statuses, _ = endings(range(count), status_of, concurrency=concurrency)
    assert (statuses[SILENCE], next(arrivals)) == (len(slow), count)


@pytest.mark.parametrize("count", [2, 200])
def test_when_all_requests_take_too_long_none_is_repeated(count):
    made = []
    statuses, _ = endings(range(count), lambda row, now: made.append(row) or SILENCE)
    assert statuses == {SILENCE: count} and len(made) == count


def test_a_token_limit_that_a_reload_brings_holds_for_the_calls_that_are_waiting():
    async def main():
        throttle = Throttle("p", PROVIDER)
        calls = [asyncio.create_task(throttle.permit(new_ticket(b" " * 320_000), False)) for _ in range(20)]
        await asyncio.sleep(1)
        throttle.configure(replace(PROVIDER, tokens_per_minute=200_000))
        throttle.set_share(1, 256)
        await asyncio.sleep(60)
        return sum(call.done() for call in calls)

    assert run_in_virtual_time(main()) == 2


def test_a_call_that_has_stopped_waiting_is_not_kept_behind_one_that_still_waits():
    async def main():
        throttle, ticket = Throttle("p", PROVIDER), new_ticket()
        kept = weakref.ref(ticket)
        calls = [asyncio.create_task(throttle.permit(each, False)) for each in (Ticket("m", True, 0, b""), ticket)]
        await asyncio.sleep(1)
        calls.pop().cancel()
        del ticket
        await asyncio.sleep(1)
        gc.collect()
        return kept()

    assert run_in_virtual_time(main()) is None
