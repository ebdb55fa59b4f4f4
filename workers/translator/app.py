"""The worker: a Faust app on the transactional driver, with an agent and a table to translate, and one each for steps.

The first table holds the state of each stream, by its id. A Faust event has the next records of several input
partitions. The agent hands each partition's slice to that partition's translator, and the driver then commits what came
of it. The steps' agent does the same for each partition of a step, whose table holds the events that wait for answers.
"""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from milena.topics.config import Config
from milena.topics.exceptions import SetupError
from milena.topics.kafka.describe import require_existing
from milena.topics.kafka.serving_group import with_serving_group
from milena.topics.provision.requirements import require_topics
from milena.workers.calls.record_errors import REASONS
from milena.workers.monitoring.endpoints import serve_endpoints
from milena.workers.monitoring.ledger_metrics import LedgerMetrics
from milena.workers.monitoring.metrics import Metrics, PartitionStatus, WorkerStatus
from milena.workers.monitoring.step_metrics import StepMetrics
from milena.workers.reloading import LoadConfig, reloading
from milena.workers.translator.driver.faust_app import TransactionalApp
from milena.workers.translator.driver.input_batch import InputBatch, InputSlice
from milena.workers.translator.driver.preflight import await_cluster
from milena.workers.translator.heavy_job import complete_job
from milena.workers.translator.steps.former_steps import with_former_steps
from milena.workers.translator.steps.resources import STEP_REASONS, compile_steps
from milena.workers.translator.steps.status import status_of_steps
from milena.workers.translator.steps.task import StepSlice

_LOOK_SECONDS = 3.0  # for the topics of steps, while an answer or an event may be waiting for one

log = logging.getLogger(__name__)


def create_app(config: Config, metrics: Metrics) -> TransactionalApp:
    app = TransactionalApp(config, metrics)
    streams = app.table

    async def translate(batches: AsyncIterable[InputBatch[InputSlice]]) -> None:
        async for batch in batches:
            # The driver waits for the end of this block, so a commit has all of a batch's outputs and state, or none.
            with batch as slices:
                for piece in slices:
                    partition = piece.translator
                    if piece.missing_before is not None:
                        partition.expiry.break_streams(piece.missing_before)
                    if piece.heavy:
                        complete_job(partition, *piece.heavy)
                    piece.deferred = partition.handle(piece.records)
                    if not piece.deferred:
                        piece.timeouts = partition.expire(piece.silent_before, piece.most_timeouts)

    async def run_steps(batches: AsyncIterable[InputBatch[StepSlice]]) -> None:
        async for batch in batches:
            with batch as slices:
                for piece in slices:
                    piece.size = piece.task.run(piece.room)

    async def measure_loop_lag() -> None:
        started = time.monotonic()
        await asyncio.sleep(0.05)
        metrics.loop_lag(time.monotonic() - started - 0.05)

    def status() -> WorkerStatus:
        partitions = {
            (topic, number): PartitionStatus(progress.lag, progress.moved_at)
            for (topic, number), progress in app.driver.watchdog.partitions.items()
        }
        watchdog = app.driver.watchdog
        problems = {"unserved-partitions": watchdog.unserved, "closed-output": watchdog.closed_outputs}
        tasks = app.driver.step_tasks
        problems["schema-registry"] = list({config.steps[task.name].input for task in tasks if task.awaits_schema})
        return WorkerStatus(
            app.driver.ready,
            streams.open_streams,
            streams.state_bytes,
            partitions,
            problems,
            streams.unwritten_records,
            steps=status_of_steps(tasks, app.events, watchdog.partitions),
        )

    app.agent(app.inputs, name="translate")(translate)
    if config.steps:
        app.agent(app.step_inputs, name="steps")(run_steps)
    app.timer(1.0, name="loop lag")(measure_loop_lag)
    metrics.status = status
    return app


async def run_worker(config: Config, load: LoadConfig, host: str, port: int) -> None:
    """Runs until SIGTERM or SIGINT, then commits what is under way and leaves the group.

    To take another configuration it does the same and starts again, which loses and repeats nothing.
    """
    stopping = asyncio.Event()
    to_run = [config]

    def stop() -> None:
        to_run.clear()
        stopping.set()

    async def start_again(newer: Config) -> None:
        newer = replace(newer, prefix=config.prefix, group=config.group, kafka=config.kafka)
        compile_steps(newer)
        await require_topics(await with_serving_group(newer))
        await require_existing(newer.kafka, map(newer.provider_topic, newer.providers), "Write")
        if to_run or not stopping.is_set():
            to_run[:] = [newer]
            stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    async with reloading(load, start_again):
        while to_run:
            stopping.clear()
            running = to_run.pop()
            await _run_until(stopping, running, host, port)
            if not stopping.is_set():  # It has found the route of another name of a step.
                to_run.append(running)


async def _run_until(stopping: asyncio.Event, config: Config, host: str, port: int) -> None:
    of_steps = StepMetrics(list(config.steps), STEP_REASONS)
    metrics = Metrics(
        list(config.all_routes), REASONS, list(config.providers), ledger=LedgerMetrics(config), steps=of_steps
    )
    app: TransactionalApp | None = None  # It is named after the group, which only the cluster can tell.

    def ready() -> bool:
        return app is not None and app.driver.ready

    def trouble() -> str | None:
        return None if app is None else app.driver.watchdog.trouble

    async with serve_endpoints(host, port, metrics, ready, trouble):
        log.info("worker starting", extra={"group": config.group_id, "topics": list(config.inputs)})
        signalled: asyncio.Future[Any] = asyncio.ensure_future(stopping.wait())
        checked = asyncio.create_task(await_cluster(config))
        try:
            await asyncio.wait([signalled, checked], return_when=asyncio.FIRST_COMPLETED)
            if checked.done():
                app = create_app(checked.result(), metrics)
                await app.start()
                outdated = asyncio.create_task(_until_steps_are_found(app, checked.result()))
                await asyncio.wait([signalled, outdated, app.driver.failure], return_when=asyncio.FIRST_COMPLETED)
                outdated.cancel()
        finally:
            signalled.cancel()
            checked.cancel()
            if app is not None:
                await app.stop()
    if app is not None and app.driver.failure.done():
        app.driver.failure.result()
    log.info("worker stopped")


async def _until_steps_are_found(app: TransactionalApp, config: Config) -> None:
    """In a rolling deploy, or when one is rolled back, the calls of a step's other name may come to this worker."""
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        with suppress(SetupError):
            if app.driver.may_lack_a_route and {*(await with_former_steps(config)).former_steps} - {
                *config.former_steps
            }:
                return
