"""What a caller holds, for its limits, and the sweep that removes what has expired.

No write lists the store. A process knows its last count of a caller's folder, and what it has itself written and
deleted since. That takes a replaced thing for a new one, so it counts again before it refuses a write. What other
processes write is seen at the next count. An empty thing, such as a mark, is not counted.
"""

import asyncio
import re
import time
from contextlib import suppress

from milena.topics.config.store import StoreSettings
from milena.topics.store.backends.base import PARTIAL
from milena.topics.store.exceptions import NotStored, StoreFull, TooLarge
from milena.topics.store.files import Files

PAUSE_PER_SECOND_OF_LISTING = 50

# Whatever else lies in a caller's folder is not Milena's to count or remove.
_THING = re.compile(r".*/(?:[0-9a-f]{12})?[0-9a-f]{40}")
_PARTIAL_FILE = re.compile(rf".*/{re.escape(PARTIAL)}[0-9a-f]{{16}}")
_PARTIAL_SECONDS = 3600  # After this long with no new byte, its writer is dead.
_RECOUNT_SECONDS = 2  # For which a write waits for a new count.
_GROWTH_AT_LIMIT = 4096  # So that a batch of a caller at its limit can still be marked as ended.


def expired_until(settings: StoreSettings) -> float:
    """What was written up to this Unix time has expired."""
    return time.time() - settings.days * 86400


class Usage:
    def __init__(self, files: Files, settings: StoreSettings, folder: str) -> None:
        self._files, self._settings, self._folder = files, settings, folder
        self._added_things = self._added_bytes = 0  # By this process, since it started.
        self._other_things = self._other_bytes = 0  # The last count, less what had been added by then.
        self._recount_at = 0.0

    @property
    def things(self) -> int:
        return self._other_things + self._added_things

    @property
    def bytes(self) -> int:
        return self._other_bytes + self._added_bytes

    @property
    def share_of_limit(self) -> float:
        return max(self.things / self._settings.things_per_caller, self.bytes / self._settings.bytes_per_caller, 0)

    def add(self, things: int, size: int) -> None:
        self._added_things += things
        self._added_bytes += size
        if things < 0:  # A caller that makes room may have had other processes make some too.
            self._recount_at = 0.0

    def check_size(self, size: int) -> None:
        if size > (limit := self._settings.thing_bytes):
            self._files.outcomes["limit"] += 1
            raise TooLarge(f"The store takes no thing of more than {limit:,} bytes (store.thing_bytes).")

    async def check_room(self, size: int, path: str | None = None) -> None:
        """Raises StoreFull. A thing at `path` would be replaced."""
        self.check_size(size)
        if self._limit_met(1, size) and time.monotonic() >= self._recount_at:
            await self._recount()
        if not (limit := self._limit_met(1, size)):
            return
        if path:
            with suppress(NotStored):
                growth = size - (await self._files.stat(path)).size
                if growth <= _GROWTH_AT_LIMIT or not self._limit_met(0, growth):
                    return
        self._files.outcomes["limit"] += 1
        raise StoreFull(f"This caller may store at most {limit}. Delete something, or wait for it to expire.")

    async def sweep(self) -> None:
        """Removes what has expired, and counts the rest."""
        things, size = -self._added_things, -self._added_bytes
        expired, abandoned = expired_until(self._settings), time.time() - _PARTIAL_SECONDS
        async for entries in self._files.walk(self._folder):
            unwanted = []
            for entry in entries:
                is_thing = _THING.fullmatch(entry.path)
                if is_thing and entry.written > expired:
                    things, size = things + bool(entry.size), size + entry.size
                elif is_thing or (_PARTIAL_FILE.fullmatch(entry.path) and entry.written < abandoned):
                    unwanted.append(entry.path)
            if unwanted:
                await self._files.delete_many(unwanted)
        self._other_things, self._other_bytes = things, size

    async def _recount(self) -> None:
        began = time.monotonic()
        self._recount_at = began + _RECOUNT_SECONDS
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.sweep(), _RECOUNT_SECONDS)
        finally:
            self._recount_at = began + PAUSE_PER_SECOND_OF_LISTING * (time.monotonic() - began)

    def _limit_met(self, things: int, size: int) -> str | None:
        if things and self.things + things > self._settings.things_per_caller:
            return f"{self._settings.things_per_caller:,} things (store.things_per_caller)"
        if self.bytes + size > self._settings.bytes_per_caller:
            return f"{self._settings.bytes_per_caller:,} bytes (store.bytes_per_caller)"
        return None
