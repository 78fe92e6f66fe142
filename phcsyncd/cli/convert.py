import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import click

from phcsyncd.cli import aligned, inputs, show
from phcsyncd.cli import options as shared
from phcsyncd.cli.convert_files import Clocks, Job
from phcsyncd.cli.history_options import check_window
from phcsyncd.cli.stamp_list import Route, StampList, through_socket, through_store
from phcsyncd.cli.typed_stamps import TypedStamps
from phcsyncd.convert.axes import Axes
from phcsyncd.convert.converter import Conversion, OpenStore, phc_name, store_for
from phcsyncd.convert.meaning import Meaning, facts_of
from phcsyncd.convert.resolution import ClockFacts, Stated
from phcsyncd.convert.window import When
from phcsyncd.errors import InvalidStamp, NoSuchClock, Unavailable
from phcsyncd.formats.input_file import Dialect
from phcsyncd.formats.registry import FORMATS
from phcsyncd.reader.alignment import AlignedStores
from phcsyncd.reader.client import Client, connect
from phcsyncd.reader.lookup import TIMESCALES
from phcsyncd.stamps import Dotted, not_a_count, parse_stamp_or_time, unpack

_FOR_FILES = (
    "columns",
    "clock_column",
    "allow_blank",
    "output_path",
    "format_name",
    "delimiter",
    "header_line",
    "layout",
    "stamps_are",
    "all_hardware",
)
_FOR_STAMPS = ("as_json", "settle")


class _Given(NamedTuple):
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
    format_name: str | None
    delimiter: str | None
    header_line: int | None
    layout: str | None
    stamps_are: str | None
    all_hardware: bool
    runtime_dir: str
    alignment: AlignedStores | None = None

    @property
    def name(self) -> str:
        if len(self.names) > 1:
            raise click.UsageError("give --clock once; only a file may have several")
        return self.names[0]

    @property
    def is_live(self) -> bool:
        return not (self.history_paths or self.alignment)

    @property
    def when(self) -> When:
        """An alignment's times may be no dates, and then no window applies."""
        asked = When(self.near_ns, self.within_ns, self.since_ns, self.until_ns)
        return asked if self.has_dates else When()

    @property
    def has_dates(self) -> bool:
        return not self.alignment or self.alignment.has_dates

    @property
    def stated(self) -> Stated:
        return Stated(self.unit, self.resolution_ns, self.packed)

    def with_alignment(self) -> "_Given":
        if self.align_path is None:
            return self
        return self._replace(alignment=aligned.open_stores(self.align_path, self.to, self.when))

    def store_opener(self) -> OpenStore:
        return aligned.opener(self.alignment, self.history_paths, self.runtime_dir)


@click.command("convert")
@click.argument("texts", metavar="[STAMP]...", nargs=-1)
@click.option(
    "--clock",
    "names",
    metavar="NAME",
    multiple=True,
    help="For a file also COLUMN=NAME or INTERFACE=NAME, once for each.",
)
@inputs.clock_column_option
@click.option(
    "--to",
    type=click.Choice(TIMESCALES),
    default="realtime",
    show_default=True,
    help="utc is realtime, with bounds to UTC.",
)
@shared.window_options
@click.option("--packed", is_flag=True, help="Stamps are mlx5's seconds << 32 | nanoseconds.")
@shared.unit_option
@shared.resolution_option
@click.option("--settle", is_flag=True, help="Wait a few seconds for final answers.")
@shared.json_option
@shared.histories_option
@aligned.align_option
@click.option(
    "--input", "input_paths", metavar="FILE|-", multiple=True, help="Tables, records or captures."
)
@click.option(
    "--column", "columns", metavar="NAME", multiple=True, help="A column of stamps. [stamp]"
)
@inputs.allow_blank_option
@click.option(
    "--output",
    "output_path",
    metavar="FILE|DIR",
    help="Its extension chooses the format and the compression. [standard output]",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(list(FORMATS)),
    help="The input's format. [told from the file]",
)
@inputs.delimiter_option
@inputs.header_line_option
@inputs.layout_option
@click.option(
    "--stamps",
    "stamps_are",
    type=click.Choice(["time", "ticks"]),
    help="What a capture's stamps are. [time for a PHC, else ticks]",
)
@click.option("--all-hardware", is_flag=True, help="The NIC stamped every packet of a capture.")
@shared.runtime_dir_option
def command(**arguments: Any) -> None:
    """Convert stamps, or with --input whole files.

    A stamp is decimal or 0x, or on a PHC also seconds, a dot and up to nine digits.
    """
    given = _Given(**arguments)
    check_window(given.when)
    if not (given.names or given.clock_column):
        raise click.UsageError("give --clock NAME, or for a table --clock-column COLUMN")
    texts, history_paths = inputs.part_histories(given.texts, given.history_paths)
    given = given._replace(texts=texts, history_paths=history_paths)
    if given.input_paths and all(map(os.path.exists, given.texts)):  # as from --input *.csv
        given = given._replace(input_paths=[*given.input_paths, *given.texts], texts=())
    if bool(given.texts) == bool(given.input_paths):
        raise click.UsageError("give stamps or --input FILE, but not both")
    unfit, fit = (_FOR_FILES, "--input") if given.texts else (_FOR_STAMPS, "stamps")
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in unfit and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} is only for {fit}")
    given = given.with_alignment()
    if given.to == "realtime" and given.is_live:
        show.warn_if_unsynchronised(given.runtime_dir)
    if given.input_paths:
        sys.exit(_job(given).run(given.output_path))
    if not _convert_stamps(given.name, given):
        sys.exit(shared.NO_TIME_GIVEN)


