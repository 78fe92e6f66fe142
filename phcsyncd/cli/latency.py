"""The `latency` command: its options, and the printing of its report.

`phcsyncd.reports.latency` does the work. The exit status says whether any stamp got no time, even
if other rows gave a report.
"""

import sys
from typing import Any

import click

from phcsyncd.cli import options, progress, show
from phcsyncd.errors import printable
from phcsyncd.reports.latency import (
    BLANK_LABEL,
    MAX_WORST,
    PERCENTILES,
    DelayGroup,
    DelayStatistics,
    LatencyReport,
    LatencyRequest,
    SlowRow,
    measure_latency,
    statistics_of,
)
from phcsyncd.units import format_bound, format_duration

#: The length of the histogram's longest bar, in characters.
BAR_WIDTH = 40
#: The table of the slowest rows, which may repeat a label in every row, shows this much of it.
_SHOWN_LABEL_LENGTH = 100


@click.command("latency")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("--start", metavar="COLUMN", required=True, help="The earlier stamps.")
@click.option("--end", metavar="COLUMN", required=True, help="The later stamps.")
@click.option("--clock", metavar="NAME", help="Both columns' clock, or `realtime` for system time.")
@click.option("--start-clock", metavar="NAME", help="The start's, if it differs.")
@click.option("--end-clock", metavar="NAME", help="The end's, if it differs.")
@options.clock_column_option
@click.option("--start-clock-column", metavar="COLUMN", help="The start's, if it differs.")
@click.option("--end-clock-column", metavar="COLUMN", help="The end's, if it differs.")
@options.to_utc_option
@options.unit_option
@options.resolution_option
@click.option("--by", metavar="COLUMN", help="Also give the figures for each value of a column.")
@click.option(
    "--worst",
    "worst_count",
    metavar="N",
    type=click.IntRange(1, MAX_WORST),
    help="List the rows with the longest delays.",
)
@click.option("--plot", "plot_path", metavar="FILE", help="Draw the delays, as .png or .svg.")
@options.allow_blank_option
@options.delimiter_option
@options.header_line_option
@options.layout_option
@options.pattern_option
@options.histories_option
@options.align_option
@options.window_options
@options.json_option
@options.runtime_dir_option
@options.usage_errors()
def command(as_json: bool, **arguments: Any) -> None:
    """Show the time between two columns of stamps.

    A column with no clock must have been through `convert` already.
    """
    request = LatencyRequest(**arguments)
    options.check_window(request.window)
    report = measure_latency(request, show.warn, progress.reading)
    if report.whole.rows:
        (_print_json if as_json else _print_text)(report, request.by)
    if report.untimed:
        sys.exit(options.NO_TIME_GIVEN)


def _print_json(report: LatencyReport, by: str | None) -> None:
    """Print the report as JSON. Times are strings, as many parsers would round a 64-bit number."""
    whole, by_name, worst = report.whole, report.by_name, report.worst

    def as_json(figures: DelayStatistics) -> dict[str, Any]:
        return figures._asdict() | {"histogram": [row._asdict() for row in figures.histogram]}

    groups = {"groups": by_name} if by else {}
    rows = [
        {
            "delay_ns": row.delay_ns,
            "bound_ns": row.bound_ns,
            "start_ns": row.start_ns and str(row.start_ns),
            "place": row.place,
            "group": row.group,
        }
        for row in worst
    ]
    document = as_json(whole) | groups | ({"worst": rows} if rows else {})
    show.print_large_json(document, lambda group: as_json(statistics_of(group())))


def _print_text(report: LatencyReport, by: str | None) -> None:
    """Print the overall statistics, then a table of the groups and a table of the slowest rows."""
    whole, by_name, worst = report.whole, report.by_name, report.worst
    _print_whole(whole)
    heading = [printable(by.upper())] if by else []
    if by_name:
        show.say("")
        show.print_table(
            [*heading, "ROWS", *map(str.upper, PERCENTILES), "MAX BOUND"],
            (_group_row(name, group()) for name, group in by_name.items()),
        )
    if worst:
        show.say("")
        rows = (_worst_row(row, report.has_dates) for row in worst)
        show.print_table(["DELAY", "BOUND", "START", *heading, "WHERE"], rows)


def _group_row(name: str, group: DelayGroup) -> list[str]:
    """Return one group's cells. A group with no delays has dashes."""
    figures = statistics_of(group)
    delays = [*map(format_duration, figures.delay_ns.values())] or ["-"] * len(PERCENTILES)
    bound = format_bound(figures.bound_ns["max"] if figures.bound_ns else None)
    return [name or BLANK_LABEL, str(figures.rows), *delays, bound]


def _worst_row(row: SlowRow, has_dates: bool) -> list[str]:
    """Return the cells of one of the slowest rows."""
    start = show.format_time_or_count(row.start_ns, is_date=has_dates) if row.start_ns else "-"
    label = row.group or BLANK_LABEL
    shown = label[:_SHOWN_LABEL_LENGTH] + "..." * (len(label) > _SHOWN_LABEL_LENGTH)
    group = [] if row.group is None else [shown]
    return [format_duration(row.delay_ns), format_bound(row.bound_ns), start, *group, row.place]


def _print_whole(figures: DelayStatistics) -> None:
    """Print the percentiles and bounds of all rows, notes on unusual rows, and the histogram."""
    show.print_table(
        ["ROWS", *map(str.upper, figures.delay_ns)],
        [[str(figures.rows), *map(format_duration, figures.delay_ns.values())]],
    )
    if bounds_ns := figures.bound_ns:
        median, most = format_bound(bounds_ns["p50"]), format_bound(bounds_ns["max"])
        show.say(f"Combined bound: {median} median, {most} at most.")
    else:
        show.say(
            "Intervals only, by the adapter's nominal rate: a wr_log has no wall time or bound."
        )
    if figures.skipped:
        show.say(f"{figures.skipped} rows were left out, as one end had no time.")
    if figures.negative:
        text = f"{figures.negative} delays are negative"
        if beyond := figures.negative_beyond_bound:
            text += f", {beyond} by more than their bound: check the columns' order and clocks"
        show.say(f"{text}. They are counted as they are.")
    tallest = max(row.rows for row in figures.histogram)
    show.say("")
    show.print_table(
        ["FROM", "TO", "ROWS", ""],
        [
            [
                format_duration(a),
                format_duration(b),
                str(rows),
                "#" * -(-rows * BAR_WIDTH // tallest),
            ]
            for a, b, rows in figures.histogram
        ],
    )
