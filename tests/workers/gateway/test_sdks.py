"""The official SDKs at their defaults, at a gateway with callers' keys: their retries, signatures, paths and bodies."""

import asyncio
import contextlib
import gzip
import http.client
import http.server
import json
import socket
import threading
import zlib
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import anthropic
import botocore.auth
import botocore.config
import botocore.exceptions
import botocore.session
import cramjam
import openai
import pytest
from aiohttp import web
from google import genai
from google.genai._interactions import APIStatusError

from milena.topics.config.providers import Gateway
from tests.support.kafka import wait_for
from tests.support.pipeline import Pipeline, Scripted, chat_error, provider_table
from tests.topics.samples import chat_request
from tests.workers.gateway.test_gateway import CHAT, post

KEY, OTHER_KEY = "callers-key-0123456789", "other-key-0123456789"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
LIMIT = 16 << 20


async def script(call):
    if "contents" in call.body:
        said = {"role": "model", "parts": [{"text": call.request.path}]}
        return web.json_response({"candidates": [{"content": said, "finishReason": "STOP"}]})
    if call.prompt.startswith("down"):
        return chat_error(503)
    if call.prompt.startswith("slow"):
        await asyncio.Event().wait()
    return await call.answer("x" * (12 << 20) if call.prompt == "long" else call.body["model"])


@pytest.fixture(scope="module")
def provider():
    with Scripted(script) as server:
        yield server


@pytest.fixture(scope="module")
def url(kafka, tmp_path_factory, provider):
    toml = provider_table("p", provider.url, more="attempts = 1") + provider_table("google", provider.url, "gemini")
    toml += provider_table("absent", provider.url) + provider_table("hasty", provider.url, more="timeout = 0.1")
    toml += f"""[models]
        absent = "absent"
        hasty = "hasty"
        "tunedModels/*" = "google"
        "*" = "p"
        [gateway.keys]
        other.env = "OTHER_KEY"
        app.env = "APP_KEY"
        [limits]
        record_bytes = {LIMIT}"""
    keys = {"APP_KEY": KEY, "OTHER_KEY": OTHER_KEY}
    with Pipeline(kafka, tmp_path_factory.mktemp("sdks"), toml, 1, keys) as pipeline:
        executor = pipeline.start("execute", "--provider", "p", "--provider", "google", "--provider", "hasty")
        services = [pipeline.start("worker"), executor, pipeline.start_gateway()]
        url = [service.ready() for service in services][-1].url
        wait_for(lambda: post(url, chat_request(), **WITH_KEY).status == 200)
        yield url


@pytest.fixture(scope="module", autouse=True)
def unread(url):
    """A caller that asks for a long answer and reads none of it. The other tests run while the gateway waits for it."""
    body, address = json.dumps(chat_request("long")), urlsplit(url)
    with socket.socket() as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        caller.connect((address.hostname, address.port))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        caller.sendall((head + body).encode())
        yield caller


def bedrock(url, secret=KEY, name="app", **settings):
    """As the docs say. `boto3.client` hands these same arguments to botocore."""
    return botocore.session.Session().create_client(
        "bedrock-runtime",
        "us-east-1",
        endpoint_url=url,
        aws_access_key_id=name,
        aws_secret_access_key=secret,
        config=botocore.config.Config(**settings),
    )


def converse(sdk, prompt="Hello", model="m"):
    with contextlib.closing(sdk):
        answer = sdk.converse(modelId=model, messages=[{"role": "user", "content": [{"text": prompt}]}])
    return answer["output"]["message"]["content"][0]["text"]


def ask_openai(url, prompt, model):
    with openai.OpenAI(base_url=url + "/v1", api_key=KEY) as sdk:
        sdk.chat.completions.create(**chat_request(prompt, model=model))


def ask_anthropic(url, prompt, model):
    with anthropic.Anthropic(base_url=url, api_key=KEY) as sdk:
        sdk.messages.create(model=model, max_tokens=9, messages=[{"role": "user", "content": prompt}])


def ask_gemini(url, prompt, model):
    with genai.Client(api_key=KEY, http_options={"base_url": url}) as sdk:
        return sdk.models.generate_content(model=model, contents=prompt).text


def ask_interactions(url, prompt, model):
    with genai.Client(api_key=KEY, http_options={"base_url": url}) as sdk:
        sdk.interactions.create(model=model, input=prompt, store=False)


def ask_bedrock(url, prompt, model):
    converse(bedrock(url), prompt, model)


