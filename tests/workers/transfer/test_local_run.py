"""`milena run --local`, against providers that keep a bill."""

import asyncio
import json
import math
import signal
import sqlite3
import subprocess
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from aiohttp import web

from milena.ir.formats import get_format
from milena.topics.broker import free_port
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.executor.unseen_input import most_unseen_tokens
from milena.workers.transfer.run_journal import RunJournal
from milena.workers.transfer.run_output import read_line
from milena.workers.transfer.run_sample import Candidate, RunSample
from tests.support.kafka import MILENA, PATIENCE, wait_for
from tests.support.pipeline import Scripted, chat_error, provider_table, sse, until
from tests.topics.samples import chat_chunks, chat_request, chat_response
from tests.workers.files.support import milena, save, user

STORED = Path(__file__).parent / "stored"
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


@pytest.fixture
def provider(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Provider() as server:
        tables = provider_table("a", server.url, more=PRICES) + provider_table("b", server.url, more=PRICES)
        tables += provider_table("down", server.url + "/down", more=PRICES) + provider_table("unpriced", server.url)
        tables += provider_table("narrow", server.url, more="concurrency = 2")
        Path("m.toml").write_text(tables + '[models]\n"*" = ["down/m", "unpriced/m", "b/m"]')
        yield server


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


def test_a_line_holds_the_logged_answer_and_each_new_ones_cost(provider):
    streamed = {"request": chat_request("streamed", stream=True), "chunks": chat_chunks("Old ", "words.")}
    example = {"messages": [{"role": "user", "content": "taught"}, {"role": "assistant", "content": "Learned."}]}
    gemini = {"model": "g", "request": {"contents": [{"parts": [{"text": "g"}]}], "generationConfig": {"topK": 3}}}
    save("in.jsonl", logged("busy") | {"latency_ms": 812, "target": "mine"}, logged("bad"), streamed, example, gemini)
    done = run("--to", "a/m,b/m")
    busy, bad, pieces, taught, lossy = calls()
    assert (done.status, provider.calls["busy"], provider.calls["bad"]) == (1, 3, 2)
    assert [(text_of(each), each.cost_dollars) for each in busy.answers.values()] == [("new busy", A_CALL)] * 2
    assert (list(busy.answers), busy.answers["a/m"].ms >= 5) == (["a/m", "b/m"], True)
    assert (busy.logged.cost_dollars, busy.logged.ms) == (0.0022, 812)  # gpt-4.1 lists at 2, 0.5 and 8 a million
    assert [text_of(call.logged) for call in (busy, pieces, taught)] == ["old", "Old words.", "Learned."]
    assert (bad.answers["a/m"].status, bad.answers["a/m"].cost_dollars) == (400, 0)
    assert (text_of(pieces.answers["a/m"]), pieces.answers["a/m"].cost_dollars) == ("In pieces.", None)
    assert (lossy.logged, lossy.answers["b/m"].request_losses) == (None, ["setting"])
    assert sum(each.cost_dollars or 0 for call in calls() for each in call.answers.values()) == pytest.approx(
        provider.dollars
    )
    assert lines()[0]["target"] == "mine" and "a/m: 4 answered, 1 failed, 0 missing" in done.err


def test_an_only_target_keeps_its_name_and_its_output_is_a_private_log(provider):
    log_of("one")
    Path("in.jsonl").chmod(0o600)
    assert run("--to", "a/m").status == 0
    assert (list(calls()[0].answers), lines()[0]["response"]["choices"][0]["message"]["content"]) == (
        ["a/m"],
        "new one",
    )
    assert {Path(name).stat().st_mode & 0o777 for name in ("out.jsonl", ".out.jsonl.run")} == {0o600}
    translated = milena("translate", "--to", "anthropic", "--model", "m", "out.jsonl").out
    assert json.loads(translated)["response"]["content"][0]["text"] == "new one"
    with pytest.raises(Rejected, match="translated since"):
        read_line(translated)


def test_the_stored_form_of_a_line_opens_and_a_later_one_is_refused():
    line = (STORED / "run-output-version-1.jsonl").read_text()
    assert (read_line(line).answers["a/m"].cost_dollars, text_of(read_line(line).logged)) == (A_CALL, "old")
    with pytest.raises(Rejected, match="newer release"):
        read_line(line.replace('"version":1', '"version":2'))


@pytest.mark.parametrize(("options", "answered_by"), [((), "unpriced"), (("--max-dollars", 1), "b")])
def test_a_call_fails_over_but_under_a_cap_not_to_an_unknown_price(provider, options, answered_by):
    log_of("moved")
    assert run(*options).status == 0
    assert (calls()[0].answers[""].provider, provider.calls["moved"]) == (answered_by, 2)


def test_a_comparison_says_what_the_run_left_out(provider):
    save("in.jsonl", logged("whole"), {"not": "a call"})
    run("--to", "a/m")
    assert "could not use 1 record of the log" in " ".join(milena("compare", "out.jsonl").out.decode().split())


def test_a_providers_concurrency_holds(provider):
    log_of(*range(12))
    assert (run("--to", "narrow/m").status, provider.most_open) == (0, 2)


def test_a_connection_outlasts_a_stream_whose_body_ends_late(provider):
    async def stream(call):
        ports.add(call.request.transport.get_extra_info("peername"))
        if call.prompt == "pause":
            return await call.answer(pause=0.3)
        response = await call.answer()
        await asyncio.sleep(0.02)
        return response

    ports, provider.script = set(), stream
    save("in.jsonl", *({"request": chat_request(each, stream=each != "pause")} for each in ("first", "pause", "last")))
    assert (run("--to", "a/m", "--at-once", 1).status, provider.dropped, len(ports) <= 2) == (0, set(), True)


def test_a_cap_stops_the_run_and_the_next_one_goes_on(provider):
    log_of(*range(30))
    done = run("--to", "a/m,b/m", "--max-dollars", 0.05)
    assert (done.status, provider.dollars, "having spent $0.048" in done.err) == (1, 0.048, True)
    assert Counter(each.status for call in calls() for each in call.answers.values()) == {200: 16, None: 44}
    assert (run("--to", "a/m,b/m", "--max-dollars", 100).status, provider.dollars) == (0, 0.18)
    assert provider.most_open > 5


def test_calls_at_once_do_not_pass_the_cap_when_answers_turn_long(provider):
    log_of(1, 2, 3, *(f"long {number}" for number in range(40)), max_completion_tokens=4000)
    assert run("--to", "a/m", "--max-dollars", 0.5).status == 1
    assert (0.4 < provider.dollars <= 0.5, provider.most_open > 1) == (True, True)


@pytest.mark.parametrize("cap", [0.0005, 0.004, 0.02])
def test_a_lone_long_answer_does_not_pass_the_cap_and_is_not_kept_cut(provider, cap):
    save("in.jsonl", {"request": {"model": "gpt-4.1", "messages": [user("long")]}})
    assert run("--to", "a/m", "--max-dollars", cap).status == 1
    assert (provider.dollars <= cap, calls()[0].answers["a/m"].status) == (True, None)
    assert run("--to", "a/m", "--max-dollars", 1).status == 0
    assert calls()[0].answers["a/m"].usage.output_tokens == 4000


PDF = {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERi0="}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0K"}}


