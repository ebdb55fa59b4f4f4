"""What a service that holds many connections asks of its process."""

import asyncio
import resource
import signal
from contextlib import suppress

_ENOUGH_FILES = 65_536
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def allow_many_connections() -> None:
    """Each open stream takes a file descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def stop_on_signals() -> asyncio.Event:
    """The first SIGINT or SIGTERM sets the event. The second ends the process at once."""
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop() -> None:
        stopping.set()
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    return stopping
