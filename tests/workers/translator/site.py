"""One test's topics and workers, on a real broker."""

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewPartitions

from tests.support.kafka import PATIENCE, consume, produce, wait_for
from tests.workers.translator.outputs import by_key
from tests.workers.translator.process import Worker
from tests.workers.translator.traffic import anthropic_stream, stream_records, words

TO_CHAT = {"llm-format": "anthropic", "llm-to": "openai-chat"}
OUT = {"llm-format": "openai-chat", "llm-to": "anthropic"}
LONG_LIVED = {"transaction.timeout.ms": 600_000}


class Site:
    """One test's topics on the shared broker."""

    def __init__(self, servers, prefix, folder):
        self.servers, self.prefix, self.folder = servers, prefix, folder
        self.admin = AdminClient({"bootstrap.servers": servers})

    def topic(self, name):
        return f"{self.prefix}.{name}"

    def worker(self, *arguments, toml="", name="worker", env=None, servers=None):
        log, config = self.folder / f"{name}.log", self.folder / f"{name}.toml"
        config.write_text(toml)
        return Worker(servers or self.servers, self.prefix, log, "-c", config, *arguments, cwd=self.folder, env=env)

    def send(self, name, records, **options):
        produce(self.servers, ((self.topic(name), *record) for record in records), **options)

    def open_transaction(self):
        """A producer whose transaction stays open for as long as the test likes."""
        holder = Producer({"bootstrap.servers": self.servers, "transactional.id": self.prefix, **LONG_LIVED})
        holder.init_transactions(PATIENCE)
        holder.begin_transaction()
        return holder

    def read(self, name, **options):
        return consume(self.servers, self.topic(name), **options)

    def streams(self, count, name="openai-chat.responses"):
        def enough(records):
            return sum(record.headers["llm-kind"] == "end" for record in records) >= count

        return by_key(self.read(name, until=enough))

    def widen(self, name, partitions):
        for future in self.admin.create_partitions([NewPartitions(self.topic(name), partitions)]).values():
            future.result(PATIENCE)
        wait_for(lambda: len(self.topics()[self.topic(name)].partitions) == partitions, "the new partitions")

    def delete(self, name):
        self.admin.delete_topics([self.topic(name)])[self.topic(name)].result(PATIENCE)
        wait_for(lambda: self.topic(name) not in self.topics(), "the topic to go")

    def topics(self):
        return self.admin.list_topics(timeout=PATIENCE).topics


def text_stream(key, length, **options):
    return stream_records(key, anthropic_stream(key, words(key, length)), TO_CHAT, **options)
