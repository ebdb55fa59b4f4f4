"""Processes that run a step over batches of records, each on a connection of its own.

The standard library's pools share one pipe for all results, and wait for ever if a process dies while it writes to it.
"""

import gc
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from milena.workers.files import stopping
from milena.workers.files.problems import JobError, Record

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

# A forked process has nothing to import, but is safe only on Linux, and only while the job has started no thread.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@contextmanager
def started(step: Callable[[Record], Any], count: int) -> Iterator[list["Connection"]]:
    """Send a connection one batch, and receive its results before sending the next."""
    from multiprocessing import get_context  # here, because most runs are too short to need it

    context: Any = get_context(_START_METHOD)
    connections = []
    with ExitStack() as stack:
        with stopping.deferred():  # or a new process would run the parent's handlers
            for _ in range(count):
                ours, theirs = context.Pipe()
                connections.append(stack.enter_context(ours))
                with theirs:
                    process = context.Process(target=_serve, args=(step, theirs, ours), daemon=True)
                    process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
        yield connections


@contextmanager
def death_explained() -> Iterator[None]:
    """For sending and receiving."""
    try:
        yield
    except (EOFError, OSError):
        raise JobError("a translating process was killed, perhaps for want of memory; try fewer --jobs") from None


def _serve(step: Callable[[Record], Any], connection: "Connection", parents_end: "Connection") -> None:
    parents_end.close()  # or this process would not notice that its parent has died
    for number in stopping.SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # these may reach the whole group, and the parent handles them
    gc.freeze()  # or each full collection would copy the pages that it shares with the parent
    with suppress(EOFError, OSError):
        while True:
            connection.send([step(record) for record in connection.recv()])
