"""Writes the Grafana dashboard to the path that it is given. `make dashboard` runs it.

The dashboard is built with Grafana's Foundation SDK, so that it fits Grafana's schema. Its queries
need no recording rule and no particular job name: each takes the host's name from
`phcsyncd_host_info`. Each chart shows only the worst few hosts or clocks of the whole time range,
so that it stays readable for a large fleet.
"""

import itertools
import json
import sys
from pathlib import Path
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

_Panel = TypeVar("_Panel", stat.Panel, statetimeline.Panel, table.Panel, timeseries.Panel)
_DATA_SOURCE = options.DataSourceRef("prometheus", "${datasource}")

# Queries

#: Windows for range selectors: one step of a chart, and the dashboard's whole time range.
_STEP, _RANGE = "[$__rate_interval]", "[$__range] @ end()"
_HOSTS = 'phcsyncd_host_info{host=~"$host"}'
_CLOCK = 'clock=~"$clock"'
_EXPECTED_CLOCK = f"ignoring (state) phcsyncd_clock_expected{{{_CLOCK}}} == 1"


def _by_host(expression: str, window: str = "", labels: str = "host", combine: str = "max") -> str:
    """Return a query that combines the chosen hosts' series by `labels`.

    `window` is the one that the expression looks back over, in which a host may have had other
    pods or addresses.
    """
    hosts = f"last_over_time({_HOSTS}{window})" if window else _HOSTS
    names = f"on (job, instance) group_left (host) topk by (job, instance) (1, {hosts})"
    return f"{combine} by ({labels}) (({expression}) * {names})"


def _worst(query: str, rank: str, labels: str = "host") -> str:
    """Limit a query to the series for which `rank`, an expression over `_RANGE`, is highest."""
    return f"{query} and on ({labels}) topk($top, {_by_host(rank, _RANGE, labels)})"


def _peaks(series: str, labels: str = "host") -> str:
    """Return a query for the highest value in each step, of the series that went highest."""
    query = _by_host(f"max_over_time({series}{_STEP})", _STEP, labels)
    return _worst(query, f"max_over_time({series}{_RANGE})", labels)


def _farthest_from_zero(series: str, labels: str, scale: str = "") -> str:
    """Return a query for the signed series that were farthest from zero."""
    rank = f"abs(avg_over_time({series}{_RANGE})) + stddev_over_time({series}{_RANGE})"
    return _worst(_by_host(series + scale, labels=labels), rank, labels)


def _rates(counter: str, labels: str = "host") -> str:
    """Return a query for the rates of the counters that rose most."""
    query = _by_host(f"rate({counter}{_STEP})", _STEP, labels, "sum")
    return _worst(query, f"increase({counter}{_RANGE})", labels)


def _time_in_range(kind: str) -> str:
    """Return a query for each host's seconds of "breach" or "unwatched" time in the range.

    `increase` misses what a counter's first sample holds, and the recent figure makes up for that.
    """
    counted = f"increase(phcsyncd_utc_{kind}_seconds_total{_RANGE})"
    recent = f"max_over_time(phcsyncd_utc_recent_{kind}_seconds{_RANGE})"
    counted, recent = _by_host(counted, _RANGE, combine="sum"), _by_host(recent, _RANGE)
    return f"{counted} > {recent} or {recent}"


def _count(query: str) -> str:
    return f"count({query}) or vector(0)"


class _State(NamedTuple):
    """A state on a timeline. In a list of them, a later one is worse."""

    text: str
    colour: str
    #: An expression that is above zero if the state occurred in a step.
    expression: str


def _occurred(metric: str, matchers: str) -> str:
    return f"max_over_time(phcsyncd_{metric}{{{matchers}}}{_STEP})"


_UTC_STATES = [
    _State("synchronised", "green", _occurred("utc_state", 'state="synchronised"')),
    _State("no source", "gray", _occurred("utc_state", 'source="none"')),
    _State("holdover", "yellow", _occurred("utc_state", 'state="holdover"')),
    _State("breach", "orange", f"increase(phcsyncd_utc_breach_seconds_total{_STEP})"),
    _State("local", "purple", _occurred("utc_state", 'state="local"')),
    _State("unknown", "red", _occurred("utc_state", 'state="unknown", source!="none"')),
]
_CLOCK_STATES = [
    _State(name, colour, _occurred("clock_state", f'state="{name}", {_CLOCK}'))
    for name, colour in (
        ("tracking", "green"),
        ("starting", "blue"),
        ("holdover", "yellow"),
        ("lost", "red"),
    )
]

