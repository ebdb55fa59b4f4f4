"""Embeddings. One input is written for `embedContent` or a batch file, and several for `batchEmbedContents`."""

from typing import Final

from milena.ir.exceptions import TranslationError
from milena.ir.formats.gemini.content import read_parts, write_parts
from milena.ir.formats.gemini.http import api_of_method, resource_name
from milena.ir.losses.remainders import ANSWER_BOOKKEEPING, Remainders
from milena.ir.losses.report import Report
from milena.ir.model import Embedding, EmbeddingInput, EmbeddingRequest, EmbeddingResponse, Json, Usage
from milena.ir.operations.endpoints import EmbeddingEndpoint
from milena.ir.wire.gemini_spelling import put_listed, take_listed, to_camel_case, to_source_case
from milena.ir.wire.reading import leave, need, need_objects, spell, take, take_inside
from milena.ir.wire.vectors import read_vector
from milena.ir.wire.writing import put, restore, spelled

_OPTIONS: Final[dict[str, tuple[str, type]]] = {
    "dimensions": ("outputDimensionality", int),
    "task": ("taskType", str),
    "title": ("title", str),
}
_CONFIG: Final = "embedContentConfig"
_TOKENS: Final = "usageMetadata.promptTokenCount"


def _is_request(body: Json) -> bool:
    requests = body.get("requests")
    first = requests[0] if type(requests) is list and requests else body
    content = first.get("content") if type(first) is dict else None
    # A candidate of a chat's answer has such content too, but by the model.
    return type(content) is dict and "parts" in content and content.get("role") != "model"


def _read_request(body: Json) -> EmbeddingRequest:
    request = EmbeddingRequest([], path="request", respelled=to_camel_case(body, "request"))
    request.is_single = "requests" not in body
    for item, path in [(body, "request")] if request.is_single else need_objects(body, "requests", "request"):
        given = EmbeddingInput([], path=path)
        if (named := take(item, "model", str, path)) is not None:
            model = named.removeprefix("models/")
            if request.model not in (None, model):
                raise TranslationError("invalid-shape", "the inputs of one call name one model", f"{path}.model")
            request.model = model
            spell(given, "model_in_body", named.removesuffix(model))
        _take_input(item, given)
        request.inputs.append(given)
    request.rest = None if request.is_single else body or None
    return request


def _take_input(item: Json, given: EmbeddingInput) -> None:
    content = need(item, "content", dict, given.path)
    given.parts = read_parts(take_listed(content, "parts", f"{given.path}.content", given))
    leave(item, "content", content)
    for field, (member, kind) in _OPTIONS.items():
        if (value := take_inside(item, _CONFIG, member, kind, given.path)) is not None:
            member = f"{_CONFIG}.{member}"
        else:
            value = take(item, member, kind, given.path)
        if value is not None:
            setattr(given, field, value)
            spell(given, field, member)
    given.rest = item or None


def _write_request(request: EmbeddingRequest, own: bool, report: Report) -> Json:
    if request.user:
        report.add("metadata", "request.user")
    is_single = len(request.inputs) == 1 and (request.is_single or not own)
    inputs = [_write_input(given, request, not is_single, own, report) for given in request.inputs]
    out: Json = inputs[0] if is_single else restore({"requests": inputs}, request, own)
    return to_source_case(out, "request", request.respelled) if own and request.respelled else out


def _write_input(given: EmbeddingInput, request: EmbeddingRequest, is_listed: bool, own: bool, report: Report) -> Json:
    out: Json = {"content": {}}
    prefix = spelled(given, "model_in_body", own) if own or not is_listed else "models/"
    if prefix is not None and request.model:
        out["model"] = resource_name(request.model) if prefix else request.model.removeprefix("models/")
    put_listed(out["content"], "parts", write_parts(given.parts, own, report), given, own)
    for field, (member, _) in _OPTIONS.items():
        if (value := getattr(given, field)) is not None:
            is_in_config = spelled(given, field, own) == f"{_CONFIG}.{member}"
            put(out, f"{_CONFIG}.{member}" if is_in_config else member, value)
    return restore(out, given, own)


def _is_answer(body: Json) -> bool:
    listed = body.get("embeddings")
    first = listed[0] if type(listed) is list and listed else body.get("embedding")
    return type(first) is dict and "values" in first


def _read_answer(body: Json) -> EmbeddingResponse:
    response = EmbeddingResponse([], is_single="embeddings" not in body, path="response")
    if response.is_single:
        items = [(need(body, "embedding", dict, "response"), "response.embedding")]
    else:
        items = need_objects(body, "embeddings", "response")
    for item, path in items:
        values = read_vector(need(item, "values", list, path), f"{path}.values")
        response.embeddings.append(Embedding(values, path=path, rest=item or None))

    if (tokens := take_inside(body, "usageMetadata", "promptTokenCount", int, "response")) is not None:
        response.usage = Usage(tokens, path="response.usageMetadata")
    else:
        response.usage = _take_batch_usage(body)
    response.rest = body or None
    return response


def _take_batch_usage(body: Json) -> Usage | None:
    """Google's JSON may hold a 64-bit integer as a string."""
    given = body.get("tokenCount")
    is_text = type(given) is str and given.isascii() and given.isdecimal() and len(given) < 20
    if not (is_text or type(given) is int):
        return None
    form = "text" if is_text else "batch"
    return Usage(int(body.pop("tokenCount")), path="response.tokenCount", spelling={"form": form})


def _write_answer(response: EmbeddingResponse, own: bool, report: Report) -> Json:
    items = [restore({"values": embedding.values}, embedding, own) for embedding in response.embeddings]
    out: Json = {"embedding": items[0]} if response.is_single and len(items) == 1 else {"embeddings": items}
    if usage := response.usage:
        form = spelled(usage, "form", own)
        put(out, "tokenCount" if form else _TOKENS, str(usage.input_tokens) if form == "text" else usage.input_tokens)
    return restore(out, response, own)


EMBEDDINGS: Final = EmbeddingEndpoint(
    is_request=_is_request,
    is_answer=_is_answer,
    read_request=_read_request,
    write_request=_write_request,
    read_answer=_read_answer,
    write_answer=_write_answer,
    http=(
        api_of_method("/v1beta", "embedContent", "content"),
        api_of_method("/v1beta", "batchEmbedContents", "requests"),
    ),
    remainders=Remainders(
        silent="role totalTokenCount",
        containers=f"content {_CONFIG} usageMetadata",
        codes={
            "bookkeeping": f"{ANSWER_BOOKKEEPING} sdkHttpResponse shape",
            "metadata": "truncated statistics",
            "setting": "autoTruncate documentOcr audioTrackExtraction",
            "usage-detail": "tokenCount metadata",
        },
    ),
    max_inputs=100,
)
