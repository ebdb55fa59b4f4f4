"""Stops an earlier release's worker and executor with calls waiting and streams open. This release finishes them.

    python -m tests.faults.upgrade_calls FOLDER [--record]

FOLDER holds that release's sources. It is done once with an orderly stop and once with a kill. `--record` saves what
they left in Kafka, for test_upgrade.py to start from.
"""

import argparse
import asyncio
import contextlib
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from milena.topics.broker import LocalKafka
from tests.faults import recording
from tests.faults.upgrade import PARTITIONS, old_environment
from tests.support.kafka import PATIENCE, consume, milena, wait_for
from tests.support.pipeline import Scripted, Service, chat_error, provider_table, sse
from tests.topics.samples import chat_chunks, chat_request
from tests.workers.translator.outputs import heard
from tests.workers.translator.site import Site

ENDINGS = ("stop", "kill")
ONE, SEVERAL, CHAIN = {"llm-to": "p"}, {"llm-to": "p/a,p/b"}, {"llm-to": "p", "llm-fallbacks": "q"}
SHARED = "openai-chat.responses"

# Each call's key, which is also its prompt: its requests topic, its headers, and the topic of its answer.
UNDER_WAY = {
    "whole": ("requests", ONE, SHARED),
    "stream": ("requests", CHAIN, SHARED),
    "stream to several": ("requests", SEVERAL, SHARED),
    "stream of legal": ("legal", ONE, "legal.answers"),
}
WAITING = {
    "waits": ("requests", ONE, SHARED),
    "waits for several": ("requests", SEVERAL, SHARED),
    "fails over": ("requests", CHAIN, SHARED),
    "fails over as a stream": ("requests", CHAIN, SHARED),
    "fails over for legal": ("legal", CHAIN, "legal.answers"),
    "waits for sales": ("sales", ONE, "sales.answers"),
    "fails over for sales": ("sales", CHAIN, "sales.answers"),
}
DONE = {"done": ("requests", ONE, SHARED)}
ROUTES = """
[kafka]
"session.timeout.ms" = 6000
[routes.legal]
requests = "{0}.legal"
responses = "{0}.legal.raw"
targets.openai-chat.responses = "{0}.legal.answers"
[routes.sales]
requests = "{0}.sales"
targets.openai-chat.responses = "{0}.sales.answers"
"""


def recording_of(ending):
    return Path(__file__).with_name(f"left-by-0.2-{ending}.json.gz")


def configure(site, p_url, q_url):
    """The calls under way take all of p's five places."""
    file = site.folder / "milena.toml"
    providers = provider_table("p", p_url, more="concurrency = 5") + provider_table("q", q_url)
    file.write_text(ROUTES.format(site.prefix) + providers)
    return file


def _flags(site):
    return ["-b", site.servers, "--prefix", site.prefix, "--config", site.folder / "milena.toml"]


@contextlib.contextmanager
def _services(site, environment):
    services = [Service(name, site.folder / f"{name}.log", _flags(site), environment) for name in ("worker", "execute")]
    try:
        yield [service.ready() for service in services]
    finally:
        for service in services:
            service.kill()


def _send(site, calls):
    for key, (topic, headers, _) in calls.items():
        site.send(topic, [(key, chat_request(key, stream="stream" in key), headers)])


def _targets(headers):
    return headers["llm-to"].split(",")


def run_the_old_services(site, old, ending):
    released = False

    async def hold(call):
        if call.prompt in UNDER_WAY and call.body.get("stream"):
            response, chunks = await call.begin(), chat_chunks(call.prompt[:3], call.prompt[3:])
            await response.write(b"".join(map(sse, chunks[:-3])))
        while call.prompt in UNDER_WAY and not released:
            await asyncio.sleep(0.05)
        if not call.body.get("stream"):
            return await call.answer()
        await response.write(b"".join(map(sse, chunks[-3:])))
        return response

    with Scripted(hold) as provider:
        configure(site, provider.url, provider.url)
        milena("topics", "create", *_flags(site), "--partitions", PARTITIONS, env=old)
        with _services(site, old) as (worker, executor):
            _send(site, DONE)
            site.read(SHARED, count=1)
            _send(site, UNDER_WAY)
            wait_for(lambda: len(provider.open) == 5 and worker.metric("milena_streams_open") == 4)
            _send(site, WAITING)
            wait_for(lambda: executor.metric("milena_calls_waiting") >= len(WAITING) + 1)
            if ending == "stop":
                worker.process.terminate()
                executor.process.terminate()
                assert worker.process.wait(PATIENCE) == 0
                released = True
                assert executor.process.wait(PATIENCE) == 0
        assert provider.calls.keys() == DONE.keys() | UNDER_WAY.keys()


def finish(site, ending):
    """Runs this release on what is left. Only a kill may cut a stream, or have a call that was under way made again."""

    async def refuse_some(call):
        return chat_error(401) if call.prompt.startswith("fails over") else await call.answer()

    expected = {}
    for key, (_, headers, topic) in (DONE | UNDER_WAY | WAITING).items():
        is_cut = ending == "kill" and key.startswith("stream")
        for target in _targets(headers) if headers is SEVERAL else [None]:
            expected[site.topic(topic), key, target] = [("cut", key[:3]) if is_cut else ("complete", key)]
    topics = {topic for topic, _, _ in expected}

    def all_ended(records):
        return sum(record.headers["llm-kind"] != "chunk" for record in records) >= len(expected)

    with Scripted(refuse_some) as first, Scripted() as fallback:
        configure(site, first.url, fallback.url)
        with _services(site, {}) as services:
            consume(site.servers, *topics, until=all_ended)
            for service in reversed(services):
                service.process.terminate()
                assert service.process.wait(PATIENCE) == 0
    answers = defaultdict(list)
    for record in consume(site.servers, *topics):
        answers[record.topic, record.key.decode(), record.headers.get("llm-target")].append(record)
    endings = {call: _endings(records) for call, records in answers.items()}
    assert endings == expected, endings
    paid_for = {key: len(_targets(headers)) for key, (_, headers, _) in WAITING.items()}
    assert first.finished + fallback.finished == paid_for | ({"whole": 1} if ending == "kill" else {})
    assert not site.read("dead-letters")
    outcomes = Counter(endings[0][0].replace("complete", "answered") for endings in expected.values())
    outcomes["answered"] -= len(DONE)  # The old worker ended it, and had no ledger.
    ledger = [record.json for record in site.read("calls")]
    assert Counter(record["outcome"] for record in ledger) == outcomes, ledger
    assert len({record["call_id"] for record in ledger}) == len(ledger)
    return len(expected)


def _endings(records):
    if records[0].headers["llm-kind"] == "chunk":
        return heard(records)
    return [("complete", record.json["choices"][0]["message"]["content"]) for record in records]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, metavar="FOLDER")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, LocalKafka(Path(folder, "kafka")) as kafka:
        for ending in ENDINGS:
            site = Site(kafka.bootstrap_servers, f"after-{ending}", Path(folder, ending))
            run_the_old_services(site, old_environment(site, options.sources), ending)
            if options.record:
                recording.save(site, recording_of(ending))
            milena("topics", "create", *_flags(site))
            print(f"After a {ending}, this release has ended all {finish(site, ending)} calls, each once.")


if __name__ == "__main__":
    main()
