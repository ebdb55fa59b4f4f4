"""Each envelope gives the bodies that were on the wire, with their id and status."""

import base64
import gzip
import json
from pathlib import Path

import pytest

from tests.workers.files.support import (
    CLAUDE,
    IMAGE_BY_ID,
    as_sse,
    batch_line,
    chat_chunks,
    chat_request,
    chat_response,
    claude_chunks,
    claude_request,
    claude_response,
    converse_request,
    converse_response,
    gemini_request,
    gemini_response,
    jsonl,
    milena,
    read,
    read_one,
    responses_answer,
    translate,
    user,
)

HOSTED_CLAUDE = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 50, "messages": [user()]}
BAD = {"error": {"message": "Bad."}}


def facts(item):
    return item.log.kind, item.id, item.format, item.request, item.answer.body


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (gemini_request(), ("bare", None, "gemini", gemini_request(), None)),
        (converse_request(), ("bare", None, "bedrock", converse_request(), None)),
        (claude_response(), ("bare", None, "anthropic", None, claude_response())),
        (converse_response(), ("bare", None, "bedrock", None, converse_response())),
        (batch_line("a"), ("openai-batch", "a", "openai-chat", chat_request(), None)),
        (
            batch_line("a", {"input": "x"}, "/v1/responses"),
            ("openai-batch", "a", "openai-responses", {"input": "x"}, None),
        ),
        (
            {
                "id": "batch_req_1",
                "custom_id": "a",
                "response": {"status_code": 200, "body": chat_response()},
                "error": None,
            },
            ("openai-batch", "a", "openai-chat", None, chat_response()),
        ),
        ({"custom_id": "a", "params": claude_request()}, ("anthropic-batch", "a", "anthropic", claude_request(), None)),
        (
            {"custom_id": "a", "result": {"type": "succeeded", "message": claude_response()}},
            ("anthropic-batch", "a", "anthropic", None, claude_response()),
        ),
        ({"key": "a", "request": gemini_request()}, ("gemini-batch", "a", "gemini", gemini_request(), None)),
        (
            {"response": gemini_response(), "metadata": {"key": "a"}},
            ("gemini-batch", "a", "gemini", None, gemini_response()),
        ),
        (
            {
                "request": gemini_request(labels={"milena_id": "a"}),
                "response": gemini_response(),
                "status": "",
                "processed_time": "t",
            },
            ("vertex-batch", "a", "gemini", gemini_request(), gemini_response()),
        ),
        ({"custom_id": "a", "request": HOSTED_CLAUDE}, ("vertex-batch", "a", "anthropic", HOSTED_CLAUDE, None)),
        (
            {"custom_id": "a", "response": claude_response(), "status": "", "processed_time": "t"},
            ("vertex-batch", "a", "anthropic", None, claude_response()),
        ),
        ({"recordId": "a", "modelInput": HOSTED_CLAUDE}, ("bedrock-batch", "a", "anthropic", HOSTED_CLAUDE, None)),
        (
            {"recordId": "a", "modelInput": converse_request(), "modelOutput": converse_response()},
            ("bedrock-batch", "a", "bedrock", converse_request(), converse_response()),
        ),
    ],
)
def test_a_record_gives_its_bodies(record, expected):
    assert facts(read_one(record)) == expected


@pytest.mark.parametrize(
    ("record", "status"),
    [
        ({"custom_id": "a", "response": {"status_code": 400, "body": BAD}, "error": None}, 400),
        ({"custom_id": "a", "response": None, "error": {"code": "batch_expired", "message": "Bad."}}, 504),
        ({"custom_id": "a", "response": None, "error": {"code": "unheard_of", "message": "Bad."}}, 500),
        (
            {
                "custom_id": "a",
                "result": {
                    "type": "errored",
                    "error": {"type": "error", "error": {"type": "rate_limit_error", "message": "Bad."}},
                },
            },
            429,
        ),
        ({"key": "a", "error": {"code": 3, "message": "Bad."}}, 400),
        ({"key": "a", "status": {"code": 429, "message": "Bad."}}, 429),
        (
            {
                "request": gemini_request(),
                "response": {},
                "status": 'Bad Request: {"error": {"code": 400, "message": "Bad."}}',
            },
            400,
        ),
        ({"recordId": "a", "modelInput": HOSTED_CLAUDE, "error": {"errorCode": 400, "errorMessage": "Bad."}}, 400),
        ({"error": {"code": 429, "message": "Bad.", "status": "RESOURCE_EXHAUSTED"}}, 429),
    ],
)
def test_a_failed_result_stays_a_failure(record, status):
    (out,) = translate("anthropic", "--model", CLAUDE, stdin=jsonl(record)).lines
    assert (out["status"], out["response"]["error"]["message"]) == (status, "Bad.")


