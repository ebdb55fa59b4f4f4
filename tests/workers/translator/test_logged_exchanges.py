"""A route whose input holds logged calls, with no headers and no key."""

import gzip
import json
from itertools import cycle

import pytest

from milena.topics.config import load_config
from milena.topics.exceptions import SetupError
from milena.workers.files import api
from tests.support.kafka import milena, wait_for
from tests.workers.exchanges import logs, otlp
from tests.workers.files.support import chat_request, chat_response
from tests.workers.translator.offline_worker import OfflineWorker
from tests.workers.translator.process import make_topics

ROUTE = '[routes.traces]\nlogs = "{}"\nto = {}\nmodel = "claude-opus-5"\n'


@pytest.fixture
def worker(tmp_path):
    def make(to='"anthropic"', more=""):
        (tmp_path / "milena.toml").write_text(ROUTE.format("traces", to) + more)
        return OfflineWorker(tmp_path / "milena.toml", topic="traces")

    return make


def lines(worker, target="anthropic"):
    return [record.json for record in worker.written[f"milena.{target}.exchanges"]]


def framed(value):
    return b"\0\0\0\0\x07" + json.dumps(value).encode()


@pytest.mark.parametrize("form", [lambda record: record, framed, lambda record: [record]])
def test_every_layout_comes_out_as_the_file_job_writes_it(worker, form):
    records = list(logs.TRACES.values())
    done = worker().send(*((None, form(record), {}) for record in records))
    alone = [line for record in records for line in api.translate([record], "anthropic", model="claude-opus-5")]
    assert lines(done) == alone
    assert (len(lines(done)), done.reasons, done.stored) == (len(records), [], {})


def test_a_key_and_other_headers_pass_and_losses_are_reported(worker):
    done = worker().send(("k", {"request": chat_request(seed=1), "response": chat_response()}, {"app": "a"}))
    (record,) = done.written["milena.anthropic.exchanges"]
    assert (record.key, record.headers) == (b"k", {"app": "a", "llm-format": "anthropic", "llm-losses": "setting"})
    assert [(report.kind, report.losses[0]["path"]) for report in done.loss_reports] == [("exchange", "request.seed")]


def test_a_rejected_call_is_a_dead_letter_of_its_own_whose_replay_repeats_nothing(worker):
    trace = logs.mlflow((chat_request("a"), chat_response()), (chat_request("b", n=2), chat_response()))
    first = worker('["anthropic", "openai-chat"]').send((None, trace, {}))
    assert [len(lines(first, target)) for target in ("anthropic", "openai-chat")] == [1, 2]
    assert [(letter.code, letter.target) for letter in first.dead_letters] == [("loss-denied", "anthropic")]
    (letter,) = first.written["milena.dead-letters"]
    again = worker('["anthropic", "openai-chat"]', 'allow_loss = "all"')
    again.send((None, letter.value, {"llm-to": "anthropic"}))
    assert ([line["id"] for line in lines(again)], lines(again, "openai-chat")) == (["tr-1-s2"], [])


@pytest.mark.parametrize(
    ("value", "code", "advice"),
    [
        (b"\0\0\0\0\x07\x02\x10avro\xff", "invalid-json", "Avro"),
        (b"\n\x85\x03\n\x1c", "invalid-json", "cut or damaged"),
        ({"req": {}}, "unknown-format", "the route's fields"),
        (logs.CODEX[2], "unknown-format", "session"),
        (logs.DATA_SETS["sharegpt"], "invalid-shape", "fine-tuning"),
    ],
)
def test_what_cannot_be_read_is_a_dead_letter_that_says_why(worker, value, code, advice):
    done = worker().send((None, value, {}), (None, None, {}), (None, logs.LOG_LINE, {}))
    assert [(letter.code, advice in letter.message) for letter in done.dead_letters] == [(code, True)]
    assert len(lines(done)) == 1


