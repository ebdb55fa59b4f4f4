"""One caller's things, by kind and id.

A thing lies at `URL/v1/CALLER/KIND/NAME`, where the caller and the name are digests. So no id leads out of its caller's
folder, and another caller's id finds nothing. A write is whole or absent, and the last one wins. A thing expires `days`
after its last write.
"""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import BinaryIO, NoReturn

from milena.topics.config.store import StoreSettings
from milena.topics.store.backends import backend_for
from milena.topics.store.backends.base import PIECE_BYTES, THINGS, partial_beside
from milena.topics.store.exceptions import NotStored, StoreError, StoreUnavailable
from milena.topics.store.files import Files
from milena.topics.store.ids import digest, name_of
from milena.topics.store.usage import PAUSE_PER_SECOND_OF_LISTING, Usage, expired_until

_DIGEST = re.compile("[0-9a-f]{40}")
_USUAL_SWEEP_SECONDS = 60
_LONGEST_SWEEP_SECONDS = 6 * 3600


class Store:
    """Making one reaches nothing, and it needs no closing. Raises SetupError."""

    def __init__(self, settings: StoreSettings) -> None:
        self.settings = settings
        self._files = Files(backend_for(settings), settings.timeout)
        self.outcomes = self._files.outcomes
        self._callers: dict[str, CallerStore] = {}

    def of(self, caller: str) -> "CallerStore":
        return self._in_folder(digest(caller))

    async def callers(self) -> list["CallerStore"]:
        """Of all who have stored something, for work that goes on after a restart."""
        return [self._in_folder(name) for name in await self._files.folders(THINGS) if _DIGEST.fullmatch(name)]

    async def sweep(self) -> None:
        """A caller's folder that cannot be read does not keep the others from being swept."""
        failure = None
        for caller in await self.callers():
            try:
                await caller.usage.sweep()
            except StoreError as error:
                failure = error
        if failure:
            raise failure

    async def sweep_for_ever(self) -> NoReturn:
        """Any number of processes may do so at once. The more there is to list, the longer each pauses."""
        least_pause = min(max(self.settings.days * 86400 / 10, 1), _USUAL_SWEEP_SECONDS)
        while True:
            began, pause = time.monotonic(), 0.0
            with suppress(StoreError):  # It has been logged and counted.
                await self.sweep()
                pause = min(PAUSE_PER_SECOND_OF_LISTING * (time.monotonic() - began), _LONGEST_SWEEP_SECONDS)
            await asyncio.sleep(max(pause, least_pause))

    async def check(self) -> None:
        """Writes, reads, lists and deletes a few bytes. Raises StoreError."""
        folder, data = f"{THINGS}/{digest('')}/checks", secrets.token_bytes(16)  # No caller has an empty name.
        path = partial_beside(f"{folder}/")  # So a sweep removes it, if this cannot.
        await self._files.write(path, data, len(data))
        with suppress(NotStored):
            found = [piece async for piece in self._files.read(path, 0, written_after=0)]
            listed = [entry.path async for entries in self._files.walk(folder) for entry in entries]
            await self._files.delete(path)
            if found == [data] and path in listed:
                return
        raise StoreUnavailable("The store does not give back what was just written.")

    def _in_folder(self, name: str) -> "CallerStore":
        if name not in self._callers:
            self._callers[name] = CallerStore(self._files, self.settings, f"{THINGS}/{name}")
        return self._callers[name]


