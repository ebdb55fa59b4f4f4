"""Phoenix's rows, Inspect's logs, vcrpy's cassettes, Bedrock's stream in a HAR, and files that are none of these."""

import base64
import gzip
import json
import pickle
import random
import sys
import tracemalloc
from pathlib import Path

import brotli
import pandas
import pytest
import yaml

from milena.ir.formats import get_format
from milena.workers.files import api
from milena.workers.gateway.framing import frame
from tests.workers.exchanges import logs
from tests.workers.exchanges.logs import turn
from tests.workers.files.support import converse_request, exchange, jsonl, read, save, translate

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

KEY = "secret-0123456789"


def the_call(*arguments):
    line = logs.only_line(translate("openai-chat", *arguments))
    assert (line["request"]["tools"], line["response"]["usage"]["total_tokens"]) == (logs.CHAT_TOOLS, 76)
    return line


# Phoenix

PHOENIX = {"span_kind": "LLM", "status_code": "OK", "start_time": "2027-01-02T12:00:00+00:00"}


def phoenix_frame():
    def flat(message):
        calls = [logs.flattened("tool_call", call) for call in message.get("tool_calls", ())]
        return {f"message.{name}": value for name, value in message.items()} | {"message.tool_calls": calls or None}

    columns = {"input_messages": list(map(flat, logs.CHAT)), "output_messages": [flat(logs.CHAT_ANSWER)]}
    columns |= {"tools": [{"tool.json_schema": json.dumps(logs.CHAT_TOOLS[0])}], "model_name": logs.GPT}
    columns |= {"token_count.prompt": 70, "token_count.completion": 6}
    row = {f"attributes.llm.{name}": cell for name, cell in columns.items()} | {"attributes.user": {"id": "u1"}}
    rows = [PHOENIX | {"context.span_id": "01"} | row, PHOENIX | {"context.span_id": "02", "span_kind": "CHAIN"}]
    return pandas.DataFrame(rows)


def test_phoenixs_spans_are_read_as_rows_and_as_a_data_frame():
    attributes = logs.openinference_flat()
    del attributes["openinference.span.kind"]
    span = PHOENIX | {"context": {"trace_id": "ab", "span_id": "01"}, "attributes": attributes}
    assert the_call(save("in.jsonl", span))["id"] == "ab-01"
    phoenix_frame().to_parquet("in.parquet")
    line = the_call("in.parquet")
    assert (line["user"], line["time"]) == ("u1", "2027-01-02T12:00:00.000000Z")
    assert list(api.translate(phoenix_frame().to_dict("records"), "openai-chat")) == [line]
    failed = span | {"status_code": "ERROR", "status_message": "Error code: 429"}
    assert translate("openai-chat", save("in.jsonl", failed)).lines[0]["status"] == 429


def test_phoenixs_turns_in_pythons_spelling_are_refused_by_name():
    phoenix_frame().to_csv("in.csv")
    assert "attributes.llm.input_messages: this is Python's spelling" in translate("openai-chat", "in.csv").err


# Inspect AI

OWN_CALLS = [{"id": id, "function": "next_tram", "arguments": arguments} for id, arguments, _ in logs.CALLS]
OWN_TURNS = [logs.CHAT[0], turn("user", "attachment://a1"), turn("assistant", logs.PLAN, tool_calls=OWN_CALLS)]
OWN_USAGE = {"input_tokens": 50, "input_tokens_cache_read": 20, "output_tokens": 6, "total_tokens": 76}
WIRE = {"model": logs.GPT, "tools": logs.CHAT_TOOLS, "extra_headers": {"authorization": KEY}}
WIRE_CALL = {"request": WIRE, "call_refs": [[0, 2], [2, 5]], "call_key": "messages", "response": logs.CHAT_RESPONSE}


def model_event(stop="stop", **members):
    output = {"model": logs.GPT, "choices": [{"message": logs.CHAT_ANSWER, "stop_reason": stop}], "usage": OWN_USAGE}
    event = {"event": "model", "uuid": "e1", "model": f"openai/{logs.GPT}", "input": [], "input_refs": [[0, 5]]}
    config = {"max_retries": 0, "stop_seqs": ["END"]}
    return event | {"tools": [logs.TOOL], "tool_choice": "any", "config": config, "output": output} | members


def sample(*events, **members):
    pools = {"messages": [*OWN_TURNS, *logs.CHAT[3:]], "calls": logs.CHAT}
    head = {"id": 7, "epoch": 1, "target": "Anděl", "scores": {"includes": {"value": "C"}}, "events": list(events)}
    return head | {"events_data": pools, "attachments": {"a1": logs.QUESTION}} | members


def eval_log(*samples, compression=zipfile.ZIP_ZSTANDARD):
    with zipfile.ZipFile("in.eval", "w", compression) as archive:
        archive.writestr("header.json", "{}")
        for number, each in enumerate(samples):
            archive.writestr(f"samples/{number}_epoch_1.json", json.dumps(each))
    return "in.eval"


