"""A priced provider, a log for it, and `milena run --local` on the two."""

import asyncio
import json
import threading
from pathlib import Path

from aiohttp import web

from milena.workers.transfer.run_output import read_line
from tests.support.pipeline import Scripted, chat_error, sse, until
from tests.topics.samples import chat_chunks, chat_request, chat_response
from tests.workers.files.support import milena, save

PRICES = "prices = { m = { input = 2, output = 10, cache_read = 1, tiers = { batch = 0.5 } } }\n"
A_CALL = 0.003  # 1,000 tokens in and 100 out


def answer(text, output=100, finish="stop", **usage):
    body = chat_response({"content": text})
    body["choices"][0]["finish_reason"] = finish
    return body | {"usage": {"prompt_tokens": 1000, "completion_tokens": output, **usage}}


class Provider(Scripted):
    def __init__(self):
        super().__init__(self._answer)
        self.dollars, self.may_answer = 0, threading.Event()

    async def _answer(self, call):
        if call.request.path.startswith("/down"):
            return chat_error(401)
        if call.prompt == "bad" or (call.prompt == "busy" and call.number == 1):
            return chat_error(400, kind="invalid_request_error") if call.prompt == "bad" else chat_error(503)
        if call.prompt == "streamed":
            response = await call.begin()
            await response.write(b"".join(map(sse, chat_chunks("In ", "pieces."))))
            return response
        output, finish = 100, "length" if call.prompt == "cut" else "stop"
        if call.prompt.startswith("long"):
            output = min(4000, call.body.get("max_completion_tokens") or call.body.get("max_tokens") or 4000)
            finish = "length" if output < 4000 else "stop"
        self.dollars = round(self.dollars + (1000 * 2 + output * 10) / 1e6, 9)
        await (until(self.may_answer) if call.prompt.startswith("held") else asyncio.sleep(0.005))
        return web.json_response(answer(f"new {call.prompt}", output, finish))


def logged(prompt, system="Be brief.", **more):
    request = chat_request(prompt, **more)
    request["messages"].insert(0, {"role": "system", "content": system})
    return {"id": prompt, "request": request, "response": answer("old", prompt_tokens_details={"cached_tokens": 400})}


def log_of(*prompts, **more):
    save("in.jsonl", *(logged(str(prompt), **more) for prompt in prompts))


def run(*options):
    return milena("run", "in.jsonl", "--config", "m.toml", "--local", "-o", "out.jsonl", *options)


def calls():
    return [read_line(line) for line in Path("out.jsonl").read_bytes().splitlines()]


def lines(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def text_of(answer):
    return json.loads(bytes(answer.response))["choices"][0]["message"]["content"]
