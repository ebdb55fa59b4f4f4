"""What is stored of files and batches.

The store's last write wins. So a batch's own record never changes, and its cancellation, its progress and its ending
are things of their own. A late write of one cannot undo another.
"""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import ClassVar, Final, Literal, Self, TypeAlias

import msgspec

from milena.ir import ErrorClass, Operation
from milena.topics.store import CallerStore, NotStored
from milena.workers.exchanges.readers import BATCHES
from milena.workers.exchanges.readers.base import Batch
from milena.workers.gateway.exceptions import GatewayError

Api: TypeAlias = Literal["openai-batch", "anthropic-batch"]  # It is also the kind under which a batch is listed.
Outcome: TypeAlias = Literal["succeeded", "errored", "canceled", "expired"]

UNFINISHED, CREATIONS, REQUESTS = "batch-unfinished", "batch-creations", "batch-requests"
_CONTENTS = "file-contents"
VERSION: Final = 1


class _Version(msgspec.Struct):
    version: int


class Versioned(msgspec.Struct, kw_only=True):
    kind: ClassVar[str]
    version: int = VERSION

    @classmethod
    def decode(cls, data: bytes | str) -> Self:
        with suppress(msgspec.DecodeError):
            if msgspec.json.decode(data, type=_Version).version == VERSION:
                return msgspec.json.decode(data, type=cls)
        raise GatewayError("The file or batch is damaged, or a later release of Milena stored it.", ErrorClass.SERVER)

    @classmethod
    async def find(cls, store: CallerStore, thing_id: str, kind: str | None = None) -> Self | None:
        try:
            return cls.decode(await store.get(kind or cls.kind, thing_id))
        except NotStored:
            return None

    async def save(self, store: CallerStore, thing_id: str, kind: str | None = None) -> None:
        await store.put(kind or self.kind, thing_id, msgspec.json.encode(self))


class Content(msgspec.Struct):
    """The bytes of a file or of a batch's results. They lie in volumes, since results may outgrow any one thing."""

    id: str
    size: int = 0
    volumes: int = 0

    async def add_volume(self, store: CallerStore, pieces: AsyncIterator[bytes]) -> None:
        self.size += await store.put_pieces(_CONTENTS, f"{self.id}/{self.volumes}", pieces)
        self.volumes += 1

    async def pieces(self, store: CallerStore) -> AsyncIterator[bytes]:
        for number in range(self.volumes):
            async for piece in store.get_pieces(_CONTENTS, f"{self.id}/{number}"):
                yield piece

    async def delete(self, store: CallerStore) -> None:
        for number in range(self.volumes):
            await store.delete(_CONTENTS, f"{self.id}/{number}")


class StoredFile(Versioned, kw_only=True):
    kind = "files"
    content: Content  # Its id is the file's.
    filename: str
    purpose: str
    created_at: int
    expires_at: int

    async def delete(self, store: CallerStore) -> None:
        await self.content.delete(store)  # First, so that a crash leaves nothing that its caller cannot delete.
        await store.delete(self.kind, self.content.id)

    async def delete_if_expired(self, store: CallerStore) -> bool:
        if has_expired := time.time() >= self.expires_at:
            await self.delete(store)
        return has_expired


class Fault(msgspec.Struct):
    """Why a batch cannot begin."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Order(msgspec.Struct, kw_only=True):
    """What a caller asked for, beside the requests."""

    api: Api
    format: str
    operation: Operation = "chat"
    betas: str = ""
    endpoint: str = ""
    input_file_id: str = ""
    metadata: dict[str, str] | None = None
    output_seconds: int | None = None

    @property
    def rules(self) -> Batch:
        return BATCHES[self.api]


class StoredBatch(Versioned, kw_only=True):
    """It lies under its API's kind. A copy lies under UNFINISHED until it has ended, and one under CREATIONS."""

    id: str
    order: Order
    fingerprint: str  # of the request that created it
    caller: str
    created_at: float
    expires_at: float
    total: int
    faults: list[Fault]  # With any, it has failed, and never runs.
    secret: str  # Its calls' keys follow from this.
    output_id: str
    errors_id: str
    topic: str  # Its answers come in this topic and partition, from this offset on.
    partition: int
    offset: int
    claim: str = ""  # With an Idempotency-Key, the id of the further copy by which gateways agreed on it.


class Cancellation(Versioned, kw_only=True):
    kind = "batch-cancellations"
    at: float


class Progress(Versioned, kw_only=True):
    """It is first stored once Kafka holds the batch's position, and before any request is sent."""

    kind = "batch-progress"
    began_at: float
    counts: dict[Outcome, int] = {}
    finalizing_at: float | None = None


class Ending(Versioned, kw_only=True):
    kind = "batch-endings"
    at: float
    progress: Progress
    cancelled_at: float | None
    output: Content
    errors: Content


class Standing(msgspec.Struct):
    """How a batch stands."""

    progress: Progress | None = None
    cancelled_at: float | None = None
    ending: Ending | None = None

    @classmethod
    async def of(cls, store: CallerStore, batch: StoredBatch) -> Self:
        if not (ending := await Ending.find(store, batch.id)):
            progress, cancellation = await Progress.find(store, batch.id), await Cancellation.find(store, batch.id)
            if not (ending := await Ending.find(store, batch.id)):  # Those two are deleted once there is an ending.
                return cls(progress, cancellation.at if cancellation else None)
        return cls(ending.progress, ending.cancelled_at, ending)


def parts_kind(batch: StoredBatch) -> str:
    return f"batch-parts/{batch.id}"  # Milena made this id, and no caller chose it.


async def clear_away(store: CallerStore, batch: StoredBatch) -> None:
    """Deletes what only a running batch needs. Its mark goes last, so after a crash another gateway does the rest."""
    await store.delete_kind(parts_kind(batch))
    for kind in (REQUESTS, Progress.kind, Cancellation.kind, UNFINISHED):
        await store.delete(kind, batch.id)
