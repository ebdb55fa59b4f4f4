"""Steps in real workers, which share one pipeline."""

import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic
from confluent_kafka.schema_registry import header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer

from tests.support.kafka import PATIENCE, consume, milena, produce, wait_for
from tests.support.pipeline import Pipeline, Scripted, chat_error, get, provider_table, until
from tests.support.schema_registry import Registry, serialized

pytestmark = pytest.mark.kafka

STEPS = """
formats = ["openai-chat"]
stall_timeout = 2
[models]
assistant = ["down/gpt-4.1", "local/gpt-4.1"]
[schema_registry]
url = "REGISTRY"
[steps.triage]
input = "TICKETS"
output = "TICKETS.triaged"
model = "assistant"
prompt = "{{ event.body }}"
schema = { type = "object", properties = { urgent = { type = "boolean" } }, required = ["urgent"] }
[steps.echo]
input = "TICKETS.triaged"
output = "TICKETS.done"
model = "local/gpt-4.1"
prompt = "echo {{ event.id }} {{ event.triage.urgent }}"
[steps.beside]
input = "TICKETS"
output = "TICKETS.beside"
when = "false"
model = "assistant"
prompt = "never"
"""


@pytest.fixture(scope="module")
def site(kafka, tmp_path_factory):
    servers, tickets = kafka.bootstrap_servers, f"tickets-{uuid.uuid4()}"
    site = SimpleNamespace(servers=servers, tickets=tickets, released=threading.Event(), is_mended=False)
    site.admin = AdminClient({"bootstrap.servers": servers})
    theirs = [NewTopic(name, 5, config={"cleanup.policy": "compact"}) for name in (tickets, f"{tickets}.done")]
    for created in site.admin.create_topics(theirs).values():
        created.result(PATIENCE)

    async def script(call):
        if call.prompt.startswith(("echo", "Draft")):
            return await call.answer()
        if call.prompt == "refused" and not site.is_mended:
            return chat_error(400, kind="invalid_request_error")
        if call.prompt == "slow":
            await until(site.released)
        return await call.answer(json.dumps({"urgent": call.prompt == "fire"}))

    with Scripted(script) as site.provider, Registry() as site.registry:
        providers = provider_table("local", site.provider.url) + provider_table("down", "http://127.0.0.1:9")
        toml = STEPS.replace("TICKETS", tickets).replace("REGISTRY", site.registry.url) + providers
        with Pipeline(kafka, tmp_path_factory.mktemp("steps"), toml, partitions=2) as site.pipeline:
            # The executor is older than the steps, whose calls must fail over all the same.
            before = site.pipeline.folder / "before.toml"
            before.write_text(providers)
            executor, site.worker = site.pipeline.start("execute", "--config", before), site.pipeline.start("worker")
            executor.ready()
            site.worker.ready()
            yield site


def send(site, *events, **options):
    """Each event is its key, its id and its body."""
    records = [(site.tickets, key, body and {"id": name, "body": body}, {"id": name}) for key, name, body in events]
    produce(site.servers, records, **options)


def await_outputs(site, *names, topic="done"):
    """The ids of all outputs so far, by key."""

    def has_all(records):
        return set(names) <= {record.headers["id"] for record in records}

    found = defaultdict(list)
    for record in consume(site.servers, f"{site.tickets}.{topic}", until=has_all):
        found[record.key.decode()].append(record.headers["id"])
    return found


def test_chained_steps_keep_each_keys_order_through_a_reload_and_added_partitions(site):
    aborted = Producer({"bootstrap.servers": site.servers, "transactional.id": site.tickets})
    aborted.init_transactions(PATIENCE)
    aborted.begin_transaction()
    aborted.produce(site.tickets, b'{"id": "aborted", "body": "x"}', "a", headers={"id": "aborted"})
    aborted.flush(PATIENCE)
    aborted.abort_transaction(PATIENCE)
    others = [(f"k{number % 7}", f"n{number}", f"body {number}") for number in range(35)]
    send(site, ("a", "a1", "slow"), ("a", "a2", "quick"), ("a", "a3", None), *others, **{"compression.type": "zstd"})
    assert "a" not in await_outputs(site, *(name for _, name, _ in others))
    assert await_outputs(site, "a3", topic="beside")["a"] == ["a1", "a2", "a3"]
    wait_for(lambda: site.worker.metric("milena_step_events_in_hand", step="triage") == 3, "the gauge")

    site.worker.process.send_signal(signal.SIGHUP)
    wait_for(lambda: site.worker.log.read_text().count("worker starting") == 2, "the reload")
    site.worker.ready()
    for added in site.admin.create_partitions([NewPartitions(site.tickets, 6)]).values():
        added.result(PATIENCE)
    wait_for(lambda: len(site.admin.list_topics(timeout=PATIENCE).topics[site.tickets].partitions) == 6)
    send(site, ("a", "a4", "moved"), partition=5)
    site.released.set()

    found = await_outputs(site, "a4")
    assert found.pop("a") == ["a1", "a2", "a3", "a4"]
    assert found == {f"k{key}": [f"n{number}" for number in range(key, 35, 7)] for key in range(7)}
    first = next(record for record in consume(site.servers, f"{site.tickets}.done") if record.headers == {"id": "a1"})
    assert first.json == {"id": "a1", "body": "slow", "triage": {"urgent": False}, "echo": "echo a1 false"}
    assert set(site.provider.calls.values()) == {1}
    ledger = [record.json for record in consume(site.servers, site.pipeline.config.ledger_topic, count=76)]
    assert {(call["caller"], call["job"], call["provider"]) for call in ledger} == {
        ("triage", "triage", "local"),
        ("echo", "echo", "local"),
    }


