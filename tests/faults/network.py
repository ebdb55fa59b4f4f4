"""A network that spoils the requests of a commit."""

import asyncio
import random
from collections import Counter

from tests.support import kafka_proxy
from tests.support.kafka_proxy import KafkaProxy

COMMIT_REQUESTS = (
    kafka_proxy.INIT_PRODUCER_ID,
    kafka_proxy.ADD_PARTITIONS,
    kafka_proxy.PRODUCE,
    kafka_proxy.ADD_OFFSETS,
    kafka_proxy.TXN_OFFSET_COMMIT,
    kafka_proxy.END_TXN,
)


async def drop_request(link, request, seconds):
    await asyncio.sleep(seconds / 4)
    link.client.close()


async def drop_answer(link, request, seconds):
    link.send(request)
    link.client.close()
    await asyncio.sleep(0.1)


async def delay(link, request, seconds):
    await asyncio.sleep(seconds / 2)
    link.send(request)


async def deliver_late(link, request, seconds):
    """The worker gives the request up, and it arrives all the same, during some later transaction."""
    link.client.close()
    await asyncio.sleep(seconds)
    link.send(request)
    await asyncio.sleep(0.1)


async def half_close_towards_the_worker(link, request, seconds):
    link.client.write_eof()
    link.send(request)
    await asyncio.sleep(0.1)


async def half_close_towards_the_broker(link, request, seconds):
    link.send(request)
    link.broker.write_eof()
    await asyncio.sleep(0.1)
    link.client.close()
    raise EOFError


MISHAPS = (drop_request, drop_answer, delay, deliver_late, half_close_towards_the_worker, half_close_towards_the_broker)


class FaultyNetwork(KafkaProxy):
    """It passes everything on but the requests that `plan` names. `done` counts what it has spoiled."""

    def __init__(self, servers, seed):
        super().__init__(servers)
        self.done = Counter()
        self._chance = random.Random(seed)
        self._planned = []

    @property
    def calm(self):
        return not self._planned

    def plan(self, mishaps):
        """Each (API key, mishap) strikes one request of that kind."""
        self._planned = list(mishaps)

    async def forward(self, api, request, link):
        due = [planned for planned in self._planned if planned[0] == api]
        if not due or self._chance.random() < 0.5:
            link.send(request)
            return
        self._planned.remove(due[0])
        mishap = due[0][1]
        self.done[mishap.__name__] += 1
        await mishap(link, request, self._chance.uniform(0.1, 2))
