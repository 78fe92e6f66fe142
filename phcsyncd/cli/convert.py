"""`phcsyncd convert`: gives the times of stamps that are typed, or of those in whole files.

This module declares the options, refuses combinations that make no sense, and prints the answers.
The conversion itself is in `convert/pipeline.py`.
"""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import click

from phcsyncd.cli import options, progress, show
from phcsyncd.convert import pipeline
from phcsyncd.convert.clocks import Axes, OpenStore, choose_opener, clock_files, open_aligned_stores
from phcsyncd.convert.converter import InputSettings
from phcsyncd.convert.inputs import InputFiles, check_paths, split_histories
from phcsyncd.convert.output_names import OutputFormat
from phcsyncd.convert.resolution import ClockFacts, StampFormat
from phcsyncd.convert.stamp_list import ClockAccess
from phcsyncd.convert.tables import TableOptions
from phcsyncd.convert.window import WindowOptions
from phcsyncd.errors import Unavailable
from phcsyncd.formats.input_file import Dialect
from phcsyncd.formats.registry import FORMATS
from phcsyncd.reader.alignment import AlignedStores
from phcsyncd.reader.client import connect
from phcsyncd.reader.lookup import TIMESCALES

#: The options that apply only with --input, and those that apply only to typed stamps.
_FOR_FILES = (
    "columns",
    "clock_column",
    "allow_blank",
    "output_path",
    "output_format",
    "format_name",
    "delimiter",
    "header_line",
    "layout",
    "pattern",
    "stamps_are",
    "all_hardware",
)
_FOR_STAMPS = ("as_json", "settle")


class _ConvertArguments(NamedTuple):
    """The command's arguments, under the names that click gives them."""

    texts: Sequence[str]
    names: Sequence[str]
    to: str
    near_ns: int | None
    within_ns: int | None
    since_ns: int | None
    until_ns: int | None
    packed: bool
    unit: str | None
    resolution_ns: int | None
    settle: bool
    as_json: bool
    history_paths: Sequence[str]
    align_path: str | None
    input_paths: Sequence[str]
    columns: Sequence[str]
    clock_column: str | None
    allow_blank: bool
    output_path: str | None
    output_format: str | None
    format_name: str | None
    delimiter: str | None
    header_line: int | None
    layout: str | None
    pattern: str | None
    stamps_are: str | None
    all_hardware: bool
    runtime_dir: str
    #: The opened file of --align. `with_alignment` sets it.
    alignment: AlignedStores | None = None

    @property
    def name(self) -> str:
        """Return the one --clock that typed stamps may have."""
        if len(self.names) > 1:
            raise click.UsageError("give --clock once; only a file may have several")
        return self.names[0]

    @property
    def is_live(self) -> bool:
        """Return whether the clocks are the running daemon's."""
        return not (self.history_paths or self.alignment)

    @property
    def window(self) -> WindowOptions:
        """Return the window options, which are ignored if an alignment's times are not dates."""
        stated = WindowOptions(self.near_ns, self.within_ns, self.since_ns, self.until_ns)
        return stated if self.has_dates else WindowOptions()

    @property
    def has_dates(self) -> bool:
        return not self.alignment or self.alignment.has_dates

    @property
    def stamp_format(self) -> StampFormat:
        return StampFormat(self.unit, self.resolution_ns, self.packed)

    def with_alignment(self) -> "_ConvertArguments":
        """Return the arguments with the file of --align opened, if that was given."""
        if self.align_path is None:
            return self
        stores = open_aligned_stores(self.align_path, self.to, self.window, show.warn)
        return self._replace(alignment=stores)

    def store_opener(self) -> OpenStore:
        return choose_opener(self.alignment, self.history_paths, self.runtime_dir, show.warn)


