"""Clusters with other limits than the local one. A proxy makes the real broker refuse what they refuse."""

import struct

from confluent_kafka.admin import ConfigResource

from tests.support.kafka import PATIENCE, milena
from tests.support.kafka_proxy import API_VERSIONS, CREATE_TOPICS, METADATA, PRODUCE, KafkaProxy
from tests.workers.translator.outputs import heard
from tests.workers.translator.process import set_topic
from tests.workers.translator.site import OUT, Site, text_stream
from tests.workers.translator.traffic import chat_request, words

FETCH = 1
KAFKAS_DEFAULT_CAP = 1_048_588


def finish_a_stream_on_a_second_worker(site, servers):
    """Gives the first worker."""
    records = text_stream("s", 5)
    with site.worker(name="first", servers=servers) as first:
        site.send("responses", records[:4])
        site.read("openai-chat.responses", count=1)
        first.stop()
    with site.worker(servers=servers):
        site.send("responses", records[4:])
        assert heard(site.streams(1)["s"]) == [("complete", "".join(words("s", 5)))]
    return first


def test_a_cluster_with_kafkas_default_cap_passes_the_check_and_takes_a_record_at_the_limit(site):
    for topic in [topic for topic in site.topics() if topic.startswith(site.prefix)]:
        set_topic(site.servers, topic, max_message_bytes=KAFKAS_DEFAULT_CAP)
    flags, toml = ["-b", site.servers, "--prefix", site.prefix], "limits.record_bytes = 1_000_000"
    assert "lower limits.record_bytes to 10" in milena("check", *flags).stdout
    (site.folder / "small.toml").write_text(toml)
    findings = milena("check", *flags, "-c", site.folder / "small.toml").stdout.splitlines()
    assert {line.split()[0] for line in findings} == {"ok"}
    site.send("requests", [("good", chat_request("x" * 999_000), OUT), ("bad", b"{" * 999_900, OUT)])
    with site.worker(toml=toml):
        assert len(site.read("anthropic.requests", count=1)) == 1
        assert site.read("dead-letters", count=1)[0].value == b"{" * 999_900


class ManagedService(KafkaProxy):
    """As MSK Serverless: no settings for segments, and records of 8 MiB at most."""

    async def forward(self, api, request, link):
        if api == CREATE_TOPICS:
            request = request.replace(b"segment.", b"refused.")
            for too_large in (33 << 20, 20 << 20):
                request = request.replace(b"%d" % too_large, b"too much")
        link.send(request)


def test_topics_are_created_with_the_settings_that_a_managed_service_takes(kafka, prefix, tmp_path):
    with ManagedService(kafka.bootstrap_servers) as service:
        notes = milena("topics", "create", "-b", service.bootstrap_servers, "--prefix", prefix).stderr
    assert "refuses segment.bytes" in notes and f"new topics get {8 << 20}" in notes
    site, changelog = Site(kafka.bootstrap_servers, prefix, tmp_path), ConfigResource("topic", f"{prefix}.changelog")
    settings = site.admin.describe_configs([changelog])[changelog].result(PATIENCE)
    assert (settings["cleanup.policy"].value, settings["max.message.bytes"].value) == ("compact", str(8 << 20))
    assert "segment." in milena("topics").stdout and "segment." not in milena("topics", "--managed").stdout


class OlderBroker(KafkaProxy):
    """It offers at most these versions of some requests."""

    def __init__(self, servers, newest):
        super().__init__(servers)
        self._newest = newest

    def edit_answer(self, api, answer):
        if api != API_VERSIONS or answer[6:8] != b"\0\0":  # The flexible version, which only `milena check` asks for.
            return answer
        edited, entry = bytearray(answer), struct.Struct(">hhh")
        for start in range(10, 10 + entry.size * int.from_bytes(answer[6:10]), entry.size):
            key, oldest, newest = entry.unpack_from(answer, start)
            entry.pack_into(edited, start, key, oldest, self._newest.get(key, newest))
        return bytes(edited)


def test_a_service_that_refuses_zstd_gets_gzip(site):
    with OlderBroker(site.servers, {PRODUCE: 6}) as service:  # Kafka itself takes zstd only from version 7.
        first = finish_a_stream_on_a_second_worker(site, service.bootstrap_servers)
    (restart,) = first.logged("partition restarts from its last commit")
    assert (restart["reason"], restart["compression"]) == ("compression", "zstd")


def test_a_broker_with_no_topic_ids_is_served(site):
    with OlderBroker(site.servers, {FETCH: 11, METADATA: 9}) as kafka_2_5:
        finish_a_stream_on_a_second_worker(site, kafka_2_5.bootstrap_servers)
