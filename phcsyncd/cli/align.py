"""The `align` command: its options, their checks, and the report that it prints.

The work is done by `align/pipeline.py`. That needs NumPy and SciPy, which are optional, so nothing
of `phcsyncd.align` is imported until they have been found. The help must be shown without them.
"""

import contextlib
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from phcsyncd import system
from phcsyncd.cli import options, progress, show
from phcsyncd.convert.inputs import split_histories
from phcsyncd.errors import Error, printable
from phcsyncd.reports.figures import check_plot_path
from phcsyncd.units import NS_PER_S, format_duration, format_elapsed

if TYPE_CHECKING:
    from phcsyncd.align.pipeline import AlignResult
    from phcsyncd.align.report import ClockReport, DirectionReport

#: The first version of SciPy that has `isotonic_regression`. Debian 12 has 1.10.
_LEAST_SCIPY = (1, 12)
#: The printed report lists at most this many directions, and chooses the most queued.
_MAX_DIRECTIONS = 48


class _AlignOptions(NamedTuple):
    """The command's arguments and options, as click passes them."""

    paths: Sequence[str]
    sent: str | None
    stamps_are: str
    history_paths: Sequence[str]
    since_ns: int | None
    until_ns: int | None
    reference: str | None
    output_path: str | None
    delays_path: str | None
    plot_path: str | None
    delimiter: str | None
    header_line: int | None
    layout: str | None
    pattern: str | None
    as_json: bool


@click.command("align")
@click.argument("paths", metavar="MESSAGES...", nargs=-1, required=True)
@click.option(
    "--sent",
    type=click.Choice(["posted", "wire", "acked"], case_sensitive=False),
    help="When the sender's stamp was taken. [required]",
)
@click.option(
    "--stamps",
    "stamps_are",
    type=click.Choice(["ticks", "unsteered", "realtime"], case_sensitive=False),
    default="ticks",
    show_default=True,
    help="Raw counts, a free counter's nanoseconds, or CLOCK_REALTIME's.",
)
@options.histories_option
@options.instant_option("--since", "Use the histories only from this time.")
@options.instant_option("--until", "Use the histories only up to this time.")
@click.option(
    "--reference",
    metavar="NAME",
    help="The host or clock that the others are aligned to. [the first host]",
)
@click.option("--output", "output_path", metavar="FILE", help="Write an alignment, for --align.")
@click.option("--delays", "delays_path", metavar="FILE", help="Write each row with its delay.")
@click.option(
    "--plot", "plot_path", metavar="FILE", help="Draw offsets and queueing, as .png or .svg."
)
@options.delimiter_option
@options.header_line_option
@options.layout_option
@options.pattern_option
@options.json_option
@options.usage_errors()
def command(**arguments: Any) -> None:
    """Align hosts, and find one-way delays, from their messages.

    MESSAGES is a table with the columns from, to, sent and received.
    """
    align_options = _AlignOptions(**arguments)
    paths, history_paths = split_histories(align_options.paths, align_options.history_paths)
    align_options = align_options._replace(paths=paths, history_paths=history_paths)
    _check_inputs(align_options)
    _check_outputs(align_options)
    _check_scipy()
    system.check_free_memory()
    result = _run(align_options)
    if align_options.as_json:
        show.print_json(_as_json(result))
    else:
        with contextlib.redirect_stdout(
            sys.stderr if align_options.delays_path == "-" else sys.stdout
        ):
            _print_report(result)
    for line in result.warnings:
        show.warn(line)
    sys.exit(0 if result.report.is_complete else options.NO_TIME_GIVEN)


def _run(align_options: _AlignOptions) -> "AlignResult":
    """Import the solver, and run it with the checked options."""
    from phcsyncd.align.pipeline import AlignRequest, run_alignment
    from phcsyncd.formats.input_file import Dialect

    request = AlignRequest(
        paths=align_options.paths,
        dialect=Dialect(
            align_options.delimiter,
            align_options.header_line,
            align_options.layout,
            align_options.pattern,
        ),
        sent=align_options.sent or "",
        stamps=align_options.stamps_are,
        history_paths=align_options.history_paths,
        span_ns=options.span_of(align_options.since_ns, align_options.until_ns),
        reference=align_options.reference,
        output_path=align_options.output_path,
        delays_path=align_options.delays_path,
        plot_path=align_options.plot_path,
    )
    return run_alignment(request, show.warn, progress.reading, progress.stage)


def _check_scipy() -> None:
    """Raise `Error` unless NumPy and a recent enough SciPy are installed. Neither is imported."""
    from importlib import metadata  # slow to import, and only this command needs it

    found = metadata.version("scipy") if find_spec("numpy") and find_spec("scipy") else None
    if not found or tuple(map(int, found.split(".")[:2])) < _LEAST_SCIPY:
        raise Error(
            f"align needs NumPy and SciPy 1.12 or later, and found {found or 'none'}; "
            "`pip install --upgrade scipy` in phcsyncd's venv. With the Debian package, "
            "`apt install python3-scipy` on 13, and use the wheel on 12"
        )


