"""What a second `milena run` asks for again, and what it waits for."""

import asyncio
import json
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web
from msgspec.structs import replace

from milena.topics import load_config
from milena.topics.connection import new_key
from milena.workers.transfer import run_patience
from milena.workers.transfer.run_choices import RunChoices
from milena.workers.transfer.run_journal import RunAnswer, RunJournal
from tests.support.forked import MILENA
from tests.support.kafka import PATIENCE, consume, milena, wait_for
from tests.support.pipeline import Pipeline, Scripted, chat_error, provider_table
from tests.topics.samples import chat_request

VERSION_1 = Path(__file__).parent / "stored/run-version-1.sql"
TO_B = '[models]\n"*" = "b/chosen"\n'


@pytest.fixture(scope="module")
def provider():
    with Scripted() as server:
        yield server


def tables(url="http://127.0.0.1:1", of_a=""):
    return provider_table("a", url, more=of_a) + provider_table("b", url)


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory, provider):
    with Pipeline(kafka, tmp_path_factory.mktemp("run"), tables(provider.url) + TO_B, partitions=2) as pipeline:
        pipeline.start_all("worker", "execute")
        yield pipeline


def reordered(value):
    if isinstance(value, dict):
        return {name: reordered(member) for name, member in reversed(value.items())}
    return list(map(reordered, value)) if isinstance(value, list) else value


