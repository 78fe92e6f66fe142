import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import click

from phcsyncd.cli import options as shared
from phcsyncd.cli import show
from phcsyncd.cli.held import once_sure, written_ns
from phcsyncd.cli.inputs import delimiter_option, header_line_option, open_input
from phcsyncd.cli.output import open_output
from phcsyncd.cli.stamp_list import Route, StampList, through_socket, through_store
from phcsyncd.client.blocking import connect
from phcsyncd.clock.causes import Question
from phcsyncd.clock.lookup import TIMESCALES
from phcsyncd.convert.captures import CaptureClocks, convert_capture
from phcsyncd.convert.clocks import OpenStore, phc_name, store_for, store_opener
from phcsyncd.convert.converter import Conversion
from phcsyncd.convert.tables import convert_table
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error, InvalidStamp, NoSuchClock
from phcsyncd.formats.codec import CaptureFormat, IntervalFormat, TableFormat
from phcsyncd.formats.input_file import Dialect
from phcsyncd.formats.registry import FORMATS, recognise
from phcsyncd.stamps import parse_stamp, unpack

_FOR_FILES = (
    "columns",
    "output_path",
    "format_name",
    "delimiter",
    "header_line",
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
    packed: bool
    settle: bool
    as_json: bool
    history_path: str | None
    input_path: str | None
    columns: Sequence[str]
    output_path: str | None
    format_name: str | None
    delimiter: str | None
    header_line: int | None
    stamps_are: str | None
    all_hardware: bool
    runtime_dir: str

    @property
    def name(self) -> str:
        if len(self.names) > 1:
            raise click.UsageError("give --clock once; only a pcapng file may have several")
        return self.names[0]

    def store_opener(self) -> OpenStore:
        return store_opener(self.history_path, self.runtime_dir, show.warn)


@click.command("convert")
@click.argument("texts", metavar="[STAMP]...", nargs=-1)
@click.option(
    "--clock",
    "names",
    metavar="NAME",
    multiple=True,
    required=True,
    help="For pcapng also INTERFACE=NAME, once for each.",
)
@click.option("--to", type=click.Choice(TIMESCALES), default="realtime", show_default=True)
@shared.near_option
@shared.within_option
@click.option("--packed", is_flag=True, help="Stamps are mlx5's seconds << 32 | nanoseconds.")
@click.option("--settle", is_flag=True, help="Wait a few seconds for final answers.")
@shared.json_option
@shared.history_option
@click.option("--input", "input_path", metavar="FILE|-", help="A table, raw stamps or a capture.")
@click.option(
    "--column", "columns", metavar="NAME", multiple=True, help="A column of stamps. [stamp]"
)
@click.option("--output", "output_path", metavar="FILE", help="[standard output]")
@click.option(
    "--format", "format_name", type=click.Choice(list(FORMATS)), help="[told from the file]"
)
@delimiter_option
@header_line_option
@click.option(
    "--stamps",
    "stamps_are",
    type=click.Choice(["time", "ticks"]),
    help="What a capture's stamps are. [time for a PHC, else ticks]",
)
@click.option("--all-hardware", is_flag=True, help="A capture mixes in no software stamps.")
@shared.runtime_dir_option
def command(**arguments: Any) -> None:
    """Convert stamps, or with --input a whole file.

    A stamp is decimal or 0x.
    """
    given = _Given(**arguments)
    shared.check_within(given.near_ns, given.within_ns)
    if bool(given.texts) == (given.input_path is not None):
        raise click.UsageError("give stamps or --input FILE, but not both")
    unfit, fit = (_FOR_FILES, "--input") if given.texts else (_FOR_STAMPS, "stamps")
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in unfit and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} is only for {fit}")
    path = given.input_path
    has_times = _convert_stamps(given.name, given) if path is None else _convert_file(path, given)
    if not has_times:
        sys.exit(shared.NO_TIME_GIVEN)


def _convert_stamps(name: str, given: _Given) -> bool:
    try:
        stamps = [parse_stamp(text) for text in given.texts]
        values = [unpack(stamp) for stamp in stamps] if given.packed else stamps
    except InvalidStamp as error:
        raise click.UsageError(str(error)) from None
    question = Question(given.near_ns, given.within_ns, given.to)
    found = StampList(_route_to(name, given), values, question)
    warnings = found.check_wraps(stamps)
    if given.as_json:
        rows = [
            {"stamp": str(stamp), **show.time_json(found.times[row]), **found.cause_json(row)}
            for row, stamp in enumerate(stamps)
        ]
        show.print_json({"times": rows})
    else:
        show.print_times(stamps, found.times, given.to)
    for line in warnings:
        show.warn(line)
    return not found.warn_of_untimed(stamps)


def _route_to(name: str, given: _Given) -> Route:
    if given.history_path is not None:
        return through_store(store_for(given.store_opener(), name, given.packed))
    client = click.get_current_context().with_resource(connect(runtime_dir=given.runtime_dir))
    if given.packed:
        is_phc = {clock["name"]: clock["is_phc"] for clock in client.list()}
        if name not in is_phc:
            raise NoSuchClock(name, is_phc)
        name = phc_name(name, lambda other: is_phc.get(other, False))
    return through_socket(client, name, given.runtime_dir, given.settle)


def _convert_file(path: str, given: _Given) -> bool:
    open_store, tally = given.store_opener(), Tally()
    how = Conversion(
        given.near_ns, given.to, given.packed, given.within_ns, partial(written_ns, path)
    )
    dialect = Dialect(given.delimiter, given.header_line)
    is_to_stdout = given.output_path in (None, "-")
    is_to_terminal = is_to_stdout and sys.stdout.isatty()
    with (
        open_output(given.output_path, [path, given.history_path]) as out,
        open_input(path, dialect, may_show_progress=not is_to_terminal) as file,
    ):
        codec = recognise(file, given.format_name)
        pieces: Iterator[bytes | bytearray]
        match codec:
            case IntervalFormat():
                raise Error(codec.no_wall_time)
            case TableFormat():
                store = store_for(open_store, given.name, given.packed)
                pieces = convert_table(file, codec, given.columns, store, how, tally)
            case CaptureFormat():
                if is_to_terminal:
                    raise click.UsageError("a capture is binary; give --output FILE, or pipe it")
                clocks = _capture_clocks(open_store, given)
                pieces = convert_capture(file, codec, clocks, how, tally)
        # A file appears only when it is whole, but what went down a pipe can't be taken back.
        out.writelines(once_sure(pieces, tally) if is_to_stdout or not out.seekable() else pieces)
    if isinstance(codec, CaptureFormat) and tally.untimed:
        show.warn("each packet that got no time is dated 1970-01-01")
    for line in tally.summary():
        show.warn(line)
    return not tally.untimed


def _capture_clocks(open_store: OpenStore, given: _Given) -> CaptureClocks:
    if given.columns or given.packed:
        raise click.UsageError("--column and --packed are not for captures")
    pairs = (text.rpartition("=") for text in given.names)
    stores = {interface: open_store(name) for interface, _, name in pairs}
    if len(stores) < len(given.names):
        raise click.UsageError("give each interface one clock: --clock INTERFACE=NAME")
    return CaptureClocks(stores, given.stamps_are, given.all_hardware)