@pytest.mark.parametrize(
    ("ask", "failure"),
    [
        (ask_openai, openai.InternalServerError),
        (ask_anthropic, anthropic.APIStatusError),
        (ask_gemini, genai.errors.ServerError),
        (ask_interactions, APIStatusError),
        (ask_bedrock, botocore.exceptions.ClientError),
    ],
)
def test_an_sdk_does_not_repeat_what_the_pipeline_has_tried(url, provider, ask, failure):
    prompt = f"down for {ask.__name__}"
    for calls in (1, 2):  # A program that asks again means to.
        with pytest.raises(failure, match=r"No\."):
            ask(url, prompt, f"{ask.__name__}-{calls}")
        assert provider.calls[prompt] == calls


@pytest.mark.parametrize(("prompt", "key"), [("Hi", KEY), ("down", KEY), ("Hi", "a-wrong-key")])
def test_each_sdk_shows_the_calls_id_as_its_request_id(url, prompt, key):
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}
    with (
        openai.OpenAI(base_url=url + "/v1", api_key=key) as chat,
        anthropic.Anthropic(base_url=url, api_key=key) as sdk,
    ):
        for resource in (chat.chat.completions, sdk.messages):
            try:
                raw = resource.with_raw_response.create(**request)
                shown, headers = raw.parse()._request_id, raw.headers
            except (openai.APIStatusError, anthropic.APIStatusError) as error:
                shown, headers = error.request_id, error.response.headers
            assert shown == headers["llm-call-id"]
    with contextlib.closing(bedrock(url, key)) as sdk:
        try:
            answer = sdk.converse(modelId="m", messages=[{"role": "user", "content": [{"text": prompt}]}])
        except botocore.exceptions.ClientError as error:
            answer = error.response
        assert answer["ResponseMetadata"]["RequestId"] == answer["ResponseMetadata"]["HTTPHeaders"]["llm-call-id"]
    with genai.Client(api_key=key, http_options={"base_url": url}) as sdk:
        try:
            headers = sdk.models.generate_content(model="m", contents=prompt).sdk_http_response.headers
        except genai.errors.APIError as error:
            headers = error.response.headers
        assert headers["x-request-id"] == headers["llm-call-id"]


def test_only_the_same_callers_same_interaction_is_taken_for_a_retry(url, provider):
    def ask(key, prompt="down alike", agent="google-genai-sdk/2.0.0 gl-python/3.11.7"):
        body, headers = {"model": "alike", "input": prompt, "store": False}, {"User-Agent": agent}
        assert post(url, body, "/v1beta/interactions", x_goog_api_key=key, **headers).status == 503

    ask(KEY), ask(OTHER_KEY), ask(KEY, agent="curl"), ask(KEY, "down otherwise")
    assert (provider.calls["down alike"], provider.calls["down otherwise"]) == (3, 1)


def test_boto3_does_not_pay_again_for_an_answer_that_it_did_not_wait_for(url, provider):
    with pytest.raises(botocore.exceptions.ClientError, match="read_timeout"):
        converse(bedrock(url, read_timeout=2), "slow")
    assert provider.calls["slow"] <= 1


@pytest.mark.parametrize(("was_refused", "calls"), [(False, 0), (True, 1)])
def test_boto3s_retry_is_made_only_if_another_gateway_has_refused_its_first_try(url, provider, was_refused, calls):
    class Balancer(http.server.BaseHTTPRequestHandler):
        """The first try goes to another gateway, and the others to this one."""

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if "attempt=1" not in self.headers["amz-sdk-request"]:
                with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as gateway:
                    gateway.request("POST", self.path, body, dict(self.headers))
                    answer = gateway.getresponse()
                    self.send_response(answer.status)
                    self.end_headers()
                    self.wfile.write(answer.read())
            elif was_refused:
                self.send_error(503)

    prompt = f"balanced {was_refused}"
    with http.server.HTTPServer(("127.0.0.1", 0), Balancer) as balancer:
        threading.Thread(target=balancer.serve_forever, args=[0.01], daemon=True).start()
        with contextlib.suppress(botocore.exceptions.ClientError):
            converse(bedrock(f"http://127.0.0.1:{balancer.server_port}"), prompt)
        balancer.shutdown()
    assert provider.calls[prompt] == calls


def test_a_timeout_has_a_status_that_no_sdk_retries_since_another_gateway_would_make_the_call(url):
    with pytest.raises(botocore.exceptions.ClientError, match="ModelTimeout") as timeout:
        ask_bedrock(url, "slow too", "hasty")
    assert timeout.value.response["ResponseMetadata"]["RetryAttempts"] == 0
    with pytest.raises(APIStatusError, match="silent") as timeout:
        ask_interactions(url, "slow too", "hasty")
    assert timeout.value.status_code == 499