@pytest.mark.parametrize(
    ("members", "tokens", "made_under"),
    [
        ({"messages": [user([PDF])]}, 1_000_000, ["--max-dollars", 3]),
        ({"messages": [user([PICTURE] * 3)]}, 140_000, ["--max-dollars", 0.5]),
        ({"messages": [user("News?")], "web_search_options": {}}, 5_000_000, []),
    ],
    ids=["pdf", "pictures", "search"],
)
def test_a_call_that_may_be_billed_far_above_its_size_is_left_for_a_higher_cap(provider, members, tokens, made_under):
    async def bill(call):
        billed = 1000 if call.prompt.isdigit() else tokens
        provider.dollars += (billed * 2 + 100 * 10) / 1e6
        return web.json_response(answer("Yes.", prompt_tokens=billed))

    provider.script = bill
    save("in.jsonl", logged("1"), logged("odd") | {"request": chat_request() | members}, logged("2"))
    done = run("--to", "a/m", "--max-dollars", 0.25)
    assert (done.status, provider.dollars) == (1, 0.006)
    assert "could have passed --max-dollars: 1." in done.err
    assert made_under or run("--to", "a/m", "--max-dollars", 1000).status == 1
    assert (run("--to", "a/m", *made_under).status, provider.calls.total()) == (0, 3)