@pytest.mark.parametrize("indent", [None, 2])
def test_anthropics_submission_is_one_document(indent):
    submission = {"requests": [{"custom_id": name, "params": claude_request()} for name in "ab"]}
    assert [item.id for item in read(json.dumps(submission, indent=indent))] == ["a", "b"]


def test_another_endpoint_in_a_batch_is_rejected_not_dropped():
    problem = read_one(batch_line("a", {"input": "x"}, "/v1/moderations"))
    assert (problem.code, problem.skipped) == ("unsupported-endpoint", False)


@pytest.mark.parametrize(
    "row", [{"input": "x", "output": [], "model": "m"}, {"input": "x", "label": 1}, {"metadata": {}, "req": {}}]
)
def test_common_member_names_make_no_body_and_no_stream(row):
    assert [problem.code for problem in read(json.dumps([row, row]))] == ["unknown-envelope"] * 2


def test_a_wrapper_is_read_through_field_paths():
    record = {
        "rid": "a",
        "status": "ok",
        "http": {"code": "200", "in": json.dumps(chat_request()), "out": as_sse(chat_chunks())},
    }
    item = read_one(record, fields={"id": "rid", "status": "http.code", "request": "http.in", "response": "http.out"})
    assert (item.id, item.answer.status, item.request, item.answer.chunks) == ("a", 200, chat_request(), chat_chunks())
    assert "--field request=PATH" in read_one(record).cause


def test_a_request_is_put_together_from_an_observability_export():
    record = {
        "id": "o1",
        "provided_model_name": "gpt-4.1",
        "model_parameters": '{"max_tokens":50}',
        "input": json.dumps([user()]),
    }
    fields = {"request": "model_parameters", "request.messages": "input", "request.model": "provided_model_name"}
    item = read_one(record, fields=fields, format="openai-chat")
    assert (item.id, item.request) == ("o1", chat_request())


def test_a_known_record_is_found_inside_a_wrapper():
    item = read_one({"logStream": "s", "message": json.dumps(batch_line("a"))}, fields={"record": "message"})
    assert (item.log.kind, item.id) == ("openai-batch", "a")


def litellm(**members):
    return {
        "id": "chatcmpl-1",
        "call_type": "acompletion",
        "status": "success",
        "model": "openai/gpt-4.1",
        "custom_llm_provider": "openai",
        "messages": [user()],
        "model_parameters": {"max_tokens": 50, "max_retries": 2, "extra_headers": {"x-api-key": "k"}, "extra_body": {}},
        "response": chat_response(),
        "metadata": {"user_api_key_hash": "h"},
    } | members


def test_litellms_request_is_rebuilt_without_its_own_settings():
    assert facts(read_one(litellm())) == ("litellm", "chatcmpl-1", "openai-chat", chat_request(), chat_response())


def test_litellm_logs_a_messages_request_with_a_chat_answer():
    record = litellm(call_type="anthropic_messages", messages=[{"role": "system", "content": "Be brief."}, user()])
    (out,) = translate("gemini", stdin=jsonl(record)).lines
    assert out["request"]["systemInstruction"]["parts"] == [{"text": "Be brief."}]
    assert out["response"]["candidates"][0]["content"]["parts"] == [{"text": "Ici."}]


def test_litellm_logs_the_usage_of_a_responses_answer_under_chats_names():
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
    record = litellm(call_type="aresponses", model_parameters={}, response=responses_answer() | {"usage": usage})
    usage = translate("anthropic", stdin=jsonl(record)).lines[0]["response"]["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (5, 4, 2)


def test_litellms_signature_in_a_call_id_goes_to_no_other_provider():
    call_id = "call_1__thought__" + base64.b64encode(b"signed by gemini" * 9).decode()
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        user(),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "ok"},
    ]
    run = translate("anthropic", stdin=jsonl(litellm(messages=messages)))
    assert run.lines[0]["request"]["messages"][1]["content"][0]["id"] == "call_1"
    assert call_id[-40:].encode() not in run.out


