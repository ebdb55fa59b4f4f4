"""A provider whose model reads two files with the agent's own tool, one after the other, and reports what they hold."""

import json
import re
import shlex
import time

from tests.support.pipeline import KEY
from tests.support.provider import rules
from tests.support.provider.server import Provider
from tests.support.provider.talk import Call, Text

MODELS = {"anthropic": "claude-opus-5", "openai-responses": "gpt-6-sol", "gemini": "gemini-3.8-flash"}
REPORT = "The files say:"
PAUSE_SECONDS = 1.0
"""A report falls silent half-way, so that the agent meets the gateway's keep-alives."""
_FILE_TO_READ = re.compile(r"Now read <(.+?)>")


def pointer_to(path):
    """The words, in a prompt or in a file, that make the model read `path` next."""
    return f"Now read <{path}>"


def _reading_call(tools, path):
    """The name and arguments with which this agent reads a file, or None if it offers no such tool."""
    command = {"cmd": f"cat {shlex.quote(path)}", "login": False}
    arguments_by_name = {
        "Read|read_file": {"file_path": path},
        "read": {"filePath": path},
        # Codex has only a shell. The models that it knows reach that from a script, in a namespaced free-form tool.
        "exec_command": command,
        "(functions__)?exec(_[0-9a-f]+)?": {"input": f"text((await tools.exec_command({json.dumps(command)})).output)"},
    }
    offered = ((tool, each) for name, each in arguments_by_name.items() for tool in tools if re.fullmatch(name, tool))
    return next(offered, None)


class Reader(Provider):
    """With `cuts_report`, the next stream of a report stops in the middle of its text, with no error.

    Without `wants_every_signature`, it asks only for the signatures that a real provider would.
    """

    def __init__(self, format_name):
        super().__init__(format_name, key=KEY, steps=0, context_tokens=1_000_000)
        self.model = MODELS[format_name]
        self.forget()

    def forget(self):
        self.prompts, self.refusals = [], []
        self.cuts_report, self.wants_every_signature = False, True
        self._issued.clear()

    def serve(self, incoming):
        if not self.wants_every_signature:
            self._issued.clear()
        status, body = super().serve(incoming)
        return status, self._stream(body) if isinstance(body, list) else body

    def _stream(self, chunks):
        for chunk in chunks:
            is_half_way = REPORT in json.dumps(chunk.get("delta") or chunk.get("candidates"))
            yield chunk
            if is_half_way and self.cuts_report:
                self.cuts_report = False
                return
            if is_half_way:
                time.sleep(PAUSE_SECONDS)

    def _answer(self, prompt):
        answer = super()._answer(prompt)
        thought = answer.parts[0]
        results = [result.text for _, result in rules.pair(prompt)]
        said = [text.text for turn in prompt.turns if turn.role == "user" for text in turn.all(Text)]
        unread = _FILE_TO_READ.findall("\n".join(said + results))[len(results) :]
        if unread and (reading := _reading_call(prompt.tools, unread[0])):
            call = Call(None if self.format == "gemini" else f"call_{answer.id}", *reading)
            answer.parts, answer.finish = [thought, Text("Let me look."), call], "calls"
            self._issued[call.name, call.json].add(thought.signature)
        elif results:
            answer.parts = [thought, Text(" ".join([REPORT, *results]))]
        return answer
