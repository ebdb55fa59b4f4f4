"""Processes that run batches of records, each on a connection of its own.

The standard library's pools share one pipe for all results, and wait for ever if a process dies while it writes to it.
"""

import gc
import os
import signal
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing import get_context, parent_process
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self

from milena.workers.files import signals
from milena.workers.files.exceptions import JobError
from milena.workers.files.run.batches import Batch, BatchRunner, Extent, Stepped

# A forked process has nothing to import, but is safe only on Linux, and only while the job has started no thread.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class _Process:
    """The parent's end of one process, which has a `BatchRunner`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.offsets: deque[int] = deque()  # in the output, of the batches that it has yet to write

    def call(self, method: str, argument: object) -> Any:
        try:
            self._connection.send((method, argument))
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise JobError("a translating process was killed, perhaps for want of memory; try fewer --jobs") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def write_what_is_due(self) -> None:
        if offsets := [self.offsets.popleft() for _ in range(len(self.offsets))]:
            self.call("write", offsets)


class Pool:
    """Threads keep the processes fed while the caller counts. Use it as a context manager."""

    def __init__(self, runner: BatchRunner, count: int) -> None:
        self._runner, self._count = runner, count
        self._idle: SimpleQueue[_Process] = SimpleQueue()
        self._under_way: deque[Future[tuple[_Process, list[Stepped], int]]] = deque()
        self._extent: Future[Extent] = Future()  # of all the batches so far, once they have been read
        self._extent.set_result(Extent())
        self._output_bytes = 0

    def __enter__(self) -> Self:
        context: Any = get_context(_START_METHOD)
        with ExitStack() as stack:
            # They end in the reverse order: the processes, which lets the threads end, and then the connections.
            connections = stack.enter_context(ExitStack())
            self._threads = stack.enter_context(ThreadPoolExecutor(self._count))  # None starts before the first batch.
            with signals.deferred():  # or a new process would run the parent's handlers
                for _ in range(self._count):
                    ours, theirs = context.Pipe()
                    self._idle.put(_Process(connections.enter_context(ours)))
                    with theirs:
                        process = context.Process(target=_serve, args=(self._runner, theirs), daemon=True)
                        process.start()
                    stack.callback(process.join)
                    stack.callback(process.kill)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def submit(self, batch: Batch) -> None:
        """Queue a batch for the next free process."""
        before, self._extent = self._extent, Future()
        self._under_way.append(self._threads.submit(self._run, batch, before, self._extent))

    def next_results(self) -> Iterator[Stepped]:
        """Those of the oldest batch. All that comes before it in the output is now known, and so is its place."""
        process, results, kept_bytes = self._under_way.popleft().result()
        if kept_bytes:
            process.offsets.append(self._output_bytes)
            self._output_bytes += kept_bytes
            yield from results
        else:
            written = yield from self._runner.write_in_parent(results, self._output_bytes)
            self._output_bytes += written

    def finish(self) -> None:
        """Call this once all results have been taken."""
        for _ in range(self._count):
            self._idle.get().write_what_is_due()

    def _run(
        self, batch: Batch, earlier: Future[Extent], with_batch: Future[Extent]
    ) -> tuple[_Process, list[Stepped], int]:
        process = self._idle.get()
        try:
            own = process.call("read", batch)
            before = earlier.result().before(batch)
            with_batch.set_result(before.plus(own))
            process.write_what_is_due()
            results, kept_bytes = process.call("run_for_parent", before)
            if isinstance(batch, list):
                for sent, (record, _) in zip(batch, results, strict=True):
                    record.text = sent.text
            return process, results, kept_bytes
        finally:
            with_batch.cancel()  # If this batch could not be read, the next must not wait for it.
            self._idle.put(process)


def _serve(runner: BatchRunner, connection: Connection) -> None:
    Thread(target=_end_with_parent, daemon=True).start()
    for number in signals.SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # these may reach the whole group, and the parent handles them
    gc.freeze()  # or each full collection would copy the pages that it shares with the parent
    with suppress(EOFError, OSError):
        while True:
            connection.send(_answer(runner, *connection.recv()))


def _end_with_parent() -> None:
    """At once, and not after the batch: a forked process holds its parent's locks, which the next run needs."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _answer(runner: BatchRunner, method: str, argument: object) -> object:
    try:
        return getattr(runner, method)(argument)
    except (OSError, JobError) as error:  # such as a full disk
        return error
