"""An outage that ends every executor's membership, and that the owner of a call is the last to come back from."""

import asyncio
import threading

import pytest

from tests.support.kafka import consume, produce, wait_for
from tests.support.outage import Outage
from tests.support.pipeline import Pipeline, Scripted, provider_table
from tests.topics.samples import chat_request
from tests.workers.translator.site import Site


@pytest.mark.end_to_end
def test_a_live_owners_call_is_not_made_again(kafka, tmp_path):
    released, servers = threading.Event(), kafka.bootstrap_servers

    async def hold(call):
        await asyncio.to_thread(released.wait, 120)
        return await call.answer()

    with (
        Scripted(hold) as provider,
        Pipeline(kafka, tmp_path, provider_table("p", provider.url), partitions=1) as pipeline,
        Outage(servers, pipeline.config.prefix) as of_owner,
        Outage(servers, pipeline.config.prefix) as of_other,
    ):
        config = pipeline.config
        admin, group = Site(servers, config.prefix, tmp_path).admin, config.executor_group("p")

        def members():
            return len(admin.describe_consumer_groups([group])[group].result().members)

        pipeline.start("worker")
        owner = pipeline.start("execute", "-b", of_owner.bootstrap_servers)
        other = pipeline.start("execute", "-b", of_other.bootstrap_servers)
        wait_for(lambda: owner.is_ready() and other.is_ready())
        produce(servers, [(f"{config.prefix}.requests", "key", chat_request("held"), {"llm-to": "p"})])
        wait_for(lambda: provider.open)
        if other.metric("milena_partitions_owned"):
            of_owner, of_other = of_other, of_owner

        of_owner.state = of_other.state = "down"
        wait_for(lambda: not members())
        of_other.state = "up"
        wait_for(members)
        of_owner.state = "up"
        owner.ready(), other.ready()
        released.set()
        (answer,) = consume(servers, f"{config.prefix}.openai-chat.responses", count=1)
        assert answer.headers["llm-kind"] == "response" and provider.calls == {"held": 1}
