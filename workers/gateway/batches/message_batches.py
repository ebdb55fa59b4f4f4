"""Anthropic's Message Batches."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, get_args

from aiohttp import web

from milena.ir.model import Json
from milena.topics.contract import ANTHROPIC_BETA
from milena.topics.store import CallerStore
from milena.workers.gateway.batches import http
from milena.workers.gateway.batches.creating import create_batch
from milena.workers.gateway.batches.run import cancel
from milena.workers.gateway.batches.runner import Runner
from milena.workers.gateway.batches.stored import CREATIONS, Ending, Order, Outcome, Standing, StoredBatch, clear_away
from milena.workers.gateway.endpoints import Endpoint, Visit

_API: Literal["anthropic-batch"] = "anthropic-batch"
_FORMAT, _PATH = "anthropic", "/messages/batches"
_OWN_BETA = "message-batches-"  # The SDK's `beta` client adds it, and it is nothing to a single call.
_OF_PROXIES = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP")


@dataclass
class MessageBatches:
    _runner: Runner
    _uploads: http.Uploads

    def endpoints(self) -> list[Endpoint]:
        """They must come before OpenAI's, whose paths are the ends of these."""
        return [
            Endpoint("POST", _PATH, _FORMAT, self._create),
            Endpoint("GET", _PATH, _FORMAT, self._list),
            Endpoint("GET", f"{_PATH}/{http.ID}", _FORMAT, self._retrieve),
            Endpoint("GET", f"{_PATH}/{http.ID}/results", _FORMAT, self._results),
            Endpoint("POST", f"{_PATH}/{http.ID}/cancel", _FORMAT, self._cancel),
            Endpoint("DELETE", f"{_PATH}/{http.ID}", _FORMAT, self._delete),
        ]

    async def _create(self, visit: Visit) -> web.StreamResponse:
        store, request = visit.store("A batch"), visit.request
        betas = ",".join(request.headers.getall(ANTHROPIC_BETA, ())).encode(errors="replace").decode().split(",")
        passed_on = ",".join(beta for beta in map(str.strip, betas) if not beta.startswith(_OWN_BETA))
        order = Order(api=_API, format=_FORMAT, betas=passed_on)
        await http.accept_body(request, order.rules.max_bytes)
        with self._uploads.one_more(visit.caller):
            pieces = http.receive(request.content.readany, order.rules.max_bytes)
            batch = await create_batch(self._runner, visit, store, order, pieces)
        return await http.send_json(visit, _as_json(visit, batch, Standing()))

    async def _load(self, visit: Visit) -> tuple[CallerStore, StoredBatch, Standing]:
        store = visit.store("A batch")
        batch = StoredBatch.decode(await store.get(_API, visit.path["id"]))
        return store, batch, await self._runner.standing(store, batch)

    async def _retrieve(self, visit: Visit) -> web.StreamResponse:
        _, batch, standing = await self._load(visit)
        return await http.send_json(visit, _as_json(visit, batch, standing))

    async def _results(self, visit: Visit) -> web.StreamResponse:
        store, _, standing = await self._load(visit)
        if standing.ending is None:
            raise http.invalid("The batch has no results until it has ended.")
        return await http.send_content(visit, store, standing.ending.output)

    async def _cancel(self, visit: Visit) -> web.StreamResponse:
        store, batch, standing = await self._load(visit)
        if standing.ending is None:
            standing.cancelled_at = (await cancel(store, batch)).at
        elif standing.cancelled_at is None:
            raise http.invalid("The batch has ended, so it cannot be canceled.")
        return await http.send_json(visit, _as_json(visit, batch, standing))

    async def _delete(self, visit: Visit) -> web.StreamResponse:
        store, batch, standing = await self._load(visit)
        if standing.ending is None:
            raise http.invalid("A batch can be deleted only once it has ended. Cancel it first.")
        await clear_away(store, batch)
        await standing.ending.output.delete(store)
        if await StoredBatch.find(store, batch.fingerprint, CREATIONS) == batch:  # A later one may have been the same.
            await store.delete(CREATIONS, batch.fingerprint)
        if batch.claim:
            await store.delete(CREATIONS, batch.claim)
        await store.delete(_API, batch.id)  # Before its ending, or it would pass for a batch that has yet to run.
        await store.delete(Ending.kind, batch.id)
        deleted = {"id": batch.id, "message_batch_id": batch.id, "type": "message_batch_deleted"}
        return await http.send_json(visit, deleted)

    async def _list(self, visit: Visit) -> web.StreamResponse:
        store, query, size = visit.store("A batch"), visit.request.query, http.page_size(visit, 20, 1000)
        before = query.get("before_id")

        async def batches() -> AsyncIterator[Json]:
            async for data in store.each(_API, newest_first=not before, after=before or query.get("after_id") or None):
                batch = StoredBatch.decode(data)
                yield _as_json(visit, batch, await self._runner.standing(store, batch))

        return await http.send_json(visit, await http.page(batches(), size, is_reversed=bool(before)))


def _as_json(visit: Visit, batch: StoredBatch, standing: Standing) -> Json:
    ending = standing.ending
    counts = ending.progress.counts if ending else {}  # The API counts all as processing until the batch has ended.
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if ending else "canceling" if standing.cancelled_at else "in_progress",
        "request_counts": {"processing": 0 if ending else batch.total}
        | {outcome: counts.get(outcome, 0) for outcome in get_args(Outcome)},
        "created_at": _time(batch.created_at),
        "expires_at": _time(batch.expires_at),
        "cancel_initiated_at": _time(standing.cancelled_at),
        "ended_at": _time(ending.at if ending else None),
        "archived_at": None,
        "results_url": f"{_origin(visit.request)}/v1{_PATH}/{batch.id}/results" if ending else None,
    }


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _origin(request: web.BaseRequest) -> str:
    """The SDK sends its key to this. Behind a proxy it cannot be known, and the SDK puts its base URL in its place."""
    address = request.get_extra_info("sockname")
    is_own_port = address and request.host.endswith(f":{address[1]}")
    is_direct = is_own_port and request.host.isascii() and not any(name in request.headers for name in _OF_PROXIES)
    return f"http://{request.host}" if is_direct else ""
