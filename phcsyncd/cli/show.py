"""Prints results and warnings: tables and ISO 8601 for people, and JSON for programs.

Results go to standard output and warnings to standard error. Table cells and warnings pass through
`printable`, because names and reasons can come from files and devices and must not be able to
control the terminal. Colours are dropped when the output is not a terminal.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import click

from phcsyncd.answers import Time
from phcsyncd.errors import printable
from phcsyncd.reader.lookup import SYSTEM_TIMESCALES
from phcsyncd.status import STATUS_WORDS
from phcsyncd.units import format_bound, format_duration, format_iso

if TYPE_CHECKING:
    from phcsyncd.reader.protocol import TimeFields, UtcFields

_COLOURS = {
    "green": ("tracking", "settled", "live"),
    "yellow": ("starting", "holdover", "stepped"),
    "red": ("lost",),
}
#: The colour of a table cell that holds a clock's state or an answer's status.
_COLOUR_OF_WORD = {word: colour for colour, words in _COLOURS.items() for word in words}

#: A longer cell does not widen its column, or it would add its length to every row of the table.
_MAX_COLUMN_WIDTH = 120

# ANSI escape sequences.
_CURSOR_HOME, _ERASE_LINE, _ERASE_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def say(text: str, err: bool = False) -> None:
    """Print a line, with `?` for each character that the stream's encoding lacks."""
    click.echo(_encodable(text, err), err=err)


def _encodable(text: str, err: bool = False) -> str:
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def warn(text: str) -> None:
    """Print a line on standard error, after the program's name."""
    say(f"phcsyncd: {printable(text)}", err=True)


def warn_once() -> Callable[[str], None]:
    """Return a function like `warn` that prints each distinct text only once."""
    return cache(warn)


