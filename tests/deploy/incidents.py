"""A pipeline under steady traffic from two callers, and the six incidents that can be staged on it.

Each incident is a context manager. All but the last repair their damage when they are left.
"""

import asyncio
import contextlib
import itertools
import random
import signal
import threading

import aiohttp

from tests.support.kafka import PATIENCE, produce
from tests.support.pipeline import Pipeline, Scripted, chat_error, provider_table, sse
from tests.topics.samples import chat_chunks, chat_request, chat_response

KEYS = {"SUPPORT_KEY": "the-key-of-support-0123", "SEARCH_KEY": "the-key-of-search-01234"}
# `support` asks for a model that has a fallback, and `search` for one that has none.
CALLS = (("SUPPORT_KEY", "assistant", True), ("SEARCH_KEY", "ranker", False), ("SUPPORT_KEY", "assistant", False))
SETTINGS = """
[models]
assistant = ["first/large", "second/small"]
ranker = ["second/small"]

[gateway.keys]
support.env = "SUPPORT_KEY"
search.env = "SEARCH_KEY"

[callers.support]
dollars_per_day = 500

[kafka]
"session.timeout.ms" = 6000
"""


class Stage(contextlib.ExitStack):
    def __init__(self, kafka, folder, answer_seconds=0.05):
        super().__init__()
        self.kafka, self._folder, self._answer_seconds = kafka, folder, answer_seconds
        self._patience, self._troubles, self._random = PATIENCE, {}, random.Random(0)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            url = stack.enter_context(Scripted(self._script)).url
            limits = 'concurrency = 8\nprices."*" = {input = 500, output = 2000}'
            toml = "".join(provider_table(name, f"{url}/{name}", more=limits) for name in ("first", "second"))
            self.pipeline = stack.enter_context(Pipeline(self.kafka, self._folder, toml + SETTINGS, 1, KEYS))
            self.worker, self.executor = self.pipeline.start("worker"), self.pipeline.start("execute")
            self.gateway = self.pipeline.start_gateway().ready()
            stack.enter_context(self._traffic())
            self.push(stack.pop_all())
        return self

    @contextlib.contextmanager
    def backlog(self):
        """Both providers slow to a crawl, so calls queue for their slots, and their callers give up."""
        self._patience = 30 * self._answer_seconds
        with self._trouble(first="slow", second="slow"):
            self._send_batch(40)
            yield
        self._patience = PATIENCE

    @contextlib.contextmanager
    def failover(self):
        with self._trouble(first="overloaded"):
            yield

    @contextlib.contextmanager
    def empty_account(self):
        with self._trouble(second="empty"):
            self._send_batch(20)
            yield

    @contextlib.contextmanager
    def stopped_executor(self):
        self.executor.process.terminate()
        self.executor.process.wait()
        yield
        self.executor.start()

    @contextlib.contextmanager
    def killed_gateway(self):
        self.gateway.kill()
        yield
        self.gateway.start()

    @contextlib.contextmanager
    def stopped_kafka(self):
        self.kafka.stop()
        yield

    @contextlib.contextmanager
    def _trouble(self, **of_provider):
        self._troubles = of_provider
        yield
        self._troubles = {}
        self.executor.process.send_signal(signal.SIGHUP)  # A resting model is then tried at once.

    async def _script(self, call):
        provider = call.request.path.split("/")[1]
        while self._troubles.get(provider) == "slow":
            await asyncio.sleep(0.1)
        match self._troubles.get(provider):
            case "overloaded":
                return chat_error(503, "Overloaded.")
            case "empty":
                return chat_error(429, "You exceeded your current quota.", "insufficient_quota")
        await asyncio.sleep(self._answer_seconds * self._random.lognormvariate(0, 0.4))
        if not call.body.get("stream"):
            return await call.answer("Yes.")
        response, (text, finish, done) = await call.begin(), chat_chunks("Yes.")
        await response.write(b"".join(map(sse, (text, finish | {"usage": chat_response({})["usage"]}, done))))
        return response

    def _send_batch(self, count):
        config = self.pipeline.config
        record = (config.route("default").requests, None, chat_request(model="ranker"), {"llm-format": "openai-chat"})
        produce(config.kafka.bootstrap_servers, [record] * count)

    @contextlib.contextmanager
    def _traffic(self):
        stopping = threading.Event()

        async def ask(session, key, model, stream):
            body = chat_request(model=model, stream=stream)
            url, headers = f"{self.gateway.url}/v1/chat/completions", {"Authorization": f"Bearer {KEYS[key]}"}
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(self._patience), session.post(url, json=body, headers=headers) as answer:
                    await answer.read()

        async def keep_asking():
            async with aiohttp.ClientSession() as session:
                calls = []
                for call in itertools.takewhile(lambda _: not stopping.is_set(), itertools.cycle(CALLS)):
                    calls.append(asyncio.create_task(ask(session, *call)))
                    await asyncio.sleep(0.125)

        thread = threading.Thread(target=asyncio.run, args=(keep_asking(),), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()
