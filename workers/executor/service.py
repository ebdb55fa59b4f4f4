"""Starts and stops an executor.

At SIGTERM it hands its partitions over at once, so that others take the backlog, and then lets the calls under way
finish. A second signal ends it there and then, and the others treat that as a crash.

It waits out an outage of Kafka, at its start too.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial

from msgspec.structs import replace

from milena.topics.bodies import StoredBodies
from milena.topics.config import Config
from milena.topics.config.providers import Provider
from milena.topics.exceptions import SetupError
from milena.topics.kafka.clients import read_any_header_name
from milena.topics.kafka.sender import Sender
from milena.topics.kafka.serving_group import with_serving_group
from milena.topics.kafka.waiting import once_reachable
from milena.topics.provision.plan import executor_outputs
from milena.workers.cpu_share import CpuShare
from milena.workers.executor.answer import Gatherer
from milena.workers.executor.call import ProviderServices
from milena.workers.executor.notices import Notices
from milena.workers.executor.originals import Originals
from milena.workers.executor.quotas import Quotas
from milena.workers.executor.served_providers import ServedProviders, clients_for
from milena.workers.executor.throttle import Throttle
from milena.workers.monitoring.call_metrics import CallMetrics
from milena.workers.monitoring.caller_metrics import CallerMetrics
from milena.workers.monitoring.endpoints import serve_endpoints
from milena.workers.processes import allow_many_connections, stop_on_signals
from milena.workers.reloading import LoadConfig, reloading

_CPU_SHARE, _LONGEST_REST_SECONDS = 0.5, 0.02  # of a backlog beside interactive calls

log = logging.getLogger(__name__)


async def run_executor(
    config: Config, load: LoadConfig, names: Sequence[str], metrics_host: str, metrics_port: int
) -> None:
    """Serves these providers, or with no names all, until a signal comes. Raises SetupError."""
    allow_many_connections()
    read_any_header_name()
    # All else is named after the group, which only the cluster can tell. Until it does, the executor is not ready.
    async with serve_endpoints(metrics_host, metrics_port, CallMetrics(config, dict), lambda: False, lambda: None):
        clients = await once_reachable(partial(clients_for, config, names))
        config = await once_reachable(partial(with_serving_group, config, "executor"))
    metrics = CallMetrics(config, lambda: {name: each.status for name, each in served.consumers.items()})
    sender, gatherer = Sender(config, executor_outputs(config), insists=True), Gatherer(config.gather_seconds)
    notices, originals, quotas = Notices(config), Originals(config), Quotas(config)
    metrics.include(CallerMetrics(quotas.status))
    bodies = StoredBodies(config)
    await bodies.open_folder()
    calls, resources = asyncio.TaskGroup(), AsyncExitStack()
    cpu = CpuShare(_CPU_SHARE, _LONGEST_REST_SECONDS)

    def new_services(name: str, provider: Provider) -> ProviderServices:
        metrics.add_provider(name)
        throttle = Throttle(name, provider, cpu)
        return ProviderServices(
            name, config, provider, None, throttle, sender, gatherer, notices, originals, quotas, metrics, bodies
        )

    async def reload(newer: Config) -> None:
        newer_clients = await clients_for(newer, names)
        newer = replace(newer, prefix=config.prefix, group=config.group)
        await sender.add_topics(executor_outputs(newer))
        await quotas.prepare(newer, resources)
        config.add_routes_of(newer)
        config.take_providers_of(newer)
        await served.serve(newer_clients)
        for name in served.consumers:
            metrics.add_provider(name)  # for its series on new routes
        quotas.review()

    def ready() -> bool:
        configured = [consumer for name, consumer in served.consumers.items() if name in config.providers]
        return bool(configured) and all(consumer.is_ready for consumer in configured) and not sender.is_stalled

    def trouble() -> str | None:
        return next(filter(None, (consumer.trouble for consumer in served.consumers.values())), None)

    served = ServedProviders(config, new_services, calls, resources)
    async with resources:
        await resources.enter_async_context(serve_endpoints(metrics_host, metrics_port, metrics, ready, trouble))
        await once_reachable(lambda: resources.enter_async_context(sender))
        await once_reachable(lambda: resources.enter_async_context(originals.cluster))
        await once_reachable(lambda: notices.open(resources))
        await quotas.prepare(config, resources)
        stopping = stop_on_signals()
        try:
            async with asyncio.TaskGroup() as support:
                works = (notices.follow(), originals.serve(), gatherer.run(), quotas.run())
                endless = [support.create_task(work) for work in works]
                async with calls, reloading(load, reload):
                    await served.serve(clients)
                    # An executor for only some providers cannot know who serves the others.
                    ending_removed = calls.create_task(asyncio.sleep(0) if names else served.end_removed(notices))
                    await stopping.wait()
                    ending_removed.cancel()
                    served.stop()
                for task in endless:
                    task.cancel()
        except* SetupError as group:
            raise _first_of(group) from None
    log.info("stopped")


def _first_of(group: BaseException) -> BaseException:
    return _first_of(group.exceptions[0]) if isinstance(group, BaseExceptionGroup) else group