def _convert_stamps(name: str, given: _Given) -> bool:
    try:
        stamps = [parse_stamp_or_time(text) for text in given.texts]
        dotted = [stamp for stamp in stamps if isinstance(stamp, Dotted)]
        if dotted and given.packed:
            raise InvalidStamp(not_a_count(dotted[0]))
        unpacked = [unpack(stamp) for stamp in stamps] if given.packed else None
        route, clock = _route_to(name, given)
        if dotted and not clock.counts_time:
            raise InvalidStamp(not_a_count(dotted[0]))
    except InvalidStamp as error:
        raise click.UsageError(str(error)) from None
    typed = TypedStamps(stamps, clock, given.stated)
    found = StampList(route, unpacked or typed.values, given.when, given.to)
    typed.widen(found.times)
    if given.as_json:
        rows = [
            {"stamp": str(stamp), **show.time_json(found.times[row]), **found.cause_json(row)}
            for row, stamp in enumerate(stamps)
        ]
        show.print_json({"times": rows})
    else:
        show.print_times(stamps, found.times, given.to, given.has_dates)
    return not found.warn_of_untimed(stamps)


def _route_to(name: str, given: _Given) -> tuple[Route, ClockFacts]:
    if not given.is_live:
        store = store_for(given.store_opener(), name, given.packed)
        return through_store(store), facts_of(store)
    client = _connect(given)
    is_phc = _are_phcs(client, name)
    if given.packed:
        name = phc_name(name, lambda other: is_phc.get(other, False))

    route = through_socket(client, name, given.runtime_dir, given.settle)
    if route.store:
        return route, facts_of(route.store)
    return route, ClockFacts(is_phc[name], lambda: 0, route.coverage)


def _connect(given: _Given) -> Client:
    try:
        return click.get_current_context().with_resource(connect(runtime_dir=given.runtime_dir))
    except Unavailable as error:
        raise Unavailable(f"{error}; old stamps need only --history") from None


def _are_phcs(client: Client, name: str) -> dict[str, bool]:
    """For each of the daemon's clocks, of which `name` must be one."""
    is_phc = {clock["name"]: clock["is_phc"] for clock in client.list()}
    if name not in is_phc:
        raise NoSuchClock(name, is_phc)
    return is_phc


def _job(given: _Given) -> Job:
    paths = given.input_paths
    inputs.check_paths(paths)
    how = Conversion(given.when, given.to, given.packed)
    dialect = Dialect(given.delimiter, given.header_line, given.layout)
    clocks = Clocks(
        given.store_opener(),
        given.names,
        given.columns,
        given.clock_column,
        given.packed,
        Meaning(given.stated, Axes(given.to, given.runtime_dir, given.alignment)),
        given.stamps_are,
        given.all_hardware,
    )
    files = inputs.Inputs(paths, dialect, how, given.format_name)
    clock_paths = aligned.clock_files(given.history_paths, given.align_path)
    return Job(files, clocks, clock_paths, given.allow_blank)
