import contextlib
import sys
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import click

from phcsyncd.cli import options as shared
from phcsyncd.cli import progress, show
from phcsyncd.cli.history_options import check_window
from phcsyncd.convert import inputs
from phcsyncd.convert.clocks import (
    REALTIME,
    UTC,
    Axes,
    OpenStore,
    choose_opener,
    clock_files,
    open_aligned_stores,
)
from phcsyncd.convert.converter import Findings, InputSettings
from phcsyncd.convert.outputs import open_output
from phcsyncd.convert.resolution import StampFormat
from phcsyncd.convert.tables import InputTable, TableOptions
from phcsyncd.convert.window import WindowOptions
from phcsyncd.errors import Error, printable
from phcsyncd.formats.codec import CaptureFormat, IntervalFormat
from phcsyncd.formats.input_file import Dialect
from phcsyncd.reader.alignment import AlignedStores
from phcsyncd.reports import latency_plot
from phcsyncd.reports.delays import Delays, End, Meter, of_intervals
from phcsyncd.reports.figures import check_plot_path, kind_of
from phcsyncd.reports.latency import (
    BLANK_LABEL,
    MAX_WORST,
    PERCENTILES,
    Groups,
    Slow,
    Statistics,
    Worst,
    statistics,
)
from phcsyncd.units import format_bound, format_duration

BAR_WIDTH = 40


class _Given(NamedTuple):
    paths: Sequence[str]
    start: str
    end: str
    clock: str | None
    start_clock: str | None
    end_clock: str | None
    clock_column: str | None
    start_clock_column: str | None
    end_clock_column: str | None
    to: str
    unit: str | None
    resolution_ns: int | None
    by: str | None
    worst_count: int | None
    plot_path: str | None
    allow_blank: bool
    delimiter: str | None
    header_line: int | None
    layout: str | None
    history_paths: Sequence[str]
    align_path: str | None
    near_ns: int | None
    within_ns: int | None
    since_ns: int | None
    until_ns: int | None
    as_json: bool
    runtime_dir: str
    alignment: AlignedStores | None = None

    @property
    def ends(self) -> list[End]:
        return [
            self._end(self.start, self.start_clock, self.start_clock_column),
            self._end(self.end, self.end_clock, self.end_clock_column),
        ]

    @property
    def when(self) -> WindowOptions:
        """An alignment's times may be no dates, and then no window applies."""
        asked = WindowOptions(self.near_ns, self.within_ns, self.since_ns, self.until_ns)
        return asked if self.has_dates else WindowOptions()

    @property
    def has_dates(self) -> bool:
        return not self.alignment or self.alignment.has_dates

    def store_opener(self) -> OpenStore:
        return choose_opener(self.alignment, self.history_paths, self.runtime_dir, show.warn)

    def _end(self, column: str, clock: str | None, clock_column: str | None) -> End:
        """What is said of one end comes before what is said of both."""
        if clock and clock_column:
            raise click.UsageError(f"give {column} a clock or a column of clocks, but not both")
        if not (clock or clock_column):
            clock, clock_column = self.clock, None if self.clock else self.clock_column
        return End(column, clock, clock_column)


@click.command("latency")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("--start", metavar="COLUMN", required=True, help="The earlier stamps.")
@click.option("--end", metavar="COLUMN", required=True, help="The later stamps.")
@click.option("--clock", metavar="NAME", help="Both columns' clock, or `realtime` for system time.")
@click.option("--start-clock", metavar="NAME", help="The start's, if it differs.")
@click.option("--end-clock", metavar="NAME", help="The end's, if it differs.")
@shared.clock_column_option
@click.option("--start-clock-column", metavar="COLUMN", help="The start's, if it differs.")
@click.option("--end-clock-column", metavar="COLUMN", help="The end's, if it differs.")
@shared.to_utc_option
@shared.unit_option
@shared.resolution_option
@click.option("--by", metavar="COLUMN", help="Also give the figures for each value of a column.")
@click.option(
    "--worst",
    "worst_count",
    metavar="N",
    type=click.IntRange(1, MAX_WORST),
    help="List the rows with the longest delays.",
)
@click.option("--plot", "plot_path", metavar="FILE", help="Draw the delays, as .png or .svg.")
@shared.allow_blank_option
@shared.delimiter_option
@shared.header_line_option
@shared.layout_option
@shared.histories_option
@shared.align_option
@shared.window_options
@shared.json_option
@shared.runtime_dir_option
@shared.usage_errors()
def command(**arguments: Any) -> None:
    """Show the time between two columns of stamps.

    A column with no clock must have been through `convert` already.
    """
    given = _Given(**arguments)
    paths, history_paths = inputs.split_histories(given.paths, given.history_paths)
    given = given._replace(paths=paths, history_paths=history_paths)
    _check(given)
    given = _with_alignment(given)
    dialect = Dialect(given.delimiter, given.header_line, given.layout)
    files = inputs.InputFiles(
        given.paths, dialect, InputSettings(given.when, given.to), progress=progress.reading
    )
    inputs.read_in_passes(files, partial(_report, given))


