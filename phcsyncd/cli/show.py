"""How things are shown: tables and ISO 8601 for people, JSON for programs."""

import json
import sys
from collections.abc import Iterable, Sequence
from functools import partial

import click

from phcsyncd.answers import Time
from phcsyncd.errors import printable
from phcsyncd.reader.lookup import SYSTEM_TIMESCALES
from phcsyncd.reader.protocol import ClockFields, TimeFields, UtcFields
from phcsyncd.status import STATUS_WORDS
from phcsyncd.units import format_bound, format_duration, format_iso
from phcsyncd.utc.reading import NO_SOURCE

_COLOURS = {
    "green": ("tracking", "settled", "live"),
    "yellow": ("starting", "holdover", "stepped"),
    "red": ("lost",),
}
STYLES = {word: colour for colour, words in _COLOURS.items() for word in words}


def iso(time_ns: int, to: str = "realtime") -> str:
    return format_iso(time_ns) + ("Z" if to in SYSTEM_TIMESCALES else f" {to.upper()}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Nothing is ever wrapped or cut, since a cut time would look like a whole one."""
    lines = [list(headings), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = [
            click.style(cell, fg=STYLES.get(cell), bold=number == 0) + " " * (width - len(cell))
            for cell, width in zip(line, widths, strict=True)
        ]
        say("  ".join(cells).rstrip())


def say(text: str, err: bool = False) -> None:
    """Print, whatever the terminal's encoding can't hold."""
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding), err=err)


def state_and_reason(clock: ClockFields) -> str:
    reason = f": {clock['reason']}" if clock["reason"] else ""
    return f"{clock['name']} is {clock['state']}{reason}"


def utc_lines(utc: UtcFields) -> list[str]:
    """The host's standing, and the terms of its bound."""
    if utc["source"] == NO_SOURCE:
        return ["UTC: not watched"]
    line = f"UTC: {utc['state']}, by {utc['source']}"
    if utc["reference"]:
        rank = "class" if utc["source"] == "ptp4l" else "stratum"
        line += f", following {printable(utc['reference'])}"
        line += f" ({rank} {utc['stratum']})" if utc["stratum"] else ""
    if not utc["terms"]:
        return [line, "  no bound"]
    terms = [
        f"{name.removesuffix('_ns')} {format_duration(term_ns, round_up=True)}"
        for name, term_ns in utc["terms"].items()
        if term_ns
    ]
    return [line, f"  {format_bound(utc['bound_ns'])} = {' + '.join(terms) or 0}"]


def warn(text: str) -> None:
    say(f"phcsyncd: {printable(text)}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def time_json(time: Time) -> TimeFields:
    status = STATUS_WORDS[time.status]
    if not time.status.has_time:
        return TimeFields(time_ns=None, bound_ns=None, epoch=None, status=status)
    return TimeFields(
        time_ns=str(time.time_ns), bound_ns=time.bound_ns, epoch=time.epoch, status=status
    )


def moment(time_ns: int, to: str = "realtime", is_date: bool = True) -> str:
    """An alignment's times may be only a counter's nanoseconds."""
    return iso(time_ns, to) if is_date else f"{time_ns} ns"


def print_times(
    stamps: Sequence[int], times: Sequence[Time], to: str = "realtime", are_dates: bool = True
) -> None:
    when = partial(moment, to=to, is_date=are_dates)
    rows = [
        [
            str(stamp),
            when(t.time_ns),
            format_bound(t.bound_ns),
            STATUS_WORDS[t.status],
            str(t.epoch),
        ]
        if t.status.has_time
        else [str(stamp), "-", "-", STATUS_WORDS[t.status], "-"]
        for stamp, t in zip(stamps, times, strict=True)
    ]
    print_table(["STAMP", "TIME", "BOUND", "STATUS", "EPOCH"], rows)
