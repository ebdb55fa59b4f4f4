"""Running a step over records on every core, in order and in constant memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Generic, TypeVar

from milena.workers.files import processes
from milena.workers.files.problems import Record

T = TypeVar("T")

_BATCH_CHARACTERS = 1 << 19
_BATCH_RECORDS = 1000
_BATCHES_WORTH_A_POOL = 8  # starting the processes takes about as long as translating this many


@dataclass
class _Task(Generic[T]):
    batch: list[Record]
    results: list[T] | None = None


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_order(
    step: Callable[[Record], T], records: Iterable[Record], jobs: int
) -> Generator[tuple[Record, T], None, None]:
    """Each record with what `step` made of it. Each process gets a copy of `step`, perhaps by pickle."""
    batches = _batches(records)
    leading = list(islice(batches, _BATCHES_WORTH_A_POOL if jobs > 1 else 0))
    is_short = len(leading) < _BATCHES_WORTH_A_POOL
    batches = chain(_drained(leading), batches)
    if is_short:
        for batch in batches:
            yield from ((record, step(record)) for record in batch)
    else:
        yield from _run_in_pool(step, batches, jobs)


def _run_in_pool(step: Callable[[Record], T], batches: Iterator[list[Record]], jobs: int) -> Iterator[tuple[Record, T]]:
    from multiprocessing.connection import wait  # here, because most runs are too short to need it

    _keep_freed_buffers()
    pending: deque[_Task[T]] = deque()
    busy: dict[Any, _Task[T]] = {}
    with processes.started(step, jobs) as idle:
        batch = next(batches, None)
        while batch or pending:
            if batch and idle and _has_room(pending, jobs):
                pending.append(_Task(batch))
                with processes.death_explained():
                    idle[-1].send(batch)
                busy[idle.pop()] = pending[-1]
                batch = next(batches, None)  # read ahead, so that the next process to finish need not wait for it
            elif (results := pending[0].results) is not None:
                yield from zip(pending.popleft().batch, results, strict=True)
            else:
                finished: Any = wait(busy)[0]
                with processes.death_explained():
                    busy.pop(finished).results = finished.recv()
                idle.append(finished)


def _keep_freed_buffers() -> None:
    """glibc would give each batch's buffers back to the kernel, and fault them in again for the next one.

    Once it has freed a block, it keeps up to twice that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 * _BATCH_CHARACTERS)


def _has_room(pending: deque[_Task[T]], jobs: int) -> bool:
    """Bounds what waits behind a slow batch. Only a batch's last record can make it larger than usual."""
    held = sum(_BATCH_CHARACTERS + len(task.batch[-1].text) for task in pending)
    return len(pending) < jobs or (len(pending) < 3 * jobs and held < 16 * jobs * _BATCH_CHARACTERS)


def _drained(batches: list[list[Record]]) -> Iterator[list[Record]]:
    while batches:
        yield batches.pop(0)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.text)
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
