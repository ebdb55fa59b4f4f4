"""Keys, providers and models change while the services run."""

import json
import signal
import urllib.request
from collections import Counter

import pytest

from milena.topics.broker import free_port
from tests.support.kafka import consume, milena, produce, wait_for
from tests.support.pipeline import Pipeline, Scripted, Service, chat_error, provider_table
from tests.topics.samples import chat_request

QUICK = '[kafka]\n"session.timeout.ms" = 6000\n'


async def script(call):
    if call.request.headers.get("Authorization") == "Bearer revoked-key":
        return chat_error(401, kind="invalid_request_error")
    return chat_error(503) if call.body["model"] == "down" else await call.answer()


@pytest.fixture(scope="module")
def provider():
    with Scripted(script) as server:
        yield server


def send(pipeline, prompts, headers):
    topic = f"{pipeline.config.prefix}.requests"
    produce(pipeline.config.kafka.bootstrap_servers, [(topic, each, chat_request(each), headers) for each in prompts])


def endings(pipeline, count):
    records = consume(
        pipeline.config.kafka.bootstrap_servers, f"{pipeline.config.prefix}.openai-chat.responses", count=count
    )
    return Counter((record.headers["llm-provider"], record.headers["llm-status"]) for record in records)


def reload(pipeline, toml, *services, says="configuration reloaded"):
    pipeline.file.write_text(toml)
    for service in services:
        before = service.log.read_text().count(says)
        service.process.send_signal(signal.SIGHUP)
        wait_for(
            lambda service=service, before=before: (
                service.log.read_text().count(says) > before or service.process.poll()
            )
        )
        service.ready()


@pytest.mark.end_to_end
def test_a_rotated_key_a_bad_file_a_new_provider_and_a_new_route_drop_no_call(kafka, tmp_path, provider):
    def ask():
        request = urllib.request.Request(
            f"{gateway.url}/v1/chat/completions",
            json.dumps(chat_request("Hi")).encode(),
            {"Content-Type": "application/json"},
        )
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).headers["llm-provider"]

    key = tmp_path / "key"
    key.write_text("revoked-key")
    toml = provider_table("old", provider.url, more='api_key.file = "key"') + '[models]\n"*" = "old"'
    with Pipeline(kafka, tmp_path, toml, partitions=2) as pipeline:
        gateway = pipeline.start_gateway()
        services = [*reversed(pipeline.start_all("worker", "execute")), gateway.ready()]
        send(pipeline, [f"rotated {number}" for number in range(20)], {})
        wait_for(lambda: provider.calls["rotated 0"])
        key.write_text("fresh-key\n")
        assert endings(pipeline, 20) == {("old", "200"): 20}

        reload(pipeline, toml + "[oops", *services, says="the old configuration stays in force")
        assert ask() == "old"

        send(pipeline, [f"stranded {number}" for number in range(20)], {"llm-to": "old/down"})
        wait_for(lambda: provider.calls["stranded 0"])
        own = f"{pipeline.config.prefix}.own"
        route = f'[routes.own]\nrequests = "{own}.requests"\nresponses = "{own}.responses"\n'
        pipeline.file.write_text(toml := route + provider_table("new", provider.url) + '[models]\n"*" = "new"')
        milena("topics", "create", *pipeline.flags, "--partitions", 2)
        reload(pipeline, toml, *services)
        assert ask() == "new"
        assert endings(pipeline, 42) == {("old", "200"): 21, ("old", "404"): 20, ("new", "200"): 1}

        servers, choices = pipeline.config.kafka.bootstrap_servers, {"llm-to": "new/down", "llm-fallbacks": "new/up"}
        produce(servers, [(f"{own}.requests", "on a new route", chat_request("on a new route"), choices)])
        written = consume(servers, f"{own}.responses", count=3)
        assert {"failover", "response"} <= {record.headers["llm-kind"] for record in written}


def test_sighup_does_not_kill_an_executor_that_is_waiting_for_kafka(tmp_path, provider):
    (tmp_path / "milena.toml").write_text(provider_table("p", provider.url))
    flags = ["--config", tmp_path / "milena.toml", "--bootstrap-servers", f"127.0.0.1:{free_port()}"]
    service = Service("execute", tmp_path / "log", flags, {})
    try:
        wait_for(lambda: "waiting for" in service.log.read_text())
        service.process.send_signal(signal.SIGHUP)
        service.process.terminate()
        assert service.process.wait() != -signal.SIGHUP
    finally:
        service.kill()


@pytest.mark.end_to_end
def test_after_a_restart_a_removed_providers_calls_get_their_fallback_or_an_error(kafka, tmp_path, provider):
    kept = QUICK + provider_table("kept", provider.url)
    with Pipeline(kafka, tmp_path, kept + provider_table("gone", provider.url), partitions=1) as pipeline:
        _, executor = pipeline.start_all("worker", "execute")
        executor.process.terminate()
        executor.process.wait()
        send(pipeline, ["alone"], {"llm-to": "gone"})
        send(pipeline, ["with a fallback"], {"llm-to": "gone", "llm-fallbacks": "kept"})
        pipeline.file.write_text(kept)
        pipeline.start("execute")
        assert endings(pipeline, 2) == {("gone", "404"): 1, ("kept", "200"): 1}
