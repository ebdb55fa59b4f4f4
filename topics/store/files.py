"""A backend as the event loop uses it: in threads of its own, in bounded time, and with the store's exceptions.

A store has a marker file, which holds its version. The first operation makes it. From then on, a thing counts as
missing only while the marker is there. So a deleted bucket, or a folder that is no longer mounted, is an outage and
never a 404.
"""

import asyncio
import errno
import logging
import re
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, Literal, TypeVar

from milena.topics.store.backends.base import PIECE_BYTES, Backend, Entry, partial_beside
from milena.topics.store.exceptions import NotStored, StoreError, StoreFull, StoreUnavailable, Unsupported

Outcome = Literal["ok", "unavailable", "full", "limit"]

MARKER = "milena-store.json"
_MARKER_CONTENT = b'{"version": 1}\n'
_THREADS = 32
_WRITABLE_SECONDS = 1  # For which a write shows that the next will work too.
_ENTRIES_AT_ONCE = 1000
_ERROR_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_FULL_CODES = re.compile("Quota|StorageFull|InsufficientStorage")

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # A command with no log shows the exception itself.


class Files:
    def __init__(self, backend: Backend, timeout: float) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self._backend, self._timeout = backend, timeout
        self._threads = ThreadPoolExecutor(_THREADS, "store")  # One that hangs must not hold up name look-ups.
        self._is_open, self._opening = False, threading.Lock()
        self._changes: dict[str, list[Future[Any]]] = {}  # The writes and deletes of each path that are under way.
        self._changing = threading.Lock()
        self._logged_cause, self._writable_until = "", 0.0

    async def stat(self, path: str) -> Entry:
        return await self.run(lambda: self._backend.stat(path))

    async def read(self, path: str, start: int, written_after: float) -> AsyncIterator[bytes]:
        """A small file takes one passage through a thread."""

        def begin() -> tuple[Entry, Iterator[bytes], bytes]:
            entry, pieces = self._backend.read(path, start)
            return entry, pieces, next(pieces, b"")

        entry, pieces, piece = await self.run(begin)
        if entry.written <= written_after:
            raise NotStored
        left = entry.size - start
        while left > 0:
            if not piece:
                raise self._failure(StoreUnavailable("The store sent only a part of what it holds."))
            yield piece
            if (left := left - len(piece)) > 0:
                piece = await self.run(lambda: next(pieces, b""), may_be_missing=False)

    async def write(self, path: str, content: bytes | BinaryIO, size: int) -> None:
        await self.run(lambda: self._backend.write(path, content), changes=path, size=size, may_be_missing=False)
        self._logged_cause, self._writable_until = "", time.monotonic() + _WRITABLE_SECONDS

    async def create(self, path: str, content: bytes) -> bool:
        """False if the path is there already."""

        def create() -> bool:
            with suppress(FileExistsError):
                self._backend.create(path, content)
                return True
            return False

        return await self.run(create, changes=path, may_be_missing=False)

    async def check_writable(self, folder: str) -> None:
        if time.monotonic() >= self._writable_until:
            path = partial_beside(f"{folder}/")
            await self.write(path, _MARKER_CONTENT, 0)
            await self.delete_many([path])

    async def delete(self, path: str) -> Entry:
        def delete() -> Entry:
            entry = self._backend.stat(path)
            self._backend.delete([path])
            return entry

        return await self.run(delete, changes=path)

    async def delete_many(self, paths: list[str]) -> None:
        await self.run(lambda: self._backend.delete(paths), may_be_missing=False)

    async def walk(self, folder: str) -> AsyncIterator[list[Entry]]:
        with suppress(NotStored):
            entries = await self.run(lambda: self._backend.walk(folder))
            while some := await self.run(lambda: list(islice(entries, _ENTRIES_AT_ONCE))):
                yield some

    async def folders(self, folder: str) -> list[str]:
        try:
            return await self.run(lambda: self._backend.folders(folder))
        except NotStored:
            return []

    async def spool(self) -> BinaryIO:
        return await self.run(self._backend.spool, may_be_missing=False)

    async def run(
        self, operation: Callable[[], _Result], *, changes: str = "", size: int = 0, may_be_missing: bool = True
    ) -> _Result:
        """A thread goes on when its waiter gives up. So changes of one path wait for each other, and stay in order."""
        with self._changing:
            job = self._threads.submit(self._in_thread, operation, [*self._changes.get(changes, ())], may_be_missing)
            if changes:
                self._changes.setdefault(changes, []).append(job)
        if changes:
            job.add_done_callback(partial(self._forget_change, changes))
        seconds = self._timeout + size / PIECE_BYTES
        try:
            async with asyncio.timeout(seconds):
                result = await asyncio.wrap_future(job)
        except TimeoutError:
            raise self._failure(StoreUnavailable(f"The store did not answer in {seconds:.3g} seconds.")) from None
        except (NotStored, Unsupported):
            self.outcomes["ok"] += 1
            raise
        except StoreError as error:
            raise self._failure(error) from None
        self.outcomes["ok"] += 1
        return result

    def _forget_change(self, path: str, job: Future[Any]) -> None:
        with self._changing:
            self._changes[path].remove(job)
            if not self._changes[path]:
                del self._changes[path]

    def _in_thread(self, operation: Callable[[], _Result], earlier: list[Future[Any]], may_be_missing: bool) -> _Result:
        if earlier:
            wait(earlier)
        try:
            self._open()
            try:
                return operation()
            except FileNotFoundError:
                if not may_be_missing:
                    raise
                self._backend.stat(MARKER)
                raise NotStored from None
        except (NotStored, StoreError):
            raise
        except Exception as error:  # Each store's package has error classes of its own.
            raise _explained(error) from None

    def _open(self) -> None:
        if self._is_open:
            return
        with self._opening:
            if self._is_open:
                return
            try:
                marker = b"".join(self._backend.read(MARKER, 0)[1])
            except FileNotFoundError:
                marker = None
            if marker not in (None, _MARKER_CONTENT):
                raise StoreUnavailable(f"The store was written by a later Milena, or its {MARKER} was changed.")
            self._backend.prepare()
            if marker is None:
                self._backend.write(MARKER, _MARKER_CONTENT)
            self._is_open = True

    def _failure(self, error: StoreError) -> StoreError:
        self.outcomes["full" if isinstance(error, StoreFull) else "unavailable"] += 1
        self._writable_until = 0.0
        if str(error) != self._logged_cause:
            self._logged_cause = str(error)
            log.warning("the store fails", extra={"cause": self._logged_cause})
        return error


def _explained(error: Exception) -> StoreError:
    """The error's own text may hold a path, and S3's a session token."""
    text = str(error)
    code = found[1] if (found := _ERROR_CODE.search(text)) else ""
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _FULL_CODES.search(code):
        return StoreFull("The store is full.")
    if isinstance(error, FileNotFoundError):
        return StoreUnavailable("The store cannot be used: its bucket or folder is not there.")
    if "error sending request" in text:
        return StoreUnavailable("The store cannot be reached.")
    cause = code or getattr(error, "strerror", None) or type(error).__name__
    return StoreUnavailable(f"The store cannot be used: {cause}.")
