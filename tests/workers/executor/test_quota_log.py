"""What an executor knows of the callers' use: at its start, at the turn of a day, and when a wait has been too long."""

import asyncio
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import pytest

from milena.ir import ErrorClass
from milena.topics import SetupError
from milena.topics.config.callers import Caller
from milena.topics.contract import CallFacts, Envelope
from milena.topics.ledger import CallRecord
from milena.workers.executor.call_quota import CallQuota
from milena.workers.executor.quota_log import QuotaLog
from milena.workers.executor.quotas import OverQuota, Quotas
from milena.workers.executor.throttle import Permit, Throttle, Ticket
from tests.support.kafka import produce
from tests.support.pipeline import provider_table
from tests.topics.samples import provision

DAY = 24 * 3600


@pytest.fixture
def config(kafka, prefix, tmp_path):
    rules = "[callers.default]\ndollars_per_day = 1\ndollars_per_month = 2"
    (tmp_path / "m.toml").write_text('formats = "openai-chat"\n' + provider_table("p", "http://127.0.0.1:1") + rules)
    return provision(kafka.bootstrap_servers, prefix, tmp_path / "m.toml", 1)


def write_to_ledger(config, dollars, at):
    began = datetime.fromtimestamp(at, UTC).isoformat()
    call = CallRecord(call_id="c", caller="default", route="default", outcome="answered", received_at=began)
    call.cost_dollars = dollars
    produce(config.kafka.bootstrap_servers, [(config.ledger_topic, None, call.encode(), {})])


def test_the_ledger_supplies_only_the_calls_that_no_executor_counted(config):
    async def start(dollars=None):
        async with AsyncExitStack() as resources:
            log = QuotaLog(config)
            await log.open(resources)
            if dollars:
                began = time.time() - 0.001
                await log.charge("default", dollars)
                write_to_ledger(config, dollars, began)
            return log.spent("default", "month")

    async def main():
        write_to_ledger(config, 100, time.time() - 32 * DAY)
        write_to_ledger(config, 0.5, time.time())
        assert await asyncio.gather(start(), start()) == [0.5, 0.5]
        assert [await start(0.25), await start()] == [0.75, 0.75]
        write_to_ledger(config, 1, time.time())
        assert await start() == 1.75
        stored = {"kind": "spend", "version": 1, "caller": "default", "writer": "w", "picodollars": 250_000_000_000}
        stored["day"] = f"{datetime.now(UTC):%Y-%m}-01"
        produce(config.kafka.bootstrap_servers, [(config.quotas_topic, "k", stored, {})])
        assert await start() == 2
        produce(config.kafka.bootstrap_servers, [(config.quotas_topic, "k", {"version": 2}, {})])
        with pytest.raises(SetupError, match="later release"):
            await start()

    asyncio.run(main())


def test_a_batch_call_waits_for_the_next_day_and_no_longer_than_its_hours(config, monkeypatch):
    def set_clock(*moment):
        ahead = datetime(*moment, tzinfo=UTC).timestamp() - time.monotonic()
        monkeypatch.setattr(time, "time", lambda: time.monotonic() + ahead)

    async def main():
        async with AsyncExitStack() as resources:
            quotas = Quotas(config)
            await quotas.prepare(config, resources)
            set_clock(2020, 1, 30, 12)
            await quotas.charge("default", 1)
            assert quotas.spent_period("default") == "day"
            set_clock(2020, 1, 30, 23, 59, 59, 900_000)
            await quotas.await_budget("default", True, time.time() - 9 * DAY, lambda: 24)
            await quotas.charge("default", 1)
            with pytest.raises(OverQuota, match=r"\$2 in each UTC month") as refusal:
                await quotas.await_budget("default", True, time.time(), lambda: 0.1 / 3600)
            assert refusal.value.error_class is ErrorClass.QUOTA
            set_clock(2020, 2, 1)
            assert quotas.spent_period("default") is None

    asyncio.run(main())


def test_a_call_that_is_dropped_before_its_turn_uses_none_of_its_callers_rate(config):
    config.callers["default"] = Caller(requests_per_minute=2)
    request, provider = Envelope("request", call=CallFacts(route="default")), config.providers["p"]

    async def main():
        async with AsyncExitStack() as resources:
            quotas, throttle = Quotas(config), Throttle("p", provider)
            await quotas.prepare(config, resources)
            resources.callback(asyncio.create_task(quotas.run()).cancel)

            def ask(is_batch):
                quota = CallQuota(quotas, request, Ticket("m", is_batch, 0, b""))
                return asyncio.create_task(quota.permit(throttle, False, lambda: provider))

            dropped = [ask(True) for _ in range(3)]
            await asyncio.sleep(0)
            for call in dropped:
                call.cancel()
            throttle.set_share(1, 8)
            results = await asyncio.gather(*(ask(False) for _ in range(3)), return_exceptions=True)
            assert [type(each) for each in results] == [Permit, Permit, OverQuota] and throttle.running == 2

    asyncio.run(main())