# Panels


def _described(panel: _Panel, title: str, description: str, unit: str) -> _Panel:
    return panel.title(title).description(description).unit(unit).datasource(_DATA_SOURCE)


def _query(expression: str, name: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(_DATA_SOURCE).ref_id(name).expr(expression)


def _legend_of(labels: str) -> str:
    return " ".join("{{" + label + "}}" for label in labels.split(", "))


def _red_from(value: float, below: str = "green") -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(None, below), model.Threshold(value, "red")]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _colour(mode: model.FieldColorModeId) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(mode)


def _properties(values: dict[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(key, value) for key, value in values.items()]


def _figure(
    title: str, description: str, query: str, unit: str = "none", is_fault: bool = True
) -> stat.Panel:
    """Return a panel with one number. A count of faults is green at 0, and otherwise red."""
    panel = (
        _described(stat.Panel(), title, description, unit)
        .with_target(_query(query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .color_mode(options.BigValueColorMode.NONE)
        .span(4)
        .height(4)
    )
    if is_fault:
        panel.color_mode(options.BigValueColorMode.BACKGROUND).thresholds(_red_from(1))
    return panel


def _chart(
    title: str,
    description: str,
    unit: str,
    query: str,
    labels: str = "host",
    red_line: float | None = None,
) -> timeseries.Panel:
    """Return a line chart with a series for each value of `labels`."""
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.RIGHT)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    panel = (
        _described(timeseries.Panel(), title, description, unit)
        .with_target(_query(query).range().legend_format(_legend_of(labels)))
        .color_scheme(_colour(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
        .legend(legend.display_mode(options.LegendDisplayMode.TABLE).calcs(["lastNotNull", "max"]))
        .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
        .show_points(options.VisibilityMode.NEVER)
        .span(12)
        .height(8)
    )
    if red_line is not None:
        style = common.GraphThresholdsStyleConfig().mode(options.GraphThresholdsStyleMode.DASHED)
        panel.thresholds(_red_from(red_line)).thresholds_style(style)
    return panel


def _logarithmic(panel: timeseries.Panel) -> timeseries.Panel:
    scale = common.ScaleDistributionConfig().type(options.ScaleDistribution.LOG).log(10)
    return panel.scale_distribution(scale)


def _timeline(
    title: str, description: str, states: list[_State], rank: str, labels: str
) -> statetimeline.Panel:
    """Return a state timeline, which shows the worst state of each step by its number."""
    numbered = list(enumerate(states, 1))
    # Of series with equal labels, `or` keeps the first. So the worst state comes first.
    worst = " or ".join(f"{n} * sgn({state.expression} > 0)" for n, state in reversed(numbered))
    query = _worst(_by_host(worst, _STEP, labels), rank, labels)
    names = {str(n): model.ValueMappingResult(s.text, s.colour, index=n) for n, s in numbered}
    return (
        _described(statetimeline.Panel(), title, description, "none")
        .with_target(_query(query).range().legend_format(_legend_of(labels)))
        .mappings([model.ValueMap(names)])
        # With the default scheme, Grafana would show ranges of thresholds instead of these names.
        .color_scheme(_colour(model.FieldColorModeId.FIXED).fixed_color("gray"))
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.SINGLE))
        .merge_values(True)
        .show_value(options.VisibilityMode.AUTO)
        .span(12)
        .height(9)
    )


def _table(
    title: str, description: str, unit: str, labels: dict[str, str], columns: dict[str, str]
) -> table.Panel:
    """Return a table, sorted by its queries' columns from the left, highest first.

    `labels` has the heading of each label's column, and `columns` has each other heading's query.
    """
    panel = _described(table.Panel(), title, description, unit).filterable(True).span(12).height(9)
    headings = dict(labels)
    for name, (heading, query) in zip("ABCDEF", columns.items(), strict=False):
        panel.with_target(_query(query, name).instant().format(PromQueryFormat.TABLE))
        headings[f"Value #{name}" if len(columns) > 1 else "Value"] = heading
    layout = {
        "excludeByName": {"Time": True},
        "indexByName": {field: number for number, field in enumerate(headings)},
        "renameByName": headings,
    }
    return (
        panel.with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options=layout))
        .sort_by([common.TableSortByFieldState().display_name(h).desc(True) for h in columns])
    )


