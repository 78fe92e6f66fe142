import sys
from collections.abc import Callable
from typing import Any

import click

from phcsyncd.cli import options as shared
from phcsyncd.cli import show
from phcsyncd.cli.inputs import clock_opener, open_input
from phcsyncd.clock import Clock
from phcsyncd.errors import Error
from phcsyncd.formats import latency, wr_log
from phcsyncd.formats.convert import open_table
from phcsyncd.formats.converter import Converter, Options, Tally
from phcsyncd.formats.latency import Delays, End
from phcsyncd.formats.source import Source
from phcsyncd.formats.table import SUFFIXES, NoSuchColumn

REALTIME = "realtime"
BAR_WIDTH = 40


@click.command("latency")
@click.argument("path", metavar="FILE")
@click.option("--start", metavar="COLUMN", required=True)
@click.option("--end", metavar="COLUMN", required=True)
@click.option("--clock", metavar="NAME", help="Both columns' clock, or `realtime` for nanoseconds.")
@click.option("--start-clock", metavar="NAME", help="The start's, if it differs.")
@click.option("--end-clock", metavar="NAME", help="The end's, if it differs.")
@shared.history_option
@shared.near_option
@shared.json_option
@shared.runtime_dir_option
def command(
    path: str, start: str, end: str, as_json: bool, near_ns: int | None, **given: Any
) -> None:
    """Show the time between two columns of stamps.

    A column with no clock must have been through `convert` already.
    """
    ends = [
        (start, given["start_clock"] or given["clock"]),
        (end, given["end_clock"] or given["clock"]),
    ]
    tally = Tally()
    with open_input(path) as source:
        if source.kind() != "wr_log":
            open_clock = clock_opener(given["history_path"], given["runtime_dir"])
            found = _from_table(source, ends, open_clock, Options(near_ns), tally)
        elif any(name for _, name in ends) or given["history_path"] or near_ns is not None:
            raise Error(wr_log.NO_WALL_TIME)
        else:
            found = Delays()
            found.delays_ns.extend(wr_log.intervals_ns(source, start, end, tally))
    for line in tally.summary() if tally.untimed else ():
        show.warn(line)
    if found.delays_ns:
        figures = _figures(found)
        show.print_json(figures) if as_json else _print(figures)
    elif not tally.untimed:
        raise Error(f"{path} has no rows of data")
    if tally.untimed:
        sys.exit(shared.NO_TIME_GIVEN)


def _from_table(
    source: Source,
    ends: list[tuple[str, str | None]],
    open_clock: Callable[[str], Clock],
    options: Options,
    tally: Tally,
) -> Delays:
    columns: list[str] = []
    readers: list[End] = []
    for column, name in ends:
        first = len(columns)
        columns += [column] if name else [column + suffix for suffix in SUFFIXES[:2]]
        if name in (None, REALTIME):
            readers.append(latency.as_written(first, None if name else first + 1, tally))
        else:
            readers.append(latency.by_clock(first, Converter(open_clock(name), options, tally)))
    try:
        table = open_table(source, source.kind(), columns, tally, extend=False)
        return latency.measure(table, len(columns), *readers)
    except NoSuchColumn as error:
        if all(name for _, name in ends):
            raise
        raise Error(
            f"say whose stamps these are, with --clock, or --start-clock and --end-clock "
            f"({REALTIME} for nanoseconds), or convert the file first: {error}"
        ) from None


def _figures(found: Delays) -> dict[str, Any]:
    delays_ns, bounds_ns = sorted(found.delays_ns), sorted(found.bounds_ns)
    beyond = sum(
        delay < -bound for delay, bound in zip(found.delays_ns, found.bounds_ns, strict=False)
    )
    return {
        "rows": len(delays_ns),
        "skipped": found.skipped,
        "delay_ns": {k: latency.percentile(delays_ns, at) for k, at in latency.PERCENTILES.items()},
        "bound_ns": {"p50": latency.percentile(bounds_ns, 5000), "max": bounds_ns[-1]}
        if bounds_ns
        else None,
        "negative": sum(delay < 0 for delay in delays_ns),
        "negative_beyond_bound": beyond if bounds_ns else None,
        "histogram": [row._asdict() for row in latency.histogram(delays_ns)],
    }


def _print(figures: dict[str, Any]) -> None:
    delays = figures["delay_ns"]
    show.print_table(
        ["ROWS", *map(str.upper, delays)],
        [[str(figures["rows"]), *map(show.duration, delays.values())]],
    )
    if bounds := figures["bound_ns"]:
        show.say(
            f"Combined bound: {show.bound(bounds['p50'])} median, "
            f"{show.bound(bounds['max'])} at most."
        )
    else:
        show.say(
            "Intervals only, by the adapter's nominal rate: a wr_log has no wall time or bound."
        )
    if figures["skipped"]:
        show.say(f"{figures['skipped']} rows were left out, as one end had no time.")
    if figures["negative"]:
        beyond = figures["negative_beyond_bound"]
        more = (
            f", {beyond} by more than their bound: check the columns' order and clocks"
            if beyond
            else ""
        )
        show.say(f"{figures['negative']} delays are negative{more}. They are counted as they are.")
    most = max(row["rows"] for row in figures["histogram"])
    show.say("")
    show.print_table(
        ["FROM", "TO", "ROWS", ""],
        [
            [show.duration(a), show.duration(b), str(rows), "#" * -(-rows * BAR_WIDTH // most)]
            for a, b, rows in (row.values() for row in figures["histogram"])
        ],
    )
