"""The call of logs.py as OpenTelemetry's log events, and any export as protobuf."""

import base64
import json

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.workers.exchanges import logs

NOON = 1_798_891_200 * 10**9  # of 2027-01-02
SPAN_ID = "cd" * 8
SETTINGS = {"gen_ai.operation.name": "chat", "gen_ai.request.model": logs.GPT, "gen_ai.request.max_tokens": 900}
USAGE = {"gen_ai.usage.input_tokens": 70, "gen_ai.usage.output_tokens": 6}


def typed(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": name, "value": typed(inner)} for name, inner in value.items()]}}
    return {"arrayValue": {"values": list(map(typed, value))}} if isinstance(value, list) else logs.typed(value)


def bare_span(span_id=SPAN_ID, attributes=None, **members):
    return logs.span(SETTINGS | USAGE | (attributes or {}), spanId=span_id, startTimeUnixNano=str(NOON), **members)


def event(name, body=None, attributes=None, span_id=SPAN_ID, time=NOON):
    listed = typed(attributes or {})["kvlistValue"]["values"]
    head = {"traceId": "ab" * 16, "spanId": span_id, "observedTimeUnixNano": str(time), "eventName": name}
    return head | {"attributes": listed} | ({} if body is None else {"body": typed(body)})


def turn_events(turns=logs.CHAT, answer=logs.CHAT_ANSWER, finish="stop", span_id=SPAN_ID, step=1000):
    bodies = []
    for turn in turns:
        body = {"id" if name == "tool_call_id" else name: value for name, value in turn.items() if name != "role"}
        bodies.append((f"gen_ai.{turn['role']}.message", body))
    if answer:
        bodies.append(("gen_ai.choice", {"index": 0, "finish_reason": finish, "message": answer}))
    return [event(*each, span_id=span_id, time=NOON + step * at) for at, each in enumerate(bodies, 1)]


def details_event(**more):
    content = {name: json.loads(value) if str(value)[0] == "[" else value for name, value in logs.genai().items()}
    return event("gen_ai.client.inference.operation.details", attributes=content | more)


def log_export(*events):
    return {"resourceLogs": [{"resource": {}, "scopeLogs": [{"logRecords": list(events)}]}]}


def protobuf(export):
    def with_bytes(members):
        ids = {name: bytes.fromhex(members[name]) for name in ("traceId", "spanId") if name in members}
        return members | {name: base64.b64encode(value).decode() for name, value in ids.items()}

    kind = ExportLogsServiceRequest if "resourceLogs" in export else ExportTraceServiceRequest
    return ParseDict(json.loads(json.dumps(export), object_hook=with_bytes), kind()).SerializeToString()
