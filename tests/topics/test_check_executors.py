"""What `milena check` says of the providers' topics and of those who read them."""

import asyncio

from milena.topics import load_config
from milena.topics.provision.cluster_check import check_cluster
from tests.support.kafka import milena, wait_for
from tests.support.pipeline import Pipeline, provider_table
from tests.topics.samples import provision

TWO_PROVIDERS = provider_table("served", "http://127.0.0.1:9") + provider_table("forgotten", "http://127.0.0.1:9")


def about_executors(config):
    async def findings():
        return [finding async for finding in check_cluster(config) if finding.subject == "executors"]

    return asyncio.run(findings())


def test_check_names_the_topic_that_nobody_reads(kafka, tmp_path):
    with Pipeline(kafka, tmp_path, TWO_PROVIDERS, partitions=1) as pipeline:
        config = pipeline.config
        executor = pipeline.start("execute", "--provider", "served").ready()
        lines = [line for line in milena("check", *pipeline.flags).stdout.splitlines() if " executors  " in line]
        assert [line.split()[0] for line in lines] == ["ok", "ok", "warning"]
        assert f"{config.provider_topic('served')} is read" in lines[1]
        assert f"Nobody reads {config.provider_topic('forgotten')}" in lines[2]

        executor.process.terminate()  # A group that has offsets and no members is not the same as one that never was.
        left = f"Nobody reads {config.provider_topic('served')}"
        wait_for(lambda: left in about_executors(config)[1].message, "the executor's absence")


def test_check_fails_when_providers_were_added_and_the_executors_topics_were_not(kafka, prefix, tmp_path):
    assert about_executors(provision(kafka.bootstrap_servers, prefix, partitions=1)) == []
    (tmp_path / "milena.toml").write_text(TWO_PROVIDERS)
    config = load_config(tmp_path / "milena.toml", bootstrap_servers=kafka.bootstrap_servers, prefix=prefix)
    finding = about_executors(config)[0]
    assert finding.level == "error"
    assert f"{config.cancellations_topic}, {config.handovers_topic}. Run `milena topics create`" in finding.message
