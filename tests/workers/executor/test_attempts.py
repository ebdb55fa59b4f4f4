"""One HTTP exchange with a provider as they really are, and what may be done after it. No Kafka is needed."""

import asyncio
import datetime
import ipaddress
import json
import ssl

import cramjam
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from milena.ir import ErrorClass, Translator
from milena.topics import SetupError
from milena.topics.config.providers import Provider, checked_provider
from milena.topics.contract import Envelope, read_envelope
from milena.workers.executor import attempt as attempts
from milena.workers.executor.answer import AnswerWriter, Gatherer
from milena.workers.executor.attempt import Attempt, Delivery
from milena.workers.executor.state_machine import Remedy
from milena.workers.providers import credentials, http_client
from tests.support.pipeline import sse
from tests.topics.samples import anthropic_events, anthropic_message, chat_chunks, chat_response

GOOD = json.dumps(chat_response({"content": "Hi"})).encode()
USAGE = {"prompt_tokens": 3, "completion_tokens": 1}
FORMATS = ["openai-chat", "openai-responses", "anthropic", "gemini", "gemini-interactions", "bedrock"]
SSE = {"Content-Type": "text/event-stream"}


class Recorder(list):
    """Stands for the sender."""

    def check(self, record):
        pass

    async def enqueue_checked(self, record):
        self.append(record)
        return asyncio.get_running_loop().create_future()


def attempt(serve, format="openai-chat", body=None, betas=None, operation="chat", tls=None, adds=False, **settings):
    """The outcome, with all the `records` of a delivery, and the `request` and its `sent` body."""
    seen = {}

    async def handle(request):
        seen.update(request=request, sent=await request.json())
        return await serve(request)

    async def main():
        runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        provider, written = Provider(format=format, base_url=url, **settings), Recorder()
        request = Envelope("request", format, model="m", operation=operation)
        request.others = [("anthropic-beta", betas)] if betas else []
        writer = AnswerWriter(written, Gatherer(0), "responses", b"key", request, None, 1)
        try:
            async with http_client.ProviderClient(provider, credentials.Credentials(), 1 << 20) as client:
                made = attempt.made = Attempt("p", client, Translator(format, format), writer, lambda: asyncio.sleep(0))
                outcome = await asyncio.wait_for(made.run(json.dumps(body or {}).encode(), request, adds), 10)
        finally:
            await runner.cleanup()
        await writer.flush()
        if isinstance(outcome, Delivery):
            outcome.records = written + outcome.records
        return outcome

    outcome = asyncio.run(main())
    attempt.request, attempt.sent = seen.get("request"), seen.get("sent")
    return outcome


def replying(body, status=200, headers=()):
    async def serve(request):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return web.Response(body=data, status=status, headers=headers)

    return serve


def hanging_up(after=b""):
    async def serve(request):
        request.transport.write(after)
        request.transport.close()
        return web.Response()

    return serve


def is_answered(outcome):
    return isinstance(outcome, Delivery) and outcome.error_class is None


@pytest.mark.parametrize(
    ("status", "says", "remedy"),
    [(500, "false", Remedy.FAIL_OVER), (429, "false", Remedy.FAIL_OVER), (400, "false", Remedy.NONE),
     (409, "true", Remedy.RETRY), (404, "true", Remedy.RETRY), (500, "perhaps", Remedy.RETRY)],
)  # fmt: skip
def test_the_provider_says_whether_to_retry(status, says, remedy):
    assert attempt(replying({"error": {"message": "No."}}, status, {"x-should-retry": says})).remedy is remedy


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"error_code": "BAD_REQUEST", "message": 'json: unknown field "stream_options"'}),
        (422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options", "include_usage"]}]}),
    ],
)
def test_a_server_that_refuses_milenas_wish_for_usage_is_asked_without_it(status, error):
    async def serve(request):
        if "stream_options" in await request.json():
            return web.json_response(error, status=status)
        return web.Response(body=GOOD)

    body = {"seed": 10**30, "stream_options": {"include_usage": True}}
    assert is_answered(attempt(serve, body=body, adds=True))
    assert (attempt.sent, attempt.made.status) == ({"seed": 10**30}, 200)
    assert attempt(serve, body=body).status == status  # The caller's own wish is not dropped.

    body["stream_options"]["include_obfuscation"] = False
    assert attempt(serve, body=body, adds=True).status == status
    assert attempt.sent["stream_options"] == {"include_obfuscation": False}

    attempt(replying({"error": {"message": "No."}}, status), body=body, adds=True)
    assert attempt.sent == body


