"""The CPU that a call costs in the pipeline, and in other gateways: python -m tests.benchmarks.gateways. Linux only.

A Chat caller asks an Anthropic provider on loopback. The peers run in a virtual environment of their own, which
`make build/gateways/installed.stamp` fills.
"""

import asyncio
import contextlib
import json
import os
import secrets
import statistics
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import aiohttp
from aiohttp import web

from milena.topics.broker import LocalKafka, free_port
from tests.benchmarks.files import exchange
from tests.benchmarks.worker.harness import ROOT, cpu_seconds
from tests.support.kafka import wait_for
from tests.support.pipeline import Pipeline, Scripted, provider_table
from tests.workers.translator.traffic import anthropic_message, anthropic_stream, words

MODEL = "claude-sonnet-4-5"
CALLERS = 32
ROUNDS = 5
WHOLE_CALLS, STREAMED_CALLS = 640, 64
CHUNKS, SECONDS_A_CHUNK = 200, 0.02
PEERS = ROOT / "build/gateways/bin"
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM does not start without one for its callers.
HEADERS = {"Authorization": f"Bearer {KEY}"}
# No peer may call out, to fetch its tables or to report.
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOG": "ERROR",
    "OTEL_SDK_DISABLED": "true",
    "ANTHROPIC_API_KEY": "dummy",
}


async def answer(call):
    pieces = words("word", CHUNKS)
    if not call.body.get("stream"):
        return web.json_response(anthropic_message("".join(pieces)))
    response = await call.begin()
    for chunk in anthropic_stream("paced", pieces):
        await response.write(b"event: %b\ndata: %b\n\n" % (json.loads(chunk)["type"].encode(), chunk))
        await asyncio.sleep(SECONDS_A_CHUNK)
    return response


@contextlib.contextmanager
def milena(folder, provider_url):
    toml = provider_table("p", provider_url, "anthropic", f"concurrency = {CALLERS}") + '[models]\n"*" = "p"'
    with LocalKafka(folder / "kafka", heap_mb=1024) as kafka, Pipeline(kafka, folder, toml) as pipeline:
        services = [pipeline.start("worker"), pipeline.start("execute"), pipeline.start_gateway()]
        processes = [service.ready().process for service in services]
        yield services[-1].url, dict(zip(("worker", "executor", "gateway"), processes, strict=True))


def litellm(folder, provider_url):
    port, settings = free_port(), {"model": f"anthropic/{MODEL}", "api_base": provider_url}
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": settings}],
        "litellm_settings": {"drop_params": True, "telemetry": False},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    options = ["--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", port, "--telemetry", "False"]
    return _peer([PEERS / "litellm", *options], port, folder)


def switchyard(folder, provider_url):
    port = free_port()
    (folder / "routes.toml").write_text(f"""
        schema_version = 1
        targets.t = {{id = "{MODEL}", llm_client = "p"}}
        routes.r = {{id = "{MODEL}", type = "passthrough", target = "t"}}
        [llm_clients.p]
        format = "anthropic_messages"
        base_url = "{provider_url}"
        api_key_env = "ANTHROPIC_API_KEY"
    """)
    program = f"import signal, switchyard_rust.server as s; server = s.Server('routes.toml', {port}); signal.pause()"
    return _peer([PEERS / "python", "-c", program], port, folder)


@contextlib.contextmanager
def _peer(command, port, folder):
    url, log = f"http://127.0.0.1:{port}", folder / "peer.log"
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "LITELLM_MASTER_KEY": KEY, **OFFLINE}
    with log.open("wb") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=folder, env=environment)

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            request = urllib.request.Request(f"{url}/v1/models", headers=HEADERS)
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()

    try:
        wait_for(is_ready, "the peer to start")
        yield url, {"gateway": process}
    finally:
        process.kill()
        process.wait()


async def call_many(url, count, stream):
    numbers = iter(range(count))

    async def caller(session):
        for number in numbers:
            request = exchange(number)["request"] | {"model": MODEL, "stream": stream}
            async with session.post(f"{url}/v1/chat/completions", json=request) as response:
                body = await response.read()
            assert response.status == 200 and f"word:{CHUNKS - 1} ".encode() in body, body[-500:]

    async with aiohttp.ClientSession(headers=HEADERS) as session:
        await asyncio.gather(*(caller(session) for _ in range(CALLERS)))


def milliseconds_a_call(url, processes, count, stream):
    before = {name: cpu_seconds(process) for name, process in processes.items()}
    asyncio.run(call_many(url, count, stream))
    return {name: 1000 * (cpu_seconds(process) - before[name]) / count for name, process in processes.items()}


def main():
    """The contenders take turns, so that a change in the machine's speed falls on them all."""
    with tempfile.TemporaryDirectory() as folder, Scripted(answer) as provider, contextlib.ExitStack() as running:
        contenders = {
            each.__name__: running.enter_context(each(Path(folder), provider.url))
            for each in (milena, litellm, switchyard)
        }
        for url, _ in contenders.values():
            asyncio.run(call_many(url, WHOLE_CALLS // 4, False))
            asyncio.run(call_many(url, 4, True))
        for kind, count in (("whole", WHOLE_CALLS), ("streamed", STREAMED_CALLS)):
            rounds = {name: [] for name in contenders}
            for name in [*contenders] * ROUNDS:
                rounds[name].append(milliseconds_a_call(*contenders[name], count, kind == "streamed"))
            print_medians(kind, rounds)


def print_medians(kind, rounds):
    totals = {name: [sum(shares.values()) for shares in each] for name, each in rounds.items()}
    for name, each in rounds.items():
        total = statistics.median(totals[name])
        ratio = statistics.median(ours / theirs for ours, theirs in zip(totals["milena"], totals[name], strict=True))
        parts = ", ".join(f"{part} {statistics.median(shares[part] for shares in each):.1f}" for part in each[0])
        print(f"{name:11}{kind:9}{total:7.1f} ms ({parts}); Milena takes {ratio:.3f} of that")


if __name__ == "__main__":
    main()
