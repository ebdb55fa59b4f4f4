"""Running a step over records on every core, in order and in constant memory.

Records are grouped into batches, so that the cost of reaching another process is shared among many. Each batch goes to
the next free process, and the results are taken in the order of submission. Only a few batches for each process are
under way at once, so reading never runs far ahead of writing.

A short input is done in this process, where it is finished before a pool would have started.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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
    pending: deque[tuple[list[FileRecord], Future[list[T]]]] = deque()
    with processes.started(step, jobs) as submit:
        for batch in batches:
            pending.append((batch, submit(batch)))
            while _is_far_ahead(pending, jobs):
                done, future = pending.popleft()
                yield from zip(done, future.result(), strict=True)
        for done, future in pending:
            yield from zip(done, future.result(), strict=True)


def _is_far_ahead(pending: Sequence[tuple[list[FileRecord], object]], jobs: int) -> bool:
    """Whether to take a result before reading on. Each process may have three batches, or one if they are huge."""
    if len(pending) <= jobs:
        return False
    if len(pending) > 3 * jobs:
        return True
    # Only a batch's last record can make it larger than usual.
    characters = sum(_BATCH_CHARACTERS + len(batch[-1].text) for batch, _ in pending)
    return characters > 16 * jobs * _BATCH_CHARACTERS


def _drained(batches: list[list[FileRecord]]) -> Iterator[list[FileRecord]]:
    """Gives each batch and lets go of it, so that the first few do not stay in memory for the whole run."""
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