def _fleet() -> list[stat.Panel | table.Panel]:
    """Return the summary: counts of what is wrong now, the worst hosts, and the alerts."""
    answering = f"group by (host) ({_HOSTS})"
    widest = f"max_over_time(phcsyncd_utc_worst_bound_seconds{_RANGE})"
    share = f"{widest} / last_over_time(phcsyncd_utc_limit_seconds{_RANGE})"
    untracked = f'phcsyncd_clock_state{{state="tracking"}} == 0 and {_EXPECTED_CLOCK}'
    alerts = 'ALERTS{alertname=~"Phcsyncd.+", alertstate="firing", host=~"$host"}'
    only_this_host = {
        "title": "Show only this host",
        "url": "/d/phcsyncd?var-host=${__value.text:percentencode}"
        "&${datasource:queryparam}&${__url_time_range}",
    }
    coloured: dict[str, object] = {"custom.cellOptions": {"type": "color-text"}}
    return [
        _figure("Hosts", "Hosts whose phcsyncd answers now.", _count(answering), is_fault=False),
        _figure(
            "Not answering",
            "Hosts that answered in this time range, but do not now.",
            _count(f"group by (host) (last_over_time({_HOSTS}{_RANGE})) unless {answering}"),
        ),
        _figure(
            "No bound to UTC",
            "Hosts with a limit or a source of UTC that have no bound now.",
            _count(_by_host("phcsyncd_utc_expected == 1 unless phcsyncd_utc_bound_seconds")),
        ),
        _figure(
            "In breach",
            "Hosts whose bound to UTC was over their limit, or was lost, in the last 5 minutes.",
            _count(_by_host("phcsyncd_utc_recent_breach_seconds > 0")),
        ),
        _figure(
            "Clocks not tracking",
            "Clocks that are starting, in holdover or lost. One that never worked is left out.",
            _count(_by_host(untracked, labels="host, clock")),
        ),
        _figure(
            "Widest bound to UTC",
            "The widest bound of any host in the last 5 minutes.",
            f"max({_by_host('phcsyncd_utc_worst_bound_seconds')})",
            unit="s",
            is_fault=False,
        ).no_value("none"),
        _table(
            "Worst hosts",
            "Each host over this time range, worst first. The times are Prometheus's estimates; "
            "`phcsyncd history audit --clock HOST/` has the exact ones.",
            "s",
            {"host": "Host"},
            {
                "In breach": _time_in_range("breach"),
                "Share of limit": _by_host(share, _RANGE),
                "Widest bound": _by_host(widest, _RANGE),
                "Limit": _by_host(f"last_over_time(phcsyncd_utc_limit_seconds{_RANGE})", _RANGE),
                "Unwatched": _time_in_range("unwatched"),
            },
        )
        .span(15)
        .override_by_name("Host", _properties({"unit": "string", "links": [only_this_host]}))
        .override_by_name(
            "In breach", _properties(coloured | {"thresholds": _red_from(1e-9, "text").build()})
        )
        .override_by_name(
            "Share of limit",
            _properties(
                coloured | {"unit": "percentunit", "thresholds": _red_from(1, "text").build()}
            ),
        ),
        _table(
            "Firing alerts",
            "The alerts of alerts.yml that are firing. It is also empty if they are not loaded.",
            "none",
            {"severity": "Severity", "alertname": "Alert", "host": "Host"},
            {"Count": f"count by (severity, alertname, host) ({alerts})"},
        )
        .span(9)
        .sort_by([common.TableSortByFieldState().display_name("Severity").desc(False)])
        .no_value("None"),
    ]