@click.command("convert")
@click.argument("texts", metavar="[STAMP]...", nargs=-1)
@click.option(
    "--clock",
    "names",
    metavar="NAME",
    multiple=True,
    help="As `status` names it; or realtime, monotonic or monotonic_raw. For a file also "
    "COLUMN=NAME or INTERFACE=NAME, once for each.",
)
@options.clock_column_option
@click.option(
    "--to",
    type=click.Choice(TIMESCALES, case_sensitive=False),
    default="realtime",
    show_default=True,
    help="utc is realtime, with bounds to UTC.",
)
@options.window_options
@click.option("--packed", is_flag=True, help="Stamps are mlx5's seconds << 32 | nanoseconds.")
@options.unit_option
@options.resolution_option
@click.option("--settle", is_flag=True, help="Wait a few seconds for final answers.")
@options.json_option
@options.histories_option
@options.align_option
@click.option(
    "--input", "input_paths", metavar="FILE|-", multiple=True, help="Tables, records or captures."
)
@click.option(
    "--column", "columns", metavar="NAME", multiple=True, help="A column of stamps. [stamp]"
)
@options.allow_blank_option
@click.option(
    "--output",
    "output_path",
    metavar="FILE|DIR",
    help="Its extension chooses the format and the compression. [standard output]",
)
@click.option(
    "--output-format",
    metavar="NAME",
    help="For a folder or a pipe: csv, tsv, jsonl, parquet, arrow, arrows, pcap or pcapng, with "
    "any compression, as in csv.gz.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(list(FORMATS)),
    help="The input's format. [told from the file]",
)
@options.delimiter_option
@options.header_line_option
@options.layout_option
@options.pattern_option
@click.option(
    "--stamps",
    "stamps_are",
    type=click.Choice(["time", "ticks"]),
    help="What a capture's stamps are. [time for a PHC, else ticks]",
)
@click.option("--all-hardware", is_flag=True, help="The NIC stamped every packet of a capture.")
@options.runtime_dir_option
@options.usage_errors()
def command(**arguments: Any) -> None:
    """Convert stamps, or with --input whole files.

    A stamp is decimal or 0x, or if it is a time also seconds, a dot and up to nine digits.
    """
    given = _ConvertArguments(**arguments)
    options.check_window(given.window)
    if not (given.names or given.clock_column):
        raise click.UsageError("give --clock NAME, or for a table --clock-column COLUMN")
    texts, history_paths = split_histories(given.texts, given.history_paths)
    given = given._replace(texts=texts, history_paths=history_paths)
    # After the shell expands `--input *.csv`, all the files but the first look like stamps.
    if given.input_paths and all(map(os.path.exists, given.texts)):
        given = given._replace(input_paths=[*given.input_paths, *given.texts], texts=())
    if given.input_paths and given.texts:
        missing = next(text for text in given.texts if not os.path.exists(text))
        raise click.UsageError(
            f"give stamps or --input FILE, but not both; there is no file named {missing!r:.200}"
        )
    if not given.input_paths and not given.texts:
        raise click.UsageError("give stamps or --input FILE, but not both")
    misplaced, purpose = (_FOR_FILES, "--input") if given.texts else (_FOR_STAMPS, "stamps")
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in misplaced and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} is only for {purpose}")
    given = given.with_alignment()
    if given.to == "realtime" and given.is_live:
        show.warn_if_unsynchronised(given.runtime_dir)
    if given.input_paths:
        sys.exit(_convert_files(given))
    if not _convert_stamps(given.name, given):
        sys.exit(options.NO_TIME_GIVEN)


def _convert_stamps(name: str, given: _ConvertArguments) -> bool:
    """Convert and print the stamps on the command line. Return whether each got a time."""
    open_clock = partial(_open_clock, name, given)
    stamps, answers, warning = pipeline.convert_typed_stamps(
        given.texts, open_clock, given.stamp_format, given.window, given.to
    )
    if warning:
        show.warn(warning)
    if given.as_json:
        rows = [
            {"stamp": str(stamp), **show.time_json(answers.times[row]), **answers.cause_json(row)}
            for row, stamp in enumerate(stamps)
        ]
        show.print_json({"times": rows})
    else:
        show.print_times(stamps, answers.times, given.to, given.has_dates)
    for line in (lines := answers.untimed_warnings(stamps)):
        show.warn(line)
    return not lines


def _open_clock(name: str, given: _ConvertArguments) -> tuple[ClockAccess, ClockFacts]:
    """Open the clock of typed stamps. A connection to the daemon lasts until the command ends."""
    if not given.is_live:
        return pipeline.open_stored_clock(given.store_opener(), name, given.packed)
    try:
        client = click.get_current_context().with_resource(connect(runtime_dir=given.runtime_dir))
    except Unavailable as error:
        raise Unavailable(f"{error}; old stamps need only --history") from None
    return pipeline.open_live_clock(client, name, given.packed, given.runtime_dir, given.settle)


def _convert_files(given: _ConvertArguments) -> int:
    """Convert the files of --input, and return the exit status."""
    stated = None if given.output_format is None else OutputFormat.parse(given.output_format)
    check_paths(given.input_paths, show.warn)
    inputs = InputFiles(
        given.input_paths,
        Dialect(given.delimiter, given.header_line, given.layout, given.pattern),
        InputSettings(given.window, given.to, given.packed),
        given.format_name,
        progress.reading,
    )
    clocks = pipeline.ClockOptions(
        given.store_opener(),
        given.names,
        given.columns,
        given.clock_column,
        given.packed,
        TableOptions(given.stamp_format, Axes(given.to, given.runtime_dir, given.alignment)),
        given.stamps_are,
        given.all_hardware,
    )
    clock_paths = clock_files(given.history_paths, given.align_path, show.warn)
    job = pipeline.FileJob(inputs, clocks, clock_paths, given.allow_blank, show.warn, stated)
    outcome = pipeline.convert_files(job, given.output_path)
    if outcome.has_failed:
        return options.FAILED
    return options.NO_TIME_GIVEN if outcome.has_untimed else 0