def test_litellms_failure_and_spend_log_row():
    failed = read_one(
        litellm(status="failure", response={}, error_information={"error_code": "429", "error_message": "Bad."})
    )
    assert (failed.answer.status, failed.answer.body["error"]["message"]) == (429, "Bad.")
    row = {
        "request_id": "r",
        "proxy_server_request": json.dumps(chat_request(metadata={"headers": {}})),
        "response": chat_response(),
    }
    assert facts(read_one(row)) == ("litellm", "r", "openai-chat", chat_request(), chat_response())


@pytest.mark.parametrize(
    "members",
    [
        {"messages": [user("redacted-by-litellm")]},
        {
            "messages": [
                user(
                    [{"type": "image_url", "image_url": {"url": "data:image/png;base64,[base64_data truncated: 300B]"}}]
                )
            ]
        },
        {"call_type": "agenerate_content"},
        {"messages": None},
    ],
)
def test_what_litellm_did_not_keep_is_not_replayable(members):
    assert read_one(litellm(**members)).code == "not-replayable"


def test_a_call_that_may_be_a_conversation_is_never_skipped():
    assert read_one(litellm(call_type="aembedding")).skipped
    assert read_one(litellm(call_type="pass_through_endpoint")).code == "unsupported-endpoint"


def invocation(operation, request, response, **members):
    head = {"schemaType": "ModelInvocationLog", "requestId": "r", "operation": operation, "modelId": "anthropic.m"}
    return head | {"input": {"inputBodyJson": request}, "output": {"outputBodyJson": response}} | members


def test_bedrocks_invocation_log():
    converse = read_one(invocation("Converse", converse_request(), converse_response()))
    assert facts(converse) == ("bedrock-log", "r", "bedrock", converse_request(), converse_response())
    streamed = read_one(invocation("InvokeModelWithResponseStream", HOSTED_CLAUDE, claude_chunks()))
    assert (streamed.format, streamed.model, streamed.stream, streamed.answer.chunks) == (
        "anthropic",
        "anthropic.m",
        True,
        claude_chunks(),
    )
    assert (
        read_one(invocation("Converse", converse_request(), None, errorCode="ThrottlingException")).answer.status == 429
    )
    assert read_one(invocation("InvokeModel", {"inputText": "x"}, {})).skipped


def test_a_large_bedrock_body_is_found_in_the_data_folder():
    Path("logs/data").mkdir(parents=True)
    pointer = {"inputBodyS3Path": "s3://bucket/AWSLogs/data/r_input.json.gz"}
    Path("logs/1.json.gz").write_bytes(
        gzip.compress(jsonl(invocation("Converse", None, converse_response(), input=pointer)).encode())
    )
    assert "rejected (not-replayable)" in translate("bedrock", "logs").err
    Path("logs/data/r_input.json.gz").write_bytes(gzip.compress(json.dumps(converse_request()).encode()))
    assert [line["request"] for line in translate("bedrock", "logs").lines] == [converse_request()]


SECRETS = ("sk-header-secret", "AIza-url-secret", "cookie-secret", "answer-cookie-secret")


def entry(path, request, response, status=200, method="POST"):
    text = response if isinstance(response, str) else json.dumps(response)
    return {
        "request": {
            "method": method,
            "url": f"https://llm.example{path}?key={SECRETS[1]}",
            "headers": [{"name": "Authorization", "value": f"Bearer {SECRETS[0]}"}],
            "cookies": [{"name": "s", "value": SECRETS[2]}],
            "postData": {"text": request if isinstance(request, str) else json.dumps(request)},
        },
        "response": {
            "status": status,
            "headers": [{"name": "set-cookie", "value": SECRETS[3]}],
            "content": {"text": base64.b64encode(text.encode()).decode(), "encoding": "base64"},
        },
    }