def _states() -> list[statetimeline.Panel]:
    """Return the timelines of the hosts and the clocks that were longest in a bad state."""
    unsynchronised = 'phcsyncd_utc_state{state!="synchronised", source!="none"}'
    untracked = f'avg_over_time(phcsyncd_clock_state{{state!="tracking", {_CLOCK}}}{_RANGE})'
    expected = f"max_over_time(phcsyncd_clock_expected{{{_CLOCK}}}{_RANGE})"
    return [
        _timeline(
            "State of UTC",
            "The worst state in each step, of the hosts that were longest out of synchronisation "
            "or in breach. There is no bound in `local` or `unknown`. A gap means no answer.",
            _UTC_STATES,
            f"avg_over_time({unsynchronised}{_RANGE}) or rate(phcsyncd_utc_breach_seconds_total"
            f"{_RANGE})",
            "host",
        ),
        _timeline(
            "State of the clocks",
            "The worst state in each step, of the clocks that were longest not tracking. A clock "
            "gives times while it is tracking, and with a growing bound in holdover.",
            _CLOCK_STATES,
            f"{untracked} * ignoring (state) group_left {expected}",
            "host, clock",
        ),
    ]


def _bounds() -> list[timeseries.Panel]:
    """Return the charts of the bounds to UTC and of the stamps' own bounds."""
    worst, limit = "phcsyncd_utc_worst_bound_seconds", "phcsyncd_utc_limit_seconds"
    share, share_rank = (
        f"max_over_time({worst}{w}) / last_over_time({limit}{w})" for w in (_STEP, _RANGE)
    )
    dashed: dict[str, object] = {
        "color": _colour(model.FieldColorModeId.FIXED).fixed_color("red").build(),
        "custom.lineStyle": {"fill": "dash", "dash": [10, 10]},
    }
    return [
        _logarithmic(
            _chart(
                "Bound to UTC",
                "How far the system clock may be from UTC: the worst of the last 5 minutes, so "
                "that no peak falls between scrapes. The dashed line is the tightest limit among "
                "the chosen hosts.",
                "s",
                _peaks(worst),
            )
        )
        .with_target(_query(f"min({_by_host(limit)})", "B").range().legend_format("limit"))
        .override_by_query("B", _properties(dashed)),
        _chart(
            "Bound to UTC as a share of the limit",
            "The same bound over each host's own `[utc] limit`. Above 100% is a breach.",
            "percentunit",
            _worst(_by_host(share, _STEP), share_rank),
            red_line=1,
        )
        .min(0)
        .axis_soft_max(1.1)
        .no_value("No host has both a bound and a limit"),
        _chart(
            "Terms of the bound to UTC",
            "The largest of each term among the chosen hosts. Choose one host to see what its "
            "bound is made of. `unseen` is steps and slews that the time daemon may have missed.",
            "s",
            _by_host(f"max_over_time(phcsyncd_utc_term_seconds{_STEP})", _STEP, "term"),
            "term",
        ).min(0),
        _logarithmic(
            _chart(
                "Bound of a stamp",
                "How far a stamp's time may be from the system clock. The dashed line is where "
                "PhcsyncdWideBound fires.",
                "s",
                _peaks(f"phcsyncd_error_bound_seconds{{{_CLOCK}}}", "host, clock"),
                "host, clock",
                red_line=10e-6,
            )
        ),
    ]


def _drift() -> list[timeseries.Panel]:
    return [
        _chart(
            "Drift of the counters",
            "Each counter's rate less its nominal rate. A crystal is within about 50 ppm, and "
            "moves with its temperature. PhcsyncdUnusualDrift fires at 200 ppm either way.",
            "ppm",
            _farthest_from_zero(f"phcsyncd_drift_ratio{{{_CLOCK}}}", "host, clock", " * 1e6"),
            "host, clock",
        ),
        _chart(
            "Steering of the system clock",
            "The rate of CLOCK_REALTIME less that of CLOCK_MONOTONIC_RAW, which is the time "
            "daemon's correction. A spike is a slew.",
            "ppm",
            _farthest_from_zero("phcsyncd_system_rate_ratio", "host", " * 1e6"),
        ),
    ]


