"""`milena send` and `milena tail`."""

import gzip
import json
import signal
import subprocess

import pytest

from tests.support.forked import MILENA
from tests.support.kafka import PATIENCE, consume, milena, produce, running_worker, wait_for
from tests.topics.samples import (
    AUDIO,
    TO_ANTHROPIC,
    anthropic_events,
    chat_chunks,
    chat_request,
    chat_response,
    flags,
    provision,
)

TOOL = {"type": "function", "function": {"name": "shop.search", "parameters": {"type": "object", "properties": {}}}}
CALL = {
    "id": "call.1",
    "type": "function",
    "function": {"name": "shop.search", "arguments": '{"n":12345678901234567890123}'},
}


def write_log(file, lines):
    file.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return file


def parse(text):
    return [json.loads(line) for line in text.split("\n") if line]


def essence(line):
    """What a translated line means, whether the file job or Kafka wrote it."""
    codes = sorted({loss["code"] for loss in line.get("losses", ())}) or line.get("loss_codes", [])
    failure = line["status"] if line.get("status", 200) >= 400 else None
    return {name: line.get(name) for name in ("id", "format", "request", "response", "chunks", "team")}, codes, failure


def test_send_and_tail_give_what_translate_gives(config, tmp_path):
    kinds = [
        {"request": chat_request("Grüße\u2028", seed=1), "team": {"name": "a"}},
        {"request": chat_request(tools=[TOOL]), "response": chat_response({"tool_calls": [CALL]})},
        {"request": chat_request(stream=True), "chunks": chat_chunks("a", "b")},
        {"chunks": chat_chunks("cut")[:1], "team": "b"},
        {"request": chat_request(), "status": 429, "response": {"error": {"message": "Slow down", "type": "requests"}}},
        {"status": 502, "response": "<html>Bad gateway</html>"},
        {"format": "anthropic", "chunks": anthropic_events("same")},
    ]
    # Ids repeat, are numbers, and are absent, as in real logs.
    ids = [{"id": "same"}, {"id": 7}, {}]
    log = write_log(
        tmp_path / "log.jsonl", [{"format": "openai-chat", **ids[n % 3], **kinds[n % 7]} for n in range(63)]
    )
    expected = [essence(line) for line in parse(milena("translate", "--to", "anthropic", log).stdout)]

    with running_worker(tmp_path / "worker.log", *flags(config)):
        for _ in range(2):
            assert "63 read: 63 sent" in milena("send", *flags(config), "--to", "anthropic", "--wait", log).stderr
    milena("tail", *flags(config), "--format", "anthropic", "-o", tmp_path / "out.jsonl.gz")
    lines = parse(gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).decode())
    assert [essence(line) for line in lines] == expected * 2
    assert [line.get("outcome") for line in lines[:4]] == [None, None, None, "cut"]
    assert consume(config.kafka.bootstrap_servers, config.dead_letters_topic) == []

    inputs = parse(milena("tail", *flags(config), *config.inputs).stdout)
    assert [essence(line) for line in inputs] == [essence(line) for line in parse(log.read_text())] * 2


def test_a_bad_line_stops_nothing_and_a_missing_one_is_counted(kafka, prefix, tmp_path):
    (tmp_path / "milena.toml").write_text("[limits]\nrecord_bytes = 4000\n[routes.default]\nto = 'anthropic'")
    config = provision(kafka.bootstrap_servers, prefix, tmp_path / "milena.toml")
    options = [*flags(config), "--config", tmp_path / "milena.toml"]
    log = write_log(
        tmp_path / "log.jsonl",
        [
            {"id": "first", "format": "openai-chat", "request": chat_request()},
            "not JSON",
            {"id": "big", "format": "openai-chat", "request": chat_request(), "chunks": chat_chunks("a", "b" * 5000)},
            {"id": "alien", "format": "klingon", "request": chat_request()},
            {"id": "audio", "format": "openai-chat", "request": chat_request(AUDIO), "response": chat_response({})},
            {"id": "unheard", "format": "openai-chat", "request": chat_request(AUDIO)},
            {"id": "last", "format": "openai-chat", "request": chat_request()},
        ],
    )
    with running_worker(tmp_path / "worker.log", *options):
        sent = milena("send", *options, "--wait", "--rejects", tmp_path / "rejects", "-H", "team=a", log, check=False)
    assert sent.returncode == 1
    assert "7 read: 4 sent as 5 records, 3 rejected, 0 skipped" in sent.stderr
    assert "log.jsonl:3: the record has" in sent.stderr
    assert len((tmp_path / "rejects").read_text().splitlines()) == 3
    assert {record.headers["team"] for record in consume(kafka.bootstrap_servers, *config.inputs)} == {"a"}

    tailed = milena("tail", *options, "--format", "anthropic", check=False)
    assert [line["id"] for line in parse(tailed.stdout)] == ["first", "audio", "last"]
    assert tailed.returncode == 1
    assert "have come: 1 missing, 1 with only a request or an answer" in tailed.stderr

    # From a loss report to the record, and from the record to the same verdict with no broker.
    [report] = parse(milena("tail", *options, config.losses_topic, "--key", "unheard").stdout)
    place = [report["topic"], "--partition", report["partition"], "--offset", report["offset"], "-n", 1]
    again = milena("translate", "--to", "anthropic", "-", input=milena("tail", *options, *place).stdout, check=False)
    assert again.returncode == 1
    assert next(loss["code"] for loss in report["losses"] if loss["severity"] == "material") in again.stderr


