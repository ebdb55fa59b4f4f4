"""Dashboards, alert rules and their documentation, checked without a server."""

import asyncio
import re
import subprocess
import sys
from itertools import pairwise

from grafana_foundation_sdk.models import units

from milena.topics.config import Config
from milena.topics.config.providers import Provider
from milena.topics.config.store import StoreSettings
from milena.topics.store import Store
from milena.workers.monitoring.call_metrics import CallMetrics, ProviderStatus
from milena.workers.monitoring.caller_metrics import CallerMetrics, CallerStatus
from milena.workers.monitoring.gateway_metrics import GatewayMetrics, GatewayStatus
from milena.workers.monitoring.ledger_metrics import LedgerMetrics
from milena.workers.monitoring.metrics import Metrics, WorkerStatus
from milena.workers.monitoring.series import CALL_BOUNDS
from milena.workers.monitoring.step_metrics import StepMetrics, StepStatus
from milena.workers.monitoring.store_metrics import StoreMetrics
from milena.workers.monitoring.transaction_stats import TransactionStats
from tests.deploy.support import ALERTS, DASHBOARDS, DEPLOY, PANELS, QUERIES, ROOT, colour_of, read_yaml, samples

CONFIG = Config(providers={"one": Provider(format="anthropic", base_url="http://127.0.0.1:9")})
CALL_METRICS = CallMetrics(CONFIG, lambda: {"one": ProviderStatus(0, 0, False, 1, 1, {"batch": 0}, True)})
CALL_METRICS.add_provider("one")
CALL_METRICS.include(CallerMetrics(lambda: {"app": CallerStatus({"day": 1}, {"day": 0}, {"rate": 0})}))
GATEWAY_METRICS = GatewayMetrics("default", ["anthropic"], lambda: GatewayStatus(True, {"one": True}))
GATEWAY_METRICS.start_at_zero(["app"], ["one"])
GATEWAY_METRICS.include(StoreMetrics(Store(StoreSettings(url="unused")), ["app"]))
WORKER_METRICS, STATS = (
    Metrics(["default"], ["invalid-json"], ["one"], ledger=LedgerMetrics(CONFIG), steps=StepMetrics(["sort"], ["cut"])),
    TransactionStats(),
)
WORKER_METRICS.status = lambda: WorkerStatus(steps={"sort": StepStatus()})
STATS.providers_asked.add("one")
WORKER_METRICS.committed(STATS, 0)
SCRAPES = [asyncio.run(metrics.render()) for metrics in (WORKER_METRICS, CALL_METRICS, GATEWAY_METRICS)]
LABELS = {"route": "route", "caller": "caller", "provider": "gen_ai_provider_name", "model": "gen_ai_request_model"}
LABELS["step"] = "step"
NAME = r"\b(?:milena|gen_ai_client|gen_ai_server)_\w+"
EXPORTED = {name for scrape in SCRAPES for name in re.findall(f"# TYPE ({NAME})", scrape.decode())}


def metric_names(text):
    return {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(NAME, text)}