def _sampling() -> list[timeseries.Panel]:
    """Return the charts that explain a clock's wide bound or its holdover."""
    labels = "host, clock"
    events = f'phcsyncd_discontinuities_total{{kind!="wrap", {_CLOCK}}}'
    return [
        _chart(
            "Discontinuities",
            "Steps, slews, resets and gaps of the chosen clocks, without wraps. "
            "`phcsyncd history events` lists them.",
            "opm",
            _by_host(f"60 * rate({events}{_STEP})", _STEP, "kind", "sum"),
            "kind",
        ).min(0),
        _chart(
            "PHC offset",
            "PHC time less the system clock. It is 37 s for a PHC that keeps TAI.",
            "s",
            _farthest_from_zero(f"phcsyncd_phc_offset_seconds{{{_CLOCK}}}", labels),
            labels,
        ),
        _chart(
            "Width of a burst",
            "How closely a burst of readings ties the counter to the system clock. It rises with "
            "PCIe congestion, and the bound rises with it.",
            "s",
            _peaks(f"phcsyncd_bracket_seconds{{{_CLOCK}}}", labels),
            labels,
        ).min(0),
        _chart(
            "Residual",
            "The newest burst less its prediction. It should stay near zero.",
            "s",
            _farthest_from_zero(f"phcsyncd_residual_seconds{{{_CLOCK}}}", labels),
            labels,
        ),
        _chart(
            "Age of the newest burst",
            "It rises while the device is busy, or the sampler hangs or is starved of CPU.",
            "s",
            _peaks(f"phcsyncd_sample_age_seconds{{{_CLOCK}}}", labels),
            labels,
        ).min(0),
        _chart(
            "Rejected readings",
            "Readings of a counter that were not used.",
            "ops",
            _rates(f"phcsyncd_rejected_samples_total{{{_CLOCK}}}", labels),
            labels,
        ).min(0),
    ]


def _daemons() -> list[table.Panel | timeseries.Panel]:
    """Return the panels on what the hosts follow and run, and on the daemons' own health."""
    return [
        _table(
            "References",
            "How many hosts follow each server or grandmaster. Under PTP, the stratum is the "
            "grandmaster's clock class.",
            "none",
            {"reference": "Reference", "stratum": "Stratum"},
            {"Hosts": _by_host("phcsyncd_utc_reference_info", "", "reference, stratum", "count")},
        ),
        _table(
            "Versions",
            "How many hosts run each version of phcsyncd.",
            "none",
            {"version": "Version"},
            {"Hosts": _by_host("phcsyncd_build_info", "", "version", "count")},
        ),
        _chart(
            "Failed writes of the history",
            "Live conversion goes on meanwhile. `phcsyncd status` gives the cause.",
            "ops",
            _rates("phcsyncd_history_errors_total"),
        ).min(0),
        _chart(
            "Requests on the socket",
            "Readers of shared memory make none.",
            "reqps",
            _rates("phcsyncd_socket_requests_total"),
        ).min(0),
    ]


def _label_variable(label: str, metric: str) -> dashboard.QueryVariable:
    """Return a variable for any number of a label's values. "All" is a pattern, not a list."""
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(_DATA_SOURCE)
        .query(f"label_values({metric}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def dashboard_json() -> str:
    """Return the text of the dashboard's file."""
    board = (
        dashboard.Dashboard("phcsyncd")
        .uid("phcsyncd")
        .description("Each host's bound to UTC against its limit, and the clocks that it tracks.")
        .tags(["phcsyncd"])
        .time("now-3h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_label_variable("host", "phcsyncd_host_info"))
        .with_variable(_label_variable("clock", "phcsyncd_clock_expected"))
        .with_variable(
            dashboard.CustomVariable("top")
            .label("Worst")
            .description("How many hosts or clocks each chart shows.")
            .values("5,10,20,50")
            .current(model.VariableOption(text="10", value="10"))
        )
    )
    ids = itertools.count(1)
    for title, panels, is_collapsed in (
        ("Fleet", _fleet(), False),
        ("States", _states(), False),
        ("Bounds", _bounds(), False),
        ("Drift", _drift(), False),
        ("Sampling", _sampling(), True),
        ("Daemons", _daemons(), True),
    ):
        row = dashboard.Row(title).id(next(ids))
        # Only a collapsed row holds its panels. Those of an open row follow it.
        if is_collapsed:
            for panel in panels:
                row.with_panel(panel.id(next(ids)))
        board.with_row(row)
        if not is_collapsed:
            for panel in panels:
                board.with_panel(panel.id(next(ids)))
    return json.dumps(board.build(), cls=JSONEncoder, indent=2, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(dashboard_json(), encoding="utf-8")
