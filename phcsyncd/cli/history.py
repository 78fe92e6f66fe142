import time
from collections.abc import Sequence
from typing import NamedTuple

import click

from phcsyncd.analysis.figures import KINDS, kind_of
from phcsyncd.analysis.summary import Summary, summarise
from phcsyncd.analysis.survey import EMPTY_SPAN
from phcsyncd.cli import history_audit, history_events, show
from phcsyncd.cli.history_options import (
    GRACE_NS,
    is_state_dir,
    no_history,
    span_of,
    warn_once,
    when,
    which,
)
from phcsyncd.cli.options import (
    json_option,
)
from phcsyncd.cli.output import open_output
from phcsyncd.errors import Error, printable
from phcsyncd.history.export import export
from phcsyncd.history.hosts import devices_of
from phcsyncd.history.identity import check_one_host, device_named
from phcsyncd.history.runs import History
from phcsyncd.history.stored_run import Complain, Run
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_parts import EARLIEST_NS, LATEST_NS

#: Stands for the clock of runs that have lost their description.
_NAMELESS = "(unknown)"


class _Shown(NamedTuple):
    name: str
    runs: list[Run]
    #: Its file, if the name does not tell it from the others.
    origin: str = ""

    @property
    def label(self) -> str:
        return printable(f"{self.name} in {self.origin}" if self.origin else self.name)


class _UtcHeld(NamedTuple):
    since_ns: int
    until_ns: int
    periods: int
    boots: int
    size_bytes: int


@click.group("history")
def command() -> None:
    """Look at, audit, export or plot the history."""


command.add_command(history_events.command)
command.add_command(history_audit.command)


@command.command()
@which
@json_option
def info(as_json: bool, history_paths: Sequence[str], state_dir: str, names: Sequence[str]) -> None:
    """Show what is held, and check every record."""
    damage: dict[str, None] = {}
    paths = history_paths or [state_dir]
    utc_history = UtcHistory(paths, damage.setdefault)
    utc, has_utc = _utc_held(utc_history), utc_history.size_bytes > 0
    shown = _devices(damage.setdefault, paths, names, may_be_none=has_utc)
    found = [summarise(each.name, each.runs, damage.setdefault) for each in shown]
    if as_json:
        clocks = list(map(_info_json, shown, found))
        show.print_json({"clocks": clocks, "utc": utc and _utc_json(utc), "damage": list(damage)})
    else:
        headings = ["CLOCK", "SOURCE", "SINCE", "UNTIL", "SEGMENTS", "BOUND", "EVENTS", "IDENTITY"]
        if shown:
            show.print_table(headings, map(_info_row, shown, found))
        if utc:
            show.say(_utc_line(utc))
    for text in damage:
        show.warn(text)


def _info_json(shown: _Shown, summary: Summary) -> dict[str, object]:
    """Times are strings, as in all our JSON."""
    return summary._asdict() | {
        "since_ns": str(summary.since_ns),
        "until_ns": str(summary.until_ns),
        **({"origin": shown.origin} if shown.origin else {}),
    }


def _info_row(shown: _Shown, summary: Summary) -> list[str]:
    since, until = (show.iso(ns)[:19] + "Z" for ns in (summary.since_ns, summary.until_ns))
    events = ", ".join(f"{kind} ×{count}" for kind, count in summary.events.items())
    figures = [str(summary.segments), show.bound(summary.median_bound_ns), events or "-"]
    return [shown.label, summary.source, since, until, *figures, summary.identity]


def _utc_held(history: UtcHistory) -> _UtcHeld | None:
    periods = sum(block.length for block in history.blocks())
    span = history.span()
    return span and _UtcHeld(*span, periods, len(history.boots()), history.size_bytes)


def _utc_json(held: _UtcHeld) -> dict[str, object]:
    return held._asdict() | {"since_ns": str(held.since_ns), "until_ns": str(held.until_ns)}


