import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click

from phcsyncd.cli import history_audit, history_events, show
from phcsyncd.cli.history_options import (
    GRACE_NS,
    is_live,
    no_history,
    span_of,
    warn_once,
    when,
    which,
)
from phcsyncd.cli.options import (
    json_option,
)
from phcsyncd.convert.outputs import open_output
from phcsyncd.errors import Error, printable
from phcsyncd.history.catalogue import History
from phcsyncd.history.export import export
from phcsyncd.history.hosts import Host, split_by_device
from phcsyncd.history.resolver import (
    SelectedHost,
    check_one_host,
    check_one_machine,
    device_named,
    select_hosts,
)
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.reports.figures import KINDS, kind_of
from phcsyncd.reports.summary import EMPTY_SPAN, Summary, summarise
from phcsyncd.units import format_bound

#: Stands for the clock of runs that have lost their description.
_NAMELESS = "(unknown)"


class _Shown(NamedTuple):
    name: str
    runs: list[StoredRun]
    of: SelectedHost
    #: Its file, if the name does not tell it from the others.
    origin: str = ""

    def label(self, has_other_hosts: bool) -> str:
        name = self.of.hosts[-1].full_name(self.name) if has_other_hosts else self.name
        return printable(f"{name} in {self.origin}" if self.origin else name)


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
    history = History(history_paths or [state_dir], damage.setdefault)
    hosts = select_hosts(history, history.utc, names, damage.setdefault)
    utcs = [_utc_held(host.utc) for host in hosts]
    shown = [each for host in hosts for each in _devices(history, host, damage.setdefault)]
    if not (shown or any(host.utc.size_bytes for host in hosts)):
        raise Error(no_history(history.paths))
    found = [summarise(each.name, each.runs, damage.setdefault) for each in shown]
    if as_json:
        show.print_json(
            {
                "clocks": list(map(_info_json, shown, found)),
                "utc": _utc_json(_in_all([utc for utc in utcs if utc])),
                "hosts": list(map(_host_json, hosts, utcs)),
                "damage": list(damage),
            }
        )
    else:
        headings = ["CLOCK", "SOURCE", "SINCE", "UNTIL", "SEGMENTS", "BOUND", "EVENTS", "IDENTITY"]
        if shown:
            labels = (each.label(len(hosts) > 1) for each in shown)
            show.print_table(headings, map(_info_row, labels, found))
        for host, utc in zip(hosts, utcs, strict=True):
            title = [f"{host.title}."] * (bool(host.name) or len(hosts) > 1)
            if sentences := title + ([_utc_line(utc)] if utc else []):
                show.say(" ".join(sentences))
    for text in damage:
        show.warn(text)


def _info_json(shown: _Shown, summary: Summary) -> dict[str, object]:
    """Times are strings, as in all our JSON."""
    return summary._asdict() | {
        "host": shown.of.name or None,
        "since_ns": str(summary.since_ns),
        "until_ns": str(summary.until_ns),
        **({"origin": shown.origin} if shown.origin else {}),
    }


def _host_json(host: SelectedHost, utc: _UtcHeld | None) -> dict[str, object]:
    former_names = sorted(host.hosts[-1].former_names)
    return {"host": host.name or None, "former_names": former_names, "utc": _utc_json(utc)}


def _info_row(label: str, summary: Summary) -> list[str]:
    since, until = (show.iso(ns)[:19] + "Z" for ns in (summary.since_ns, summary.until_ns))
    events = ", ".join(f"{kind} ×{count}" for kind, count in summary.events.items())
    figures = [str(summary.segments), format_bound(summary.median_bound_ns), events or "-"]
    return [label, summary.source, since, until, *figures, summary.identity]


def _utc_held(history: UtcHistory) -> _UtcHeld | None:
    periods = sum(block.length for block in history.blocks())
    span = history.span()
    return span and _UtcHeld(*span, periods, len(history.boots()), history.size_bytes)


def _in_all(held: Sequence[_UtcHeld]) -> _UtcHeld | None:
    if not held:
        return None
    since_ns, until_ns, *counts = zip(*held, strict=True)
    return _UtcHeld(min(since_ns), max(until_ns), *map(sum, counts))


def _utc_json(held: _UtcHeld | None) -> dict[str, object] | None:
    if held is None:
        return None
    return held._asdict() | {"since_ns": str(held.since_ns), "until_ns": str(held.until_ns)}