def test_a_dead_letter_is_replayed_to_its_own_step_alone_and_is_no_call_to_retry(site):
    send(site, ("d", "d1", "refused"), ("d", "d2", "fine"))
    assert await_outputs(site, "d2")["d"] == ["d2"]
    (letter,) = consume(site.servers, site.pipeline.config.dead_letters_topic)
    assert (letter.key, letter.json["id"], letter.headers["__milena.errors.code"]) == (b"d", "d1", "provider-refused")

    site.is_mended = True
    assert "Made again: 0" in milena("calls", "retry", *site.pipeline.flags).stderr
    assert "Replayed 1" in milena("dead-letters", "replay", "--step", "triage", *site.pipeline.flags).stderr
    assert await_outputs(site, "d1")["d"] == ["d2", "d1"]
    assert await_outputs(site, "d2", topic="beside")["d"] == ["d1", "d2"]
    assert [record.headers for record in consume(site.servers, site.tickets) if record.key == b"d"] == [
        {"id": "d1"},
        {"id": "d2"},
    ]


def test_a_users_own_faust_agent_reads_a_steps_output_and_calls_the_client(site, tmp_path):
    send(site, ("f", "f0", None), ("f", "f1", "fire"))
    settings = {
        "MILENA_CONFIG": str(site.pipeline.file),
        "MILENA_PREFIX": site.pipeline.config.prefix,
        "MILENA_KAFKA_BOOTSTRAP_SERVERS": site.servers,
    }
    command, log = [sys.executable, Path(__file__).parents[3] / "examples/escalate.py", "worker"], tmp_path / "log"
    with log.open("w") as output:
        agent = subprocess.Popen(command, cwd=tmp_path, env=os.environ | settings, stdout=output, stderr=output)
    try:
        wait_for(lambda: agent.poll() is not None or "f1 Draft a reply to: fire" in log.read_text(), "the agent")
        assert agent.poll() is None, log.read_text()
    finally:
        agent.kill()
        agent.wait()


def test_avro_waits_out_a_registrys_outage_which_holds_up_only_its_own_partition(site):
    fields = [{"name": "id", "type": "string"}, {"name": "body", "type": "string"}, {"name": "scan", "type": "bytes"}]
    schema = json.dumps({"type": "record", "name": "Ticket", "fields": fields})
    records = []
    for name, place in {"r1": {}, "r2": {"schema.id.serializer": header_schema_id_serializer}}.items():
        serializer = AvroSerializer(site.registry.client, schema, conf=place)
        value, headers = serialized(serializer, {"id": name, "body": f"in Avro {name}", "scan": b"\xff"})
        records.append((site.tickets, "r", value, [("id", name), *headers]))
    unknown = b"\0\0\0\x30\x39avro"
    site.registry.trouble = 503
    produce(site.servers, [*records, (site.tickets, "r", unknown, {"id": "r3"})], partition=0)
    send(site, ("r", "r4", "plain JSON behind it"), partition=0)
    wait_for(lambda: site.worker.metric("milena_topic_problems", problem="schema-registry"), "the alarm")
    send(site, ("s", "s1", "beside the outage"), partition=2)
    assert "r" not in await_outputs(site, "s1")
    wait_for(lambda: site.worker.metric("milena_step_events_waiting", step="triage") == 4, "the gauge")
    assert site.worker.metric("milena_step_oldest_event_age_seconds", step="triage") > 0
    assert get(site.worker.port, "/healthz")

    site.registry.trouble = None
    assert await_outputs(site, "r4")["r"] == ["r1", "r2", "r4"]
    [output] = [record for record in consume(site.servers, f"{site.tickets}.done") if record.headers["id"] == "r2"]
    assert (output.json["scan"], output.json["echo"], output.headers) == ("/w==", "echo r2 false", {"id": "r2"})
    letters = [each for each in consume(site.servers, site.pipeline.config.dead_letters_topic) if each.key == b"r"]
    assert {(each.value, each.headers["__milena.errors.code"]) for each in letters} == {(unknown, "unknown-schema")}
