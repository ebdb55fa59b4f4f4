"""Bodies of 20 MB, on topics that keep Kafka's cap of 1 MB."""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from msgspec.structs import replace

from milena.topics import CallFailed, Client
from milena.topics.bodies import StoredBodies, request_body
from milena.topics.kafka.reader import TopicRecord
from milena.topics.references import TAKES_REFERENCES, TAKES_REFERENCES_AT_ONCE, Owner
from milena.topics.store.backends.folder import Folder
from milena.workers.transfer.calls_retrying import _Failed, _headers
from tests.stored.deployment import Deployment
from tests.support.forked import MILENA
from tests.support.kafka import PATIENCE, wait_for
from tests.support.pipeline import WITH_KEY, Scripted, chat_error, provider_table
from tests.topics.samples import chat_request
from tests.workers.translator.process import set_topic

CAP = 1_048_588
HUGE, LARGE = 20_000_000, 1_500_000


def text(size, word="secret"):
    return (f"{word} " * (size // len(word) + 1))[: size - 1] + "."


async def act(call):
    """The scripted provider goes by its model's name."""
    if call.body["model"] == "down" and not call.server.is_repaired:
        return chat_error(400 if call.prompt.startswith("refused") else 404)
    if call.body["model"] == "gated":
        while not call.server.may_answer:
            await asyncio.sleep(0.02)
    if call.prompt == "many words":
        return await call.answer(*[text(50_000)] * 30)
    if call.prompt == "one huge word":
        return await call.answer("first ", text(HUGE), " last")
    return await call.answer(text(LARGE) if call.prompt == "a long answer" else str(len(call.prompt)))


@contextlib.contextmanager
def capped(kafka, folder, place, limits=""):
    def cap(config):
        for topic in AdminClient({"bootstrap.servers": kafka.bootstrap_servers}).list_topics(timeout=PATIENCE).topics:
            if topic.startswith(config.prefix):
                set_topic(kafka.bootstrap_servers, topic, max_message_bytes=CAP)

    with Scripted(act) as scripted:
        providers = "".join(provider_table(name, scripted.url, more=WITH_KEY) for name in ("one", "two"))
        toml = f"timeout = 5\n{limits}\n{providers}"
        with Deployment(kafka, folder, place, toml, ("openai-chat", "anthropic"), cap) as deployment:
            deployment.scripted = scripted
            yield deployment


@pytest.fixture(scope="session")
def _capped(kafka, tmp_path_factory, new_place):
    with capped(kafka, tmp_path_factory.mktemp("capped"), new_place()) as deployment:
        yield deployment


@pytest.fixture
def site(_capped):
    """Each test must leave no body in the store, and no prompt in a log."""
    _capped.restart()
    for provider in _capped.providers.values():
        provider.reset()
    _capped.scripted.calls.clear()
    _capped.scripted.is_repaired = _capped.scripted.may_answer = False
    before = bodies(_capped)
    yield _capped
    wait_for(lambda: bodies(_capped) <= before, "the bodies to be removed")
    assert "secret secret" not in _capped.pipeline.logs()


@pytest.fixture
def folder_site(site):
    if site.place.server:
        pytest.skip("It does not depend on the kind of store.")
    return site


def bodies(site):
    return {path for path in site.place.contents() if "/bodies/" in path}


@contextlib.contextmanager
def outage(site):
    away = site.place.folder.with_suffix(".away")
    site.place.folder.rename(away)
    site.place.folder.touch()  # A client that starts now would otherwise begin a new store.
    try:
        yield
    finally:
        site.place.folder.unlink()
        away.rename(site.place.folder)


def call(site, prompt, to, format="openai-chat", members=None, **options):
    body = chat_request(prompt, **members or {})
    answer = site.pipeline.use(lambda client: client.call(body, to=to, timeout=PATIENCE, **options), format)
    return answer.json()["choices"][0]["message"]["content"]


def milena(site, *arguments, status=0):
    line = [*MILENA, *map(str, [*arguments, *site.pipeline.flags])]
    done = subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def plain_call(site, value, key, **headers):
    """As a program with a plain Kafka client calls. Gives the answer's headers and value."""
    servers, config = {"bootstrap.servers": site.config.kafka.bootstrap_servers}, site.config
    named = {"llm-format": "openai-chat", "llm-to": "one/any", "llm-reply-partition": "0"} | headers
    with contextlib.closing(Consumer(servers | {"group.id": "unused"})) as consumer:
        answers = TopicPartition(config.output_topic("default", "openai-chat", "responses"), 0)
        answers.offset = consumer.get_watermark_offsets(answers, PATIENCE)[1]
        consumer.assign([answers])
        producer = Producer(servers)
        producer.produce(f"{config.prefix}.requests", value, key, headers=named)
        producer.flush(PATIENCE)
        while (record := consumer.poll(PATIENCE)).key() != key:
            pass
        return dict(record.headers()), record.value()


def received(provider):
    (prompt,) = provider.prompts
    return prompt.turns[-1].parts[-1].text


def test_openais_sdk_sends_and_gets_20_mb(site):
    provider = site.providers["anthropic"]
    provider.says = text(HUGE, "answer")
    messages = [{"role": "user", "content": text(HUGE)}]
    answer = site.openai().chat.completions.create(model="via-anthropic", messages=messages)
    assert (received(provider) == text(HUGE), answer.choices[0].message.content == provider.says) == (True, True)


def test_anthropics_sdk_sends_20_mb_and_gets_a_large_answer(site):
    provider = site.providers["openai-chat"]
    provider.says = text(LARGE, "answer")
    messages = [{"role": "user", "content": text(HUGE)}]
    answer = site.anthropic(1).messages.create(model="via-openai-chat", max_tokens=99, messages=messages)
    assert (received(provider) == text(HUGE), answer.content[-1].text == provider.says) == (True, True)


def test_googles_sdk_sends_and_gets_20_mb(site):
    provider = site.providers["anthropic"]
    provider.says = text(HUGE, "answer")
    answer = site.google(caller="bob").models.generate_content(model="via-anthropic", contents=text(HUGE))
    assert (received(provider) == text(HUGE), answer.text == provider.says) == (True, True)


def streamed(site, format, body):
    async def read(client):
        return [chunk.json() async for chunk in client.stream(body, to="one/any", timeout=PATIENCE)]

    return site.pipeline.use(read, format)


def test_a_stream_has_one_chunk_of_20_mb(site):
    body = {"model": "any", "max_tokens": 9, "stream": True, "messages": [{"role": "user", "content": "one huge word"}]}
    chunks = streamed(site, "anthropic", body)
    said = "".join(chunk["delta"]["text"] for chunk in chunks if chunk["type"] == "content_block_delta")
    assert (said == f"first {text(HUGE)} last", chunks[-1]["type"]) == (True, "message_stop")


def test_small_chunks_end_in_large_events(site):
    chunks = streamed(site, "openai-responses", {"model": "any", "stream": True, "input": "many words"})
    assert (chunks[-1]["response"]["output"][0]["content"][0]["text"] == text(50_000) * 30) is True


def growing_request():
    """Under the cap, and over it as Chat's, whose arguments are JSON within a string."""
    use = {"type": "tool_use", "id": "call_1", "name": "note", "input": {"text": '"' * 400_000}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "ok"}
    turns = [("user", "Hi"), ("assistant", [use]), ("user", [result])]
    return {"model": "any", "max_tokens": 9, "messages": [{"role": role, "content": each} for role, each in turns]}


def test_a_request_grows_past_the_cap_in_translation(site):
    assert len(json.dumps(growing_request())) < 900_000
    answer = site.pipeline.use(lambda client: client.call(growing_request(), to="one/any"), "anthropic")
    assert answer.json()["content"][0]["text"] == "2"


def test_a_call_fails_over_and_each_target_has_its_own_request(site):
    request, fallback = chat_request(text(LARGE)), {"llm-fallbacks": "two/any"}
    assert call(site, text(LARGE), "one/down", headers=fallback) == str(LARGE)
    answers = site.pipeline.use(lambda client: client.call_each(request, to=["one/any", "two/any"]))
    assert [each.json()["choices"][0]["message"]["content"] for each in answers.values()] == [str(LARGE)] * 2
    assert list(site.scripted.calls.values()) == [4]


def test_a_call_outlasts_killed_services_and_is_paid_for_once(site):
    before = bodies(site)
    site.kill(site.executor)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(call, site, text(LARGE), "one/gated", priority="batch")
        wait_for(lambda: len(bodies(site) - before) == 2, "the request and its translation")
        site.restart(site.worker)
        wait_for(lambda: site.scripted.open, "the call")
        site.kill(site.worker)
        site.scripted.may_answer = True
        site.restart()
        assert answer.result() == str(LARGE)
    assert list(site.scripted.calls.values()) == [1]


def test_a_failed_call_is_retried_unless_it_may_not_be_stored(folder_site):
    site, before = folder_site, bodies(folder_site)
    for members, job in (({"store": False}, "private"), ({}, "kept")):
        with pytest.raises(CallFailed):
            call(site, text(LARGE, job), "one/down", members=members, job=job)
    wait_for(lambda: len(bodies(site) - before) == 1, "all but one request to be removed")
    assert not any(b"private private" in data for data in site.place.contents().values())
    site.scripted.is_repaired = True
    milena(site, "calls", "retry", "--job", "kept")
    wait_for(lambda: site.scripted.finished[text(LARGE, "kept")] == 1, "the repeat")
    assert "store: false" in milena(site, "calls", "retry", "--job", "private", status=1)


def test_the_failed_one_of_several_targets_is_retried_once(folder_site):
    site, prompt = folder_site, text(LARGE, "shared")
    site.pipeline.use(lambda client: client.call_each(chat_request(prompt), to=["one/down", "two/any"], job="shared"))
    site.scripted.is_repaired = True
    for _ in range(2):
        milena(site, "calls", "retry", "--job", "shared")
        wait_for(lambda: site.scripted.calls[prompt] == 3, "the repeat", timeout=20)


def test_a_dead_letter_keeps_its_body_for_the_replay(folder_site):
    site = folder_site
    with pytest.raises(CallFailed, match="400"):
        call(site, text(LARGE, "letter"), "anthropic/any", members={"n": 2})
    assert "milena-body:1:" in milena(site, "tail", site.config.dead_letters_topic)
    milena(site, "dead-letters", "replay", "--code", "loss-denied", "--header", "llm-to=one/any")
    wait_for(lambda: site.scripted.finished[text(LARGE, "letter")] == 1, "the replay")


def test_a_reference_reads_nothing_of_another_caller(folder_site):
    site = folder_site
    stored, request = StoredBodies(site.config), json.dumps(chat_request(text(LARGE))).encode()
    owners = [Owner("default", "alice"), Owner("default", "default"), Owner("other", None)]
    others = [request_body(owner, b"key", request) for owner in owners]
    for body in others:
        asyncio.run(stored.put(body))
    forged = [others[0].reference, b"milena-body:1:9:../../milena-store.json", b"milena-body:2:9:" + b"0" * 32]
    for number, value in enumerate(forged):
        headers, error = plain_call(site, value, b"%d" % number, **{"llm-caller": "alice"})
        assert (headers["llm-kind"], headers["llm-rejected"]) == (b"error", b"body-missing")
        assert b"refer" in error
    assert not site.scripted.calls
    for body in others:
        assert (asyncio.run(stored.get(body.owner, body.reference)) == request) is True
        asyncio.run(stored.remove(body.owner, body.reference))


def test_a_plain_client_never_gets_a_reference(folder_site):
    site, before = folder_site, bodies(folder_site)
    headers, _ = plain_call(site, json.dumps(chat_request("a long answer")), b"plain")
    assert (headers["llm-kind"], headers["llm-rejected"]) == (b"error", b"output-too-large")
    (kept,) = bodies(site) - before  # for its dead letter
    (site.place.folder / kept).unlink()


def test_an_outage_refuses_interactive_calls_and_holds_batch_calls(folder_site):
    site = folder_site
    with ThreadPoolExecutor() as pool:
        with outage(site):
            with pytest.raises(openai.InternalServerError, match="The store cannot be used") as refusal:
                site.openai().chat.completions.create(**chat_request(text(LARGE)) | {"model": "via-anthropic"})
            assert refusal.value.response.headers["x-should-retry"] == "true"
            with pytest.raises(CallFailed) as failure:
                site.pipeline.use(lambda client: client.call(growing_request(), to="one/any"), "anthropic")
            assert "needs the store" in failure.value.message
            asked = pool.submit(call, site, text(LARGE), "one/any", priority="batch")
            answered = pool.submit(call, site, "a long answer", "one/any", priority="batch")
            wait_for(lambda: site.scripted.finished["a long answer"] and site.scripted.calls, "the answer")
            assert call(site, "small", "one/any") == "5"
        assert (asked.result(), answered.result() == text(LARGE)) == (str(LARGE), True)
    assert site.scripted.calls["a long answer"] == 1


def test_an_interactive_answer_that_is_paid_for_waits_out_a_short_outage_at_the_worker(folder_site):
    site, before = folder_site, bodies(folder_site)
    with ThreadPoolExecutor() as pool:
        answered = pool.submit(call, site, "a long answer", "one/gated")
        wait_for(lambda: site.scripted.calls, "the call")
        site.worker.process.send_signal(signal.SIGSTOP)
        site.scripted.may_answer = True
        wait_for(lambda: any(".partial" not in path for path in bodies(site) - before), "the executor's write")
        with outage(site):
            logged = site.worker.log.read_text().count("the store fails")
            site.worker.process.send_signal(signal.SIGCONT)
            wait_for(lambda: site.worker.log.read_text().count("the store fails") > logged, "the worker's read")
        assert answered.result() == text(LARGE)


def test_a_client_touches_only_its_own_routes_folder(folder_site, monkeypatch):
    touched = set()
    for method in ("stat", "read", "write", "walk"):
        original = getattr(Folder, method)
        monkeypatch.setattr(Folder, method, lambda *given, real=original: touched.add(given[1]) or real(*given))
    assert call(folder_site, text(LARGE), "one/any") == str(LARGE)
    assert call(folder_site, "a long answer", "one/any") == text(LARGE)
    own = f"v1/{hashlib.sha256(b'default').hexdigest()[:40]}"
    assert {path[: len(own)] for path in touched} == {own, "milena-store.json"}


def test_a_worker_whose_first_large_body_comes_in_an_outage_begins_no_other_store(folder_site):
    site, away = folder_site, folder_site.place.folder.with_suffix(".away")
    site.restart(site.worker, site.executor)
    site.place.folder.rename(away)
    try:
        with pytest.raises(CallFailed) as failure:
            site.pipeline.use(lambda client: client.call(growing_request(), to="one/any"), "anthropic")
        assert ("needs the store" in failure.value.message, site.place.folder.exists()) == (True, False)
    finally:
        shutil.rmtree(site.place.folder, ignore_errors=True)
        away.rename(site.place.folder)


def test_an_expired_request_gives_a_clear_error(folder_site):
    site, before = folder_site, bodies(folder_site)
    site.kill(site.executor)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(call, site, text(LARGE), "one/any", priority="batch")
        wait_for(lambda: len({each for each in bodies(site) - before if "partial" not in each}) == 2, "both bodies")
        for path in bodies(site) - before:
            os.utime(site.place.folder / path, (0, 0))
        site.restart()
        with pytest.raises(CallFailed) as failure:
            answer.result()
    assert "expired" in failure.value.message
    for path in bodies(site) - before:
        (site.place.folder / path).unlink(missing_ok=True)


def test_a_background_response_is_large(site):
    provider = site.providers["anthropic"]
    provider.says = text(LARGE, "answer")
    started = site.openai().responses.create(model="via-anthropic", input=text(LARGE), background=True)
    other = site.openai(1)
    wait_for(lambda: other.responses.retrieve(started.id).status == "completed", "the response")
    assert (other.responses.retrieve(started.id).output_text == provider.says) is True


def test_a_batch_has_a_large_request_and_answer(site):
    provider, client = site.providers["openai-chat"], site.anthropic()
    provider.says = text(LARGE, "answer")
    asked = {"model": "via-openai-chat", "max_tokens": 9, "messages": [{"role": "user", "content": text(LARGE)}]}
    batch = client.messages.batches.create(requests=[{"custom_id": "large", "params": asked}])
    wait_for(lambda: client.messages.batches.retrieve(batch.id).processing_status == "ended", "the batch")
    (line,) = client.messages.batches.results(batch.id)
    assert (received(provider) == text(LARGE), line.result.message.content[-1].text == provider.says) == (True, True)


def test_run_sends_and_saves_large_bodies(folder_site, tmp_path):
    requests, output = tmp_path / "requests.jsonl", tmp_path / "answers.jsonl"
    requests.write_text("".join(json.dumps(chat_request(each)) + "\n" for each in (text(LARGE), "a long answer")))
    milena(folder_site, "run", requests, "--to", "one/any", "-o", output)
    first, second = output.read_text().splitlines()
    assert (f'"{LARGE}"' in first, text(LARGE) in second) == (True, True)


def test_without_a_store_the_refusal_says_how_to_get_one(folder_site):
    async def ask():
        async with Client(replace(folder_site.config, store=None), "openai-chat") as client:
            await client.call(chat_request(text(LARGE)), to="one/any")

    with pytest.raises(ValueError, match=r"max.message.bytes.*needs a store. Add \[store\]"):
        asyncio.run(ask())


def test_check_does_not_advise_a_limit_that_would_refuse_large_bodies(folder_site):
    assert "record_bytes" not in milena(folder_site, "check")


@pytest.fixture(scope="module")
def small_store(kafka, tmp_path_factory, new_place):
    place = new_place()
    if place.server:
        pytest.skip("It does not depend on the kind of store.")
    limits = "thing_bytes = 1_400_000\nbytes_per_caller = 4_000_000"
    with capped(kafka, tmp_path_factory.mktemp("small"), place, limits) as deployment:
        yield deployment


def run(site, folder, prompts, status):
    (folder / "in.jsonl").write_text("".join(json.dumps(chat_request(each)) + "\n" for each in prompts))
    return milena(site, "run", folder / "in.jsonl", "--to", "one/any", "-o", folder / "out.jsonl", status=status)


def test_a_request_that_the_store_can_never_take_does_not_stop_a_run(small_store, tmp_path):
    assert "1 answered, 1 failed" in run(small_store, tmp_path, [text(LARGE), "small"], status=1)
    assert "store.thing_bytes" in (tmp_path / "out.jsonl").read_text()


def test_a_run_that_fills_the_store_leaves_nothing_in_it_and_can_go_on(small_store, tmp_path):
    site, prompts = small_store, [text(1_200_000, word) for word in "abcd"]
    before = bodies(site)
    assert "bytes_per_caller" in run(site, tmp_path, prompts, status=1)
    wait_for(lambda: bodies(site) <= before, "the bodies to be removed", timeout=20)
    run(site, tmp_path, prompts, status=0)
    assert [site.scripted.calls[each] for each in prompts] == [1] * 4


def test_answers_that_the_store_refuses_end_in_errors(small_store):
    with pytest.raises(CallFailed) as whole:
        call(small_store, "a long answer", "one/any")
    with pytest.raises(CallFailed) as stream:
        streamed(small_store, "openai-responses", {"model": "any", "stream": True, "input": "many words"})
    assert "thing_bytes" in whole.value.message and "thing_bytes" in stream.value.message
    assert call(small_store, "small", "one/any") == "5"


def test_a_repeat_does_not_say_that_it_reads_its_answer_at_once():
    request = TopicRecord("requests", 0, 0, 0, b"key", b"{}", (TAKES_REFERENCES_AT_ONCE,))
    headers = _headers(request, _Failed(0, "call", None, ""))
    assert (TAKES_REFERENCES in headers, TAKES_REFERENCES_AT_ONCE in headers) == (True, False)