def warn_if_unsynchronised(runtime_dir: str) -> None:
    """Warn that the system clock may be far from UTC, if the daemon has recently found so.

    The warning is printed only on a terminal, so that scripts and their logs do not get it.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        return
    from phcsyncd.shm.utc import read_present
    from phcsyncd.utc.period import LONGEST_GAP_NS
    from phcsyncd.utc.reading import NO_SOURCE

    present = read_present(runtime_dir)
    if present is None or abs(time.time_ns() - present.realtime_ns) > LONGEST_GAP_NS:
        return
    source, state = present.sync_status.source, present.sync_status.state
    if source != NO_SOURCE and not state.has_bound:
        warn(
            f"this host is unsynchronised, as {source} gives no bound to UTC; these bounds are "
            "only to the system clock; see `phcsyncd status`"
        )


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_large_json(value: object, expand: Callable[[Any], object]) -> None:
    """Print JSON a piece at a time. `expand` is called for each object that JSON has no form for.

    So a large document need never be in memory whole, either as objects or as text.
    """
    pieces = json.JSONEncoder(indent=2, default=expand).iterencode(value)
    sys.stdout.writelines(iter(lambda: "".join(itertools.islice(pieces, 256)), ""))
    sys.stdout.write("\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. Cells are never wrapped or cut, because a cut time would look complete."""
    for line in table_lines(headings, rows):
        say(line)


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Return a table's lines, with aligned columns, bold headings and coloured states."""
    table = [list(headings), *([printable(cell) for cell in row] for row in rows)]
    widths = [
        max((len(cell) for cell in column if len(cell) <= _MAX_COLUMN_WIDTH), default=0)
        for column in zip(*table, strict=True)
    ]
    return (
        "  ".join(
            click.style(cell, fg=_COLOUR_OF_WORD.get(cell), bold=number == 0)
            + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for number, row in enumerate(table)
    )


def start_redrawing() -> None:
    """Scroll the terminal's contents into its scrollback, where `redraw` can't overwrite them."""
    if size := _screen_size():
        click.echo("\n" * size.lines, nl=False)


def _screen_size() -> os.terminal_size | None:
    """Return the size of standard output's terminal, or None if it can't be redrawn."""
    if not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return None
    columns, lines = os.get_terminal_size(sys.stdout.fileno())
    return os.terminal_size((columns or 80, lines or 24))  # a serial console may report zeros


def redraw(table: Iterable[str], notes: Sequence[str]) -> None:
    """Replace the terminal's contents with a table and its notes, fitted to the terminal's size.

    Table lines that are too wide end in `...`, and notes are wrapped. Each frame is drawn from the
    top left corner, so a resize leaves nothing stale, and no terminal mode is changed, so there is
    nothing to restore at exit. A pipe, a file or a dumb terminal gets whole frames in sequence.
    """
    if (size := _screen_size()) is None:
        say(click.unstyle("\n".join([*table, *notes])))
        return
    import textwrap

    # The last row is left for the cursor, so that the final newline does not scroll the screen.
    width, height = size.columns, max(size.lines - 1, 1)
    lines = [*table, *(line for note in notes for line in textwrap.wrap(note, width))]
    if len(lines) > height:
        lines[height - 1 :] = [f"... and {len(lines) - height + 1} more lines"]
    frame = "".join(f"{_ERASE_LINE}{_truncate(line, width)}\n" for line in lines)
    click.echo(_CURSOR_HOME + _encodable(frame) + _ERASE_BELOW, nl=False)


def _truncate(line: str, width: int) -> str:
    """Shorten a line to `width` characters if it is longer, in which case it loses its colours."""
    plain = click.unstyle(line)
    return line if len(plain) <= width else (plain[: max(width - 3, 0)] + "...")[:width]


def iso(time_ns: int, to: str = "realtime") -> str:
    """Return a time in ISO 8601, followed by `Z`, or by the timescale's name if it is not UTC."""
    return format_iso(time_ns) + ("Z" if to in SYSTEM_TIMESCALES else f" {to.upper()}")


def format_time_or_count(time_ns: int, to: str = "realtime", is_date: bool = True) -> str:
    """Return a time in ISO 8601, or as plain nanoseconds if it is not a date.

    An alignment whose reference is a free-running counter gives times that are not dates.
    """
    return iso(time_ns, to) if is_date else f"{time_ns} ns"


def print_times(
    stamps: Sequence[int], times: Sequence[Time], to: str = "realtime", are_dates: bool = True
) -> None:
    """Print a table of stamps and their answers, with dashes where a stamp got no time."""
    format_time = partial(format_time_or_count, to=to, is_date=are_dates)
    rows = [
        [
            str(stamp),
            format_time(answer.time_ns),
            format_bound(answer.bound_ns),
            STATUS_WORDS[answer.status],
            str(answer.epoch),
        ]
        if answer.status.has_time
        else [str(stamp), "-", "-", STATUS_WORDS[answer.status], "-"]
        for stamp, answer in zip(stamps, times, strict=True)
    ]
    print_table(["STAMP", "TIME", "BOUND", "STATUS", "EPOCH"], rows)


def time_json(answer: Time) -> "TimeFields":
    """Return an answer in the form of the socket's Time type.

    The time is a string, because many JSON parsers would round a 64-bit number.
    """
    status = STATUS_WORDS[answer.status]
    if not answer.status.has_time:
        return {"time_ns": None, "bound_ns": None, "epoch": None, "status": status}
    return {
        "time_ns": str(answer.time_ns),
        "bound_ns": answer.bound_ns,
        "epoch": answer.epoch,
        "status": status,
    }


def utc_lines(utc: "UtcFields") -> list[str]:
    """Return lines that give the host's synchronisation status, and its bound to UTC as a sum."""
    from phcsyncd.utc.reading import NO_SOURCE

    if utc["source"] == NO_SOURCE:
        return ["UTC: not watched"]
    line = f"UTC: {utc['state']}, by {utc['source']}"
    if utc["reference"]:
        rank = "class" if utc["source"] in ("ptp4l", "sfptpd") else "stratum"
        line += f", following {printable(utc['reference'])}"
        line += f" ({rank} {utc['stratum']})" if utc["stratum"] else ""
    if not utc["terms"]:
        return [line, "  no bound"]
    terms = [
        f"{name.removesuffix('_ns')} {format_duration(term_ns, round_up=True)}"
        for name, term_ns in utc["terms"].items()
        if term_ns
    ]
    lines = [line, f"  {format_bound(utc['bound_ns'])} = {' + '.join(terms) or 0}"]
    # A daemon of an earlier release gives no limit.
    if limit_ns := utc.get("limit_ns"):
        verdict = "OVER" if (utc["bound_ns"] or 0) > limit_ns else "within"
        lines.append(f"  {verdict} the limit of {format_duration(limit_ns)}")
    return lines
