"""Keeps a backlog from using up a service's CPU while there are interactive calls.

Such a call passes through each service's event loop and through the broker many times. If a backlog keeps them busy, it
waits at every pass, however early its turn with the provider comes. So a backlog rests for as long as it takes to keep
the loop's thread within a share of one core. No rest is longer than a bound, so a backlog moves even if the interactive
calls alone take more than that share.
"""

import math
import time
from collections.abc import Callable

_QUIET_AFTER_INTERACTIVE_SECONDS = 60.0  # An answer is on its way then, and more calls are likely.
_MOST_OWED_SECONDS = 0.1  # so that one costly call is soon forgotten


class CpuShare:
    """`now` is always from one monotonic clock."""

    def __init__(self, share: float, longest_rest: float, cpu_seconds: Callable[[], float] = time.thread_time) -> None:
        self._share, self._longest_rest, self._cpu_seconds = share, longest_rest, cpu_seconds
        self._interactive_until = self._looked_at = -math.inf
        self._used = self._owed = 0.0

    def note_interactive(self, now: float) -> None:
        self._interactive_until = now + _QUIET_AFTER_INTERACTIVE_SECONDS

    def has_interactive_calls(self, now: float) -> bool:
        return now < self._interactive_until

    def rest_seconds(self, now: float) -> float:
        """For a backlog that has just had its turn."""
        if not self.has_interactive_calls(now):
            return 0.0
        used = self._cpu_seconds()
        owed = self._owed + (used - self._used) / self._share - (now - self._looked_at)
        self._owed = min(max(owed, 0.0), _MOST_OWED_SECONDS)
        self._looked_at, self._used = now, used
        return min(self._owed, self._longest_rest)
