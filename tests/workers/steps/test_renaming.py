"""A step that is renamed while its calls are out, in real workers."""

import signal
import threading
import uuid

import pytest
from aiohttp import web
from confluent_kafka.admin import AdminClient

from tests.support.kafka import PATIENCE, consume, milena, produce, wait_for
from tests.support.pipeline import Pipeline, Scripted, provider_table, until
from tests.topics.samples import chat_response

pytestmark = [pytest.mark.kafka, pytest.mark.end_to_end]

STEP = """
[steps.triage]
input = "{topic}"
output = "{topic}.done"
model = "local/m"
prompt = "{{{{ event.body }}}}"
into = "result"
[callers.triage]
dollars_per_day = 1
"""


class Site:
    def __init__(self, pipeline, provider, topic):
        self.pipeline, self.provider, self._topic = pipeline, provider, topic
        self._servers = pipeline.config.kafka.bootstrap_servers
        before = pipeline.folder / "before.toml"
        before.write_text(pipeline.file.read_text())
        self.executor, self.worker = pipeline.start("execute"), pipeline.start("worker", "--config", before)
        self.executor.ready()
        self.worker.ready()

    def send(self, *bodies):
        """Each key gets each of them."""
        for partition in range(2):
            events = [(self._topic, f"k{partition}", {"body": f"{body} {partition}"}, {}) for body in bodies]
            produce(self._servers, events, partition=partition)

    def outputs(self, count):
        records = consume(self._servers, f"{self._topic}.done", count=2 * count)
        return [[each.json["result"].split()[0] for each in records if each.key == key] for key in (b"k0", b"k1")]

    def start_renamed_worker(self):
        self.pipeline.file.write_text(self.pipeline.file.read_text().replace(".triage]", ".sorting]"))
        milena("topics", "create", "--partitions", "2", *self.pipeline.flags)
        worker = self.pipeline.start("worker").ready()
        wait_for(lambda: "a renamed step goes on" in worker.log.read_text(), "the new name")
        return worker

    def delete_former_topics(self):
        admin = AdminClient({"bootstrap.servers": self._servers})
        former = [self.pipeline.config.step_topic("triage", kind) for kind in ("requests", "answers", "replays")]
        for deleted in admin.delete_topics(former).values():
            deleted.result(PATIENCE)


@pytest.fixture
def released():
    return threading.Event()


@pytest.fixture
def site(kafka, tmp_path, released):
    async def script(call):
        if call.prompt.startswith("slow"):
            await until(released)
        usage = {"prompt_tokens": 1_000_000 if call.prompt.startswith("dear") else 1, "completion_tokens": 1}
        return web.json_response(chat_response({"content": call.prompt}) | {"usage": usage})

    topic = f"tickets-{uuid.uuid4()}"
    with Scripted(script) as provider:
        local = provider_table("local", provider.url, more="prices.m = { input = 2, output = 2 }")
        with Pipeline(kafka, tmp_path, local + STEP.format(topic=topic), partitions=2) as pipeline:
            yield Site(pipeline, provider, topic)
        assert set(provider.calls.values()) == {1}


def stop(worker):
    worker.process.terminate()
    worker.process.wait(PATIENCE)


def test_a_rolling_deploy_pays_for_no_call_again_and_the_former_topics_can_then_go(site, released):
    site.send("slow", "second")
    wait_for(lambda: site.provider.calls.total() == 4, "the calls")
    site.start_renamed_worker()
    site.send("third")
    stop(site.worker)
    released.set()
    assert site.outputs(3) == [["slow", "second", "third"]] * 2
    site.delete_former_topics()
    site.send("fourth")
    assert site.outputs(4) == [["slow", "second", "third", "fourth"]] * 2


def test_a_deploy_that_is_rolled_back_leaves_no_event_waiting(site, released):
    canary = site.start_renamed_worker()
    site.send("slow")
    wait_for(lambda: site.provider.calls.total() == 2, "the calls")
    stop(canary)
    released.set()
    site.send("second")
    assert site.outputs(2) == [["slow", "second"]] * 2


def test_calls_that_wait_for_their_budget_are_not_set_free(site):
    site.send("dear")
    wait_for(lambda: site.provider.calls, "the first call")
    wait_for(lambda: site.executor.metric("milena_caller_spent_dollars") > 1, "the budget's end")
    site.send("held")
    wait_for(lambda: site.executor.metric("milena_caller_calls_held") >= 2, "the calls to wait")
    site.start_renamed_worker()
    stop(site.worker)
    site.executor.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "configuration reloaded" in site.executor.log.read_text(), "the reload")
    site.send("new")
    wait_for(lambda: site.provider.calls["new 0"] and site.provider.calls["new 1"], "the new name's calls")
    assert (site.provider.calls["held 0"], site.provider.calls["held 1"]) == (0, 0)
