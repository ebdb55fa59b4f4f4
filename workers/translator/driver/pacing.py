"""How much input may go into one transaction.

A transaction that cannot be written within its timeout is aborted, and would be at every retry. How much can be written
depends on quotas and on the network, which a client cannot look up. So the size starts small and doubles while commits
are quick. It halves when one is slow or throttled, and falls further when one times out, down to a single record.
"""

import time

_FIRST_BYTES = 256 << 10
_MOST_BYTES = 4 << 20
_LEAST_BYTES = 16 << 10  # unless a transaction has timed out
_SLOW_SHARE = 0.1  # of the timeout


class Pacing:
    def __init__(self, timeout_seconds: float) -> None:
        self.input_bytes = _FIRST_BYTES
        self._slow_seconds = _SLOW_SHARE * timeout_seconds
        self._throttled_until = 0.0

    @property
    def throttled_for(self) -> float:
        """The seconds for which a quota still keeps the worker from writing."""
        return max(self._throttled_until - time.monotonic(), 0.0)

    def note_throttling(self, seconds: float) -> None:
        self._throttled_until = time.monotonic() + seconds

    def committed(self, input_bytes: int, seconds: float) -> None:
        if self.throttled_for or seconds > self._slow_seconds:
            self.input_bytes = min(self.input_bytes, max(input_bytes // 2, _LEAST_BYTES))
        else:
            self.input_bytes = max(self.input_bytes, min(input_bytes * 2, _MOST_BYTES))

    def timed_out(self, input_bytes: int) -> None:
        self.input_bytes = max(min(self.input_bytes, input_bytes) // 4, 1)