def _check_inputs(align_options: _AlignOptions) -> None:
    """Refuse options that do not say enough about the inputs, or that contradict each other."""
    if not align_options.paths:
        raise click.UsageError("give a table of MESSAGES, beside the histories")
    if not align_options.sent:
        raise click.UsageError(
            "say when the senders' stamps were taken: --sent posted (before the send was posted), "
            "wire (as it left the NIC), or acked (as a reliable send completed)"
        )
    if align_options.stamps_are == "ticks" and not align_options.history_paths:
        raise click.UsageError(
            "ticks need each host's --history; if the stamps are nanoseconds, give --stamps "
            "unsteered for free counters, or --stamps realtime for system clocks"
        )
    if align_options.stamps_are == "unsteered" and align_options.history_paths:
        raise click.UsageError(
            "a history can't date unsteered stamps; leave out --history, or if the stamps are "
            "its counter's own values, leave out --stamps"
        )
    if (align_options.since_ns, align_options.until_ns) != (
        None,
        None,
    ) and not align_options.history_paths:
        raise click.UsageError("--since and --until choose from the histories; give --history")
    if align_options.header_line == 0:
        raise click.UsageError(
            "align finds its columns by name; add the header from,to,sent,received"
        )
    options.check_order(align_options.since_ns, align_options.until_ns)


def _check_outputs(align_options: _AlignOptions) -> None:
    """Refuse outputs that can't be written as asked."""
    if align_options.output_path == "-":
        raise click.UsageError("an alignment is binary; give --output FILE")
    if align_options.delays_path == "-" and align_options.as_json:
        raise click.UsageError("--json and --delays - can't share standard output; give a FILE")
    if align_options.plot_path is not None:
        check_plot_path(align_options.plot_path)


def _as_json(result: "AlignResult") -> dict[str, Any]:
    """Return the document that --json prints.

    A clock's `at_ns` is a string, because a parser that uses floats would round it. Offsets and
    lengths are numbers. The key `links` has an entry for each direction, so a link has two.
    """
    alignment, report, warnings = result

    def direction_json(direction: "DirectionReport") -> dict[str, Any]:
        fields = direction._asdict()
        return {"from": fields.pop("sender"), "to": fields.pop("receiver"), **fields}

    return {
        "reference": report.reference,
        "sent": alignment.sent,
        "stamps": alignment.clocks.kind,
        "assumed": alignment.has_steered_counter,
        "clocks": [c._asdict() | {"at_ns": c.at_ns and str(c.at_ns)} for c in report.clocks],
        "links": list(map(direction_json, report.directions)),
        "rows": report.rows,
        "warnings": warnings,
    }


def _print_report(result: "AlignResult") -> None:
    """Print a table of the clocks' offsets, a table of the directions, and the rows' counts."""
    from phcsyncd.align.aligner import SendPoint
    from phcsyncd.align.clocks import StampKind
    from phcsyncd.align.report import QUEUEING, direction_name

    alignment, report, _ = result
    is_free = alignment.clocks.kind is StampKind.UNSTEERED
    clock_kind = "counter" if is_free else "system clock"
    reference = printable(
        report.reference if is_free else alignment.clocks.host_of(report.reference)
    )
    show.say(f"Each {clock_kind} less {reference}'s, in the middle of its aligned time:")
    show.print_table(
        ["CLOCK", "OFFSET", "LEAST", "MOST", "ALIGNED FOR"], map(_clock_row, report.clocks)
    )
    worst = report.most_queued()
    is_truncated = len(report.directions) > _MAX_DIRECTIONS
    show.say("")
    show.say(
        "The acknowledgements, and their time in queues:"
        if alignment.sent is SendPoint.ACKED
        else "The messages, and their time in queues:"
    )
    show.print_table(
        ["FROM", "TO", "MESSAGES", "DROPPED", "LEAST ROUND TRIP", *map(str.upper, QUEUEING)],
        map(_direction_row, worst[:_MAX_DIRECTIONS] if is_truncated else report.directions),
    )
    if is_truncated:
        show.say(f"These are the most queued of {len(report.directions)}; --json has them all.")
    show.say("")
    if worst and (queueing_ns := worst[0].queueing_ns):
        p99 = format_duration(queueing_ns["p99"])
        show.say(f"Most queued: {direction_name(worst[0])}, by {p99} at p99.")
    counts = ", ".join(f"{count} {word}" for word, count in report.rows.items())
    total = sum(report.rows.values())
    show.say(f"{total} message{'s' * (total != 1)}: {counts}.")


def _clock_row(clock: "ClockReport") -> list[str]:
    """Return a clock's cells, with its offset and both ends of the interval in one unit."""
    if clock.offset_ns is None or clock.least_ns is None or clock.most_ns is None:
        return [clock.clock, "-", "-", "-", "unaligned"]
    offsets_ns = clock.offset_ns, clock.least_ns, clock.most_ns
    is_large = max(map(abs, offsets_ns)) >= NS_PER_S
    return [
        clock.clock,
        *(_format_offset(ns, is_large) for ns in offsets_ns),
        format_elapsed(clock.aligned_ns),
    ]


def _format_offset(ns: int, in_seconds: bool) -> str:
    """Write an offset to the nanosecond, because it may be days while its interval is a few µs."""
    digits, unit = (9, "s") if in_seconds else (3, "µs")
    whole, part = divmod(abs(ns), 10**digits)
    return f"{'-' if ns < 0 else '+'}{whole}.{part:0{digits}} {unit}"


def _direction_row(direction: "DirectionReport") -> list[str]:
    """Return a direction's cells, with a dash for each figure that it lacks."""
    from phcsyncd.align.report import QUEUEING

    trip_ns, queueing_ns = direction.least_round_trip_ns, direction.queueing_ns
    trip = "-" if trip_ns is None else format_duration(trip_ns)
    return [
        direction.sender,
        direction.receiver,
        str(direction.messages),
        str(direction.dropped),
        "contradictory" if direction.reason and trip_ns is None else trip,
        *(map(format_duration, queueing_ns.values()) if queueing_ns else "-" * len(QUEUEING)),
    ]
