"""A provider on loopback that speaks five APIs, and writes down each call as a line of an exchange log.

The word in brackets in a prompt chooses the answer. It also takes LangSmith's runs, as LangSmith's server would.
"""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from milena.ir import Call, Translator
from milena.ir.formats import get_format
from milena.workers.gateway.framing import frame

APIS = ("openai-chat", "openai-responses", "anthropic", "gemini", "bedrock")
USAGE = {"input_tokens": 70, "cache_read_input_tokens": 230, "output_tokens": 21}
FERRIES = ("Hiddensee", "Rügen", "Bornholm")
LIMIT = 64  # the token limit of every request, which a cut answer uses up


def answer_to(prompt, number):
    """In Anthropic's words. Tools are called until their results are in the prompt."""
    scene = re.search(r"\[(\w+)\]", prompt)[1]
    content, stop, usage = [{"type": "text", "text": f"Odpověď {number}: the ferry runs."}], "end_turn", USAGE
    if scene.endswith("tools") and "Sails at" not in prompt:
        uses = [{"id": f"call_{number}_{at}", "input": {"island": island}} for at, island in enumerate(FERRIES)]
        content, stop = content + [{"type": "tool_use", "name": "next_ferry"} | use for use in uses], "tool_use"
    elif scene == "thought":
        content.insert(0, {"type": "thinking", "thinking": "The wind is low.", "signature": "c2lnbmVk"})
        usage = USAGE | {"output_tokens_details": {"thinking_tokens": 9}}
    elif scene == "json":
        content = [{"type": "text", "text": '{"island":"Rügen"}'}]
    elif scene.endswith("cut"):
        stop, usage = "max_tokens", USAGE | {"output_tokens": LIMIT}
    elif scene == "filtered":
        stop = "refusal"
    elif scene == "failed":
        return 429, {"type": "error", "error": {"type": "rate_limit_error", "message": "Too many ferries."}}
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant"}
    return 200, head | {"content": content, "stop_reason": stop, "usage": usage}


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.runs = [], {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = self.path.partition("?")[0]
        if path.startswith("/langsmith/runs"):
            run = {name: value for name, value in json.loads(body).items() if value is not None}
            self.server.runs.setdefault(run["id"], {}).update(run)
            return self._send(200, "application/json", b"{}")
        for api in APIS:
            if facts := get_format(api).http.read_path(path):
                return self._answer(api, json.loads(body), facts)
        return self._send(404, "application/json", b"{}")

    do_PATCH = do_POST

    def _answer(self, api, request, facts):
        model, stream = facts.model or request["model"], bool(facts.stream or request.get("stream"))
        status, answer = answer_to(json.dumps(request), len(self.server.calls))
        call = Call(Translator("anthropic", api), model=model)
        call.wants_stream = stream
        result = call.answer(answer | {"model": model}, status=status)
        http, is_stream = get_format(api).http, stream and status == 200
        pieces = [_as_provider_does(api, piece) for piece in (result.data if is_stream else [result.data])]
        if "[streamed_broken]" in json.dumps(request):  # The connection closes after the text, with no ending.
            del pieces[next(at for at, piece in enumerate(pieces) if b"ferry runs" in piece) + 1 :]
        bodies = [json.loads(piece) for piece in pieces if piece != b"[DONE]"]
        logged = {"chunks": bodies} if is_stream else {"response": bodies[0]}
        self.server.calls.append({"format": api, "model": model, "request": request, "status": status} | logged)
        if is_stream:
            return self._send(status, http.stream_content_type, b"".join(frame(http, piece) for piece in pieces))
        return self._send(status, "application/json", pieces[0])

    def _send(self, status, content_type, body):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _as_provider_does(api, piece):
    """Gemini 2.5 gives its calls no ids."""
    return re.sub(rb'"id":"call_\w+",|,"id":"call_\w+"', b"", piece) if api == "gemini" else piece
