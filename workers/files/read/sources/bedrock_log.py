"""Bedrock's model invocation logs."""

from pathlib import Path, PurePosixPath
from typing import Any

from milena.ir import MAX_BODY_BYTES
from milena.ir.model import Json
from milena.workers.files.exceptions import Rejected, Skipped
from milena.workers.files.exchange import Exchange, as_object, as_text
from milena.workers.files.read.inputs import open_stored, unpacked
from milena.workers.files.read.json_text import parse
from milena.workers.files.read.sources.base import Source
from milena.workers.files.read.sources.bedrock_batch import body_format

_STATUS = {
    "ValidationException": 400,
    "ServiceQuotaExceededException": 400,
    "AccessDeniedException": 403,
    "ResourceNotFoundException": 404,
    "ModelTimeoutException": 408,
    "ModelErrorException": 424,
    "ThrottlingException": 429,
    "ModelNotReadyException": 429,
    "ServiceUnavailableException": 503,
}


def _matches(record: Json) -> bool:
    return record.get("schemaType") == "ModelInvocationLog"


def _read(record: Json, file: str) -> Exchange:
    operation = str(record.get("operation"))
    request = _body(record, "input", file)
    if request is None:
        raise Rejected("not-replayable", "the request is not in the log, nor in the data folder beside it")
    format_name = "bedrock" if operation.startswith("Converse") else body_format(request)
    if format_name is None:
        raise Skipped("not a conversation")
    exchange = Exchange(
        id=record.get("requestId"),
        format=format_name,
        model=as_text(record.get("modelId")),
        stream="Stream" in operation or None,
        request=request,
        members={name: record[name] for name in ("timestamp", "requestMetadata") if name in record},
    )
    if code := as_text(record.get("errorCode")):
        exchange.status, exchange.response = _STATUS.get(code, 500), {"message": code}
        exchange.response_format = "bedrock"
    elif (response := _body(record, "output", file)) is not None:
        exchange.response = response
    else:
        exchange.response_missing = "the answer is not in the log, nor in the data folder beside it"
    return exchange


def _body(record: Json, side: str, file: str) -> Any:
    """A body over 100 KB is stored apart. It is found if the log's `data` folder was downloaded with it."""
    holder = as_object(record.get(side))
    inline, pointer = holder.get(f"{side}BodyJson"), as_text(holder.get(f"{side}BodyS3Path"))
    if inline is not None or pointer is None or not file:
        return inline
    path = str(Path(file).parent / "data" / PurePosixPath(pointer).name)
    try:
        with open_stored(path) as packed, unpacked(packed, path) as stored:
            data = stored.read(MAX_BODY_BYTES + 1)
    except Exception:  # absent, or damaged in one of the decompressors' own ways
        return None
    return parse(data, f"{side}.{side}BodyS3Path")


SOURCE = Source("bedrock-log", _matches, _read)
