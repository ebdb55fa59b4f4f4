"""The few kinds of panel and query that the dashboards are made of."""

import json
import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = TypeVar("Panel", stat.Panel, table.Panel, timeseries.Panel)
Rows = Mapping[str, Sequence[stat.Panel | table.Panel | timeseries.Panel]]

DATA_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
SELECTOR = re.compile(r"\b((?:milena|process|gen_ai_client|gen_ai_server)_\w+)(?:\{([^}]*)\})?")
# The metrics that have a `route` label. Asking any other for a route would find nothing.
BY_ROUTE = re.compile(
    r"milena_(records|losses|streams|signatures|tokens|dead_letters|context_missing|provider_errors)_total"
    r"|milena_(calls|attempts|retries|failovers|provider_streams_cut|cost_dollars|unpriced_calls)_total"
    r"|milena_(translate|record|call|gateway_added|gateway_requests)_\w+|gen_ai_\w+"
)
GRID_WIDTH = 24


def query(expression: str) -> prometheus.Dataquery:
    """A query with every metric in it narrowed to the chosen jobs, instances and routes."""

    def narrowed(selector: re.Match[str]) -> str:
        route = 'route=~"$route"' if BY_ROUTE.fullmatch(selector[1]) else None
        matchers = filter(None, ('job=~"$job",instance=~"$instance"', route, selector[2]))
        return f"{selector[1]}{{{','.join(matchers)}}}"

    return prometheus.Dataquery().datasource(DATA_SOURCE).expr(SELECTOR.sub(narrowed, expression))


def rate(metric: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({metric}[$__rate_interval]))"


def total(metric: str, by: str = "") -> str:
    return f"round(sum by ({by}) (increase({metric}[$__range])))"


def share(part: str, whole: str) -> str:
    return f"{part} / clamp_min({whole}, 1e-9)"  # zero rather than NaN when there is no traffic


def quantile(fraction: float, histogram: str, by: str = "") -> str:
    return f"histogram_quantile({fraction}, {rate(f'{histogram}_bucket', f'le, {by}' if by else 'le')})"


def active(expression: str, label: str) -> str:
    """Hides the many series that stand at zero. A quiet panel then shows `none` rather than "No data"."""
    return f'({expression} > 0) or on () label_replace(vector(0), "{label}", "none", "", "")'


def described(panel: Panel, title: str, unit: str, description: str) -> Panel:
    return panel.title(title).unit(unit).description(description).datasource(DATA_SOURCE)


def number(title: str, unit: str, description: str, expression: str, *steps: tuple[float, str]) -> stat.Panel:
    """A single figure. Each step gives the colour from a value upwards."""
    colours = [model.Threshold(value=None, color="green"), *(model.Threshold(*step) for step in steps)]
    return (
        described(stat.Panel(), title, unit, description)
        .with_target(query(expression).ref_id("A").instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(colours))
        .graph_mode(options.BigValueGraphMode.NONE)
        .mappings([not_a_number_as("idle")])
        .height(4)
    )


def not_a_number_as(text: str) -> model.SpecialValueMap:
    result = model.ValueMappingResult(text=text)
    return model.SpecialValueMap(model.DashboardSpecialValueMapOptions(model.SpecialValueMatch.NA_N, result))


def graph(title: str, unit: str, description: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """A time series. `lines` maps each legend to its query."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    panel = described(timeseries.Panel(), title, unit, description).min(0).fill_opacity(10).height(8)
    panel.legend(legend.placement(options.LegendPlacement.BOTTOM))
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    for ref_id, (name, expression) in zip(ascii_uppercase, lines.items(), strict=False):
        panel.with_target(query(expression).ref_id(ref_id).range().legend_format(name))
    return panel


def listing(title: str, unit: str, description: str, column: str, expression: str) -> table.Panel:
    """A table with a column for each label, sorted by the value."""
    tidy = {"excludeByName": {"Time": True}, "renameByName": {"Value": column}}
    return (
        described(table.Panel(), title, unit, description)
        .with_target(query(expression).ref_id("A").instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=tidy))
        # The panel's unit applies to every column, and a date unit would turn the labels into NaN.
        .override_by_field_type("string", [model.DynamicConfigValue(id_val="unit", value="string")])
        .override_by_name(column, [model.DynamicConfigValue(id_val="mappings", value=[not_a_number_as("none")])])
        .sort_by([common.TableSortByFieldState().display_name(column).desc(True)])
        .height(9)
    )


def label_variable(name: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(DATA_SOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .current(model.VariableOption(selected=True, text="All", value="$__all"))
    )


def build(name: str, description: str, rows: Rows, services: str) -> str:
    """`services` matches the series whose jobs, instances and routes can be chosen."""
    of_jobs = f'{{{services},job=~"$job"}}'
    links = dashboard.DashboardLink("Milena").type(model.DashboardLinkType.DASHBOARDS).tags(["milena"])
    # The SDK's default hides the link in a menu.
    links.build().placement = None  # type: ignore[assignment]
    board = (
        dashboard.Dashboard(f"Milena {name}")
        .uid(f"milena-{name}")
        .description(description)
        .tags(["milena"])
        .readonly()
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(links.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(label_variable("job", f"{{{services}}}"))
        .with_variable(label_variable("instance", of_jobs).all_value(".+"))
        .with_variable(label_variable("route", of_jobs).all_value(".+"))
    )
    for row_number, (title, panels) in enumerate(rows.items(), 1):
        board.with_row(dashboard.Row(title).id(row_number * 100))
        width, spare = divmod(GRID_WIDTH, len(panels))
        for position, panel in enumerate(panels):
            board.with_panel(panel.id(row_number * 100 + position + 1).span(width + (position < spare)))
    return json.dumps(board.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