@pytest.mark.parametrize(
    ("format", "seller", "model", "members", "cap"),
    [
        (
            "anthropic",
            "anthropic",
            "claude-opus-5",
            {"messages": [user("7" * 100_000)], "max_tokens": 200, "cache_control": {"type": "ephemeral", "ttl": "1h"}},
            0.9,
        ),
        (
            "anthropic",
            "anthropic",
            "claude-opus-5",
            {"messages": [user("7" * 100_000)], "max_tokens": 200, "speed": "fast"},
            0.9,
        ),
        (
            "anthropic",
            "anthropic",
            "claude-opus-5",
            {"messages": [user("Hi")], "max_tokens": 9, "fallbacks": [{"model": "other"}]},
            100,
        ),
        ("openai-chat", "openai", "gpt-5", {"messages": [user("7" * 100_000)], "service_tier": "priority"}, 0.2),
        ("openai-responses", "openai", "gpt-5", {"input": "Hi", "multi_agent": {"enabled": True}}, 100),
        ("gemini", "google", "gemini-3.1-pro-preview", {"contents": [{"parts": [{"text": "7" * 500_000}]}]}, 1.5),
        (
            "gemini",
            "google",
            "gemini-embedding-2",
            {"content": {"parts": [{"fileData": {"mimeType": "video/mp4", "fileUri": "files/v"}}]}},
            0.001,
        ),
    ],
    ids=["long cache", "fast", "fallbacks", "priority", "agents", "long context", "embedded video"],
)
def test_a_request_that_asks_for_a_dearer_rate_counts_at_that_rate(provider, format, seller, model, members, cap):
    Path("m.toml").write_text(provider_table("a", provider.url, format, f'price_list = "{seller}"'))
    request = members if format == "gemini" else {"model": model} | members
    save("in.jsonl", {"format": format, "model": model, "request": request})
    done = run("--to", f"a/{model}", "--max-dollars", cap)
    assert (done.status, provider.calls.total(), "--max-dollars" in done.err) == (1, 0, True)


@pytest.mark.parametrize(
    ("format", "tool", "is_hosted"),
    [
        ("gemini", {"computerUse": {}}, False),
        ("gemini", {"functionDeclarations": [], "retrieval": None}, False),
        ("gemini", {"googleMaps": {}}, True),
        ("openai-responses", {"type": "shell", "environment": {"type": "local"}}, False),
        ("openai-responses", {"type": "shell", "environment": {"type": "container_auto"}}, True),
        ("openai-responses", {"type": "file_search", "vector_store_ids": ["v"]}, True),
        ("anthropic", {"type": "bash_20250124", "name": "bash"}, False),
    ],
)
def test_only_a_tool_that_the_provider_runs_has_no_bound(format, tool, is_hosted):
    request = get_format(format).read_request({"tools": [tool], "input": "", "messages": [], "contents": []}, "m")
    assert most_unseen_tokens(request, 1000) == (math.inf if is_hosted else 0)


@pytest.mark.parametrize("start", ["", "<img src=data:image/png;base64,"])
def test_text_of_a_token_for_each_byte_does_not_pass_the_cap(provider, start):
    log_of(start + "7" * 100_000)
    assert (run("--to", "a/m", "--max-dollars", 0.15).status, provider.calls.total()) == (1, 0)


def history_with(arguments):
    """For Gemini, whose arguments are not within a string."""
    use, result = {"name": "f", "args": arguments}, {"name": "f", "response": {}}
    turns = [("user", {"text": "Hi"}), ("model", {"functionCall": use}), ("user", {"functionResponse": result})]
    return {"model": "g", "request": {"contents": [{"role": role, "parts": [part]} for role, part in turns]}}