def test_a_route_has_fields_and_an_output_of_its_own(worker):
    done = worker(more='fields = { request = "calls.*.in" }\ntargets.anthropic.exchanges = "moved"')
    done.send((None, {"calls": [{"in": chat_request(text)} for text in "ab"]}, {}))
    assert [record.json["request"]["messages"][0]["content"] for record in done.written["moved"]] == ["a", "b"]


def test_a_heavy_record_takes_the_helpers_way(worker):
    done = worker().send(("k", {"request": chat_request("x" * 2_000_000)}, {}))
    assert (done.heavy_records, len(lines(done)), done.stored) == (1, 1, {})


def test_a_record_cannot_make_the_worker_read_a_file(worker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/body.json.gz").write_bytes(
        gzip.compress(b'{"messages":[{"role":"user","content":[{"text":"a"}]}]}')
    )
    record = {"schemaType": "ModelInvocationLog", "operation": "Converse", "input": {"inputBodyS3Path": "body.json.gz"}}
    assert len(list(api.read([record]))) == 1
    origin = {"milena_rejected": {"file": str(tmp_path / "log"), "line": 1, "number": 1}}
    done = worker().send((None, record, {}), (None, record | origin, {}))
    assert (lines(done), len(done.reasons)) == ([], 2)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('logs = "a"', "needs `to`"),
        ('logs = "milena.gemini.exchanges"\nto = "gemini"', "is both"),
        ('logs = "a"\nto = "gemini"\nfields = { reqest = "b" }', "fields"),
        ('requests = "a"\nfields = { request = "b" }', "fields"),
    ],
)
def test_a_route_that_cannot_work_is_refused(tmp_path, toml, message):
    (tmp_path / "milena.toml").write_text(f"[routes.traces]\n{toml}")
    with pytest.raises(SetupError, match=message):
        load_config(tmp_path / "milena.toml")


def test_on_kafka_each_call_comes_out_once_through_sigkill(site):
    toml = "kafka.session.timeout.ms = 3000\n" + ROUTE.format(site.topic("traces"), '"anthropic"')
    (config := site.folder / "topics.toml").write_text(toml)
    make_topics(site.servers, site.prefix, config=config)
    spans = [logs.span(logs.genai(), spanId=f"{number:016x}") for number in range(3000)]
    exports = (logs.otlp(*spans[start : start + 3]) for start in range(0, len(spans), 3))
    records = [(None, encode(export), {}) for encode, export in zip(cycle([framed, otlp.protobuf]), exports)]
    with site.worker(toml=toml) as first:
        first.await_ready()
        site.send("traces", records[:200])
        wait_for(lambda: first.metric("milena_records_total", kind="exchange"), "the first commit")
        site.send("traces", records[200:800])
        first.kill()
    site.send("traces", records[800:])
    with site.worker(toml=toml):
        site.read("anthropic.exchanges", until=lambda found: len(found) >= len(spans))
    found = sorted(record.json["id"][-16:] for record in site.read("anthropic.exchanges"))
    assert (found, site.read("dead-letters")) == ([span["spanId"] for span in spans], [])

    cluster = ("--bootstrap-servers", site.servers, "--prefix", site.prefix, "-c", config)
    tailed = milena("tail", *cluster, site.topic("anthropic.exchanges")).stdout
    assert sorted(json.loads(line)["id"][-16:] for line in tailed.splitlines()) == found


def test_the_collectors_protobuf_gives_what_its_json_does(worker):
    spans = logs.otlp(logs.span(logs.genai()), logs.span({}), logs.span(logs.genai(), spanId="01" * 8))
    exports = (spans, otlp.log_export(otlp.details_event()))
    done = worker().send(*((None, otlp.protobuf(export), {}) for export in exports))
    assert (len(lines(done)), done.reasons) == (3, [])
    assert lines(done) == lines(worker().send(*((None, export, {}) for export in exports)))


def test_turns_whose_span_is_on_another_topic_are_one_dead_letter_that_names_it(worker):
    done = worker().send((None, otlp.protobuf(otlp.log_export(*otlp.turn_events())), {}))
    (letter,) = done.dead_letters
    assert letter.message.startswith(f"span {otlp.SPAN_ID}: these log events lack their span")