@pytest.mark.parametrize("compression", [zipfile.ZIP_ZSTANDARD, zipfile.ZIP_DEFLATED])
def test_inspects_calls_are_read_from_the_wire_or_from_its_own_messages(compression):
    line = the_call(eval_log(sample(model_event()), compression=compression))
    assert (line["request"]["tool_choice"], line["request"]["stop"]) == ("required", ["END"])
    assert (line["session"], line["scores"]) == ("7_epoch_1", {"includes": "C"})
    log = {"version": 2, "status": "success", "eval": {}, "plan": {}, "samples": [sample(model_event())]}
    assert the_call(save("in.json", log)) == the_call(save("in.json", dict(reversed(log.items())))) == line
    wire = the_call(eval_log(sample(model_event(call=WIRE_CALL))))
    assert (wire["response"]["id"], KEY in json.dumps(wire)) == ("chatcmpl-7", False)


def test_a_damaged_sample_costs_no_other():
    path = Path(eval_log(sample(model_event()), sample(model_event(uuid="e2")), compression=zipfile.ZIP_STORED))
    problem, call = read(path.read_bytes().replace(b'"e1"', b'"e0"'))
    assert ("damaged" in problem.cause, call.id) == (True, "e2")


@pytest.mark.parametrize("compression", [zipfile.ZIP_ZSTANDARD, zipfile.ZIP_BZIP2])
def test_a_sample_that_unpacks_to_more_than_it_says_is_not_held_in_memory(compression):
    size = 8 << 20
    noise = random.Random(1).randbytes(8192).hex()
    data = Path(eval_log(noise + " " * (size - len(noise) - 2), compression=compression)).read_bytes()
    tracemalloc.start()
    (problem,) = read(data.replace(size.to_bytes(4, "little"), (100).to_bytes(4, "little")))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (problem.code, peak < size) == ("invalid-encoding", True)


def test_a_graders_call_is_tagged_and_has_no_scores():
    events = (model_event(), {"event": "span_begin", "type": "scorers"}, model_event(uuid="e2"))
    lines = translate("openai-chat", eval_log(sample(*events))).lines
    assert [(line.get("tags"), "scores" in line) for line in lines] == [(None, True), (["grader"], False)]


@pytest.mark.parametrize("event", [model_event("max_tokens"), model_event("unknown"), model_event(error="Boom")])
def test_a_call_of_inspect_that_did_not_end_well_is_not_trained(event):
    assert translate("openai-chat", "--as", "fine-tuning", eval_log(sample(event))).lines == []


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (sample(model_event(), attachments={}), "an attachment that is missing"),
        (sample(model_event(input_refs=[[0, 6]])), "events_data.messages does not hold"),
        (sample(model_event(input_refs=[[1, 2]] * 200), attachments={"a1": "x" * 10**6}), "over 64 MiB"),
        (
            sample(model_event(input_refs=None, input=[turn("user", [{"type": "image", "image": "plan.png"}])])),
            "media is missing",
        ),
    ],
    ids=["attachment", "turns", "size", "media"],
)
def test_what_an_event_points_at_and_the_sample_lacks_costs_only_that_call(broken, cause):
    run = translate("openai-chat", eval_log(broken, sample(model_event(uuid="e2"))))
    assert ([line["id"] for line in run.lines], "in.eval:1 (span e1): rejected" in run.err) == (["e2"], True)
    assert cause in run.err


# vcrpy


def interaction(answer=None, coding=None, path="/v1/chat/completions", status=200):
    body = json.dumps(logs.CHAT_REQUEST)
    request = {"body": body, "headers": {"authorization": [f"Bearer {KEY}"]}, "method": "POST"}
    headers = {"Date": ["Sat, 02 Jan 2027 12:00:00 GMT"]} | ({"Content-Encoding": [coding]} if coding else {})
    response = {"body": {"string": answer or json.dumps(logs.CHAT_RESPONSE)}, "status": {"code": status}}
    return {"request": request | {"uri": f"http://llm.example{path}"}, "response": response | {"headers": headers}}


def cassette(*interactions):
    Path("tapes").mkdir(exist_ok=True)
    Path("tapes/in.yaml").write_text(yaml.dump({"interactions": list(interactions), "version": 1}))
    return "tapes/in.yaml"


@pytest.mark.parametrize(("coding", "pack"), [(None, bytes.decode), ("gzip", gzip.compress), ("br", brotli.compress)])
def test_a_cassette_is_read_however_its_answers_were_compressed(coding, pack):
    cassette(interaction(path="/health"), interaction(pack(json.dumps(logs.CHAT_RESPONSE).encode()), coding))
    Path("tapes/settings.yaml").write_text("record: once\nmatch: uri\n")
    assert the_call("tapes")["time"] == "2027-01-02T12:00:00.000000Z"


def test_a_cassette_may_be_json_or_hold_parsed_bodies_and_aliases():
    line = the_call(save("in.json", {"version": 1, "interactions": [interaction()]}))
    parsed = interaction()
    parsed["request"]["parsed_body"], parsed["response"]["parsed_body"] = logs.CHAT_REQUEST, logs.CHAT_RESPONSE
    del parsed["request"]["body"], parsed["response"]["body"]
    assert translate("openai-chat", cassette(parsed, parsed)).lines == [line, line]