class CallerStore:
    """Every method may raise StoreError. A `kind` is a word of Milena's own, such as `responses`."""

    def __init__(self, files: Files, settings: StoreSettings, folder: str) -> None:
        self._files, self._settings, self._folder = files, settings, folder
        self.usage = Usage(files, settings, folder)
        self.seconds, self.thing_bytes = settings.days * 86400, settings.thing_bytes

    async def check_room(self, size: int) -> None:
        """Raises what a `put` of a new thing would now, so that a call can be refused before it is paid for."""
        await self.usage.check_room(size)
        await self._files.check_writable(self._folder)

    async def put(self, kind: str, thing_id: str, data: bytes) -> None:
        await self._write(self._path(kind, thing_id), bytes(data), len(data))

    async def put_first(self, kind: str, thing_id: str, data: bytes) -> bytes:
        """Only the first write of an id counts, in whichever process, and this gives its data.

        Raises NotStored if that has expired and still awaits the sweep.
        """
        path = self._path(kind, thing_id)
        await self.usage.check_room(len(data), path)
        if not await self._files.create(path, data):
            return await self._read(path)
        self.usage.add(1, len(data))
        return data

    async def put_pieces(self, kind: str, thing_id: str, pieces: AsyncIterable[bytes]) -> int:
        """For a thing too large for memory. Returns its size. If `pieces` raises, nothing is stored."""
        path, gathered, size = self._path(kind, thing_id), bytearray(), 0
        spool: BinaryIO | None = None
        with ExitStack() as stack:
            async for piece in pieces:
                size += len(piece)
                self.usage.check_size(size)
                gathered += piece
                if len(gathered) >= PIECE_BYTES:
                    spool = spool or stack.enter_context(await self._files.spool())
                    await self._files.run(partial(_append, spool, gathered), size=len(gathered))
                    gathered = bytearray()
            if spool:
                await self._files.run(partial(_append, spool, gathered))
                spool.seek(0)
            await self._write(path, spool or bytes(gathered), size)
        return size

    async def mark(self, kind: str, thing_id: str, note: bytes = b"") -> None:
        """A tiny thing, as of a deletion. No limit refuses it, so a caller can always stop a call or make room."""
        await self._files.write(self._path(kind, thing_id), note, 0)
        self.usage.add(bool(note), len(note))

    async def get(self, kind: str, thing_id: str) -> bytes:
        """Raises NotStored."""
        return await self._read(self._path(kind, thing_id))

    def get_pieces(self, kind: str, thing_id: str, start: int = 0) -> AsyncIterator[bytes]:
        """From the byte `start` on. Raises NotStored, when the first piece is asked for."""
        return self._files.read(self._path(kind, thing_id), start, expired_until(self._settings))

    async def delete(self, kind: str, thing_id: str) -> None:
        """What is not there is no error."""
        with suppress(NotStored):
            deleted = await self._files.delete(self._path(kind, thing_id))
            self.usage.add(-bool(deleted.size), -deleted.size)

    async def delete_kind(self, kind: str) -> None:
        async for entries in self._files.walk(f"{self._folder}/{kind}"):
            await self._files.delete_many([entry.path for entry in entries])
            self.usage.add(-sum(bool(entry.size) for entry in entries), -sum(entry.size for entry in entries))

    async def each(
        self, kind: str, *, newest_first: bool = True, after: str | None = None, but_for: Iterable[str] = ()
    ) -> AsyncIterator[bytes]:
        """The things whose ids `new_id` made, in order, each read when it is asked for. The last two take ids."""
        folder = f"{self._folder}/{kind}"
        is_thing = re.compile(rf"{re.escape(folder)}/[0-9a-f]+").fullmatch
        paths = [entry.path async for entries in self._files.walk(folder) for entry in entries if is_thing(entry.path)]
        if after is not None:
            last = self._path(kind, after)
            paths = [path for path in paths if (path < last if newest_first else path > last)]
        passed_over = {self._path(kind, thing_id) for thing_id in but_for}
        for path in sorted(set(paths) - passed_over, reverse=newest_first):
            with suppress(NotStored):
                yield await self._read(path)

    async def _read(self, path: str) -> bytes:
        return b"".join([piece async for piece in self._files.read(path, 0, expired_until(self._settings))])

    async def _write(self, path: str, content: bytes | BinaryIO, size: int) -> None:
        await self.usage.check_room(size, path)
        self.usage.add(bool(size), size)  # First, so that writes at the same moment cannot all take the last room.
        try:
            await self._files.write(path, content, size)
        except StoreError:
            self.usage.add(-bool(size), -size)
            raise

    def _path(self, kind: str, thing_id: str) -> str:
        return f"{self._folder}/{kind}/{name_of(thing_id)}"


def _append(spool: BinaryIO, data: bytearray) -> None:
    spool.write(data)
    spool.flush()
