"""Running a step over records on every core, in order and in constant memory.

Records are grouped into batches, so that the cost of reaching another process is shared among many. Each batch goes to
the next free process, and the results are taken in the order of submission. Only a few batches for each process are
under way at once, so reading never runs far ahead of writing.

Where they can, the processes also read and write for themselves, and this one only tells them two things that depend on
the batches before theirs: the numbers of their records and lines, and where in the output their bytes belong.

A short input is done in this process, where it is finished before a pool would have started.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from milena.workers.files.outcome import RecordOutcome
from milena.workers.files.read.containers.byte_ranges import ByteRange
from milena.workers.files.records import FileRecord
from milena.workers.files.run.batches import Batch, BatchRunner, Extent, Stepped

_BATCH_CHARACTERS = 1 << 19
_BATCH_RECORDS = 1000
_BATCHES_WORTH_A_POOL = 8  # spawning the processes takes about as long as translating this many; a fork takes less


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_order(
    step: Callable[[FileRecord], list[RecordOutcome]],
    records: Iterable[FileRecord | ByteRange],
    jobs: int,
    output: Path | None = None,
) -> Generator[Stepped, None, None]:
    """Each record with what `step` made of it. A range's records may come without their text.

    The processes may write to `output`, which is empty. If they do, the outcomes come without their `data`.
    """
    batches = _batches(records)
    leading = list(islice(batches, _BATCHES_WORTH_A_POOL if jobs > 1 else 0))
    is_short = len(leading) < _BATCHES_WORTH_A_POOL
    batches = chain(_drained(leading), batches)
    if not is_short:
        yield from _run_in_pool(BatchRunner(step, output), batches, jobs)
        return
    runner, extent = BatchRunner(step), Extent()
    for batch in batches:
        before = extent.before(batch)
        extent = before.plus(runner.read(batch))
        yield from runner.run(before)


def _run_in_pool(runner: BatchRunner, batches: Iterator[Batch], jobs: int) -> Iterator[Stepped]:
    from milena.workers.files.run.processes import Pool  # Most runs are too short to need what it imports.

    sizes: deque[int] = deque()  # of the batches under way
    with Pool(runner, jobs) as pool:
        for batch in batches:
            sizes.append(_size_of(batch))
            pool.submit(batch)
            while _is_far_ahead(sizes, jobs):
                sizes.popleft()
                yield from pool.next_results()
        for _ in sizes:
            yield from pool.next_results()
        pool.finish()


def _size_of(batch: Batch) -> int:
    """Roughly. Only a batch's last record can make it larger than usual."""
    return batch.end - batch.start if isinstance(batch, ByteRange) else _BATCH_CHARACTERS + len(batch[-1].text)


def _is_far_ahead(sizes: deque[int], jobs: int) -> bool:
    """Whether to take a result before reading on. Each process may have three batches, or one if they are huge."""
    return len(sizes) > jobs and (len(sizes) > 3 * jobs or sum(sizes) > 16 * jobs * _BATCH_CHARACTERS)


def _drained(batches: list[Batch]) -> Iterator[Batch]:
    """Gives each batch and lets go of it, so that the first few do not stay in memory for the whole run."""
    while batches:
        yield batches.pop(0)


def _batches(records: Iterable[FileRecord | ByteRange]) -> Iterator[Batch]:
    batch: list[FileRecord] = []
    size = 0
    for item in records:
        if isinstance(item, FileRecord):
            batch.append(item)
            size += len(item.joined or item.text)
        if batch and (isinstance(item, ByteRange) or size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS):
            yield batch
            batch, size = [], 0
        if isinstance(item, ByteRange):
            yield item
    if batch:
        yield batch
