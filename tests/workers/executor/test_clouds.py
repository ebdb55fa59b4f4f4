"""Azure OpenAI, Vertex and Bedrock, through the clouds' own libraries, against stand-ins on loopback."""

import base64
import contextlib
import hashlib
import hmac
import json
import time
from urllib.parse import parse_qs, quote

import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.pipeline import Pipeline, Scripted, sse
from tests.support.provider.http import _aws_event
from tests.topics.samples import anthropic_events, anthropic_message, chat_request, chat_text

AWS_ID, AWS_SECRET = "AKIDLOOPBACK", "loopback-secret"
PROJECT = "/v1/projects/p/locations/global"
CLAUDE = "us.anthropic.claude-sonnet-5-v1:0"
GEMINI_ANSWER = {"candidates": [{"content": {"role": "model", "parts": [{"text": "Hi"}]}, "finishReason": "STOP"}]}
CONVERSE_ANSWER = {"output": {"message": {"role": "assistant", "content": [{"text": "Hi"}]}}, "stopReason": "end_turn"}
CONVERSE_EVENTS = [
    {"messageStart": {"role": "assistant"}},
    {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": "Hi"}}},
    {"messageStop": {"stopReason": "end_turn"}},
    {"metadata": {"usage": {"inputTokens": 1, "outputTokens": 1}}},
]


def is_signed_for_bedrock(call):
    """Signature version 4, worked out afresh from the request as it arrived."""
    request = call.request
    fields = dict(field.split("=") for field in request.headers["Authorization"].split(" ", 1)[1].split(", "))
    key_id, *scope = fields["Credential"].split("/")
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in fields["SignedHeaders"].split(";"))
    canonical = [
        "POST",
        quote(request.raw_path),
        "",
        headers,
        fields["SignedHeaders"],
        hashlib.sha256(call.data).hexdigest(),
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{AWS_SECRET}".encode()
    for step in (*scope, "\n".join(["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], "/".join(scope), digest])):
        key = hmac.digest(key, step.encode(), "sha256")
    return (key_id, scope[1:3], key.hex()) == (AWS_ID, ["eu-west-1", "bedrock"], fields["Signature"])


async def streamed(call, pieces, content_type="text/event-stream"):
    response = await call.begin(content_type)
    for piece in pieces:
        for start in range(0, len(piece), 7):  # No frame arrives whole.
            await response.write(piece[start : start + 7])
    return response


async def clouds(call):
    path, bearer = call.request.path, call.request.headers.get("Authorization", "").removeprefix("Bearer ")
    if path == "/openai/v1/chat/completions":
        assert bearer == "azure-token" or call.request.headers["api-key"].startswith("scripted-key")
        return await call.answer("Hi")
    if path.startswith(PROJECT):
        assert bearer == "google-token" and "model" not in call.body
        match path.removeprefix(f"{PROJECT}/publishers/"):
            case "google/models/gemini-3.8-flash:generateContent":
                return web.json_response(GEMINI_ANSWER)
            case "google/models/gemini-3.8-flash:streamGenerateContent":
                return await streamed(call, [sse(GEMINI_ANSWER)])
            case "anthropic/models/claude-opus-5:rawPredict":
                return web.json_response(anthropic_message("Hi"))
            case "anthropic/models/claude-opus-5:streamRawPredict":
                assert (call.body["anthropic_version"], call.body["stream"]) == ("vertex-2023-10-16", True)
                return await streamed(call, map(sse, anthropic_events("Hi")))
    assert is_signed_for_bedrock(call)
    action = path.removeprefix(f"/model/{CLAUDE}/")
    if action in ("converse", "invoke"):
        return web.json_response(CONVERSE_ANSWER if action == "converse" else anthropic_message("Hi"))
    wrapped = [{"chunk": {"bytes": base64.b64encode(json.dumps(x).encode()).decode()}} for x in anthropic_events("Hi")]
    events = {"converse-stream": CONVERSE_EVENTS, "invoke-with-response-stream": wrapped}[action]
    return await streamed(
        call, [_aws_event("bedrock", event) for event in events], "application/vnd.amazon.eventstream"
    )


class SignIn(Scripted):
    """Google's token endpoint, and Azure's for a managed identity."""

    async def _serve(self, request):
        if request.path == "/google":
            assert "assertion" in parse_qs(await request.text())
            return web.json_response({"access_token": "google-token", "expires_in": 3600})
        assert request.query["resource"] == "https://cognitiveservices.azure.com"
        return web.json_response({"access_token": "azure-token", "expires_on": str(int(time.time()) + 3600)})


def service_account(folder, token_url):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "p", "client_email": "e@p.test", "token_uri": token_url}
    (folder / "account.json").write_text(json.dumps(account | {"private_key": key.decode()}))
    return str(folder / "account.json")


PROVIDERS = {
    "azure": ("openai-chat", "/openai/v1", 'cloud = "azure"\nprofile = "azure"'),
    "azure-key": ("openai-chat", "/openai/v1", 'api_key.env = "SCRIPTED_KEY"\nkey_header = "api-key"'),
    "vertex": ("gemini", PROJECT, 'cloud = "google"\nprofile = "vertex"\nmodel = "gemini-3.8-flash"'),
    "vertex-claude": ("anthropic", PROJECT, 'cloud = "google"\nprofile = "claude-vertex"\nmodel = "claude-opus-5"'),
    "converse": ("bedrock", "", f'cloud = "aws"\nregion = "eu-west-1"\nmodel = "{CLAUDE}"'),
    "invoke": ("anthropic", "", f'cloud = "aws"\nregion = "eu-west-1"\nmodel = "{CLAUDE}"\nprofile = "claude-bedrock"'),
}


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clouds")
    with contextlib.ExitStack() as stack:
        cloud, sign_in = stack.enter_context(Scripted(clouds)), stack.enter_context(SignIn())
        # Each library is given its credentials outright, and so looks nowhere else.
        environment = {
            "AWS_ACCESS_KEY_ID": AWS_ID,
            "AWS_SECRET_ACCESS_KEY": AWS_SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
            "GOOGLE_APPLICATION_CREDENTIALS": service_account(folder, f"{sign_in.url}/google"),
            "NO_GCE_CHECK": "true",
            "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
            "IDENTITY_ENDPOINT": f"{sign_in.url}/azure",
            "IDENTITY_HEADER": "dummy",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        toml = "".join(
            f'[providers.{name}]\nformat = "{api}"\nbase_url = "{cloud.url}{path}"\nattempts = 1\n{more}\n'
            for name, (api, path, more) in PROVIDERS.items()
        )
        pipeline = stack.enter_context(Pipeline(kafka, folder, toml, 1, environment))
        pipeline.start_all("worker", "execute")
        yield pipeline


@pytest.mark.parametrize("name", PROVIDERS)
def test_a_cloud_answers_whole_and_streamed(pipeline, name):
    async def work(client):
        answer = await client.call(chat_request(), to=name, timeout=60)
        chunks = [chunk.json() async for chunk in client.stream(chat_request(), to=name, timeout=60)]
        return answer.json()["choices"][0]["message"]["content"], chat_text(chunks)

    assert pipeline.use(work) == ("Hi", "Hi")
