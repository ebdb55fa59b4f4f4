"""`milena run --local`, against providers that keep a bill."""

import asyncio
import json
import signal
import sqlite3
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest
from aiohttp import web
from google.genai.types import GenerateContentResponse

from milena.topics.broker import free_port
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.transfer.run_journal import RunJournal
from milena.workers.transfer.run_output import read_line
from milena.workers.transfer.run_sample import Candidate, RunSample
from tests.support.forked import MILENA
from tests.support.kafka import PATIENCE, wait_for
from tests.support.pipeline import Scripted, provider_table
from tests.topics.samples import chat_chunks, chat_request
from tests.workers.files.support import milena, save, user
from tests.workers.transfer.local_runs import (
    A_CALL,
    answer,
    calls,
    lines,
    log_of,
    logged,
    run,
    text_of,
)

STORED = Path(__file__).parent / "stored"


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

    monkeypatch.setattr("milena.workers.executor.call.LOOK_SECONDS", 0.01)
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

    monkeypatch.setattr("milena.workers.providers.liveness.LOOK_SECONDS", 0.2)
    monkeypatch.setattr(Scripted, "_serve", staticmethod(serve))
    with Scripted() as server:
        Path("m.toml").write_text(provider_table("a", server.url, more="timeout = 2"))
        log_of(*range(5))
        assert run("--to", "a/m").status == 0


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


def test_vertexs_results_can_be_joined_by_their_key_or_their_request(provider):
    one, two = ({"contents": [{"role": "user", "parts": [{"text": text}]}]} for text in ("one", "bad"))
    save("in.jsonl", {"request": one}, {"request": two | {"labels": {"milena_id": "x"}}})
    run("--to", "a/m", "--as", "batch")
    first, second = lines()
    assert (first["request"], first["status"], "candidates" in first["response"]) == (one, "", True)
    assert (second["key"], second["response"], json.loads(second["status"])["code"]) == ("x", {}, 3)


def test_an_answer_that_googles_sdk_logged_costs_what_it_does_as_google_sent_it(provider):
    counts = {"promptTokenCount": 9, "candidatesTokenCount": 1290, "totalTokenCount": 1299}
    usage = counts | {"candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1290}]}
    turn = {"role": "model", "parts": [{"text": "There."}]}
    sent = {"candidates": [{"content": turn, "finishReason": "STOP"}], "usageMetadata": usage}
    sent["modelVersion"] = "gemini-2.5-flash-image"
    saved = GenerateContentResponse.model_validate(sent).to_json_dict()
    request = {"contents": [{"role": "user", "parts": [{"text": "Draw."}]}]}
    save("in.jsonl", {"request": request, "response": sent}, {"request": request, "response": saved})
    run("--to", "a/m")
    assert [call.logged.cost_dollars for call in calls()] == [pytest.approx(9 * 0.3e-6 + 1290 * 30e-6)] * 2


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
