from collections.abc import Sequence
from pathlib import PurePath

import click

from phcsyncd.analysis.summary import Summary, summarise
from phcsyncd.analysis.survey import EMPTY_SPAN
from phcsyncd.cli import show
from phcsyncd.cli.options import (
    Callback,
    history_option,
    instant_option,
    json_option,
    state_dir_option,
)
from phcsyncd.cli.output import open_output
from phcsyncd.errors import Error
from phcsyncd.history.export import export
from phcsyncd.history.identity import runs_of
from phcsyncd.history.runs import Complain, History, Run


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
def info(as_json: bool, history_path: str | None, state_dir: str, names: Sequence[str]) -> None:
    """Show what is held, and check every record."""
    damage: dict[str, None] = {}
    clocks = _select(damage.setdefault, history_path or state_dir, names)
    found = [summarise(name, runs, damage.setdefault) for name, runs in clocks.items()]
    if as_json:
        show.print_json({"clocks": list(map(_info_json, found)), "damage": list(damage)})
    else:
        headings = ["CLOCK", "SOURCE", "SINCE", "UNTIL", "SEGMENTS", "BOUND", "EVENTS", "IDENTITY"]
        show.print_table(headings, map(_info_row, found))
    for text in damage:
        show.warn(text)


def _info_json(summary: Summary) -> dict[str, object]:
    """Times are strings, as in all our JSON."""
    return summary._asdict() | {
        "since_ns": str(summary.since_ns),
        "until_ns": str(summary.until_ns),
    }


def _info_row(summary: Summary) -> list[str]:
    since, until = (show.iso(ns)[:19] + "Z" for ns in (summary.since_ns, summary.until_ns))
    events = ", ".join(f"{kind} ×{count}" for kind, count in summary.events.items())
    figures = [str(summary.segments), show.bound(summary.median_bound_ns), events or "-"]
    return [summary.clock, summary.source, since, until, *figures, summary.identity]


@command.command("export")
@click.option("--output", "output_path", metavar="FILE", required=True)
@_when
@_which
def export_command(
    output_path: str,
    since_ns: int | None,
    until_ns: int | None,
    history_path: str | None,
    state_dir: str,
    names: Sequence[str],
) -> None:
    """Write one portable file, for --history on any machine."""
    clocks = _select(show.warn, history_path or state_dir, names)
    # Two names of one device yield the same runs.
    runs = {(run.path, run.start): run for runs in clocks.values() for run in runs}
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
    output_path: str,
    since_ns: int | None,
    until_ns: int | None,
    history_path: str | None,
    state_dir: str,
    names: Sequence[str],
) -> None:
    """Draw drift, bound and events over time."""
    from phcsyncd.analysis.plot import plot

    kind = PurePath(output_path).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise click.UsageError("--output must end in .png or .svg")
    clocks = _select(show.warn, history_path or state_dir, names)
    with open_output(output_path, [history_path]) as out:
        plot(clocks, out, kind, _span_ns(since_ns, until_ns), show.warn)
    show.warn(f"wrote {output_path}")


def _span_ns(since_ns: int | None, until_ns: int | None) -> range:
    return range(since_ns or 0, 2**63 if until_ns is None else until_ns + 1)


def _select(complain: Complain, path: str, names: Sequence[str]) -> dict[str, list[Run]]:
    history = History(path, complain)
    if names:
        return {name: runs_of(history, name, complain) for name in names}
    clocks: dict[str, list[Run]] = {}
    for run in history.runs():
        clocks.setdefault(run.description.clock, []).append(run)
    if not clocks:
        raise Error(f"{history.path} holds no history yet; is it the daemon's --state-dir?")
    return clocks