def test_the_dashboards_are_current(tmp_path):
    subprocess.run([sys.executable, DEPLOY / "grafana/generate.py", tmp_path], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == list(DASHBOARDS)
    assert list(DASHBOARDS) == ["fidelity.json", "home.json", "operations.json", "pipeline.json", "steps.json"]
    for name in DASHBOARDS:
        committed = (DEPLOY / "grafana/dashboards" / name).read_text()
        assert committed == (tmp_path / name).read_text(), "run python deploy/grafana/generate.py"


def test_every_panel_has_a_description_a_real_unit_and_the_templated_data_source():
    known_units = {value for value in vars(units).values() if isinstance(value, str)} | {"count:tokens/s"}
    for panel in PANELS:
        assert panel["title"] and panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"] in known_units
        assert {part["datasource"]["uid"] for part in (panel, *panel["targets"])} == {"${datasource}"}


def test_no_tile_is_green_without_data_and_no_quiet_axis_is_left_to_grafana():
    for panel in PANELS:
        settings = panel["fieldConfig"]["defaults"]
        if panel["type"] == "stat":
            missing = settings["mappings"][0]["options"]
            assert missing["match"] == "null+nan"
            assert colour_of(panel, []) == missing["result"]["color"] != "green", panel["title"]
        elif panel["type"] == "timeseries":
            assert 0 < settings["custom"]["axisSoftMax"] <= 5, panel["title"]


def test_a_provider_has_one_name_and_so_one_colour_in_every_panel():
    graphs = [panel for panel in PANELS if panel["type"] == "timeseries"]
    legends = [(panel, "".join(target["legendFormat"] for target in panel["targets"])) for panel in graphs]
    of_providers = [panel for panel, legend in legends if LABELS["provider"] in legend and "→" not in legend]
    assert {panel["fieldConfig"]["defaults"]["color"]["mode"] for panel in of_providers} == {"palette-classic-by-name"}
    assert {panel["transformations"][0]["options"]["valueLabel"] for panel in of_providers} == {LABELS["provider"]}


def test_a_quantile_of_calls_is_near_the_truth():
    usual = [bound for bound in CALL_BOUNDS if 0.1 <= bound <= 100]
    assert (usual[0], usual[-1]) == (0.1, 100)
    assert max(upper / lower for lower, upper in pairwise(usual)) < 1.281


def test_a_table_keeps_its_unit_off_the_label_columns():
    tables = [panel for panel in PANELS if panel["type"] == "table"]
    assert tables
    for override in (table["fieldConfig"]["overrides"][0] for table in tables):
        assert override["matcher"] == {"id": "byType", "options": "string"}
        assert {"id": "unit", "value": "string"} in override["properties"]


def test_panels_have_their_own_id_and_place():
    for board in DASHBOARDS.values():
        assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
        boxes = [panel["gridPos"] for panel in board["panels"]]
        cells = [(box["x"] + x, box["y"] + y) for box in boxes for x in range(box["w"]) for y in range(box["h"])]
        assert len(set(cells)) == len(cells)
        assert max(x for x, _ in cells) == 23


def test_every_selector_follows_the_job_and_instance_variables():
    for title, expression in QUERIES:
        selectors = re.findall(rf"(?:{NAME}|process_\w+)(\{{[^}}]*\}})?", expression)
        assert selectors and all('job=~"$job",instance=~"$instance"' in selector for selector in selectors), title


def test_a_variable_narrows_exactly_the_series_that_have_its_label():
    labels = {sample.name: set(sample.labels) for scrape in SCRAPES for sample in samples(scrape)}
    for name in ("milena_gateway_calls_total", "milena_gateway_call_duration_seconds_bucket"):
        labels[name].add(LABELS["model"])  # They leave a view of one model.
    for title, expression in QUERIES:
        for name, matchers in re.findall(rf"({NAME})\{{([^}}]*)\}}", expression):
            narrowed = {label for variable, label in LABELS.items() if f'{label}=~"${variable}"' in matchers}
            assert narrowed == labels.get(name, set()) & set(LABELS.values()), (title, name)
    for board in DASHBOARDS.values():
        declared = {each["name"] for each in board["templating"]["list"]}
        assert set(re.findall(r"\$\{?([a-z]+)", str(board["panels"]))) == declared


def test_dashboards_alerts_and_the_manual_name_the_exported_metrics():
    assert metric_names(str(QUERIES)) == EXPORTED
    assert metric_names(str(ALERTS)) <= EXPORTED
    assert metric_names((ROOT / "docs/operations.md").read_text()) == EXPORTED
    assert metric_names((ROOT / "docs/runbook.md").read_text()) <= EXPORTED


def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests(run):
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    assert f"{len(ALERTS)} rules found" in run("promtool", "check", "rules", DEPLOY / "prometheus/alerts.yml")
    run("promtool", "test", "rules", DEPLOY / "prometheus/alerts.test.yml")


def test_every_alert_has_a_runbook_entry_and_a_test_in_which_it_fires():
    names = [alert["alert"] for alert in ALERTS]
    assert re.findall(r"^### (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE) == names
    assert [alert["annotations"]["runbook"] for alert in ALERTS] == [f"docs/runbook.md#{n.lower()}" for n in names]
    cases = [case for test in read_yaml("prometheus/alerts.test.yml")["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == set(names)


def test_the_log_messages_in_the_manual_are_ones_that_the_services_write():
    table = (ROOT / "docs/operations.md").read_text().partition("| `message` |")[2].partition("\n\n")[0]
    messages = [message for row in table.splitlines()[2:] for message in re.findall("`(.+?)`", row.split("|")[1])]
    source = "".join(path.read_text() for folder in ("topics", "workers") for path in ROOT.glob(f"{folder}/**/*.py"))
    assert messages and [message for message in messages if f'"{message}"' not in source] == []
