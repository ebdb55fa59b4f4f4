"""The executor's and the gateway's benchmarks: python -m tests.benchmarks.pipeline [NAME...]. Linux only."""

import argparse
import asyncio
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import aiohttp
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from milena.topics.broker import LocalKafka
from milena.workers.processes import allow_many_connections
from tests.faults.test_executors import RateLimited, all_at_work, ask_all
from tests.support.kafka import wait_for
from tests.support.pipeline import Pipeline, Scripted, provider_table, sse
from tests.topics.samples import chat_chunks, chat_request, chat_text, provision


def rate(kafka, folder):
    """2,000 requests and two executors. The provider takes 50 calls a second, and fails one in ten of those."""
    limit = RateLimited(50)
    with (
        Scripted(limit) as provider,
        Pipeline(kafka, folder, provider_table("p", provider.url, more="requests_per_minute = 3000")) as pipeline,
    ):
        _, *executors = pipeline.start_all("worker", "execute", "execute")
        all_at_work(*executors)
        began = time.monotonic()
        answers = ask_all(pipeline, 2000, to="p")
        seconds = time.monotonic() - began
    share = len(limit.taken) / seconds / limit.per_second
    print(
        f"  {len(answers)} answers in {seconds:.1f} s, from {len(limit.taken)} calls: {share:.1%} of the allowed rate"
    )
    print(f"  refused with 429: {limit.refused}")


def open_streams(kafka, folder):
    """One executor's peak memory, with 2,000 streams open at once."""
    count, all_open = 2000, []

    async def hold_open(call):
        response, chunks = await call.begin(), chat_chunks("Still ", "here.")
        await response.write(sse(chunks[0]))
        while not all_open:
            await asyncio.sleep(1)
        await response.write(b"".join(map(sse, chunks[1:])))
        return response

    async def work(client):
        async def listen(number):
            return chat_text([chunk.json() async for chunk in client.stream(chat_request(f"{number} " * 1000), to="p")])

        texts = asyncio.gather(*map(listen, range(count)))
        await asyncio.to_thread(wait_for, lambda: len(provider.open) == count)
        all_open.append(True)
        return await texts

    with (
        Scripted(hold_open) as provider,
        Pipeline(kafka, folder, provider_table("p", provider.url, more=f"concurrency = {count}")) as pipeline,
    ):
        _, executor = pipeline.start_all("worker", "execute")
        idle = _peak_megabytes(executor.process)
        assert set(pipeline.use(work)) == {"Still here."}
        print(f"  {_peak_megabytes(executor.process):.0f} MB with {count} open streams, and {idle:.0f} MB with none")


def _peak_megabytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def first_token(kafka, folder):
    """The time that an idle pipeline adds before the first token, against the same four topics joined by copy loops."""
    with (
        Scripted(lambda call: call.answer("Hello", "!", pause=0.05)) as provider,
        Pipeline(kafka, folder, provider_table("p", provider.url) + '[models]\n"*" = "p"') as pipeline,
        _copy_loops(kafka) as prefix,
    ):
        services = [pipeline.start("worker"), pipeline.start("execute"), pipeline.start_gateway()]
        gateway = [service.ready() for service in services][-1]
        direct, through, bare = asyncio.run(_take_turns(kafka, prefix, provider.url, gateway.url))
    added = through - direct
    print(f"  the pipeline adds {added:.1f} ms, and copy loops take {bare:.1f} ms: {added / bare:.2f} times")


@contextlib.contextmanager
def _copy_loops(kafka):
    prefix = provision(kafka.bootstrap_servers, f"b{uuid.uuid4().hex[:8]}", partitions=4).prefix
    hops = [
        ("copy_loop", "requests", "anthropic.requests"),
        ("plain_copy_loop", "anthropic.requests", "responses"),
        ("copy_loop", "responses", "openai-chat.responses"),
    ]
    command = [sys.executable, "-m", "tests.benchmarks.worker.peers"]
    processes = [subprocess.Popen([*command, name, kafka.bootstrap_servers, prefix, *ends]) for name, *ends in hops]
    try:
        yield prefix
    finally:
        for process in processes:
            process.kill()
            process.wait()


async def _take_turns(kafka, prefix, provider_url, gateway_url, rounds=300, warm_up=100):
    """The median milliseconds of each way."""
    servers = {"bootstrap_servers": kafka.bootstrap_servers}
    consumer = AIOKafkaConsumer(
        f"{prefix}.openai-chat.responses", **servers, isolation_level="read_committed", auto_offset_reset="earliest"
    )

    async def over_http(url, path):
        began = time.perf_counter()
        async with session.post(url + path, json=chat_request(stream=True)) as response:
            while b"Hello" not in await response.content.readline():
                assert not response.content.at_eof()
            seconds = time.perf_counter() - began
            await response.read()
        return seconds

    async def over_copy_loops():
        began = time.perf_counter()
        await producer.send(f"{prefix}.requests", b"x" * 200, uuid.uuid4().bytes)
        await consumer.getone()
        return time.perf_counter() - began

    ways = [
        lambda: over_http(provider_url, "/v1/chat/completions"),
        lambda: over_http(gateway_url, "/v1/chat/completions"),
        over_copy_loops,
    ]
    times = [[] for _ in ways]
    async with (
        consumer,
        AIOKafkaProducer(**servers, enable_idempotence=True) as producer,
        aiohttp.ClientSession() as session,
    ):
        for _ in range(rounds):
            for way, seconds in zip(ways, times, strict=True):
                await asyncio.sleep(0.03)
                seconds.append(await way())
    return [1000 * statistics.median(seconds[warm_up:]) for seconds in times]


BENCHMARKS = {"rate": rate, "open-streams": open_streams, "first-token": first_token}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; all by default")
    names = parser.parse_args().names or list(BENCHMARKS)
    allow_many_connections()
    with tempfile.TemporaryDirectory() as scratch, LocalKafka(Path(scratch, "kafka"), heap_mb=1024) as cluster:
        for name in names:
            print(name, flush=True)
            BENCHMARKS[name](cluster, Path(scratch))
