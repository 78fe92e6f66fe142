import sys
from functools import partial

import click

from phcsyncd.analysis.latency import Delays, End, Statistics, measure, statistics
from phcsyncd.cli import options as shared
from phcsyncd.cli import show
from phcsyncd.cli.held import written_ns
from phcsyncd.cli.inputs import delimiter_option, header_line_option, open_input
from phcsyncd.convert.clocks import store_opener
from phcsyncd.convert.converter import Conversion
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.codec import IntervalFormat
from phcsyncd.formats.input_file import Dialect
from phcsyncd.formats.registry import recognise

BAR_WIDTH = 40


@click.command("latency")
@click.argument("path", metavar="FILE")
@click.option("--start", metavar="COLUMN", required=True)
@click.option("--end", metavar="COLUMN", required=True)
@click.option("--clock", metavar="NAME", help="Both columns' clock, or `realtime` for nanoseconds.")
@click.option("--start-clock", metavar="NAME", help="The start's, if it differs.")
@click.option("--end-clock", metavar="NAME", help="The end's, if it differs.")
@delimiter_option
@header_line_option
@shared.history_option
@shared.near_option
@shared.within_option
@shared.json_option
@shared.runtime_dir_option
def command(
    path: str,
    start: str,
    end: str,
    clock: str | None,
    start_clock: str | None,
    end_clock: str | None,
    delimiter: str | None,
    header_line: int | None,
    history_path: str | None,
    near_ns: int | None,
    within_ns: int | None,
    as_json: bool,
    runtime_dir: str,
) -> None:
    """Show the time between two columns of stamps.

    A column with no clock must have been through `convert` already.
    """
    shared.check_within(near_ns, within_ns)
    how = Conversion(near_ns, within_ns=within_ns, written_ns=partial(written_ns, path))
    ends, tally = [End(start, start_clock or clock), End(end, end_clock or clock)], Tally()
    with open_input(path, Dialect(delimiter, header_line)) as file:
        codec = recognise(file)
        if not isinstance(codec, IntervalFormat):
            open_store = store_opener(history_path, runtime_dir, show.warn)
            found = measure(file, codec, ends, open_store, how, tally)
        elif any(each.clock for each in ends) or history_path or near_ns is not None:
            raise Error(codec.no_wall_time)
        else:
            found = Delays()
            found.delays_ns.extend(codec.read(file, start, end, tally.reject))
    for line in tally.summary() if tally.untimed else tally.warnings:
        show.warn(line)
    if found.delays_ns:
        (_print_json if as_json else _print)(statistics(found))
    elif not tally.untimed:
        raise Error(f"{path} has no rows of data")
    if tally.untimed:
        sys.exit(shared.NO_TIME_GIVEN)


def _print_json(figures: Statistics) -> None:
    show.print_json(figures._asdict() | {"histogram": [row._asdict() for row in figures.histogram]})


def _print(figures: Statistics) -> None:
    show.print_table(
        ["ROWS", *map(str.upper, figures.delay_ns)],
        [[str(figures.rows), *map(show.duration, figures.delay_ns.values())]],
    )
    if bounds_ns := figures.bound_ns:
        median, most = show.bound(bounds_ns["p50"]), show.bound(bounds_ns["max"])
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
            [show.duration(a), show.duration(b), str(rows), "#" * -(-rows * BAR_WIDTH // tallest)]
            for a, b, rows in figures.histogram
        ],
    )