def test_no_credential_leaves_a_cassette():
    refused = interaction(json.dumps({"error": {"message": f"Bad key {KEY}"}}), status=401)
    path = Path(cassette(refused, interaction("{"), interaction(b"\xff" * 9, "gzip")))
    path.write_text(path.read_text() + f"\t{KEY}: [")
    run = translate("openai-chat", "--rejects", "rejects.jsonl", "tapes/in.yaml")
    assert (len(run.lines), "3 rejected" in run.err) == (1, True)
    assert KEY not in run.err + run.out.decode() + Path("rejects.jsonl").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "- a0: &a0 [xxxxxxxx]\n" + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(12)),
        "- " + "[" * 5000 + "]" * 5000,
        "- &a [*a]",
        "- [&a0 x" + "".join(f", &a{n + 1} {'[' * 150}*a{n}{']' * 150}" for n in range(20)) + "]",
    ],
    ids=["aliases", "depth", "circle", "depth by aliases"],
)
def test_yaml_that_has_no_end_is_refused(text):
    assert [problem.code for problem in read("interactions:\n" + text)] == ["unreadable-file"]


def test_yaml_is_refused_whose_aliases_give_far_more_than_the_file_holds():
    problems = read(f"interactions:\n- &a {{text: {'x' * 50_000}}}\n" + "- *a\n" * 1000)
    assert (len(problems) < 500, problems[-1].code) == (True, "unreadable-file")


def test_a_long_run_of_digits_and_colons_stays_text():
    (line,) = api.read(cassette(interaction()))
    Path("in.yaml").write_text(Path("tapes/in.yaml").read_text().replace("version: 1", f"  note: 1{':1' * 5000}"))
    assert list(api.read("in.yaml")) == [line]


def test_a_python_tag_builds_no_object():
    (problem,) = read("interactions:\n- request: !!python/object/apply:os.mkdir [made]\n")
    assert (problem.code, Path("made").exists()) == ("unknown-format", False)


# Bedrock's stream in a HAR

EVENTS = [
    {"messageStart": {"role": "assistant"}},
    {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": "Anděl"}}},
    {"contentBlockStop": {"contentBlockIndex": 0}},
    {"messageStop": {"stopReason": "end_turn"}},
]
STREAM = b"".join(frame(get_format("bedrock").http, json.dumps(each, ensure_ascii=False).encode()) for each in EVENTS)


@pytest.mark.parametrize(
    ("content", "chunks"),
    [
        ({"text": STREAM.decode("latin-1")}, EVENTS),
        ({"text": base64.b64encode(STREAM).decode(), "encoding": "base64"}, EVENTS),
        ({"text": STREAM[:-9].decode("latin-1")}, EVENTS[:-1]),
        ({"text": STREAM.decode(errors="replace")}, None),
        ({"text": STREAM.replace(b"And", b"End").decode("latin-1")}, None),
    ],
    ids=["mitmproxy", "base64", "cut", "browser", "changed"],
)
def test_bedrocks_binary_stream_is_read_while_its_checksums_hold(content, chunks):
    request = {"method": "POST", "url": "https://llm.example/model/nova/converse-stream"}
    response = {"status": 200, "content": content | {"mimeType": "application/vnd.amazon.eventstream"}}
    (call,) = read(
        jsonl({"request": request | {"postData": {"text": json.dumps(converse_request())}}, "response": response})
    )
    assert (call.answer.chunks, "damaged" in (call.answer.missing or "")) == (chunks, chunks is None)


# Other files


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"SQLite format 3\0" + b"\x10\n" * 200, "a database"),
        (pickle.dumps([exchange()] * 3), "a pickle"),
        (b"2480:9:websocket;0:~8:response;\n" * 9, "mitmproxy"),
        (b"%PDF-1.7\n\xe2\xe3\n" * 9, "a PDF"),
        (b"\x89" + random.Random(1).randbytes(20_000), "not a kind of file"),
        (b"services:\n  a:\n    image: b\n" * 70, "not a kind of file"),
        ("# Žižkov\n\n[Trams](a.md) run.\n".encode("cp1250") * 70, "not a kind of file"),
        (b"[2027-01-02 12:00] INFO ready\n" * 70, "not a kind of file"),
        (b"<?xml version='1.0'?>\n<calls>\n <call/>\n</calls>\n", "not a kind of file"),
        (b"\n\x85\x03\n\x1c" + b"a" * 400, "protobuf"),
        (b"PK\x03\x04" + b"a\n" * 99, "zip archive that is cut"),
    ],
    ids=range(11),
)
def test_a_file_of_another_kind_gets_one_message(data, said):
    (problem,) = read(data)
    assert (problem.code, said in problem.cause, "encoding" in problem.cause) == ("unreadable-file", True, False)


def test_records_after_much_other_text_are_still_read():
    call, problem = read("starting up\n" * 138 + jsonl(exchange()) + "done\n" * 9)
    assert (call.id, problem.code, problem.line) == ("a", "invalid-json", 1)
