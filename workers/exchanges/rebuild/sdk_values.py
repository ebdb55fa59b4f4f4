"""The arguments and results of the providers' SDKs as tracers dump them, put back as they were on the wire."""

import base64
import codecs
import re
from typing import Any

from milena.ir.model import Json
from milena.workers.exchanges.exchange import as_list, as_object
from milena.workers.exchanges.json_text import decoded

# What an SDK adds to an answer. The first two hold the HTTP headers.
_ADDED_BY_AN_SDK = ("sdk_http_response", "ResponseMetadata", "automatic_function_calling_history", "parsed")
_HOLD_BYTES = ("data", "bytes", "thought_signature", "redactedContent")
# The caller's own values, in which a null means something and a string is never bytes.
_HOLD_VALUES = frozenset(
    """args response input json default example enum parameters_json_schema response_json_schema
    parametersJsonSchema responseJsonSchema additionalModelRequestFields""".split()  # noqa: SIM905
)
_PRINTED_BYTES = re.compile(r"""b(['"])([ -~]*)\1""")
_ESCAPES = re.compile(r"\\(?:x[0-9a-f]{2}|[\\'\"nrt])")


def as_on_the_wire(value: Any, name: str = "") -> Any:
    """For Google's SDK and boto3, whose objects have a null for each unset member, and bytes where JSON has base64.

    `name` is that of the member which holds the value.
    """
    if isinstance(value, list):
        return [as_on_the_wire(item) for item in value]
    if not isinstance(value, dict):
        return _base64_of(value) if name in _HOLD_BYTES and isinstance(value, str) else value
    if name == "properties":  # Its members' names are the caller's.
        return {key: as_on_the_wire(schema) for key, schema in value.items()}
    members = ((key, member) for key, member in value.items() if member is not None)
    return {key: member if key in _HOLD_VALUES else as_on_the_wire(member, key) for key, member in members}


def _base64_of(text: str) -> str:
    """Of bytes as Python prints them. Any other text stays."""
    printed = _PRINTED_BYTES.fullmatch(text)
    if not printed or "\\" in _ESCAPES.sub("", printed[2]):
        return text
    return base64.b64encode(codecs.decode(printed[2], "unicode_escape").encode("latin-1")).decode()


def answer_on_the_wire(body: Json) -> Json:
    body = {name: value for name, value in body.items() if name not in _ADDED_BY_AN_SDK}
    is_gathered = all("message" in as_object(choice) for choice in as_list(body.get("choices")))
    if body.get("object") == "chat.completion.chunk" and is_gathered:
        return body | {"object": "chat.completion"}  # A stream that was gathered keeps its chunks' name.
    if "candidates" in body or "stopReason" in body:
        body = as_on_the_wire(body)
    for block in as_list(as_object(as_object(body.get("output")).get("message")).get("content")):
        use = as_object(as_object(block).get("toolUse"))
        if isinstance(use.get("input"), str):  # gathered, and not parsed
            use["input"] = decoded(use["input"] or "{}")
    return body
