"""A whole pipeline on the real broker, and a provider whose every move a test can script."""

import asyncio
import contextlib
import json
import os
import threading
import time
import urllib.request
from collections import Counter

from aiohttp import web

from milena.topics import Client
from milena.topics.broker import free_port
from tests.support.forked import start_service
from tests.support.kafka import wait_for
from tests.topics.samples import chat_chunks, chat_response, flags, provision

KEY = "scripted-key-5be07c19a4d3"
WITH_KEY = 'api_key.env = "SCRIPTED_KEY"\n'


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"http://127.0.0.1:{port}{path}", timeout=10).read().decode()


class Service:
    """A process of `milena COMMAND`, whose output goes to the file `log`."""

    def __init__(self, command, log, arguments, environment):
        self.port, self.log, self._environment = free_port(), log, os.environ | environment
        self._line = [command, "--metrics-port", self.port, *arguments]
        self.start()

    def start(self):
        """After it has exited, it may be started again on the same ports."""
        self.process = start_service(self._line, self.log, self._environment)

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(OSError):
            return get(self.port, "/readyz")

    def ready(self):
        wait_for(self.is_ready, f"the service that logs to {self.log}")
        return self

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        lines = [line for line in get(self.port, "/metrics").splitlines() if line.startswith((name + "{", name + " "))]
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(line.rpartition(" ")[2]) for line in lines if all(each in line for each in wanted))

    def kill(self):
        self.process.kill()
        self.process.wait()


class Pipeline(contextlib.AbstractContextManager):
    """Topics for a configuration, and the services that a test starts on them."""

    def __init__(self, kafka, folder, toml, partitions=4, environment=None):
        self.folder, self.file = folder, folder / "milena.toml"
        self.file.write_text(toml)
        self.config = provision(kafka.bootstrap_servers, f"t{os.urandom(5).hex()}", self.file, partitions)
        self.flags = [*flags(self.config), "--config", self.file]
        self.environment = {"SCRIPTED_KEY": KEY, **(environment or {})}
        self.services = []

    def start(self, command, *arguments, key=None):
        """With a `key` of its own, an executor can be told from the others by a scripted provider."""
        log = self.folder / f"{command}-{len(self.services)}.log"
        environment = self.environment | ({"SCRIPTED_KEY": key} if key else {})
        self.services.append(Service(command, log, [*self.flags, *arguments], environment))
        return self.services[-1]

    def start_gateway(self, *arguments):
        port = free_port()
        gateway = self.start("gateway", "--port", port, *arguments)
        gateway.url = f"http://127.0.0.1:{port}"
        return gateway

    def start_all(self, *commands):
        return [service.ready() for service in [self.start(command) for command in commands]]

    def use(self, work, format_name="openai-chat"):
        """Runs `work(client)` to its end."""

        async def main():
            async with Client(self.config, format_name) as client:
                return await work(client)

        return asyncio.run(main())

    def logs(self):
        return "".join(service.log.read_text() for service in self.services)

    def __exit__(self, *exception):
        for service in self.services:
            if exception[0]:  # pytest shows this with the failure, and the logs' folder is then gone.
                print(f"{service.log.name}, exit status {service.process.poll()}:\n{service.log.read_text()[-3000:]}")
            service.kill()


def provider_table(name, url, format_name="openai-chat", more=""):
    base_url = url + ("/v1" if format_name.startswith("openai") else "")
    return f'[providers.{name}]\nformat = "{format_name}"\nbase_url = "{base_url}"\n{more}\n'


def sse(chunk):
    return f"data: {chunk if isinstance(chunk, str) else json.dumps(chunk)}\n\n".encode()


def chat_error(status, message="No.", kind="server_error", **headers):
    return web.json_response({"error": {"message": message, "type": kind}}, status=status, headers=headers)


async def until(event):
    """Holds a scripted call until the test, in its own thread, sets this threading.Event."""
    while not event.is_set():
        await asyncio.sleep(0.02)


class Scripted(contextlib.AbstractContextManager):
    """A server of Chat on loopback. `script(call)` is a coroutine that gives an aiohttp response."""

    def __init__(self, script=None):
        self.script = script or (lambda call: call.answer())
        self.calls, self.finished = Counter(), Counter()
        self.open, self.most_open, self.dropped = set(), 0, set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *exception):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _start(self):
        application = web.Application(client_max_size=64 << 20)
        application.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _serve(self, request):
        call = ScriptedCall(self, request, await request.read())
        self.calls[call.prompt] += 1
        call.number = self.calls[call.prompt]
        self.open.add(call)
        self.most_open = max(self.most_open, len(self.open))
        try:
            return await self.script(call)
        except (asyncio.CancelledError, ConnectionError):
            self.dropped.add(call.prompt)
            raise asyncio.CancelledError from None
        finally:
            self.open.discard(call)


class ScriptedCall:
    def __init__(self, server, request, data):
        self.server, self.request, self.data, self.body = server, request, data, json.loads(data)
        content = self.body.get("messages", [{}])[-1].get("content")
        self.prompt, self.at = content if isinstance(content, str) else json.dumps(content), time.monotonic()

    @property
    def key(self):
        return self.request.headers.get("Authorization", "").removeprefix("Bearer ")

    async def answer(self, *words, pause=0.0):
        """Says its prompt back, or these words, with a pause after each. It streams if it was asked to."""
        words = words or (self.prompt,)
        if not self.body.get("stream"):
            await asyncio.sleep(pause * len(words))
            self.server.finished[self.prompt] += 1
            return web.json_response(chat_response({"content": "".join(words)}))
        response, chunks = await self.begin(), chat_chunks(*words)
        for chunk in chunks[:-2]:
            await response.write(sse(chunk))
            await asyncio.sleep(pause)
        self.server.finished[self.prompt] += 1
        await response.write(b"".join(map(sse, chunks[-2:])))
        return response

    async def begin(self, content_type="text/event-stream"):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        await response.prepare(self.request)
        return response
