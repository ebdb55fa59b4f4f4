"""Notices that a provider is down while calls wait for it. Their own timeout may come long after it is back."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

LOOK_SECONDS = 5.0


class Liveness:
    def __init__(self, ask_if_down: Callable[[], Awaitable[bool]]) -> None:
        self.waiting_calls = 0
        self.has_heard = False  # any status, since the last look
        self._ask_if_down, self._down_at = ask_if_down, -math.inf

    async def watch(self) -> None:
        """Runs until cancelled. It asks only after calls have waited from one look to the next with nothing heard."""
        while True:
            were_waiting, self.has_heard = self.waiting_calls > 0, False
            await asyncio.sleep(LOOK_SECONDS)
            if were_waiting and self.waiting_calls and not self.has_heard:
                await self.is_down()

    async def is_down(self) -> bool:
        if is_down := await self._ask_if_down():
            self._down_at = time.monotonic()
        return is_down

    async def was_down_since(self, moment: float) -> bool:
        return self._down_at > moment or await self.is_down()