def command(pipeline, folder, *requests):
    (folder / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    return ["run", *pipeline.flags, folder / "in.jsonl", "-o", folder / "out.jsonl"]


def answers(folder):
    lines = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    return [line["response"]["choices"][0]["message"]["content"] for line in lines]


def write_version_1(path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(VERSION_1.read_text())


def asks(folder, toml, *requests, to=""):
    """How many calls a run makes, after which they are answered."""
    (folder / "m.toml").write_text(toml)
    choices = RunChoices(load_config(folder / "m.toml"), "default", {})
    with closing(RunJournal(folder / "journal", [to], choices.of)) as journal:
        for request in requests:
            journal.add_line("openai-chat", "chat", None, b"{}", json.dumps(request, separators=",:").encode())
        unsent = list(journal.unsent())
        for line, target in unsent:
            journal.note_sending(line, target, key := new_key())
            journal.note_answer(key, RunAnswer(200, None, None, "", b"{}"))
        journal.commit()
    return len(unsent)


@pytest.mark.parametrize(
    ("to", "before", "after", "calls"),
    [
        ("", tables() + TO_B, tables() + '[models]\n"*" = "a/chosen"', 1),
        ("", tables() + TO_B, tables() + '[models]\n"*" = "b/other"', 1),
        ("b", tables() + TO_B, tables() + '[models]\n"*" = "b/other"', 1),
        ("a", tables(of_a='model = "one"'), tables(of_a='model = "two"'), 1),
        ("a", tables(), tables(of_a='model = { "gpt-*" = "two" }'), 1),
        ("a", tables(), tables() + '[routes.default]\nmodel = "two"', 1),
        ("a", tables(), tables(of_a='model = { "claude-*" = "two" }'), 0),
        ("a", tables(), tables(of_a='model = "gpt-4.1"'), 0),
        ("a", tables(), tables("http://127.0.0.1:2", "concurrency = 3"), 0),
        ("", tables() + TO_B, tables() + '[models]\n"gpt-*" = ["b/chosen", "a"]\nother = "a"', 0),
    ],
)
def test_an_answer_stands_while_its_request_goes_to_the_same_model(tmp_path, to, before, after, calls):
    assert [asks(tmp_path, toml, chat_request(), to=to) for toml in (before, after, before)] == [1, calls, 0]


def test_only_the_order_of_members_makes_no_difference(tmp_path):
    request = chat_request(stop=["a", "b"], seed=10**30)
    others = [request | {"stop": ["b", "a"]}, request | {"seed": 10**30 + 1}]
    assert asks(tmp_path, tables() + TO_B, request, reordered(request)) == 2
    assert asks(tmp_path, tables() + TO_B, reordered(request), reordered(request), *others) == 2


def test_an_answer_of_version_1_is_kept_for_the_model_that_gave_it(tmp_path):
    write_version_1(tmp_path / "journal")
    twice = [chat_request("twice")] * 2
    assert asks(tmp_path, tables() + '[models]\n"*" = "b/other"', *twice) == 2
    assert asks(tmp_path, tables() + '[models]\n"*" = ["a", "b/chosen"]', *twice, twice[0]) == 1


def test_a_journal_of_version_1_opens_whole_and_reordered_members_cost_nothing(pipeline, provider, tmp_path):
    write_version_1(tmp_path / ".out.jsonl.run")
    requests = [chat_request(prompt) for prompt in ("twice", "twice", "failed", "sent", "sending")]
    done = milena(*command(pipeline, tmp_path, *requests), "--timeout", 0.1, check=False)
    assert "1 earlier calls have no answer yet" in done.stderr
    milena(*command(pipeline, tmp_path, *map(reordered, requests[:3] + requests[4:])))
    assert answers(tmp_path) == ["Answer 0", "Answer 1", "failed", "sending"]
    assert [provider.calls[prompt] for prompt in ("twice", "failed", "sent", "sending")] == [0, 1, 0, 1]


def test_a_run_stops_before_it_pays_for_what_a_journal_of_version_1_may_hold(pipeline, provider, tmp_path):
    write_version_1(tmp_path / ".out.jsonl.run")
    requests, before = [chat_request("twice")] * 2, provider.calls["twice"]
    done = milena(*command(pipeline, tmp_path, *map(reordered, requests)), check=False)
    assert (done.returncode > 0, provider.calls["twice"]) == (True, before)
    assert "--resend" in done.stderr
    milena(*command(pipeline, tmp_path, requests[0], reordered(requests[1]), chat_request("new")), "--resend")
    assert answers(tmp_path) == ["Answer 0", "twice", "new"]


def test_a_run_says_what_it_waits_for_and_resending_cancels_the_calls_that_wait(pipeline, provider, tmp_path):
    async def outage(call):
        return await call.answer() if is_repaired else chat_error(503)

    is_repaired, provider.script = False, outage
    arguments, said = command(pipeline, tmp_path, chat_request("waits")), tmp_path / "said"
    done = milena(*arguments, "--timeout", 1, check=False)
    assert "outage" in done.stderr

    with said.open("w") as stderr, subprocess.Popen([*MILENA, *map(str, arguments), "--resend"], stderr=stderr) as run:
        try:
            config = pipeline.config
            wait_for(lambda: consume(config.kafka.bootstrap_servers, config.cancellations_topic))
            wait_for(lambda: "Waiting for 1 calls" in said.read_text())
            is_repaired = True
            assert run.wait(PATIENCE) == 0
        finally:
            run.kill()
    assert (answers(tmp_path), provider.finished["waits"]) == (["waits"], 1)


def test_a_run_that_turns_to_another_provider_cancels_the_calls_that_wait_for_the_first(pipeline, provider, tmp_path):
    async def outage(call):
        return await call.answer() if is_repaired else chat_error(503)

    def cancelled():
        return {record.key for record in consume(servers, pipeline.config.cancellations_topic)}

    is_repaired, provider.script = False, outage
    servers, arguments = pipeline.config.kafka.bootstrap_servers, command(pipeline, tmp_path, chat_request("turns"))
    milena(*arguments, "--to", "a", "--timeout", 0.1, check=False)
    (waiting,) = wait_for(lambda: consume(servers, pipeline.config.provider_topic("a")))
    for _ in range(2):  # The second run waits for its own call, and does not cancel that.
        before = cancelled()
        milena(*arguments, "--to", "b/other", "--timeout", 0.1, check=False)
        assert cancelled() == before | {waiting.key}
    wait_for(
        lambda: any(
            b"cancelled" in each.value
            for each in consume(servers, f"{pipeline.config.prefix}.responses")
            if each.key == waiting.key
        )
    )
    is_repaired = True
    milena(*arguments, "--to", "b/other")
    assert provider.finished["turns"] == 1


@pytest.mark.parametrize(("served_by", "minutes", "says"), [("b", 40, "outage"), ("c", 11, "no executor")])
def test_a_run_waits_as_long_as_its_calls_may_but_not_for_a_missing_executor(
    pipeline, monkeypatch, served_by, minutes, says
):
    async def minutes_waited():
        for minute in (1, 9, 11, 20, 29, 38, 40):
            clock.minute = minute
            if not await patience.goes_on(1):
                return minute
        return None

    clock, said = SimpleNamespace(minute=0, monotonic=lambda: 60 * clock.minute), []
    monkeypatch.setattr(run_patience, "time", clock)
    providers = dict.fromkeys("bc", replace(pipeline.config.providers["b"], wait_hours=0.5))
    patience = run_patience.Patience(replace(pipeline.config, providers=providers), [served_by], None, said.append)
    assert (asyncio.run(minutes_waited()), says in said[-1]) == (minutes, True)


async def test_a_run_under_a_new_group_sees_the_services_of_the_first(pipeline, tmp_path):
    milena(*command(pipeline, tmp_path, chat_request("served")), "--timeout", 0.1, check=False)
    said = []
    await run_patience.Patience(replace(pipeline.config, group="new"), ["b"], 1e-9, said.append).goes_on(1)
    assert "outage" in said[0]


def step_command(pipeline, folder, settings, *rows):
    """The workers need not know the step."""
    step = f'[steps.s]\ninput = "i"\noutput = "o"\nmodel = "m"\nprompt = "{{{{ event.t }}}}"\n{settings}\n'
    (folder / "step.toml").write_text(step + pipeline.file.read_text())
    return [*command(pipeline, folder, *rows), "--config", folder / "step.toml", "--step", "s"]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_step_enriches_rows_in_order_and_a_second_run_pays_for_nothing_again(
    pipeline, provider, tmp_path, monkeypatch
):
    asked = []

    async def script(call):
        asked.append(text := call.body["messages"][0]["content"])
        if text == "refused":
            return chat_error(400, "SECRET", "invalid_request_error")
        is_good = text == "good" or (text == "repaired" and "minimum of 5" in call.prompt)
        return await call.answer('{"n": 5}' if is_good else '{"n": 1}')

    monkeypatch.setattr(provider, "script", script)
    rows = [{"t": "repaired"}, {"t": "skip"}, {"t": "never"}, {"u": 1}, {"t": "refused"}, {"t": "good"}]
    settings = 'when = "event.t != \'skip\'"\nrepairs = 1\nschema.properties.n = { type = "integer", minimum = 5 }'
    for calls in (6, 7):  # Only the refused call is made again.
        done = milena(*step_command(pipeline, tmp_path, settings, *rows), check=False)
        assert (done.returncode, len(asked)) == (1, calls) and "SECRET" not in done.stderr
        assert lines_of(tmp_path / "out.jsonl") == [rows[0] | {"s": {"n": 5}}, rows[1], rows[5] | {"s": {"n": 5}}]
        notes = [line["milena_rejected"] for line in lines_of(tmp_path / "out.rejects.jsonl")]
        codes = {note["line"]: note["code"] for note in notes}
        assert codes == {3: "answer-invalid", 4: "missing-member", 5: "provider-refused"}
    ledger = consume(pipeline.config.kafka.bootstrap_servers, pipeline.config.ledger_topic)
    assert [json.loads(record.value)["job"] for record in ledger].count("s") == 7


def test_a_refused_row_fails_no_neighbour_and_a_new_row_has_no_vector_paid_for_again(
    pipeline, provider, tmp_path, monkeypatch
):
    paid = []

    async def script(call):
        texts = call.body["input"] if isinstance(call.body["input"], list) else [call.body["input"]]
        if "bad" in texts:
            return chat_error(400, "Too long.", "invalid_request_error")
        paid.append(texts)
        data = [{"index": index, "embedding": [float(text)]} for index, text in enumerate(texts)]
        return web.json_response({"data": data[::-1]})

    monkeypatch.setattr(provider, "script", script)
    settings = 'operation = "embeddings"\nevents_per_call = 2'
    for texts in (["1", "2", "bad", "3", "1"], ["0", "1", "2", "bad", "3", "4"]):
        milena(*step_command(pipeline, tmp_path, settings, *({"t": text} for text in texts)), check=False)
        assert lines_of(tmp_path / "out.jsonl") == [{"t": text, "s": [float(text)]} for text in texts if text != "bad"]
    assert sorted(paid) == [["0", "4"], ["1", "2"], ["3"]]
