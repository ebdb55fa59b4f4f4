"""A real Prometheus on loopback, with the shipped alert rules."""

import contextlib
import json
import math
import subprocess
import urllib.parse
import urllib.request

import yaml

from milena.topics.broker import free_port
from tests.deploy.support import DEPLOY, interpolate, sped_up
from tests.support.kafka import wait_for


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
        return response.read()


def metrics_port(worker):
    return int(worker.args[worker.args.index("--metrics-port") + 1])


class Prometheus:
    def __init__(self, port):
        self.port = port

    def api(self, name, **parameters):
        return json.loads(get(self.port, f"/api/v1/{name}?{urllib.parse.urlencode(parameters)}"))["data"]

    def query(self, expression):
        """(labels, value) for each series."""
        return [(row["metric"], float(row["value"][1])) for row in self.api("query", query=expression)["result"]]

    def totals(self, metric, *labels):
        """The sums that are above zero, by a tuple of label values. A scrape that timed out hides nothing."""
        rows = self.query(f"sum by ({','.join(labels)}) (last_over_time({metric}[1h])) > 0")
        return {tuple(found[label] for label in labels): value for found, value in rows}

    def panel_numbers(self, expression):
        return [value for _, value in self.query(interpolate(expression)) if math.isfinite(value)]

    def rules(self):
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]

    def firing(self):
        return {alert["labels"]["alertname"] for alert in self.api("alerts")["alerts"] if alert["state"] == "firing"}

    def alerts(self, name):
        alerts = self.api("alerts")["alerts"]
        return [
            alert["labels"] for alert in alerts if (alert["labels"]["alertname"], alert["state"]) == (name, "firing")
        ]


@contextlib.contextmanager
def running_prometheus(program, folder, *processes, at_once=(), speed=1):
    """Scrapes services each second. It is ready once it has seen their counters at zero.

    The alerts named in `at_once` fire without their wait of some minutes, which promtool's tests cover. With a
    `speed`, every wait and window of the rules is that many times shorter, and it scrapes twice as often.
    """
    server, log = Prometheus(free_port()), folder / "prometheus.log"
    # Prometheus itself stands for the other pods that share a job in Kubernetes.
    targets = [f"127.0.0.1:{port}" for port in (*map(metrics_port, processes), server.port)]
    rules = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())
    for group in rules["groups"]:
        group["interval"] = "1s"
        for rule in group["rules"]:
            if rule["alert"] in at_once:
                rule.pop("for", None)
            rule |= {name: sped_up(rule[name], speed) for name in ("expr", "for") if name in rule}
    settings = {
        "global": {"scrape_interval": "1s" if speed == 1 else "500ms"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "milena", "static_configs": [{"targets": targets}]}],
    }
    (folder / "alerts.yml").write_text(yaml.safe_dump(rules))
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address=127.0.0.1:{server.port}",
    ]
    with log.open("wb") as output:
        process = subprocess.Popen([program, *flags], cwd=folder, stdout=output, stderr=output)

    def has_scraped():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return server.query("milena_ready == 1") and len(server.query("up == 1")) == len(targets)

    try:
        wait_for(has_scraped, "Prometheus's first scrape")
        yield server
    finally:
        process.kill()
        process.wait()