def test_an_attempt_keeps_the_providers_own_status_and_why_it_failed_without_its_words():
    attempt(replying(b"<html>Sign in</html>"))
    assert (attempt.made.status, attempt.made.fault) == (200, "HTTP 200 came with no answer")
    attempt(hanging_up())
    assert (attempt.made.status, attempt.made.fault) == (None, "no answer: ServerDisconnectedError")
    attempt(replying({"choices": [{"message": {}, "finish_reason": "error", "error": {"message": "a prompt"}}]}))
    assert attempt.made.fault == "its answer ended in an error"


def test_a_provider_has_as_long_as_the_sdks_give_it():
    from openai import DEFAULT_TIMEOUT

    assert Provider(format="openai-chat", base_url="").timeout >= DEFAULT_TIMEOUT.read


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (GOOD, {"Set-Cookie": "x" * 60_000}),
        (GOOD, {f"x-{number}": "x" for number in range(500)}),
        (bytes(cramjam.brotli.compress(GOOD)), {"Content-Encoding": "br"}),
        (bytes(cramjam.zstd.compress(GOOD)), {"Content-Encoding": "zstd"}),
    ],
    ids=["a long header", "many headers", "brotli", "zstd"],
)
def test_an_unusual_answer_is_read(body, headers):
    assert [record.value for record in attempt(replying(body, headers=headers)).records] == [GOOD]