def _utc_line(held: _UtcHeld) -> str:
    since, until = (show.iso(ns)[:19] + "Z" for ns in (held.since_ns, held.until_ns))
    periods = f"{held.periods} period{'s' * (held.periods != 1)}"
    size_kb = -(-held.size_bytes // 1000)
    return f"The bound to UTC is kept from {since} to {until}: {periods} in {size_kb:,} kB."


@command.command("export")
@click.option("--output", "output_path", metavar="FILE", required=True, help="The file to write.")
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
    hosts, span_ns = select_hosts(history, history.utc, names, warn), span_of(since_ns, until_ns)
    own_runs = [_to_export(history, host, warn) for host in hosts]
    # Several names may yield the same runs, of which one may be cut where two names overlap.
    runs = _longest_copies([run for own in own_runs for run in own])
    if not (runs or any(host.utc.files for host in hosts)):
        raise Error(no_history(history.paths))
    utc = (
        (each.name, _blocks(history.utc.of([each.name]), span_ns, _boots_elsewhere(each, own)))
        for host, own in zip(hosts, own_runs, strict=True)
        for each in host.hosts
    )
    asked_ns = _asked_ns(history, hosts, since_ns, until_ns)
    inputs = {run.path for run in runs} | {file for host in hosts for file in host.utc.files}
    with open_output(output_path, inputs) as out:
        segments, periods = export(runs, out, span_ns, warn, utc, asked_ns)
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
    from phcsyncd.reports.history_plot import plot

    kind = kind_of(output_path)
    if kind not in KINDS:
        raise click.UsageError("--output must end in .png or .svg")
    warn = warn_once()
    history = History(history_paths or [state_dir], warn)
    hosts = select_hosts(history, history.utc, names, warn)
    shown = [each for host in hosts for each in _devices(history, host, warn)]
    if not (shown or any(host.utc.files for host in hosts)):
        raise Error(no_history(history.paths))
    clocks = [(each.label(len(hosts) > 1), each.runs) for each in shown]
    utcs = [(host.name or _NAMELESS, host.utc) for host in hosts]
    with open_output(output_path, history.files()) as out:
        plot(clocks, utcs, out, kind, span_of(since_ns, until_ns), warn)
    show.warn(f"wrote {output_path}")


def _devices(history: History, host: SelectedHost, warn: Warn) -> list[_Shown]:
    """Each device by itself, where several machines' share a name."""
    shown = []
    for name in host.names or host.hosts[-1].clocks:
        runs, clock = host.recorded_as(name), name.rpartition("/")[2] or _NAMELESS
        if len(devices := split_by_device(runs)) > 1:
            shown += [_Shown(clock, own, host, str(own[0].origin)) for own in devices]
        elif host.names:
            shown.append(_Shown(clock, device_named(history, name, warn).runs, host))
        else:
            shown.append(_Shown(clock, runs, host))
    return shown


def _asked_ns(
    history: History, hosts: Sequence[SelectedHost], since_ns: int | None, until_ns: int | None
) -> tuple[int, int] | None:
    """The span that an audit of the export must account for, if it is not just what that holds."""
    utc = history.utc.of(each.name for host in hosts for each in host.hosts)
    has_live = any(is_live(host.paths) for host in hosts)
    if until_ns is not None or (has_live and since_ns is not None):
        until_ns = min(until_ns or LATEST_NS, time.time_ns() - GRACE_NS * has_live)
    earlier_since_ns, earlier_until_ns = utc.requested_span()
    since_ns, until_ns = since_ns or earlier_since_ns, until_ns or earlier_until_ns
    if not (utc.files and (since_ns or until_ns)):
        return None
    return since_ns or EARLIEST_NS, until_ns or LATEST_NS


def _blocks(utc: UtcHistory, span_ns: range, boots_left_out: set[str]) -> Iterator[PeriodBlock]:
    ends_ns = span_ns.start, span_ns.stop - 1
    return utc.blocks(*ends_ns, utc.boots(*ends_ns) - boots_left_out)


def _boots_elsewhere(host: Host, runs: Sequence[StoredRun]) -> set[str]:
    """With no host, those known only from sources that have none of these runs may be another's."""
    origins, every = {run.origin for run in runs}, [] if host.name else host.runs
    ours = {run.description.boot_id for run in every if run.origin in origins}
    return {run.description.boot_id for run in every} - ours


def _to_export(history: History, host: SelectedHost, warn: Warn) -> list[StoredRun]:
    if host.names:
        devices = [device_named(history, name, warn) for name in host.names]
        return [run for device in devices for run in device.runs + device.unattributed]
    whole = host.hosts[-1]
    for clock in filter(None, whole.clocks):
        check_one_host(whole.full_name(clock), whole.clocks[clock], warn)
    check_one_machine(whole)
    return host.runs


def _longest_copies(runs: Sequence[StoredRun]) -> list[StoredRun]:
    longest: dict[tuple[str, int], StoredRun] = {}
    for run in runs:
        place = run.path, run.offset
        longest[place] = max(longest.get(place, run), run, key=lambda each: each.length)
    return list(longest.values())
