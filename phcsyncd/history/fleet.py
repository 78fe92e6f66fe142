"""Sorts a history's runs by host.

All that one state directory holds is one host's, as is each origin in an export. It goes by the
name that it was given with HOST=PATH, or else by the newest that it has recorded.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from phcsyncd.history.hosts import are_concurrent, boots_of, hosts_of, rival_boots
from phcsyncd.history.stored_run import JOINT_NS, Origin, Run, hold_to_notes


@dataclass(eq=False)
class Host:
    #: "" gathers all whose host is not known, which may be several's.
    name: str
    runs: list[Run] = field(default_factory=list)
    former_names: set[str] = field(default_factory=set)
    #: Each of its origins' paths, with the name that it goes by there.
    known_as: set[tuple[str, str]] = field(default_factory=set)

    @cached_property
    def clocks(self) -> dict[str, list[Run]]:
        """By the name that they were recorded under. "" is for those whose name is lost."""
        clocks: dict[str, list[Run]] = {}
        for run in self.runs:
            clocks.setdefault(run.description.clock, []).append(run)
        return clocks

    @cached_property
    def rivals(self) -> list[list[Run]]:
        """Two boots that show this to be the name of several machines, or none."""
        return rival_boots(self.runs) if self.name else []

    def full_name(self, clock: str) -> str:
        return f"{self.name}/{clock}" if self.name else clock


@dataclass(eq=False)
class _Holding:
    """What one origin holds."""

    runs: list[Run]
    name: str
    is_given: bool

    @property
    def former_names(self) -> set[str]:
        recorded = ((run.description.host, run.notes.former_host) for run in self.runs)
        return set() if self.is_given else {name for both in recorded for name in both} - {""}


def sort_by_host(runs: Sequence[Run], given_for: Callable[[str], str]) -> dict[str, Host]:
    """In the order of their names. `given_for` takes a file's path, and returns its HOST=."""
    by_origin: dict[tuple[Origin, str], list[Run]] = collections.defaultdict(list)
    strays: list[Run] = []
    for run in runs:
        given = given_for(run.path)
        is_placed = given or run.description.clock or run.description.host
        (by_origin[run.origin, given] if is_placed else strays).append(run)
    holdings = [
        _Holding(own, given or _newest_name(own), bool(given))
        for (_, given), own in by_origin.items()
    ]
    names = _present_names(holdings)
    for holding in _placed(strays, names):
        names[holding] = holding.name
    hosts = {name: Host(name) for name in sorted(set(names.values()))}
    for holding, name in names.items():
        host = hosts[name]
        host.runs += (_as_of(name, run, holding.is_given) for run in holding.runs)
        host.former_names |= holding.former_names - {name}
        host.known_as.add((holding.runs[0].origin.path, holding.name))
    for host in hosts.values():
        hold_to_notes(host.runs)
    return hosts


def _newest_name(runs: Iterable[Run]) -> str:
    newest = max(runs, key=lambda run: (bool(run.description.host), run.last.time_ns))
    return newest.description.host


def _present_names(holdings: Sequence[_Holding]) -> dict[_Holding, str]:
    """An export from before a host had its name, or any, joins it if they share a device's boot."""
    names = {holding: holding.name for holding in holdings}
    #: By identity and boot, and then by each name that an older export of theirs may go by.
    heirs: dict[tuple[tuple[str, str], str], list[_Holding]] = collections.defaultdict(list)
    # The newest first, as each that joins may lead on to an earlier boot.
    for holding in sorted(holdings, key=_seniority, reverse=True):
        boots = {boot for boot in boots_of(holding.runs) if all(boot)}
        if not holding.is_given:
            others = {other: names[other] for b in boots for other in heirs[b, holding.name]}
            names[holding] = _heir(holding, others) or holding.name
        if name := names[holding]:
            for former in {"", *holding.former_names} - {name}:
                for boot in boots:
                    heirs[boot, former].append(holding)
    return names


def _seniority(holding: _Holding) -> tuple[bool, int]:
    return bool(holding.name), max(run.last.end_ns for run in holding.runs)


def _heir(holding: _Holding, others: dict[_Holding, str]) -> str:
    """Several daemons may share a boot, so it must be one alone that these runs can go with."""
    boots = boots_of(holding.runs)
    theirs: dict[str, list[Run]] = collections.defaultdict(list)
    for other, name in others.items():
        theirs[name] += (run for run in other.runs if boots_of([run]) <= boots)
    fitting = [name for name, runs in theirs.items() if _are_joined(holding.runs, runs)] or [
        name for name, runs in theirs.items() if not are_concurrent(holding.runs, runs)
    ]
    return fitting[0] if len(fitting) == 1 else ""


def _are_joined(ours: Sequence[Run], theirs: Sequence[Run]) -> bool:
    since_ns = min(run.first.time_ns for run in ours) - JOINT_NS
    until_ns = max(run.last.end_ns for run in ours) + JOINT_NS
    near = [run for run in theirs if run.first.time_ns < until_ns and run.last.end_ns > since_ns]
    origins = ({run.origin for run in host} for host in hosts_of([*ours, *near]))
    return any(ours[0].origin in host and len(host) > 1 for host in origins)


def _placed(strays: Iterable[Run], names: dict[_Holding, str]) -> Iterator[_Holding]:
    """A run that has lost its description is the host's whose export it lies in, if only one's."""
    owners = collections.defaultdict(set)
    for holding, name in names.items():
        owners[holding.runs[0].origin._replace(number=0)].add(name)
    for run in strays:
        name, *others = owners[run.origin._replace(number=0)] or [""]
        yield _Holding([run], "" if others else name, is_given=False)


def _as_of(name: str, run: Run, is_given: bool) -> Run:
    recorded = run.description.host
    former = "" if is_given else run.notes.former_host or recorded * (recorded != name)
    if (recorded, run.notes.former_host) == (name, former):
        return run
    description, notes = run.description._replace(host=name), run.notes._replace(former_host=former)
    return run._replace(description=description, notes=notes)