@pytest.mark.parametrize(
    "serve",
    [
        replying(GOOD, headers={"Set-Cookie": "x" * 200_000}),
        replying(GOOD, headers={"Content-Encoding": "gzip"}),
        replying(sse(chat_chunks("Hi")[0]), headers=SSE | {"Content-Encoding": "gzip"}),
        hanging_up(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{"),
    ],
    ids=["headers", "encoding", "a stream's encoding", "cut"],
)
def test_an_answer_that_cannot_be_read_is_not_paid_for_again(serve):
    assert attempt(serve).remedy is Remedy.NONE


@pytest.mark.parametrize("begins", [False, True])
def test_silence_leaves_an_attempt_in_doubt(begins):
    async def serve(request):
        if begins:
            await web.StreamResponse(headers=SSE).prepare(request)
        await asyncio.sleep(60)

    failure = attempt(serve, timeout=0.5 if begins else 0.05)
    assert (failure.error_class, failure.remedy, failure.is_in_doubt) == (ErrorClass.TIMEOUT, Remedy.FAIL_OVER, True)


@pytest.mark.parametrize(
    ("status", "message", "least_faults"),
    [
        (403, 'm requires moderation on OpenAI. Your input was flagged for "violence".', 1),
        (500, "The model produced invalid content. Consider modifying your prompt.", 1),
        (500, 'Failed to parse messages: Unsupported content part type: "image_url"', 1),
        (500, "Roles must alternate at row 2: {{ raise_exception('Roles must alternate') }}", 1),
        (500, "The server had an error while processing your request.", 0),
        (403, "Your project has no access to this model.", 0),
    ],
)
def test_an_error_that_blames_the_request_uses_up_an_attempt_even_with_no_other_call(status, message, least_faults):
    assert attempt(replying({"error": {"message": message}}, status)).least_faults == least_faults


@pytest.mark.parametrize("status", [504, 524])
def test_a_proxys_timeout_after_a_long_wait_is_taken_for_silence(monkeypatch, status):
    at_once = attempt(replying(b"<html>Timed out</html>", status))
    monkeypatch.setattr(attempts, "_PROXY_TIMEOUT_SECONDS", 0)
    late = attempt(replying(b"<html>Timed out</html>", status))
    assert (at_once.remedy, at_once.is_in_doubt) == (Remedy.RETRY, False)
    assert (late.remedy, late.is_in_doubt) == (Remedy.FAIL_OVER, True)


def test_a_server_that_speaks_no_http_has_billed_nothing():
    assert attempt(hanging_up(b"SSH-2.0-OpenSSH\r\n\r\n")).remedy is Remedy.RETRY


@pytest.mark.parametrize("after", [b"", b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"])
def test_a_connection_that_breaks_late_is_not_tried_again(monkeypatch, after):
    monkeypatch.setattr(attempts, "_REFUSAL_SECONDS", 60)
    at_once = attempt(hanging_up(after))
    monkeypatch.setattr(attempts, "_REFUSAL_SECONDS", 0)
    late = attempt(hanging_up(after))
    assert (at_once.remedy, at_once.is_in_doubt) == (Remedy.RETRY, False)
    assert (late.remedy, late.is_in_doubt) == (Remedy.FAIL_OVER, True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("body", [b"<html><style>a{}</style></html>", b"", b"OK", b"{}", b"null", b'{"status": "ok"}'])
def test_a_200_with_no_answer_is_a_server_error(format, body):
    if format == "gemini-interactions" and b"status" in body:
        body = b'{"steps": []}'
    failure = attempt(replying(body), format)
    assert (failure.remedy, failure.error_class, failure.least_faults) == (Remedy.RETRY, ErrorClass.SERVER, 0)


@pytest.mark.parametrize(
    ("format", "body", "is_billed"),
    [
        ("openai-chat", {"choices": []}, 0),
        ("openai-chat", {"choices": None, "usage": USAGE}, 0),
        ("openai-chat", {"choices": [], "usage": USAGE}, 1),
        ("openai-chat", {"choices": [{"error": {"message": "Upstream."}, "finish_reason": "stop"}]}, 0),
        ("openai-chat", {"choices": [{"message": {"content": "Do"}, "finish_reason": "error"}], "usage": USAGE}, 1),
        ("gemini", {"candidates": []}, 0),
        ("anthropic", {"content": []}, 0),
        ("openai-responses", {"output": []}, 0),
        ("bedrock", {"output": {}}, 0),
    ],
)
def test_so_is_one_with_no_choices_and_if_it_was_billed_it_is_not_tried_again(format, body, is_billed):
    failure = attempt(replying(body), format)
    assert (failure.remedy, failure.error_class) == (Remedy.FAIL_OVER if is_billed else Remedy.RETRY, "server")


@pytest.mark.parametrize("format", FORMATS[:5])
@pytest.mark.parametrize("body", [b"<html>", b"data: <html>\n\n", b"data: [DONE]\n\n"])
def test_so_is_a_stream_with_no_answer(format, body):
    assert attempt(replying(body, headers=SSE), format).remedy is Remedy.RETRY


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("anthropic", {"content": [], "stop_reason": "end_turn"}),
        ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}),
        ("gemini", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}),
        ("openai-responses", {"output": [], "status": "queued"}),
        ("openai-chat", {"choices": [{"message": {"content": 7}}]}),
        ("openai-chat", anthropic_message("Hi")),
        ("openai-chat", GOOD[:-9]),
    ],
)
def test_what_a_model_has_said_is_not_asked_for_again(format, body):
    assert isinstance(attempt(replying(body), format), Delivery)


def streaming(*pieces, forever=b""):
    async def serve(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.05)
        while True:
            await response.write(forever)
            await asyncio.sleep(0.01)

    return serve


@pytest.mark.parametrize("forever", [b"", b": still here\n\n"])
def test_a_stream_that_lingers_after_its_finish_reason_ends_whole_with_its_usage(monkeypatch, forever):
    monkeypatch.setattr(attempts, "_SECONDS_FOR_THE_END", 0.5)
    chunks = [*chat_chunks("Hi")[:-1], {"choices": [], "usage": USAGE}]
    outcome = attempt(streaming(*map(sse, chunks), forever=forever))
    assert is_answered(outcome) and outcome.usage.output_tokens == 1


def test_pings_do_not_keep_a_finished_stream_open(monkeypatch):
    monkeypatch.setattr(attempts, "_SECONDS_FOR_THE_END", 0.5)
    outcome = attempt(streaming(*map(sse, anthropic_events("Hi")[:-1]), forever=sse({"type": "ping"})), "anthropic")
    assert read_envelope(outcome.records[-1].headers).kind == "end"


