"""Executors under load, and while they join, leave, freeze and are killed."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict, deque

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient

from milena.topics import CallFailed
from milena.topics.broker import free_port
from tests.support.kafka import PATIENCE, consume, produce, wait_for
from tests.support.pipeline import WITH_KEY, Pipeline, Scripted, chat_error, provider_table, sse
from tests.support.provider import server as loopback
from tests.topics.samples import chat_chunks, chat_request, chat_text

# An executor that is killed at the moment when Kafka has confirmed its 300th failover, and before it can note that.
DIES_FAILING_OVER = """
import itertools, os, signal
from milena.workers.cli import main
from milena.workers.executor.partition import OwnedPartition

finish, finished = OwnedPartition.finish, itertools.count(1)
OwnedPartition.finish = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(finished) == 300 else finish(*given)
main()
"""
DOOMED = "key-of-the-executor-that-dies"
SHORT_SESSION = '[kafka]\n"session.timeout.ms" = 6000\n'
WORDS = [f"w{number} " for number in range(20)]


class RateLimited:
    """Takes so many calls in any one second, and fails one in ten of those."""

    def __init__(self, per_second):
        self.per_second, self.taken, self.refused = per_second, [], 0
        self._recent, self._random = deque(), random.Random(14)

    async def __call__(self, call):
        while self._recent and self._recent[0] < call.at - 1:
            self._recent.popleft()
        if len(self._recent) >= self.per_second:
            self.refused += 1
            return chat_error(429, "Slow down.", "rate_limit_error", **{"Retry-After": "1"})
        self._recent.append(call.at)
        self.taken.append(call.at)
        return chat_error(500) if self._random.random() < 0.1 else await call.answer(pause=0.05)


def ask_all(pipeline, count, **options):
    async def work(client):
        return await asyncio.gather(*(client.call(chat_request(f"q{n}"), **options) for n in range(count)))

    return pipeline.use(work)


def all_at_work(*executors):
    """Each owns some partitions, and they have settled."""
    wait_for(lambda: all(each.is_ready() and each.metric("milena_partitions_owned") for each in executors))
    wait_for(lambda: sum(each.metric("milena_partitions_owned") for each in executors) == 4)


def test_two_executors_answer_2000_requests_within_one_rate_limit(kafka, tmp_path):
    limit = RateLimited(150)
    with (
        Scripted(limit) as provider,
        Pipeline(kafka, tmp_path, provider_table("p", provider.url, more="requests_per_minute = 9000")) as pipeline,
    ):
        _, *executors = pipeline.start_all("worker", "execute", "execute")
        all_at_work(*executors)
        answers = ask_all(pipeline, 2000, to="p")
        assert [answer.json()["choices"][0]["message"]["content"] for answer in answers] == [
            f"q{n}" for n in range(2000)
        ]
        assert set(provider.finished.values()) == {1}
        assert limit.refused < 100
        assert all(executor.metric("milena_attempts_total", error_type="") > 800 for executor in executors)


def test_an_unknown_limit_is_learned_from_refusals(kafka, tmp_path):
    limit = RateLimited(100)
    with Scripted(limit) as provider, Pipeline(kafka, tmp_path, provider_table("p", provider.url)) as pipeline:
        pipeline.start_all("worker", "execute")
        assert len(ask_all(pipeline, 600, to="p")) == 600
        assert limit.refused < 600


def test_calls_at_once_are_limited_for_all_executors_together(kafka, tmp_path):
    with (
        Scripted(lambda call: call.answer(pause=0.02)) as provider,
        Pipeline(kafka, tmp_path, provider_table("p", provider.url, more="concurrency = 2")) as pipeline,
    ):
        pipeline.start_all("worker", "execute", "execute", "execute")
        assert (len(ask_all(pipeline, 100, to="p")), provider.most_open) == (100, 2)


def test_with_the_first_choice_down_a_fallback_of_another_format_answers_all(kafka, tmp_path):
    with loopback.Provider("anthropic", key="") as fallback:
        toml = provider_table("down", f"http://127.0.0.1:{free_port()}")
        toml += provider_table("up", fallback.url, "anthropic", "concurrency = 4")
        with Pipeline(kafka, tmp_path, f'{toml}[models]\n"*" = ["down", "up/{fallback.model}"]') as pipeline:
            _, *executors = pipeline.start_all("worker", "execute", "execute")
            assert Counter(answer.provider for answer in ask_all(pipeline, 2000)) == {"up": 2000}
            assert len(fallback.prompts) == 2000
            assert sum(each.metric("milena_attempts_total", gen_ai_provider_name="down") for each in executors) < 1000


class Traffic:
    """Callers who each begin a call as soon as their last has ended. Two in three stream."""

    def __init__(self, client, callers):
        self.results, self.chunks, self.ended_at, self.is_on = {}, defaultdict(list), {}, True
        self._client, self._numbers = client, iter(range(10**9))
        self._callers = asyncio.gather(*(self._keep_calling() for _ in range(callers)))

    async def stop(self):
        self.is_on = False
        await self._callers

    async def more(self, calls=60):
        wanted = len(self.results) + calls
        while len(self.results) < wanted:
            assert not self._callers.done(), self._callers.result()
            await asyncio.sleep(0.05)

    async def _keep_calling(self):
        while self.is_on:
            number = next(self._numbers)
            prompt = f"q{number}"
            try:
                if number % 3:
                    async for chunk in self._client.stream(chat_request(prompt), to="p", timeout=90):
                        self.chunks[prompt].append(chunk.json())
                    self.results[prompt] = chat_text(self.chunks[prompt])
                else:
                    answer = await self._client.call(chat_request(prompt), to="p", timeout=90)
                    self.results[prompt] = answer.json()["choices"][0]["message"]["content"]
            except CallFailed:
                self.results[prompt] = None
            self.ended_at[prompt] = time.monotonic()


async def think(call):
    """One call in twenty is slow, so that offsets cannot pass it."""
    return await call.answer(*WORDS, pause=0.25 if int(call.prompt[1:]) % 20 == 0 else 0.04)


@pytest.mark.slow
def test_joining_and_leaving_repeat_and_break_nothing(kafka, tmp_path):
    async def work(client):
        traffic, running = Traffic(client, 60), deque([first])
        for _ in range(2):
            await traffic.more()
            running.append(await asyncio.to_thread(pipeline.start("execute").ready))
            await traffic.more()
            leaving = running.popleft().process
            leaving.terminate()
            assert await asyncio.to_thread(leaving.wait, 60) == 0
        # With nobody to hand over to, the next executor learns from the topic what the last one finished.
        running[0].process.terminate()
        assert await asyncio.to_thread(running[0].process.wait, 60) == 0
        pipeline.start("execute")
        await traffic.more()
        await traffic.stop()
        return traffic.results

    with Scripted(think) as provider, Pipeline(kafka, tmp_path, provider_table("p", provider.url)) as pipeline:
        _, first = pipeline.start_all("worker", "execute")
        results = pipeline.use(work)
        assert set(results.values()) == {"".join(WORDS)}
        assert provider.calls == dict.fromkeys(results, 1)
        assert '"level": "error"' not in pipeline.logs()


@pytest.mark.slow
def test_a_crash_repeats_only_calls_under_way_and_every_caller_hears(kafka, tmp_path):
    """The executor dies with one answer begun and one not, and with its other calls wherever they happen to be."""
    held = {}

    async def hold_one_of_each_kind(call):
        kind = "stream" if call.body.get("stream") else "whole"
        if call.key == DOOMED and held.setdefault(kind, call.prompt) == call.prompt:
            if kind == "stream":
                await (await call.begin()).write(sse(chat_chunks(*WORDS)[0]))
            await asyncio.sleep(600)
        return await (think(call) if call.number == 1 else call.answer(*WORDS))

    async def work(client):
        traffic = Traffic(client, 60)
        await traffic.more(200)
        await asyncio.to_thread(wait_for, lambda: len(held) == 2 and held["stream"] in traffic.chunks)
        executors[0].kill()
        killed_at = time.monotonic()
        await asyncio.sleep(0.5)
        had_ended = set(traffic.results)
        await traffic.more(300)
        await traffic.stop()
        return traffic, had_ended, killed_at

    with (
        Scripted(hold_one_of_each_kind) as provider,
        Pipeline(kafka, tmp_path, provider_table("p", provider.url, more=WITH_KEY)) as pipeline,
    ):
        executors = [pipeline.start("execute", key=DOOMED), pipeline.start("execute")]
        pipeline.start_all("worker")
        all_at_work(*executors)
        traffic, had_ended, killed_at = pipeline.use(work)
        repeated = {prompt for prompt, count in provider.calls.items() if count > 1}
        failed = {prompt for prompt, text in traffic.results.items() if text is None}
        assert set(traffic.results.values()) == {"".join(WORDS), None}
        assert held["whole"] in repeated and held["stream"] in failed - repeated
        assert not repeated & had_ended
        # The others learn of a crash from the group's session, so this is a matter of settings and not of speed.
        assert max(traffic.ended_at[prompt] for prompt in repeated | failed) - killed_at < 20


def test_a_takeover_behind_a_backlog_does_not_stall(kafka, tmp_path):
    """The calls under way hold every slot, and lie behind more waiting requests than an executor reads."""

    async def hold_the_first(call):
        return await call.answer(pause=600 if call.prompt == "first" and call.number == 1 else 0)

    with (
        Scripted(hold_the_first) as provider,
        Pipeline(kafka, tmp_path, provider_table("p", provider.url, more="concurrency = 1"), 2) as pipeline,
    ):
        topic, servers = pipeline.config.provider_topic("p"), kafka.bootstrap_servers
        (executor,) = pipeline.start_all("execute")
        producer = Producer({"bootstrap.servers": servers})
        producer.produce(topic, json.dumps(chat_request("first")), b"first", partition=1)
        producer.flush()
        wait_for(lambda: provider.open)
        for number in range(700):
            producer.produce(topic, json.dumps(chat_request(f"q{number}")), f"q{number}", partition=0)
        producer.flush()
        wait_for(lambda: executor.metric("milena_calls_waiting") >= 700)
        executor.kill()
        pipeline.start("execute")
        wait_for(lambda: len(provider.finished) == 701)


def test_an_executor_that_was_frozen_starts_none_of_the_calls_that_it_held(kafka, tmp_path):
    async def work(client):
        calls = asyncio.gather(
            *(client.call(chat_request(f"q{n}"), to="p") for n in range(200)), return_exceptions=True
        )
        await asyncio.to_thread(wait_for, lambda: len(provider.finished) > 10)
        executors[0].process.send_signal(signal.SIGSTOP)
        await calls
        before = Counter(provider.calls)
        executors[0].process.send_signal(signal.SIGCONT)
        await asyncio.to_thread(all_at_work, *executors)
        await client.call(chat_request("last"), to="p")
        return provider.calls - before

    with (
        Scripted(lambda call: call.answer(pause=0.05)) as provider,
        Pipeline(
            kafka, tmp_path, SHORT_SESSION + provider_table("p", provider.url, more="concurrency = 4")
        ) as pipeline,
    ):
        _, *executors = pipeline.start_all("worker", "execute", "execute")
        all_at_work(*executors)
        assert sum(pipeline.use(work).values()) <= 3  # The last, and two that may have been frozen as they began.


def test_forgotten_offsets_make_no_call_twice(kafka, tmp_path):
    with Scripted() as provider, Pipeline(kafka, tmp_path, provider_table("p", provider.url)) as pipeline:
        _, executor = pipeline.start_all("worker", "execute")
        pipeline.use(lambda client: client.call(chat_request("old"), to="p"))
        executor.process.terminate()
        executor.process.wait()
        admin = AdminClient({"bootstrap.servers": kafka.bootstrap_servers})
        group = pipeline.config.executor_group("p")
        admin.delete_consumer_groups([group])[group].result(PATIENCE)
        pipeline.start_all("execute")
        ask_all(pipeline, 40, to="p")
        assert provider.calls["old"] == 1


def test_a_crash_among_1000_failovers_has_no_call_paid_for_or_answered_twice(kafka, tmp_path):
    async def refuse_the_doomed(call):
        return chat_error(503) if call.key == DOOMED else await call.answer()

    with Scripted() as fallback, Scripted(refuse_the_doomed) as first:
        toml = SHORT_SESSION + provider_table("first", first.url, more=WITH_KEY)
        toml += provider_table("second", fallback.url) + '[models]\n"*" = ["first", "second"]'
        with Pipeline(kafka, tmp_path, toml) as pipeline:
            config, servers = pipeline.config, kafka.bootstrap_servers
            pipeline.start("worker"), pipeline.start("execute", "--provider", "second")
            requests = [(f"{config.prefix}.requests", f"q{n}", chat_request(f"q{n}"), {}) for n in range(1000)]
            produce(servers, requests)
            consume(servers, config.provider_topic("first"), count=1000)
            arguments = ["execute", "--provider", "first", "--metrics-port", free_port(), *pipeline.flags]
            command = [sys.executable, "-c", DIES_FAILING_OVER, *map(str, arguments)]
            doomed = subprocess.run(command, env=os.environ | {"SCRIPTED_KEY": DOOMED}, timeout=PATIENCE)
            assert doomed.returncode == -signal.SIGKILL
            last = pipeline.start("execute", "--provider", "first")
            topic = f"{config.prefix}.openai-chat.responses"
            consume(servers, topic, until=lambda records: len({record.key for record in records}) == 1000)
            wait_for(lambda: last.is_ready() and not last.metric("milena_calls_waiting"))
            for name in ("first", "second"):
                pipeline.use(lambda client, name=name: client.call(chat_request(name), to=name))
            assert Counter(record.headers["llm-kind"] for record in consume(servers, topic)) == {"response": 1002}
            assert fallback.finished.total() > 100
            assert set((first.finished + fallback.finished).values()) == {1}