def _utc_line(held: _UtcHeld) -> str:
    since, until = (show.iso(ns)[:19] + "Z" for ns in (held.since_ns, held.until_ns))
    periods = f"{held.periods} period{'s' * (held.periods != 1)}"
    size_kb = -(-held.size_bytes // 1000)
    return f"The bound to UTC is kept from {since} to {until}: {periods} in {size_kb:,} kB."


@command.command("export")
@click.option("--output", "output_path", metavar="FILE", required=True)
@when
@which
def export_command(
    output_path: str,
    since_ns: int | None,
    until_ns: int | None,
    history_paths: Sequence[str],
    state_dir: str,
    names: Sequence[str],
) -> None:
    """Write one portable file, for --history on any machine."""
    warn = warn_once()
    history = History(history_paths or [state_dir], warn)
    utc, span_ns = UtcHistory(history.paths, warn), span_of(since_ns, until_ns)
    runs = _to_export(warn, history, names, may_be_none=bool(utc.files))
    ends_ns = span_ns.start, span_ns.stop - 1
    boots = utc.boots(*ends_ns) - _boots_elsewhere(history, runs)
    asked_ns = _asked_ns(utc, since_ns, until_ns)
    with open_output(output_path, {run.path for run in runs} | utc.files) as out:
        segments, periods = export(runs, out, span_ns, warn, utc.blocks(*ends_ns, boots), asked_ns)
        if not (segments or periods):
            raise Error(EMPTY_SPAN)
    show.warn(f"exported {segments} segments" + f" and {periods} UTC periods" * (periods > 0))


@command.command("plot")
@click.option(
    "--output",
    "output_path",
    metavar="FILE",
    default="phcsyncd-history.png",
    show_default=True,
    help="A .png or .svg file.",
)
@when
@which
def plot_command(
    output_path: str,
    since_ns: int | None,
    until_ns: int | None,
    history_paths: Sequence[str],
    state_dir: str,
    names: Sequence[str],
) -> None:
    """Draw drift, bound, the bound to UTC and events over time."""
    from phcsyncd.analysis.plot import plot

    kind = kind_of(output_path)
    if kind not in KINDS:
        raise click.UsageError("--output must end in .png or .svg")
    warn, paths = warn_once(), history_paths or [state_dir]
    utc = UtcHistory(paths, warn)
    shown = _devices(warn, paths, names, may_be_none=bool(utc.files))
    clocks = [(each.label, each.runs) for each in shown]
    with open_output(output_path, history_paths) as out:
        plot(clocks, utc, out, kind, span_of(since_ns, until_ns), warn)
    show.warn(f"wrote {output_path}")


def _named(
    history: History, names: Sequence[str], may_be_none: bool = False
) -> dict[str, list[Run]]:
    """The runs recorded under each name, or under every one."""
    clocks: dict[str, list[Run]] = {
        name: [r for r in history.runs() if r.description.clock == name] for name in names
    }
    for run in () if names else history.runs():
        clocks.setdefault(run.description.clock, []).append(run)
    if not (clocks or may_be_none):
        raise Error(no_history(history.paths))
    return clocks


def _devices(
    complain: Complain, paths: Sequence[str], names: Sequence[str], may_be_none: bool = False
) -> list[_Shown]:
    """Each device by itself, where several hosts' share a name."""
    history, shown = History(paths, complain), []
    for name, runs in _named(history, names, may_be_none).items():
        devices = devices_of(runs)
        if len(devices) > 1:
            shown += [_Shown(name or _NAMELESS, own, str(own[0].origin)) for own in devices]
        elif names:
            shown.append(_Shown(name, device_named(history, name, complain).runs))
        else:
            shown.append(_Shown(name or _NAMELESS, runs))
    return shown


def _asked_ns(
    utc: UtcHistory, since_ns: int | None, until_ns: int | None
) -> tuple[int, int] | None:
    """The span that an audit of the export must account for, if it is not just what that holds."""
    is_live = any(map(is_state_dir, utc.paths))
    if until_ns is not None or (is_live and since_ns is not None):
        until_ns = min(until_ns or LATEST_NS, time.time_ns() - GRACE_NS * is_live)
    earlier_since_ns, earlier_until_ns = utc.asked()
    since_ns, until_ns = since_ns or earlier_since_ns, until_ns or earlier_until_ns
    if not (utc.files and (since_ns or until_ns)):
        return None
    return since_ns or EARLIEST_NS, until_ns or LATEST_NS


def _boots_elsewhere(history: History, runs: Sequence[Run]) -> set[str]:
    """Those known only from sources that have none of these runs, and so may be another host's."""
    origins, every = {run.origin for run in runs}, history.runs()
    ours = {run.description.boot_id for run in every if run.origin in origins}
    return {run.description.boot_id for run in every} - ours


def _to_export(
    complain: Complain, history: History, names: Sequence[str], may_be_none: bool
) -> list[Run]:
    if not names:
        for name, runs in _named(history, names, may_be_none).items():
            if name:
                check_one_host(name, runs, complain)
        return history.runs()
    devices = [device_named(history, name, complain) for name in names]
    runs = [run for device in devices for run in device.runs + device.doubtful]
    # Two names of one device yield the same runs, of which one may be cut where they overlap.
    return list({(r.path, r.offset): r for r in sorted(runs, key=lambda r: r.length)}.values())
