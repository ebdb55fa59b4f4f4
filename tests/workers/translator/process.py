"""A `milena worker` in a process of its own, and its topics."""

import asyncio
import json
import urllib.error
import urllib.request

from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource
from prometheus_client.parser import text_string_to_metric_families

from milena.topics.broker import free_port
from milena.topics.config import load_config
from milena.topics.provision.create import create_topics
from tests.support.forked import start_service
from tests.support.kafka import PATIENCE, wait_for

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def make_topics(servers, prefix, partitions=4, config=None):
    asyncio.run(create_topics(load_config(config, bootstrap_servers=servers, prefix=prefix), partitions))


def set_topic(servers, topic, **settings):
    """Underscores in the names stand for dots."""
    entries = [
        ConfigEntry(name.replace("_", "."), str(value), incremental_operation=AlterConfigOpType.SET)
        for name, value in settings.items()
    ]
    admin, resource = AdminClient({"bootstrap.servers": servers}), ConfigResource("topic", topic)
    change = ConfigResource("topic", topic, incremental_configs=entries)
    admin.incremental_alter_configs([change])[change].result(PATIENCE)

    def applied():
        current = admin.describe_configs([resource])[resource].result(PATIENCE)
        return all(current[entry.name].value == entry.value for entry in entries)

    wait_for(applied, f"the settings of {topic}")


class Worker:
    def __init__(self, servers, prefix, log, *arguments, **options):
        self.port, self.log = free_port(), log
        command = ["worker", "-b", servers, "--prefix", prefix, "--metrics-port", self.port, *arguments]
        self.process = start_service(command, log, **options)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """It leaves its group, so that the next worker need not wait."""
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0

    def get(self, path):
        """The status and body, or (None, "") while nothing listens."""
        assert self.process.poll() is None, self.log.read_text()
        try:
            with _OPENER.open(f"http://127.0.0.1:{self.port}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()
        except OSError:
            return None, ""

    def await_status(self, path, status):
        wait_for(lambda: self.get(path)[0] == status, f"{status} from {path} of the worker that logs to {self.log}")
        return self

    def await_ready(self):
        return self.await_status("/readyz", 200)

    def samples(self, name):
        lines = (line for line in self.get("/metrics")[1].splitlines() if line.startswith(name))
        families = text_string_to_metric_families("\n".join(lines))
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())

    def logged(self, message):
        lines = (json.loads(line) for line in self.log.read_text().splitlines(True) if line.endswith("}\n"))
        return [line for line in lines if line["message"] == message]
