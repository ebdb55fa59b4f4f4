"""Gemini's generateContent, on the Gemini API and on Vertex.

A request is a list of `contents`, each of the user or the model, that hold untyped parts (content.py). Calls need no
ids, and a result is then paired with its call by name and order. Any part can carry a signature, which Gemini 3 wants
back on the first call of each step. An answer is a list of candidates, and each chunk of a stream is a small answer.

The API is protobuf behind JSON, so clients spell one request in many ways: names in camel or snake case, enumerations
in either case or as numbers, one object for a list of one. The readers take them all, and note which was used
(wire/gemini_spelling.py), so that a round trip gives the same JSON.
"""

from msgspec.structs import replace

from milena.ir.format import BodyKind, Format
from milena.ir.formats.gemini import answer, http, request
from milena.ir.formats.gemini.counts import COUNTS
from milena.ir.formats.gemini.embeddings import EMBEDDINGS
from milena.ir.formats.gemini.errors import write_error
from milena.ir.formats.gemini.stream import GeminiReader, GeminiWriter
from milena.ir.losses.remainders import ANSWER_BOOKKEEPING, Remainders
from milena.ir.model import ErrorClass, Json
from milena.ir.wire.google import GOOGLE_RULES
from milena.ir.wire.lacks import GOOGLE_LACKS, lacking
from milena.ir.wire.reading import SHARED_TIERS

_ANSWER_MEMBERS = ("candidates", "promptFeedback", "prompt_feedback", "usageMetadata", "usage_metadata")
_IN_PARTS = "functionCall functionResponse inlineData fileData"


def _recognises(body: Json, kind: BodyKind) -> bool:
    if kind == "request":
        return "contents" in body
    if kind == "error":
        return type(body.get("error")) is dict and "status" in body["error"] and "type" not in body["error"]
    return not body.keys().isdisjoint(_ANSWER_MEMBERS)


FORMAT = Format(
    name="gemini",
    recognises=_recognises,
    read_request=request.read_request,
    write_request=request.write_request,
    read_response=answer.read_response,
    write_response=answer.write_response,
    write_error=write_error,
    stream_reader=GeminiReader,
    stream_writer=GeminiWriter,
    http=http.API,
    http_by_profile={"vertex": http.ON_VERTEX},
    counts=COUNTS,
    embeddings=EMBEDDINGS,
    rules=replace(
        GOOGLE_RULES,
        inline_media=("image/*", "audio/*", "video/*", "text/*", "application/pdf"),
        reasoning="budget",
        efforts=(),
        min_budget=512,
        max_budget=24576,
        signatures=("gemini",),
        placeholder_signature="skip_thought_signature_validator",
        refuses=("frequency_penalty", "presence_penalty"),
    ),
    settings=request.SETTINGS.names | {"reasoning_summary", "safety"},
    lacks=GOOGLE_LACKS | lacking("McpServer.allowed_tools", "Citation.end"),
    members={
        "ToolCall.id": "functionCall.id",
        "ToolCall.name": "functionCall.name",
        "ToolResult.is_error": "functionResponse.response",
        "FunctionTool.name": "name",
        "FunctionTool.schema": "parametersJsonSchema",
        "ToolChoice.names": "allowedFunctionNames",
        "Response.id": "responseId",
        "Response.model": "modelVersion",
        "Finish.reason": "finishReason",
        "Finish.message": "finishMessage",
        "Usage.reasoning_tokens": "thoughtsTokenCount",
    },
    request_remainders=Remainders(
        silent="role",
        containers=f"{_IN_PARTS} generationConfig thinkingConfig toolConfig streamableHttpTransport",
        codes={
            "hosted-tool": "timeRangeFilter excludeDomains blockingConfidence",
            "bookkeeping": "includeServerSideToolInvocations streamFunctionCallArguments",
            "media-detail": "videoMetadata mediaResolution displayName",
            "metadata": "labels thought",
            "output-constraint": """responseModalities responseMimeType responseSchema responseJsonSchema speechConfig
                imageConfig responseFormat""",
            "provider-state": "cachedContent continuationToken",
            "setting": "safetySettings store mode retrievalConfig timeout sseReadTimeout terminateOnClose",
            "tool-choice": "functionCallingConfig",
            "tool-shape": "behavior response",
        },
        defaults={"responseModalities": (["TEXT"], ["text"], [1]), "responseMimeType": ("text/plain",)},
        tool_codes={"tool-shape": "responseJsonSchema"},  # There it describes the tool's result.
    ),
    answer_remainders=Remainders(
        silent="role index createTime totalTokenCount",
        containers=f"{_IN_PARTS} content usageMetadata promptFeedback logprobsResult",
        codes={
            "citation": "groundingMetadata citationMetadata urlContextMetadata",
            "finish-detail": "finishReason finishMessage blockReasonMessage",
            "bookkeeping": f"{ANSWER_BOOKKEEPING} trafficType sdkHttpResponse tokenId logProbabilitySum",
            "logprobs": "chosenCandidates topCandidates",
            "metadata": "safetyRatings modelStatus thought",
        },
        defaults={"serviceTier": ("standard",), "finishReason": ("FINISH_REASON_UNSPECIFIED", 0)},
    ),
    finish_reasons=frozenset({"stop", "tool_calls", "length", "filter", "malformed"}),
    issuer=lambda model: "gemini",
    optional_call_ids=True,
    needs_model=False,
    splits_text=True,
    statuses={ErrorClass.QUOTA: 429},
    answer_media=("image", "audio", "video", "file"),
    answer_tiers=SHARED_TIERS,
    json_is_object=False,
    chunk_model=("modelVersion",),
)
