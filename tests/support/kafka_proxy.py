"""A proxy in front of local brokers that knows Kafka's framing, so that a test can tamper with single requests.

It puts its own ports into the answers that name brokers, so a client that bootstraps from it never goes around it.
"""

import asyncio
import contextlib
import threading

from milena.topics.broker import free_port

HOST = "127.0.0.1"
PRODUCE, METADATA, FIND_COORDINATOR, API_VERSIONS, CREATE_TOPICS = 0, 3, 10, 18, 19
INIT_PRODUCER_ID, ADD_PARTITIONS, ADD_OFFSETS, END_TXN, TXN_OFFSET_COMMIT = 22, 24, 25, 26, 28


class Link:
    """One client's connection, and the proxy's own to the broker."""

    def __init__(self, client, broker):
        self.client, self.broker = client, broker

    def send(self, request):
        self.broker.write(len(request).to_bytes(4) + request)


class KafkaProxy:
    """Override `forward` or `edit_answer`. A frame comes without its length; a request starts with its API key."""

    def __init__(self, servers):
        self._ports = {int(server.rpartition(":")[2]): free_port() for server in servers.split(",")}
        self.bootstrap_servers = ",".join(f"{HOST}:{port}" for port in self._ports.values())
        self._listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._listening.wait(30)
        return self

    def __exit__(self, *failure):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def forward(self, api, request, link):
        link.send(request)

    def edit_answer(self, api, answer):
        return answer

    async def _serve(self):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        servers = [
            await asyncio.start_server(lambda *ends, port=real: self._relay(port, *ends), HOST, own)
            for real, own in self._ports.items()
        ]
        self._listening.set()
        await self._stopping.wait()
        for server in servers:
            server.close()

    async def _relay(self, port, from_client, client):
        with contextlib.closing(client), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            from_broker, broker = await asyncio.open_connection(HOST, port)
            apis = {}  # by correlation id
            answers = asyncio.create_task(self._relay_answers(from_broker, client, apis))
            try:
                while True:
                    request = await _read_frame(from_client)
                    apis[request[4:8]] = int.from_bytes(request[:2])
                    await self.forward(apis[request[4:8]], request, Link(client, broker))
            finally:
                answers.cancel()
                broker.close()

    async def _relay_answers(self, from_broker, client, apis):
        # RuntimeError is for writing to a connection that a test has half closed.
        with contextlib.closing(client), contextlib.suppress(OSError, EOFError, RuntimeError):
            while True:
                answer = await _read_frame(from_broker)
                api = apis.pop(answer[:4])
                if api in (METADATA, FIND_COORDINATOR):
                    for real, own in self._ports.items():
                        answer = answer.replace(HOST.encode() + real.to_bytes(4), HOST.encode() + own.to_bytes(4))
                answer = self.edit_answer(api, answer)
                if not client.is_closing():
                    client.write(len(answer).to_bytes(4) + answer)


async def _read_frame(reader):
    return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