@pytest.mark.parametrize("arguments", [{}, {"n": 500}, {"max_tokens": 5}])
def test_a_tools_arguments_are_not_taken_for_the_requests_settings(provider, arguments):
    limits = []

    async def gemini(call):
        limits.append(call.body.get("generationConfig", {}).get("maxOutputTokens", 0))
        return web.json_response({"candidates": [{"content": {"parts": [{"text": "Yes."}]}, "finishReason": "STOP"}]})

    provider.script = gemini
    Path("m.toml").write_text(provider_table("g", provider.url, "gemini", PRICES))
    save("in.jsonl", history_with(arguments))
    assert (run("--to", "g/m", "--max-dollars", 0.02).status, [1500 < each < 2000 for each in limits]) == (0, [True])


@pytest.mark.parametrize("model", ["gpt-5", "unknown"])
def test_calls_at_once_do_not_pass_the_cap_with_a_models_longest_answers(provider, model):
    async def think(call):
        tokens = call.body.get("max_completion_tokens", 128_000) if call.prompt.startswith("long") else 100
        provider.dollars += tokens * 10 / 1e6
        await asyncio.sleep(0.05)
        return web.json_response(answer("Done.", tokens))

    provider.script = think
    Path("m.toml").write_text(provider_table("a", provider.url, more=PRICES.replace("{ m =", f"{{ {model} =")))
    prompts = ["first", *(f"long {number}" for number in range(10))]
    save("in.jsonl", *({"request": {"model": "gpt-5", "messages": [user(each)]}} for each in prompts))
    assert (run("--to", f"a/{model}", "--max-dollars", 3).status, 2 < provider.dollars <= 3) == (1, True)


def test_a_model_that_refuses_the_added_limit_is_asked_with_a_lower_one(provider):
    async def strict(call):
        if call.body.get("max_completion_tokens", call.body.get("max_tokens", 0)) > 8192:
            return chat_error(400, "max_tokens is too large.", "invalid_request_error")
        return web.json_response(answer("Yes."))

    provider.script = strict
    save("in.jsonl", *({"request": {"model": "gpt-4.1", "messages": [user(str(each))]}} for each in range(30)))
    assert run("--to", "a/m", "--max-dollars", 1).status == 0
    assert {call.answers["a/m"].cost_dollars for call in calls()} == {A_CALL}