def test_lines_with_no_id_get_keys_that_another_file_does_not_share(config):
    for text in ("one", "another"):
        milena("send", *flags(config), "--to", "ir", input=json.dumps({"chunks": chat_chunks(text)}))
    assert len({record.key for record in consume(config.kafka.bootstrap_servers, *config.inputs)}) == 2


def test_a_request_of_20_megabytes_of_images_passes_under_the_defaults(served, tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "iVBO" * 1_000_000}}
    log = write_log(tmp_path / "log.jsonl", [{"format": "openai-chat", "request": chat_request([image] * 6)}])
    milena("send", *flags(served), "--to", "anthropic", "--wait", log)
    [line] = parse(milena("tail", *flags(served), "--format", "anthropic").stdout)
    assert [len(part["source"]["data"]) for part in line["request"]["messages"][0]["content"]] == [4_000_000] * 6


@pytest.mark.parametrize("compression", ["lz4", "zstd", "snappy"])
def test_tail_shows_whatever_other_producers_wrote(config, compression):
    chunk = TO_ANTHROPIC | {"llm-kind": "chunk"}
    records = [
        (f"{config.prefix}.requests", "pretty", json.dumps(chat_request("x" * 999), indent=2), TO_ANTHROPIC),
        (f"{config.prefix}.requests", "binary", b'"\xff\x1b"', {"llm-seq": "x", "milena-exchange": "{"}),
        (f"{config.prefix}.requests", "deep", b"[" * 100_000, {}),
        (f"{config.prefix}.responses", "open", chat_chunks("a")[0], chunk),
    ]
    produce(config.kafka.bootstrap_servers, records, **{"compression.type": compression})
    lines = {line["id"]: line for line in parse(milena("tail", *flags(config), *config.inputs).stdout)}
    assert lines["pretty"]["request"] == chat_request("x" * 999)
    assert lines["binary"]["request"] == '"\\xff\x1b"'
    assert lines["deep"]["request"] == "[" * 100_000
    assert (lines["open"]["outcome"], lines["open"]["chunks"]) == ("open", chat_chunks("a")[:1])


def test_an_offset_within_a_stream_gives_that_stream_whole(config):
    """Though a shorter one ends first, its beginning lies far back, and its key has been used before and after."""

    def stream(key, *words):
        headers = {"llm-format": "openai-chat", "llm-kind": "chunk"}
        chunks = [(topic, key, chunk, headers) for chunk in chat_chunks(*words)]
        return [*chunks, (topic, key, b"", headers | {"llm-kind": "end"})]

    topic, mine = f"{config.prefix}.responses", ["a", "b", "c"]
    first, second, *rest = stream("mine", *mine)
    before = [*stream("mine", "earlier"), first, *stream("long", *"x" * 1100)]
    produce(
        config.kafka.bootstrap_servers, [*before, second, *stream("short", "s"), *rest, *stream("mine", "later")], 0
    )

    lines = parse(milena("tail", topic, *flags(config), "--partition", 0, "--offset", len(before), "-n", 3).stdout)
    expected = [("mine", chat_chunks(*mine)), ("short", chat_chunks("s")), ("mine", chat_chunks("later"))]
    assert [(line["id"], line["chunks"]) for line in lines] == expected


def test_follow_prints_lines_as_they_come_and_ends_on_ctrl_c(config, tmp_path):
    line = {"id": "a", "format": "openai-chat", "request": chat_request(), "chunks": chat_chunks("a")}
    output = tmp_path / "out"
    command = [*MILENA, "tail", "--follow", *flags(config), *config.inputs]
    with output.open("wb") as file, subprocess.Popen(command, stdout=file) as tail:
        try:
            milena("send", *flags(config), "--to", "ir", input=json.dumps(line))
            wait_for(lambda: output.read_text().endswith("\n"), "the line")
        finally:
            tail.send_signal(signal.SIGINT)
        assert tail.wait(PATIENCE) == 0
    assert [essence(line) for line in parse(output.read_text())] == [essence(line)]


def test_mistakes_in_the_arguments_are_explained(config, tmp_path):
    log = write_log(tmp_path / "log.jsonl", [{"format": "openai-chat", "request": chat_request()}])
    for arguments, message in (
        (["send", log], "--to"),
        (["send", log, "--to", "claude"], "Invalid value for --to"),
        (["send", log, "--to", "ir", "--rejects", log], "is also an input"),
        (["send", log, "--route", "other"], "no route 'other'"),
        (["tail", "not a name"], "Missing topics: not a name"),
        (["tail", "--format", "claude"], "no format 'claude'"),
        (["tail", config.losses_topic, "--partition", 0, "--offset", 9], "holds nothing, not 9"),
    ):
        run = milena(*arguments, *flags(config), check=False)
        assert run.returncode
        assert message in run.stderr
    assert consume(config.kafka.bootstrap_servers, *config.inputs) == []