@pytest.mark.parametrize(
    ("status", "kind", "message", "error_class"),
    [
        (400, "ThrottlingException:http://internal.amazon.com/coral/", "Slow down.", ErrorClass.RATE_LIMIT),
        (429, "ModelNotReadyException", "Wait.", ErrorClass.OVERLOADED),
        (424, "ModelErrorException", "Try your request again.", ErrorClass.SERVER),
        (424, "ModelStreamErrorException", "Try your request again.", ErrorClass.SERVER),
        (400, "ServiceQuotaExceededException", "No.", ErrorClass.QUOTA),
        (400, "ResourceNotFoundException", "No.", ErrorClass.NOT_FOUND),
        (400, "ValidationException", "The provided model identifier is invalid.", ErrorClass.NOT_FOUND),
        (400, "ValidationException", "Malformed input.", ErrorClass.INVALID_REQUEST),
    ],
)
@pytest.mark.parametrize(("format", "profile"), [("bedrock", None), ("anthropic", "claude-bedrock")])
def test_bedrock_names_its_error_in_a_header(format, profile, status, kind, message, error_class):
    failure = attempt(replying({"message": message}, status, {"x-amzn-ErrorType": kind}), format, profile=profile)
    for_worker = Translator(format, "openai-chat").error(failure.body, status=failure.status)
    assert failure.error_class is for_worker.error_class is error_class


CLAUDE = replying(anthropic_message("Hi"))
EDITS = {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}


@pytest.mark.parametrize("profile", [None, "claude-vertex", "claude-bedrock"])
def test_betas_are_those_of_the_provider_the_caller_and_the_body(profile):
    headers = {"Anthropic-Beta": "ours, both"}
    outcome = attempt(CLAUDE, "anthropic", EDITS, b"both, theirs,oauth-2025-04-20", headers=headers, profile=profile)
    betas = ["ours", "both", "theirs", "context-management-2025-06-27"]
    sent = (attempt.request.headers.getall("anthropic-beta", []), attempt.sent.get("anthropic_beta"))
    assert sent == (([], betas) if profile == "claude-bedrock" else ([",".join(betas)], None))
    assert "anthropic-beta" not in dict(outcome.records[0].headers)


def lacking_a_beta(message):
    async def serve(request):
        named = (await request.json()).get("anthropic_beta") or request.headers["anthropic-beta"].split(",")
        error = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        return await (replying(error, 400) if "new" in named else CLAUDE)(request)

    return serve


def test_a_callers_beta_that_a_cloud_lacks_is_left_out():
    needed = "context-management-2025-06-27"
    vertex = lacking_a_beta("Unexpected value(s) `new` for the `anthropic-beta` header.")
    assert is_answered(attempt(vertex, "anthropic", EDITS, b"old,new", profile="claude-vertex"))
    assert attempt.request.headers["anthropic-beta"] == f"old,{needed}"
    bedrock = lacking_a_beta("invalid beta flag")
    assert is_answered(attempt(bedrock, "anthropic", EDITS, b"old,new", profile="claude-bedrock"))
    assert attempt.sent["anthropic_beta"] == [needed]

    # Anthropic's own refusal stands, as does one of the operator's beta, or of anything else.
    assert b"`new`" in attempt(vertex, "anthropic", EDITS, b"old,new").body
    ours = {"anthropic-beta": "new"}
    assert b"beta flag" in attempt(bedrock, "anthropic", EDITS, b"old", profile="claude-bedrock", headers=ours).body
    assert b"Too odd" in attempt(lacking_a_beta("Too odd"), "anthropic", EDITS, b"new", profile="claude-vertex").body


def test_a_version_that_the_caller_chose_stands():
    body = {"mcp_servers": [{}], "tools": [{"type": "mcp_toolset"}]}
    attempt(CLAUDE, "anthropic", body, b"mcp-client-2026-09-15")
    assert attempt.request.headers["anthropic-beta"] == "mcp-client-2026-09-15"


