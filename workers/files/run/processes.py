"""Processes that run a step over batches of records, each on a connection of its own.

The standard library's pools share one pipe for all results, and wait for ever if a process dies while it writes to it.
"""

import gc
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from milena.workers.files import signals
from milena.workers.files.exceptions import JobError
from milena.workers.files.records import FileRecord

if TYPE_CHECKING:
    from concurrent.futures import Future
    from multiprocessing.connection import Connection

T = TypeVar("T")

# A forked process has nothing to import, but is safe only on Linux, and only while the job has started no thread.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@contextmanager
def started(step: Callable[[FileRecord], T], count: int) -> Iterator[Callable[[list[FileRecord]], "Future[list[T]]"]]:
    """Gives a function that queues a batch for the next free process."""
    # Imported here because most runs are too short to need them.
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing import get_context
    from queue import SimpleQueue

    context: Any = get_context(_START_METHOD)
    idle: SimpleQueue[Connection] = SimpleQueue()

    def run(batch: list[FileRecord]) -> list[T]:
        connection = idle.get()
        try:
            return _ask(connection, batch)
        finally:
            idle.put(connection)

    # The threads keep the processes fed while the caller reads and writes. None starts before the first batch.
    with ExitStack() as connections, ThreadPoolExecutor(count) as threads, ExitStack() as children:
        with signals.deferred():  # or a new process would run the parent's handlers
            for _ in range(count):
                ours, theirs = context.Pipe()
                idle.put(connections.enter_context(ours))
                with theirs:
                    process = context.Process(target=_serve, args=(step, theirs, ours), daemon=True)
                    process.start()
                children.callback(process.join)
                children.callback(process.kill)
        yield lambda batch: threads.submit(run, batch)


def _ask(connection: "Connection", batch: list[FileRecord]) -> list[Any]:
    try:
        connection.send(batch)
        results: list[Any] = connection.recv()
    except (EOFError, OSError):
        raise JobError("a translating process was killed, perhaps for want of memory; try fewer --jobs") from None
    return results


def _serve(step: Callable[[FileRecord], Any], connection: "Connection", parents_end: "Connection") -> None:
    parents_end.close()  # or this process would not notice that its parent has died
    for number in signals.SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # these may reach the whole group, and the parent handles them
    gc.freeze()  # or each full collection would copy the pages that it shares with the parent
    with suppress(EOFError, OSError):
        while True:
            connection.send([step(record) for record in connection.recv()])
