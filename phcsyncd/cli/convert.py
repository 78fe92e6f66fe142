import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from phcsyncd.answers import Times
from phcsyncd.cli import options as shared
from phcsyncd.cli import show
from phcsyncd.cli.inputs import clock_opener, open_input, phc_name
from phcsyncd.client.blocking import connect
from phcsyncd.clock.base import TIMESCALES, Clock
from phcsyncd.errors import Error, InvalidStamp, NoSuchClock
from phcsyncd.formats.convert import convert_capture, convert_table
from phcsyncd.formats.converter import Converter, Options, Tally
from phcsyncd.formats.output import open_output
from phcsyncd.formats.packets import CaptureClocks
from phcsyncd.formats.source import FORMATS, Source
from phcsyncd.formats.wr_log import NO_WALL_TIME
from phcsyncd.stamps import byte_order_hint, parse_stamp, swapped, unpack
from phcsyncd.status import ADVICE, STATUS_WORDS, Status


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
@click.option("--packed", is_flag=True, help="Stamps are mlx5's seconds << 32 | nanoseconds.")
@click.option("--settle", is_flag=True, help="Wait up to 2 s for final answers.")
@shared.json_option
@shared.history_option
@click.option("--input", "input_path", metavar="FILE|-", help="A table, raw stamps or a capture.")
@click.option(
    "--column", "columns", metavar="NAME", multiple=True, help="A column of stamps. [stamp]"
)
@click.option("--output", "output_path", metavar="FILE", help="[standard output]")
@click.option("--format", "kind", type=click.Choice(FORMATS), help="[told from the file]")
@click.option(
    "--stamps",
    "stamps_are",
    type=click.Choice(["time", "ticks"]),
    help="What a capture's stamps are. [time for a PHC, else ticks]",
)
@click.option("--all-hardware", is_flag=True, help="A capture mixes in no software stamps.")
@shared.runtime_dir_option
def command(
    texts: tuple[str, ...],
    names: tuple[str, ...],
    near_ns: int | None,
    to: str,
    packed: bool,
    **given: Any,
) -> None:
    """Convert stamps, or with --input a whole file.

    A stamp is decimal or 0x.
    """
    if bool(texts) == (given["input_path"] is not None):
        raise click.UsageError("give stamps or --input FILE, but not both")
    unfit = (
        ("columns", "output_path", "kind", "stamps_are", "all_hardware")
        if texts
        else ("as_json", "settle")
    )
    for option in click.get_current_context().command.params:
        if option.name in unfit and given[option.name]:
            raise click.UsageError(
                f"{option.opts[0]} is only for {'--input' if texts else 'stamps'}"
            )
    options = Options(near_ns, to, packed)
    if texts:
        has_times = _convert_stamps(texts, _only(names), options, given)
    else:
        has_times = _convert_file(names, options, given)
    if not has_times:
        sys.exit(shared.NO_TIME_GIVEN)


def _only(names: Sequence[str]) -> str:
    if len(names) > 1:
        raise click.UsageError("give --clock once; only a pcapng file may have several")
    return names[0]


def _convert_stamps(
    texts: Sequence[str], name: str, options: Options, given: dict[str, Any]
) -> bool:
    try:
        stamps = [parse_stamp(text) for text in texts]
        values = [unpack(stamp) for stamp in stamps] if options.is_packed else stamps
    except InvalidStamp as error:
        raise click.UsageError(str(error)) from None
    convert = _converter_of_stamps(name, options, given)
    times = convert(values)
    if given["as_json"]:
        rows = [{"stamp": str(s)} | show.time_json(t) for s, t in zip(stamps, times, strict=True)]
        show.print_json({"times": rows})
    else:
        show.print_times(stamps, times, options.to)

    untimed = {t.status: s for s, t in zip(values, times, strict=True) if not t.status.has_time}
    for status, stamp in untimed.items():
        is_swapped = status == Status.OUT_OF_RANGE and convert([swapped(stamp)])[0].status.has_time
        advice = byte_order_hint(stamp) if is_swapped else ADVICE[status]
        show.warn(f"{stamp} is {STATUS_WORDS[status]}: {advice}")
    return not untimed


def _converter_of_stamps(
    name: str, options: Options, given: dict[str, Any]
) -> Callable[[list[int]], Times]:
    near_ns, to, _ = options
    if given["history_path"] is not None:
        clock = _open(clock_opener(given["history_path"], given["runtime_dir"]), name, options)
        return lambda stamps: clock.convert_many(stamps, near_ns=near_ns, to=to)
    client = click.get_current_context().with_resource(connect(runtime_dir=given["runtime_dir"]))
    if options.is_packed:
        kinds = {clock["name"]: bool(clock["is_phc"]) for clock in client.list()}
        if name not in kinds:
            raise NoSuchClock(name, kinds)
        name = phc_name(name, lambda other: kinds.get(other, False))
    return lambda stamps: client.convert(
        name, stamps, near_ns=near_ns, to=to, settle=given["settle"]
    )


def _open(open_clock: Callable[[str], Clock], name: str, options: Options) -> Clock:
    if options.is_packed:
        name = phc_name(name, lambda other: open_clock(other)._is_phc())
    return open_clock(name)


def _convert_file(names: Sequence[str], options: Options, given: dict[str, Any]) -> bool:
    input_path, output_path, tally = given["input_path"], given["output_path"], Tally()
    open_clock = clock_opener(given["history_path"], given["runtime_dir"])
    is_to_terminal = output_path in (None, "-") and sys.stdout.isatty()
    with (
        open_output(output_path, [input_path, given["history_path"]]) as out,
        open_input(input_path, may_show_progress=not is_to_terminal) as source,
    ):
        kind = given["kind"] or source.kind()
        pieces: Iterator[bytes | bytearray]
        if kind == "wr_log":
            raise Error(NO_WALL_TIME)
        if kind != "pcap":
            clock = _open(open_clock, _only(names), options)
            pieces = convert_table(
                source, kind, given["columns"], lambda: Converter(clock, options, tally), tally
            )
        elif is_to_terminal:
            raise click.UsageError("a capture is binary; give --output FILE, or pipe it")
        elif given["columns"] or options.is_packed:
            raise click.UsageError("--column and --packed are not for captures")
        else:
            pieces = _convert_capture(source, names, open_clock, options, given, tally)
        for piece in pieces:
            out.write(piece)
    if kind == "pcap" and tally.untimed:
        show.warn("each packet that got no time is dated 1970-01-01")
    for line in tally.summary():
        show.warn(line)
    return not tally.untimed


def _convert_capture(
    source: Source,
    names: Sequence[str],
    open_clock: Callable[[str], Clock],
    options: Options,
    given: dict[str, Any],
    tally: Tally,
) -> Iterator[bytes | bytearray]:
    clocks = {key: open_clock(name) for key, _, name in (text.rpartition("=") for text in names)}
    if len(clocks) < len(names):
        raise click.UsageError("give each interface one clock: --clock INTERFACE=NAME")
    unused, seen = set(clocks) - {""}, set()

    def converter_for(number: int, name: str) -> Converter | None:
        seen.add(name or str(number))
        key = next((key for key in (str(number), name, "") if key in clocks), None)
        if key is None:
            tally.note(f"interface {name or number} has no --clock, so its times are as they were")
            return None
        unused.discard(key)
        return Converter(clocks[key], options, tally)

    yield from convert_capture(
        source, CaptureClocks(converter_for, given["stamps_are"], given["all_hardware"]), tally
    )
    if unused:
        raise Error(
            f"{source.name} has no interface {min(unused)}; it has {', '.join(sorted(seen))}"
        )
