"""An executor with no Kafka, for `milena run --local`.

Each call is the service's own `ProviderCall`, so attempts, pacing, outages and failover follow the same rules. Only
what stands around it differs. Its records are collected in a list, the caller's own request is at hand, its marks are
saved nowhere since nobody can take the call over, and a dollar cap takes the place of the callers' quotas.
"""

import asyncio
import math
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import lru_cache

from aiokafka import TopicPartition

from milena.ir.profiles.rules import Rules
from milena.ir.translator import rules_of
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE
from milena.topics.contract import RecordLocation
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Sender
from milena.workers.executor.answer import Gatherer
from milena.workers.executor.call import ProviderCall, ProviderServices
from milena.workers.executor.capped_quota import LOWEST_LIMIT_OF_A_MODEL, CappedQuota
from milena.workers.executor.dollar_cap import DollarCap
from milena.workers.executor.notices import Notices
from milena.workers.executor.originals import Originals
from milena.workers.executor.partition import OwnedPartition
from milena.workers.executor.progress import PartitionProgress
from milena.workers.executor.quotas import Quotas
from milena.workers.executor.throttle import Throttle
from milena.workers.monitoring.call_metrics import CallMetrics
from milena.workers.providers.credentials import credentials_for
from milena.workers.providers.http_client import ProviderClient


class LocalExecutor:
    def __init__(self, config: Config, cap: DollarCap, resources: AsyncExitStack) -> None:
        self.cap, self.is_stopping = cap, False
        self._config, self._resources = config, resources
        self._metrics = CallMetrics(config, dict)
        self._services: dict[str, ProviderServices] = {}
        self._calls: set[_LocalCall] = set()
        self.rules_of = lru_cache(maxsize=1024)(self._rules_of)

    async def open(self, name: str) -> None:
        """Get ready to call this provider. Raises SetupError, as for a missing key."""
        if name in self._services:
            return
        config, provider = self._config, self._config.providers[name]
        client = ProviderClient(provider, credentials_for(name, provider), config.limits.record_bytes)
        throttle = Throttle(name, provider)
        throttle.set_share(1, provider.concurrency)
        self._metrics.add_provider(name)
        self._services[name] = ProviderServices(
            name=name,
            config=config,
            provider=provider,
            client=await self._resources.enter_async_context(client),
            throttle=throttle,
            sender=_Collector(),
            gatherer=Gatherer(0),
            notices=Notices(config),  # These two are never opened, and so have nothing to say.
            quotas=Quotas(config),
            originals=_Original(None),
            metrics=self._metrics,
        )

    async def execute(
        self, name: str, request: TopicRecord, original: TopicRecord, highest_limit: float = math.inf
    ) -> list[OutgoingRecord]:
        """The records that the service would write for this translation of `original`, or none if the cap forbids."""
        collector = _Collector()
        services = replace(self._services[name], sender=collector, gatherer=Gatherer(0), originals=_Original(original))
        call = _LocalCall(self, services, request)
        call.quota.highest_limit = highest_limit
        self._calls.add(call)
        try:
            await call.run()
        finally:
            self._calls.remove(call)
        if refused := call.suspect_limit:
            if refused > LOWEST_LIMIT_OF_A_MODEL:
                return await self.execute(name, request, original, max(refused // 2, LOWEST_LIMIT_OF_A_MODEL))
            self.cap.passed_over += 1
            return []
        if call.quota.has_cut(collector.records):
            self.cap.is_reached = self.cap.has_cut_an_answer = True
            return []
        return collector.records

    def stop(self) -> None:
        """Cancel every call but those that are with their provider, which may have been billed."""
        self.is_stopping = True
        for call in self._calls:
            call.heed_cancellation()

    def _rules_of(self, name: str, model: str) -> Rules:
        config = self._config
        return rules_of(
            config.request_translator(DEFAULT_ROUTE, config.providers[name].format, f"{name}/{model}"), model
        )


class _Collector(Sender):
    def __init__(self) -> None:
        self.records: list[OutgoingRecord] = []

    def check(self, record: OutgoingRecord) -> None:
        """The HTTP client has held the answer to `limits.record_bytes`."""

    async def enqueue_checked(self, record: OutgoingRecord) -> asyncio.Future[None]:
        self.records.append(record)
        confirmation: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        confirmation.set_result(None)
        return confirmation


class _Original(Originals):
    def __init__(self, record: TopicRecord | None) -> None:
        self._record = record

    async def fetch(self, origin: RecordLocation) -> TopicRecord | None:
        return self._record


class _UnsharedPartition(OwnedPartition):
    def __init__(self, request: TopicRecord) -> None:
        progress = PartitionProgress(unfinished={request.offset: None})
        super().__init__(TopicPartition(request.topic, request.partition), progress, lambda is_awaited: None)

    def may_be_lost(self, session_timeout_ms: int) -> bool:
        return False

    async def saved(self, version: int, at_once: bool = True) -> None:
        """There is no later owner to tell."""


class _LocalCall(ProviderCall):
    def __init__(self, executor: LocalExecutor, services: ProviderServices, request: TopicRecord) -> None:
        super().__init__(services, _UnsharedPartition(request), request)
        self._executor = executor
        rules = executor.rules_of(services.name, self._ticket.model)
        self._quota = self.quota = CappedQuota(executor.cap, services, self._request, self._ticket, rules)

    @property
    def suspect_limit(self) -> int | None:
        return self.quota.suspect_limit(self._ending)

    @property
    def _is_cancelled(self) -> bool:
        return self._executor.is_stopping and not self.quota.is_under_way