@pytest.mark.parametrize(("head", "status", "bills"), [(404, 504, 1), ("hangs up", 504, 1), (503, 200, 2)])
def test_a_call_that_met_silence_is_made_again_only_once_its_provider_is_back(
    provider, monkeypatch, head, status, bills
):
    seen = []

    async def serve(request):
        seen.append(request.method)
        if request.method == "POST":
            await asyncio.sleep(60 if seen == ["POST"] else 0)
            return web.json_response(answer("Yes."))
        if head == "hangs up":
            request.transport.close()
        return web.Response(status=503 if head == 503 and len(seen) < 5 else 404)

    monkeypatch.setattr("milena.workers.executor.call._SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(Scripted, "_serve", staticmethod(serve))
    with Scripted() as server:
        Path("m.toml").write_text(provider_table("a", server.url, more="timeout = 1"))
        log_of("slow")
        run("--to", "a/m")
    assert (calls()[0].answers["a/m"].status, seen.count("POST")) == (status, bills)
    assert bills == 1 or seen == ["POST", *["HEAD"] * 4, "POST"]


def test_calls_that_a_short_outage_swallows_are_made_again_though_it_is_over_by_their_timeout(provider, monkeypatch):
    seen = []

    async def serve(request):
        seen.append(request.method)
        if request.method == "HEAD":
            return web.Response(status=522 if seen.count("HEAD") == 1 else 404)
        await asyncio.sleep(0 if "HEAD" in seen else 60)
        return web.json_response(answer("Yes."))

    monkeypatch.setattr("milena.workers.providers.liveness._LOOK_SECONDS", 0.2)
    monkeypatch.setattr(Scripted, "_serve", staticmethod(serve))
    with Scripted() as server:
        Path("m.toml").write_text(provider_table("a", server.url, more="timeout = 2"))
        log_of(*range(5))
        assert run("--to", "a/m").status == 0


def test_calls_that_are_billed_and_then_lost_count_for_the_most_that_they_can_cost(provider):
    async def break_off(call):
        provider.dollars += (1000 * 2 + min(8000, call.body["max_completion_tokens"]) * 10) / 1e6
        response = web.StreamResponse(headers={"Content-Length": "1000"})
        await response.prepare(call.request)
        call.request.transport.close()
        return response

    provider.script = break_off
    log_of(*range(10), max_completion_tokens=8000)
    done = run("--to", "a/m", "--max-dollars", 0.2)
    assert (0.1 < provider.dollars <= 0.2, "having spent up to $0.2" in done.err) == (True, True)


def test_a_server_that_takes_no_limit_gets_no_call_that_needs_one(provider):
    async def strict(call):
        return chat_error(400, "max_tokens is not supported.", "invalid_request_error")

    provider.script = strict
    save("in.jsonl", logged("one") | {"request": {"model": "gpt-4.1", "messages": [user("one")]}})
    assert "could have passed --max-dollars: 1." in run("--to", "a/m", "--max-dollars", 0.02).err


def test_a_timeout_waits_for_the_calls_that_are_being_paid_for(provider):
    log_of("held 1", "held 2", "later")
    threading.Timer(1, provider.may_answer.set).start()
    run("--to", "narrow/m", "--timeout", 0.2)
    assert (run("--to", "narrow/m").status, provider.calls.total()) == (0, 3)


def test_answers_in_hand_wait_for_room_on_the_disk(provider, monkeypatch):
    def note(journal, *arguments):
        if failures:
            raise failures.pop()
        real(journal, *arguments)

    real, failures = RunJournal.note_local_answer, [sqlite3.OperationalError("database or disk is full")] * 4
    monkeypatch.setattr(RunJournal, "note_local_answer", note)
    log_of(*range(9))
    assert "Cannot write the journal: database or disk is full" in run("--to", "narrow/m").err
    assert (run("--to", "narrow/m").status, provider.calls.total()) == (0, 9)


def test_a_call_that_would_not_be_trained_is_not_paid_for(provider):
    prefilled = chat_request(messages=[user("Go on."), {"role": "assistant", "content": "Once"}])
    save("in.jsonl", {"request": prefilled, "response": answer(" upon")})
    done = run("--to", "a/m", "--as", "fine-tuning")
    assert ("ends in the assistant's turn" in done.err, "no request of the input can be used" in done.err) == (
        True,
    ) * 2
    assert not provider.calls


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (("--to", "a/m,unpriced/m", "--max-dollars", 5), "unpriced/m has no price"),
        (("--to", "a/m", "--max-dollars", 0), "Stopped at --max-dollars"),
        (("--to", "a/m", "--max-dollars", "nan"), "a number of dollars"),
        (("--to", "a/m,gemini"), "gemini is a format"),
        (("--to", "a/m,b/m", "--as", "batch"), "choose one"),
        (("--to", "a/m", "--allow-loss", "medai"), "did you mean media"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_call(provider, options, says):
    log_of("one")
    done = run(*options)
    assert (done.status > 0, says in done.err, provider.calls) == (True, True, {})


@pytest.mark.parametrize("options", [(), ("--max-dollars", 1), ("--allow-loss", "all")])
def test_without_kafka_the_run_suggests_local(provider, options):
    log_of("one")
    done = milena("run", "in.jsonl", "-c", "m.toml", "-o", "out.jsonl", "-b", f"127.0.0.1:{free_port()}", *options)
    assert (done.status > 0, "--local" in done.err) == (True, True)


@pytest.mark.parametrize("options", [(), ("--to", "anthropic/claude-opus-5")])
def test_without_a_configuration_the_run_suggests_local(provider, options):
    log_of("one")
    done = milena("run", "in.jsonl", "-o", "out.jsonl", "-b", f"127.0.0.1:{free_port()}", *options)
    assert (done.status, "add --local" in done.err) == (2, True)


def test_a_material_loss_is_rejected_for_nothing_until_it_is_allowed(provider):
    image = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
    content = [image, {"type": "text", "text": "what?"}]
    save("in.jsonl", {"format": "anthropic", "request": {"model": "c", "max_tokens": 9, "messages": [user(content)]}})
    assert "--allow-loss media takes them" in run("--to", "a/m", "--dry-run").out.decode()
    assert ("--allow-loss" in run("--to", "a/m").err, provider.calls) == (True, {})
    refusal = calls()[0].answers["a/m"]
    assert (refusal.rejected, refusal.request_losses, refusal.cost_dollars) == ("loss-denied", ["media"], 0)
    assert run("--to", "a/m", "--allow-loss", "media").status == 0


def test_a_larger_sample_holds_the_smaller_and_a_line_counts_the_whole_log(provider):
    log = [logged(str(number), system=f"Job {number % 4 == 0}.") for number in range(40)]
    save("in.jsonl", *log)
    run("--to", "a/m,b/m", "--sample", 5)
    first = {call.id for call in calls()}
    save("in.jsonl", *reversed(log))
    run("--to", "a/m,b/m", "--sample", 12)
    assert (len(first), first < {call.id for call in calls()}, list(provider.calls.values())) == (5, True, [2] * 12)
    for call in calls():
        assert (call.log_totals.calls, call.log_totals.cost_dollars, call.log_groups) == (40, 0.088, 2)
        assert call.group_totals.calls == (30 if int(call.id) % 4 else 10)


def test_a_sample_favours_neither_a_place_nor_a_request_that_repeats():
    with closing(RunJournal(None, ["a"], lambda *_: ())) as journal, closing(RunSample(journal, 400)) as sample:
        for number in range(2000):
            body = b'{"n": %d}' % (number % 2 and number)
            sample.add(Candidate("openai-chat", "chat", None, b"%d" % number, body), "", None)
        sample.finish()
        taken = [int(line.members) for line in journal.lines()]
    assert (len(taken), taken == sorted(taken)) == (400, True)
    assert 170 < sum(number % 2 for number in taken) < 230 and 170 < sum(number < 1000 for number in taken) < 230


def test_a_dry_run_prints_the_estimate_and_leaves_nothing(provider):
    log_of(*range(20))
    said = run("--to", "a/m,unpriced/m", "--sample", 10, "--dry-run").out.decode()
    assert "a/m: 10 calls to make, about 10,000 input and 1,000 output tokens; estimated cost: $0.03\n" in said
    for expected in ("cache hits: $0.026", "batch: $0.015", "no price", "$0.03 for 10 of 20", "requests cost $0.022"):
        assert expected in said
    assert (provider.calls, sorted(path.name for path in Path().iterdir())) == ({}, ["in.jsonl", "m.toml"])
    run("--to", "a/m", "--sample", 4)
    assert "a/m: 6 calls to make" in run("--to", "a/m", "--sample", 10, "--dry-run").out.decode()


def test_batch_results_are_the_source_providers(provider):
    batch = [{"custom_id": name, "url": "/v1/chat/completions", "body": chat_request(name)} for name in ("ok", "bad")]
    save("in.jsonl", *batch, {"custom_id": "c", "params": chat_request("claude", max_tokens=9)})
    assert run("--to", "a/m", "--as", "batch").status == 1
    (ok, claude), (bad,) = lines(), lines("out.errors.jsonl")
    assert (ok["custom_id"], ok["response"]["body"]["choices"][0]["message"]["content"]) == ("ok", "new ok")
    assert (bad["custom_id"], bad["response"]["status_code"]) == ("bad", 400)
    assert (claude["custom_id"], claude["result"]["message"]["content"][0]["text"]) == ("c", "new claude")


def test_only_a_whole_new_answer_is_trained(provider):
    later = logged("second")
    later["request"]["messages"][1:1] = [{"role": "user", "content": "first"}, {"role": "assistant", "content": "old"}]
    save("in.jsonl", later, logged("cut"), logged("bad"), logged("plain") | {"label": False})
    assert "Examples for openai-chat: 2" in run("--to", "a/m", "--as", "fine-tuning").err
    assert [
        [(turn["content"], turn.get("weight")) for turn in line["messages"] if turn["role"] == "assistant"]
        for line in lines()
    ] == [[("old", 0), ("new second", None)], [("new plain", None)]]
    assert "no weight" in run("--to", "a/m", "--as", "fine-tuning", "--train-for", "gemini").err
    assert [line["contents"][-1]["parts"] for line in lines()] == [[{"text": "new plain"}]]


@pytest.mark.parametrize("target", ["openai-chat", "anthropic", "gemini", "bedrock"])
def test_a_call_of_no_providers_format_is_trained_too(provider, target):
    save("in.jsonl", {"conversations": [{"from": "human", "value": "asked"}, {"from": "gpt", "value": "old"}]})
    assert run("--to", "a/m", "--as", "fine-tuning", "--train-for", target).status == 0
    (line,) = lines()
    question, new = map(json.dumps, line.get("messages") or line["contents"])
    assert ('"asked"' in question, '"new asked"' in new) == (True, True)


def test_a_call_with_no_logged_counts_is_counted_once_for_all_targets(provider):
    save("in.jsonl", chat_request("bare"), logged("counted"))
    assert "no counts for 1 call," in run("--to", "a/m,b/m", "--dry-run").out.decode()


def test_with_no_configuration_the_usual_variables_name_the_providers(provider, monkeypatch):
    monkeypatch.setenv("XAI_API_KEY", "dummy")
    monkeypatch.setenv("XAI_BASE_URL", provider.url + "/v1")
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.delenv(name, raising=False)
    log_of("one")
    assert milena("run", "in.jsonl", "--local", "--to", "xai/grok", "-o", "out.jsonl").status == 0
    said = milena("run", "in.jsonl", "--dry-run", "--to", "openai/gpt-4.1").out.decode()
    assert (provider.calls, "estimated cost: $0.0028" in said) == ({"one": 1}, True)


def test_a_step_runs_locally(provider):
    step = '[steps.s]\ninput = "i"\noutput = "o"\nmodel = "a/m"\nprompt = "{{ event.t }}"\n'
    Path("m.toml").write_text(step + Path("m.toml").read_text())
    save("in.jsonl", {"t": "x"}, {"t": "y"})
    assert (run("--step", "s", "--max-dollars", 0.004).status, lines()) == (1, [{"t": "x", "s": "new x"}])
    assert (run("--step", "s").status, len(lines()), provider.dollars) == (0, 2, 0.006)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_journal_keeps_its_answers_and_its_calls_in_kafka_are_not_paid_for_again(provider, version):
    Path("m.toml").write_text(provider_table("b", provider.url) + '[models]\n"*" = "b/chosen"')
    with closing(sqlite3.connect(".out.jsonl.run")) as database:
        database.executescript((STORED / f"run-version-{version}.sql").read_text())
    save("in.jsonl", *map(chat_request, ("twice", "twice", "failed", "sent", "sending")))
    no_broker = ("-b", f"127.0.0.1:{free_port()}")
    done = run(*no_broker)
    assert (done.status, "2 earlier calls still wait" in done.err, provider.calls) == (1, True, {"failed": 1})
    assert run(*no_broker, "--resend").status == 0
    texts = [text_of(call.answers[""]) for call in calls()]
    assert texts == ["Answer 0", "Answer 1", "new failed", "new sent", "new sending"]


@pytest.mark.end_to_end
@pytest.mark.parametrize(("number", "paid_twice"), [(signal.SIGKILL, 2), (signal.SIGINT, 0)])
def test_a_stopped_run_pays_again_only_for_calls_that_a_kill_cut_off(provider, number, paid_twice):
    log_of(*range(10), "held 1", "held 2", *range(10, 20))
    command = [*MILENA, "run", "in.jsonl", "-c", "m.toml", "--local", "--to", "narrow/m", "-o", "out.jsonl"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_for(lambda: provider.calls["held 2"])
        process.send_signal(number)
        process.stderr.readline()
        provider.may_answer.set()
        assert process.wait(PATIENCE) != 0
    assert (run("--to", "narrow/m").status, provider.calls.total()) == (0, 22 + paid_twice)