def test_what_milena_writes_gets_its_beta():
    server = {"type": "mcp", "server_label": "docs", "server_url": "https://mcp.test", "require_approval": "never"}
    asked = {"model": "claude-opus-5", "input": 'Explain "thread" and "speed".', "tools": [server]}
    attempt(CLAUDE, "anthropic", json.loads(Translator("openai-responses", "anthropic").request(asked).data))
    assert attempt.request.headers["anthropic-beta"] == "mcp-client-2025-11-20"


@pytest.mark.parametrize("format", ["openai-chat", "bedrock"])
def test_no_other_format_gets_betas(format):
    attempt(replying(GOOD), format, EDITS, b"theirs")
    assert "anthropic-beta" not in attempt.request.headers and attempt.sent == EDITS


@pytest.mark.parametrize("betas", [b"a\r\nx-api-key: b", b"\xff", b"a," * 5000])
def test_betas_that_are_no_header_are_refused(betas):
    failure = attempt(CLAUDE, "anthropic", betas=betas)
    assert failure.status == 400 and b"anthropic-beta" in failure.body and attempt.request is None


def test_azures_api_version_is_in_the_query():
    assert is_answered(attempt(replying(GOOD), api_version="2025-04-01-preview"))
    assert attempt.request.path_qs == "/chat/completions?api-version=2025-04-01-preview"
    with pytest.raises(SetupError, match="api_version"):
        checked_provider("p", Provider(format="openai-chat", base_url="https://a.test", api_version="1&key=2"), None)


def test_a_provider_may_have_a_ca_of_its_own(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    years = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *years).add_extension(address, False)
    pem, file = serialization.Encoding.PEM, tmp_path / "ca.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(file)
    assert is_answered(attempt(replying(GOOD), tls=tls, ca_file=str(file)))
    assert b"TLS failed: self-signed certificate" in attempt(replying(GOOD), tls=tls).body
    assert attempt.made.fault == "no answer: TLS failed: self-signed certificate"
    with pytest.raises(SetupError, match="ca_file"):
        attempt(replying(GOOD), ca_file=str(tmp_path / "missing.pem"))


def test_all_proxy_serves_where_no_other_does(monkeypatch):
    for name in ("https_proxy", "no_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    url = URL("https://provider.test")
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:1")
    assert http_client._proxy_for(url) == "http://127.0.0.1:1"
    monkeypatch.setenv("ALL_PROXY", "socks5://user:secret@127.0.0.1:1")
    with pytest.raises(SetupError, match="socks5") as refusal:
        http_client._proxy_for(url)
    assert "secret" not in str(refusal.value)
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:2")
    assert http_client._proxy_for(url) == "http://127.0.0.1:2"
    monkeypatch.setenv("NO_PROXY", "provider.test:8443")
    assert http_client._proxy_for(url) and not http_client._proxy_for(url.with_port(8443))


@pytest.mark.parametrize(
    ("format", "profile", "host", "service"),
    [
        ("anthropic", None, "bedrock-mantle.us-east-1.api.aws", "bedrock-mantle"),
        ("openai-responses", None, "bedrock-mantle.us-east-1.api.aws", "bedrock-mantle"),
        ("anthropic", None, "aws-external-anthropic.us-east-1.api.aws", "aws-external-anthropic"),
        ("openai-chat", None, "vpce-1.bedrock-runtime.us-east-1.vpce.amazonaws.com", "bedrock"),
        ("openai-chat", None, "proxy.test", "bedrock-mantle"),
        ("anthropic", "claude-bedrock", "proxy.test", "bedrock"),
        ("bedrock", None, "proxy.test", "bedrock"),
    ],
)
def test_aws_is_signed_for_the_service_that_its_sdks_name(format, profile, host, service):
    assert credentials._aws_service(Provider(format=format, profile=profile, base_url=f"https://{host}")) == service


@pytest.mark.parametrize(
    ("format", "path", "scope"),
    [("anthropic", "anthropic", "ai"), ("openai-responses", "api/projects/p/openai/v1", "ai"),
     ("openai-chat", "openai/v1", "cognitiveservices")],
)  # fmt: skip
def test_foundry_has_a_scope_of_its_own(format, path, scope):
    provider = Provider(format=format, base_url=f"https://r.services.ai.azure.com/{path}")
    assert credentials._azure_scope(provider) == f"https://{scope}.azure.com/.default"