def _report(given: _Given, files: inputs.InputPass) -> None:
    tally, groups = Findings(given.allow_blank), Groups()
    worst, peaks = Worst(given.worst_count or 0), latency_plot.Peaks(given.has_dates)
    with contextlib.ExitStack() as stack:
        if given.plot_path:
            read = [*given.paths, *clock_files(given.history_paths, given.align_path, show.warn)]
            out = stack.enter_context(open_output(given.plot_path, read, "--plot"))
        batches = _delays(given, files, tally)
        with inputs.naming_the_file(tally), contextlib.closing(batches):
            for delays in batches:
                groups.add(delays)
                if given.worst_count:
                    worst.add(delays, tally.prefix)
                if given.plot_path:
                    peaks.add(delays)
        for line in tally.summary() if tally.untimed else tally.warnings:
            show.warn(line)
        whole, named = statistics(groups.every), groups.by_name()
        if not whole.rows:
            _give_up(given, tally)
        if given.plot_path:
            latency_plot.plot(peaks, groups.every, named, out, kind_of(given.plot_path))
    if pair := groups.lookalikes():
        show.warn(
            "{!r:.64} and {!r:.64} are two groups; if they are one, spell them alike".format(*pair)
        )
    by_name = {name: statistics([group]) for name, group in named.items()}
    (_print_json if given.as_json else _print)(whole, by_name, worst.rows, given)
    if tally.untimed:
        sys.exit(shared.NO_TIME_GIVEN)


def _check(given: _Given) -> None:
    check_window(given.when)
    if not given.paths:
        raise click.UsageError("give a FILE of stamps, beside the histories")
    if given.clock_column not in {None, "", *(end.clock_column for end in given.ends)}:
        raise click.UsageError("both columns have a clock, so --clock-column is for neither")
    for column, clock, _ in given.ends if given.to == UTC and not given.align_path else ():
        if clock == REALTIME:
            raise click.UsageError(
                f"{column} is {REALTIME}, so nothing says how far it is from UTC; on the host that "
                f"took it, convert stamps with --to utc, and give that column no clock; or give it "
                f"the clock {UTC} if it is exact; or leave out --to if both ends are this host's"
            )
    if given.plot_path is not None:
        check_plot_path(given.plot_path)
    inputs.check_paths(given.paths, show.warn)


def _with_alignment(given: _Given) -> _Given:
    if given.align_path is None:
        return given
    stores = open_aligned_stores(given.align_path, given.to, given.when, show.warn)
    if stores.has_dates:
        return given._replace(alignment=stores)
    for end in (end for end in given.ends if end.clock == REALTIME):
        raise Error(
            f"{end.column} is {REALTIME}, but the alignment knows no system clock; "
            "align with the hosts' --history"
        )
    return given._replace(alignment=stores)


def _give_up(given: _Given, tally: Findings) -> None:
    if tally.untimed:
        sys.exit(shared.NO_TIME_GIVEN)
    raise Error(f"{', '.join(given.paths):.200} has no rows of data with both stamps")


def _delays(
    given: _Given, files: inputs.InputPass, tally: Findings
) -> Generator[Delays, None, None]:
    meter = None
    stated = StampFormat(given.unit, given.resolution_ns)
    meaning = TableOptions(stated, Axes(given.to, given.runtime_dir, given.alignment))
    is_clocked = any(end.is_raw for end in given.ends) or given.history_paths or given.alignment
    for file, codec, its_how in files.open_each(tally):
        if isinstance(codec, CaptureFormat):
            raise Error(f"{file.name} has no columns to choose from; it is {codec.name}")
        if not isinstance(codec, IntervalFormat):
            meter = meter or Meter(given.ends, given.store_opener(), given.by, meaning, tally)
            yield from meter.measure(InputTable(file, codec, its_how))
        elif is_clocked or given.when.is_stated or given.to == UTC:
            raise Error(codec.no_wall_time)
        elif stated != StampFormat():
            raise Error(f"{file.name} is a {codec.name}, so --unit and --resolution are not for it")
        elif given.by:
            raise Error(f"{file.name} is a {codec.name}, which has no column for --by")
        else:
            yield from of_intervals(codec.read(file, given.start, given.end, tally.reject))


def _print_json(
    whole: Statistics, by_name: Mapping[str, Statistics], worst: Sequence[Slow], given: _Given
) -> None:
    def of(figures: Statistics) -> dict[str, Any]:
        return figures._asdict() | {"histogram": [row._asdict() for row in figures.histogram]}

    groups = (
        {"groups": {name: of(figures) for name, figures in by_name.items()}} if given.by else {}
    )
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
    show.print_json(of(whole) | groups | ({"worst": rows} if rows else {}))


def _print(
    whole: Statistics, by_name: Mapping[str, Statistics], worst: Sequence[Slow], given: _Given
) -> None:
    _print_whole(whole)
    heading = [printable(given.by.upper())] if given.by else []
    if by_name:
        show.say("")
        show.print_table(
            [*heading, "ROWS", *map(str.upper, PERCENTILES), "MAX BOUND"],
            [_group_row(name, figures) for name, figures in by_name.items()],
        )
    if worst:
        show.say("")
        rows = (_worst_row(row, given.has_dates) for row in worst)
        show.print_table(["DELAY", "BOUND", "START", *heading, "WHERE"], rows)


def _group_row(name: str, figures: Statistics) -> list[str]:
    delays = [*map(format_duration, figures.delay_ns.values())] or ["-"] * len(PERCENTILES)
    bound = format_bound(figures.bound_ns["max"] if figures.bound_ns else None)
    return [name or BLANK_LABEL, str(figures.rows), *delays, bound]


def _worst_row(row: Slow, has_dates: bool) -> list[str]:
    start = show.format_time_or_count(row.start_ns, is_date=has_dates) if row.start_ns else "-"
    group = [] if row.group is None else [row.group or BLANK_LABEL]
    return [format_duration(row.delay_ns), format_bound(row.bound_ns), start, *group, row.place]


def _print_whole(figures: Statistics) -> None:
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
