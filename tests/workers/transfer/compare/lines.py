"""A run's output, made without a run."""

import json
from collections import Counter

from msgspec import Raw

from milena.ir import Translator
from milena.topics.attempts import Tokens
from milena.workers.transfer.run_output import Answer, RunCall, Totals, write_line
from tests.workers.files.support import milena
from tests.workers.transfer.compare.shop import TOOLS


def answer(*parts, finish="stop", cost=0.01, ms=100):
    """A part is a text, or a tool's name with the text of its arguments."""
    calls = [
        {"id": f"call_{number}", "type": "function", "function": {"name": part[0], "arguments": part[1]}}
        for number, part in enumerate(parts)
        if isinstance(part, tuple)
    ]
    message = {"role": "assistant", "content": "".join(part for part in parts if isinstance(part, str))}
    choice = {"index": 0, "message": message | ({"tool_calls": calls} if calls else {}), "finish_reason": finish}
    body = {"id": "a", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}
    return Answer(status=200, response=raw(body), cost_dollars=cost, ms=ms, usage=Tokens(10, 5))


def failure(message="Overloaded."):
    return Answer(status=503, response=raw({"error": {"message": message, "type": "server_error"}}))


def raw(value):
    return Raw(json.dumps(value).encode())


def call(logged, new, system="Be brief.", prompt="Hello.", format="openai-chat", **members):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    request = {"model": "claude-sonnet-4-5", "messages": messages, "tools": TOOLS} | members
    request = {name: value for name, value in request.items() if value is not None}
    if format != "openai-chat":
        translator = Translator("openai-chat", format)
        request = json.loads(translator.request(request).data)
        for each in (logged, new):
            each.response = Raw(translator.response(bytes(each.response)).data)
    return RunCall(
        id=None,
        format=format,
        request=raw(request),
        logged=logged,
        answers={"new": new},
        group=system,
        group_totals=Totals(),
        log_totals=Totals(),
        log_groups=0,
    )


def write_output(path, calls, log_totals=None):
    sizes = Counter(each.group for each in calls)
    for each in calls:
        each.group_totals = each.group_totals if each.group_totals.calls else Totals(calls=sizes[each.group])
        each.log_totals, each.log_groups = log_totals or Totals(calls=len(calls)), len(sizes)
    path.write_bytes(b"".join(write_line(each, {}) for each in calls))
    return path


def compare(*arguments, status=0):
    done = milena("compare", "--json", *arguments)
    assert done.status == status, done.err
    return json.loads(done.out)
