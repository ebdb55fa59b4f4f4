"""Running a step over records on every core, in order and in constant memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

from milena.workers.files.records import FileRecord
from milena.workers.files.run import processes

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_BATCH_CHARACTERS = 1 << 19
_BATCH_RECORDS = 1000
_BATCHES_WORTH_A_POOL = 8  # spawning the processes takes about as long as translating this many; a fork takes less


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_order(
    step: Callable[[FileRecord], T], records: Iterable[FileRecord], jobs: int
) -> Generator[tuple[FileRecord, T], None, None]:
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


def _run_in_pool(
    step: Callable[[FileRecord], T], batches: Iterator[list[FileRecord]], jobs: int
) -> Iterator[tuple[FileRecord, T]]:
    _keep_freed_buffers()
    pending: deque[tuple[list[FileRecord], Future[list[T]]]] = deque()
    with processes.started(step, jobs) as submit:
        for batch in batches:
            pending.append((batch, submit(batch)))
            while len(pending) > 3 * jobs or (len(pending) > jobs and _held(pending) > 16 * jobs * _BATCH_CHARACTERS):
                done, future = pending.popleft()
                yield from zip(done, future.result(), strict=True)
        for done, future in pending:
            yield from zip(done, future.result(), strict=True)


def _keep_freed_buffers() -> None:
    """glibc would give each batch's buffers back to the kernel, and fault them in again for the next one.

    Once it has freed a block, it keeps up to twice that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 * _BATCH_CHARACTERS)


def _held(pending: Iterable[tuple[list[FileRecord], object]]) -> int:
    """Roughly the characters in flight. Only a batch's last record can make it larger than usual."""
    return sum(_BATCH_CHARACTERS + len(batch[-1].text) for batch, _ in pending)


def _drained(batches: list[list[FileRecord]]) -> Iterator[list[FileRecord]]:
    while batches:
        yield batches.pop(0)


def _batches(records: Iterable[FileRecord]) -> Iterator[list[FileRecord]]:
    batch: list[FileRecord] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.text)
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
