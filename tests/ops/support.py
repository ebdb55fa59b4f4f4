"""What the tests of deploy/ share: its files, and readers for dashboards and scrapes."""

import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DASHBOARDS = {path.name: json.loads(path.read_text()) for path in sorted(DEPLOY.glob("grafana/dashboards/*.json"))}
PANELS = [panel for board in DASHBOARDS.values() for panel in board["panels"] if panel["type"] != "row"]
QUERIES = [(panel["title"], target["expr"]) for panel in PANELS for target in panel["targets"]]


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


ALERTS = [rule for group in read_yaml("prometheus/alerts.yml")["groups"] for rule in group["rules"]]


def interpolate(expression):
    """Fills in Grafana's variables as it does with "All" chosen."""
    values = {"job": "milena", "instance": ".+", "__rate_interval": "1h", "__range": "3600s"}
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], expression)


def samples(scrape):
    return [sample for family in text_string_to_metric_families(scrape.decode()) for sample in family.samples]


def summed(scrape, name, **labels):
    values = [s.value for s in samples(scrape) if s.name == name and labels.items() <= s.labels.items()]
    assert values, f"no series {name}{labels}"
    return sum(values)
