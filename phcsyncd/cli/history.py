import os
from collections.abc import Sequence
from typing import Any

import click

from phcsyncd.cli import show
from phcsyncd.cli.options import (
    Callback,
    history_option,
    instant_option,
    json_option,
    state_dir_option,
)
from phcsyncd.errors import Error
from phcsyncd.formats.output import open_output
from phcsyncd.history.export import export
from phcsyncd.history.info import summarise
from phcsyncd.history.reader import runs_of
from phcsyncd.history.runs import Complain, History, Run
from phcsyncd.history.survey import EMPTY_SPAN


@click.group("history")
def command() -> None:
    """Look at, export or plot the history."""


def _which(function: Callback) -> Callback:
    clock = click.option("--clock", "names", metavar="NAME", multiple=True, help="[every clock]")
    return history_option(state_dir_option(clock(function)))


def _when(function: Callback) -> Callback:
    since = instant_option("--since", "ISO 8601 or Unix time. [the beginning]")
    return since(instant_option("--until", "Likewise. [the end]")(function))


@command.command()
@_which
@json_option
def info(as_json: bool, **which: Any) -> None:
    """Show what is held, and check every record."""
    damage: dict[str, None] = {}
    clocks = _select(damage.setdefault, **which)
    found = [summarise(name, runs, damage.setdefault) for name, runs in clocks.items()]
    if as_json:
        show.print_json({"clocks": found, "damage": list(damage)})
    else:
        headings = ["CLOCK", "SOURCE", "SINCE", "UNTIL", "SEGMENTS", "BOUND", "EVENTS", "IDENTITY"]
        show.print_table(headings, map(_info_row, found))
    for text in damage:
        show.warn(text)


def _info_row(clock: dict[str, Any]) -> list[str]:
    since, until = (show.iso(int(clock[key]))[:19] + "Z" for key in ("since_ns", "until_ns"))
    events = ", ".join(f"{kind} ×{count}" for kind, count in clock["events"].items())
    figures = [str(clock["segments"]), show.bound(clock["median_bound_ns"]), events or "-"]
    return [clock["clock"], clock["source"], since, until, *figures, clock["identity"]]


@command.command("export")
@click.option("--output", "output_path", metavar="FILE", required=True)
@_when
@_which
def export_command(
    output_path: str, since_ns: int | None, until_ns: int | None, **which: Any
) -> None:
    """Write one portable file, for --history on any machine."""
    # Two names of one device yield the same runs.
    runs = {
        (run.path, run.start): run for runs in _select(show.warn, **which).values() for run in runs
    }
    with open_output(output_path, {run.path for run in runs.values()}) as out:
        count = export(runs.values(), out, _span_ns(since_ns, until_ns), show.warn)
        if not count:
            raise Error(EMPTY_SPAN)
    show.warn(f"exported {count} segments")


@command.command("plot")
@click.option(
    "--output",
    "output_path",
    metavar="FILE",
    default="phcsyncd-history.png",
    show_default=True,
    help="A .png or .svg file.",
)
@_when
@_which
def plot_command(
    output_path: str, since_ns: int | None, until_ns: int | None, **which: Any
) -> None:
    """Draw drift, bound and events over time."""
    from phcsyncd.formats.plot import plot

    kind = os.path.splitext(output_path)[1].lower()[1:]
    if kind not in ("png", "svg"):
        raise click.UsageError("--output must end in .png or .svg")
    clocks = _select(show.warn, **which)
    with open_output(output_path, [which["history_path"]]) as out:
        plot(clocks, out, kind, _span_ns(since_ns, until_ns), show.warn)
    show.warn(f"wrote {output_path}")


def _span_ns(since_ns: int | None, until_ns: int | None) -> range:
    return range(since_ns or 0, 2**63 if until_ns is None else until_ns + 1)


def _select(
    complain: Complain, history_path: str | None, state_dir: str, names: Sequence[str]
) -> dict[str, list[Run]]:
    history = History(history_path or state_dir, complain)
    if names:
        return {name: runs_of(history, name, complain) for name in names}
    clocks: dict[str, list[Run]] = {}
    for run in history.runs():
        clocks.setdefault(run.context.clock, []).append(run)
    if not clocks:
        raise Error(f"{history.path} holds no history yet; is it the daemon's --state-dir?")
    return clocks
