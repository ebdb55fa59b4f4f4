"""Stopping a run on a signal, so that it unwinds and leaves no partial file."""

import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

TERMINATIONS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
SIGNALS = [signal.SIGINT, *TERMINATIONS]

_CLEAN_UP_SECONDS = 1.0  # a second signal so soon would only cut the clean-up short


@contextmanager
def raised_on(signals: Iterable[int]) -> Iterator[Callable[[], None]]:
    """Gives a function that raises again if a signal has come.

    A handler's exception can be lost: Python's buffered files, for one, turn it into an error about a closed file.
    """
    received: list[int] = []
    quiet_until = 0.0

    def check() -> None:
        if received:
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])

    def stop(number: int, frame: object) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _CLEAN_UP_SECONDS
            received.append(number)
            check()

    with ExitStack() as stack:
        stack.callback(check)
        for number in signals:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as SIGHUP is under nohup
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield check


@contextmanager
def deferred() -> Iterator[None]:
    """For a few quick steps that must not be cut short."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            stack.callback(
                signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            )
        yield
