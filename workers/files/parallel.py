"""Running a step over records on every core, in order and in constant memory."""

import gc
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar

from milena.workers.files.problems import JobError, Record

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_BATCH_CHARACTERS = 1 << 19
_BATCH_RECORDS = 1000
_BATCHES_WORTH_A_POOL = 8  # starting the processes takes about as long as translating this many
# A forked process has nothing to import, but is safe only on Linux, and only while the job has started no thread.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

_step: Callable[[Record], Any]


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
    # Imported here because most runs are too short to need them.
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
    from multiprocessing import get_context

    _keep_freed_buffers()
    pool = ProcessPoolExecutor(jobs, get_context(_START_METHOD), initializer=_start_process, initargs=(step,))
    pending: deque[tuple[list[Record], Future[list[T]]]] = deque()
    try:
        for batch in batches:
            with _signals_deferred():
                pending.append((batch, pool.submit(_run_batch, batch)))
            while len(pending) > 3 * jobs or (len(pending) > jobs and _held(pending) > 16 * jobs * _BATCH_CHARACTERS):
                done, future = pending.popleft()
                yield from zip(done, future.result(), strict=True)
        for done, future in pending:
            yield from zip(done, future.result(), strict=True)
    except BrokenExecutor:
        raise JobError("a translating process was killed, perhaps for want of memory; try fewer --jobs") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """`submit` starts processes. A handler that raised meanwhile would be ignored, or leave the pool half made."""
    _mask_signals(blocked=True)
    try:
        yield
    finally:
        _mask_signals(blocked=False)


def _mask_signals(*, blocked: bool) -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, [signal.SIGINT, *STOP_SIGNALS])


def _keep_freed_buffers() -> None:
    """glibc would give each batch's buffers back to the kernel, and fault them in again for the next one.

    Once it has freed a block, it keeps up to twice that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 * _BATCH_CHARACTERS)


def _held(pending: Iterable[tuple[list[Record], object]]) -> int:
    """Roughly the characters in flight. Only a batch's last record can make it larger than usual."""
    return sum(_BATCH_CHARACTERS + len(batch[-1].text) for batch, _ in pending)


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


def _start_process(step: Callable[[Record], Any]) -> None:
    global _step
    _step = step
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent handles it
    for number in STOP_SIGNALS:
        if callable(signal.getsignal(number)):  # a fork inherits the parent's handlers
            signal.signal(number, signal.SIG_DFL)
    _mask_signals(blocked=False)
    gc.freeze()  # or each full collection would copy the pages that it shares with the parent
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's processes would otherwise wait for ever after the parent is killed."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _run_batch(batch: list[Record]) -> list[Any]:
    return [_step(record) for record in batch]