def test_the_gateway_gives_up_before_an_sdk_would_and_so_can_forbid_its_retry():
    assert Gateway().timeout < min(openai.DEFAULT_TIMEOUT.read, anthropic.DEFAULT_TIMEOUT.read)


def test_a_call_that_was_never_sent_is_tried_again(url):
    with pytest.raises(openai.InternalServerError, match="no executor") as refusal:
        ask_openai(url, "Hello", "absent")
    assert refusal.value.response.headers["x-should-retry"] == "true"
    assert refusal.value.request.headers["x-stainless-retry-count"] == "2"
    assert post(url, chat_request()).headers["x-should-retry"] == "false"


@pytest.mark.parametrize("model", ["us.anthropic.claude-v1:0", "arn:aws:bedrock:us-east-1:1:inference-profile/a b~"])
def test_boto3_signs_with_the_callers_key(url, model):
    assert converse(bedrock(url), model=model) == converse(bedrock(url, OTHER_KEY, "any"), model=model) == model


def test_a_signature_holds_only_for_its_own_key_request_and_time(url, provider, monkeypatch):
    def refusal(sdk):
        with pytest.raises(botocore.exceptions.ClientError, match="UnrecognizedClient") as refused:
            converse(sdk, "forged")
        return str(refused.value)

    def change_body(request, **_):
        request.body = request.body.replace(b"forged", b"FORGED")

    def change_path(request, **_):
        request.url = request.url.replace("/model/m/", "/model/n/")

    assert "signature" in refusal(bedrock(url, "not-a-key-0123456789"))
    for change in (change_body, change_path):
        sdk = bedrock(url)
        sdk.meta.events.register("before-send", change)
        assert "signature" in refusal(sdk)
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: datetime.now(UTC) - timedelta(minutes=20))
    assert "clock" in refusal(bedrock(url))
    assert provider.calls["forged"] + provider.calls["FORGED"] == 0


@pytest.mark.parametrize(("method", "path"), [("GET", "/v1/models"), ("POST", "/other"), ("POST", CHAT)])
@pytest.mark.parametrize("signature", ["", "Credential=a/20270102/r/s/aws4_request, SignedHeaders=host, Signature="])
def test_a_made_up_signature_opens_no_path(url, method, path, signature):
    now = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
    authorization = f"AWS4-HMAC-SHA256 {signature}{'0' * 64}"
    assert post(url, chat_request(), path, method, Authorization=authorization, X_Amz_Date=now).status == 401


def test_azures_deployment_is_the_model(url):
    with openai.AzureOpenAI(azure_endpoint=url, azure_deployment="mine", api_key=KEY, api_version="2024-10-21") as sdk:
        assert sdk.chat.completions.create(**chat_request()).choices[0].message.content == "mine"
    nameless = post(
        url, {"messages": chat_request()["messages"]}, "/openai/deployments/a%20b/chat/completions", **WITH_KEY
    )
    assert json.loads(nameless.text)["choices"][0]["message"]["content"] == "a b"


@pytest.mark.parametrize("model", ["llama3:8b", "qwen/qwen3-8b:free", "a/models/b"])
def test_a_gemini_path_takes_any_name(url, model):
    assert ask_gemini(url, "Hello", model) == model


def test_a_tuned_model_stays_one(url):
    assert ask_gemini(url, "Hello", "tunedModels/x") == "/v1beta/tunedModels/x:generateContent"


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", cramjam.deflate.compress),
        ("zstd", cramjam.zstd.compress),
        ("br", lambda body: cramjam.brotli.compress(body, level=1)),
    ],
)
def test_a_packed_body_is_unpacked_up_to_the_limit(url, encoding, pack):
    request = json.dumps(chat_request()).encode()
    bodies = [bytes(pack(request)), bytes(pack(request + b" " * LIMIT)), bytes(pack(request))[:-9]]
    assert [post(url, body, Content_Encoding=encoding, **WITH_KEY).status for body in bodies] == [200, 413, 400]


def test_a_refused_body_is_not_unpacked(url):
    """Unpacking this one would fail, and end the connection."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        for path, headers, status in [(CHAT, {}, 401), ("/other", WITH_KEY, 404), (CHAT, {}, 401)]:
            connection.request("POST", path, b"not gzip" * 100_000, {"Content-Encoding": "gzip", **headers})
            response = connection.getresponse()
            assert (response.status, "error" in json.load(response)) == (status, True)


def test_a_whole_answer_that_nobody_reads_is_dropped(unread):
    def is_closed():
        try:
            unread.send(b"\r\n")  # A server passes over empty lines between requests.
        except ConnectionError:
            return True

    assert unread.recv(12) == b"HTTP/1.1 200"
    wait_for(is_closed, timeout=60)