ENTRIES = [
    entry("/v1/messages", claude_request(stream=True), as_sse(claude_chunks())),
    entry("/logo.png", "", "", method="GET"),
    entry("/v1beta/models/gemini-2.5-pro:streamGenerateContent", gemini_request(), [gemini_response()]),
    entry("/model/us.anthropic.m-v1%3A0/converse", converse_request(), converse_response()),
    entry(
        "/v1/chat/completions", chat_request(), {"error": {"message": f"Wrong key {SECRETS[0]}, {SECRETS[1]}."}}, 401
    ),
    entry("/v1/chat/completions", chat_request(), "", status=0),
    entry("/v1/chat/completions", chat_request(messages=[user([IMAGE_BY_ID])]), chat_response()),
    entry("/v1/chat/completions", "{broken", chat_response()),
]


def har(indent=None):
    return json.dumps(
        {"log": {"version": "1.2", "pages": [{"title": SECRETS[1]}], "entries": ENTRIES, "comment": ""}}, indent=indent
    )


def test_a_har_gives_the_calls_to_models():
    streamed, logo, gemini, converse, refused, unanswered, _, broken = read(har(2))
    assert (streamed.format, streamed.answer.chunks) == ("anthropic", claude_chunks())
    assert logo.skipped
    assert (gemini.model, gemini.stream, gemini.answer.chunks) == ("gemini-2.5-pro", True, [gemini_response()])
    assert (converse.format, converse.model) == ("bedrock", "us.anthropic.m-v1:0")
    assert (refused.answer.status, refused.answer.body) == (
        401,
        {"error": {"message": "Wrong key [redacted], [redacted]."}},
    )
    assert (unanswered.answered, unanswered.answer.missing) == (False, "the request got no response")
    assert broken.code == "invalid-json"


@pytest.mark.parametrize(
    ("key", "headers"),
    [("0123456789abcdef", [{"name": "api-key", "value": "0123456789abcdef"}]), ("sk-proj-0123456789", [])],
)
def test_a_quoted_key_is_known_by_its_header_or_by_its_shape(key, headers):
    refused = entry("/v1/chat/completions", chat_request(), {"error": {"message": f"Wrong key {key}."}}, 401)
    refused["request"]["headers"] = headers
    assert read_one(refused).answer.body == {"error": {"message": "Wrong key [redacted]."}}


@pytest.mark.parametrize(
    "record",
    [
        {"status": "STATUS", "response": chat_response()},
        {"custom_id": "a", "response": {"status_code": "STATUS", "body": chat_response()}},
        entry("/v1/chat/completions", chat_request(), chat_response(), "STATUS"),
    ],
)
def test_a_status_is_read_however_it_is_spelled_and_never_guessed(record):
    *spelled, unreadable = read(
        "".join(jsonl(record).replace('"STATUS"', text) for text in ("200.0", "200.00", '"200"', '"n/a"'))
    )
    assert [(item.answer.status, item.answer.body) for item in spelled] == [(200, chat_response())] * 3
    assert "expected an HTTP status" in unreadable.cause


HARS = {
    "whole": har(),
    "pretty": har(2),
    "entries-alone": jsonl(*ENTRIES),
    "cut": har(2)[:-900],
    "broken-head": har(2).replace('"version"', "version"),
    "broken-entry": har(0).replace('"method": "GET"', '"method" "GET"'),
    "broken-unindented-head": har(0).replace('"log"', "log"),
    "cut-before-any-entry": "{" + har()[: har().index('"entries"')],
    "wrapped": json.dumps({"exported": True, "log": {"entries": ENTRIES}}),
}


@pytest.mark.parametrize("name", HARS)
def test_no_credential_of_a_har_reaches_any_output(name):
    Path("capture.json").write_text(HARS[name])  # so that only its content shows what it is
    run = translate("anthropic", "-v", "--rejects", "rejects.jsonl", "--losses", "losses.jsonl", "capture.json")
    report = milena("inspect", "--to", "anthropic", "--json", "capture.json")
    everything = (
        (run.out + report.out).decode() + run.err + Path("rejects.jsonl").read_text() + Path("losses.jsonl").read_text()
    )
    assert run.status == 1
    assert [secret for secret in SECRETS if secret in everything] == []


def test_a_hars_rejected_entry_can_be_run_again():
    translate("anthropic", "--rejects", "rejects.jsonl", stdin=har())
    run = translate("anthropic", "--allow-loss", "all", "rejects.jsonl")
    assert [line["response"]["content"][0]["text"] for line in run.lines] == ["Ici."]
