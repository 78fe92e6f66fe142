"""Works out which host each run and each UTC period of a history came from.

Everything in one origin (a state directory, or one source within an export) is one host's. The host
has the name that the user gave with HOST=PATH, or else the newest name that the origin recorded.
`sort_by_host` groups runs by that rule, and `UtcByHost` assigns the UTC periods to the same hosts.

Names are not always enough. A history may name no host, two machines may use one name, and neither
a clock's name nor its identity is unique among hosts. But one host has a single timeline: its
exports agree wherever they overlap, and its epoch numbers rise. `group_by_timeline` and
`split_by_device` use that to tell whether the runs of several origins can be one device's.
"""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from phcsyncd.history.boots import find_concurrent, uptime_of
from phcsyncd.history.day_log import history_dir, utc_dir
from phcsyncd.history.epochs import epochs_of
from phcsyncd.history.names import full_name
from phcsyncd.history.runs import JOINT_NS, RunOrigin, StoredRun, Warn, apply_export_notes
from phcsyncd.history.utc_history import UtcHistory, UtcPart
from phcsyncd.locations import RECORDED_SYSTEM_CLOCKS, SystemClock

_SYSTEM_NAMES = {clock.recorded_name for clock in RECORDED_SYSTEM_CLOCKS}


@dataclass(eq=False)
class Host:
    """The runs that a history attributes to one host."""

    #: The host's current name. The host "" has all runs whose host is unknown, which may be from
    #: several machines.
    name: str
    runs: list[StoredRun] = field(default_factory=list)
    #: The runs of the system's own clocks. They are apart from `runs`, which the reports list.
    system_runs: list[StoredRun] = field(default_factory=list)
    former_names: set[str] = field(default_factory=set)
    #: The path of each of the host's origins, with the name that the host has in that origin.
    known_as: set[tuple[str, str]] = field(default_factory=set)

    @property
    def all_runs(self) -> list[StoredRun]:
        """The runs of every clock, the system's too. Each is evidence that the host ran then."""
        return self.runs + self.system_runs

    @cached_property
    def clocks(self) -> dict[str, list[StoredRun]]:
        """The runs by the clock name that they were recorded under, or "" if that is lost."""
        clocks: dict[str, list[StoredRun]] = {}
        for run in self.runs:
            clocks.setdefault(run.description.clock, []).append(run)
        return clocks

    @cached_property
    def concurrent_boots(self) -> list[list[StoredRun]]:
        """The runs of two boots that show several machines to share this name, or an empty list."""
        return concurrent_runs(self.all_runs) if self.name else []

    def runs_of_system(self, clock: SystemClock) -> list[StoredRun]:
        return [run for run in self.system_runs if run.description.clock == clock.recorded_name]

    def full_name(self, clock: str) -> str:
        return full_name(self.name, clock)


def group_by_timeline(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Group runs by the origins that are certainly one host's, oldest group first.

    Two origins are certainly one host's if they share a segment, or if their segments adjoin.
    """
    group_of = {run.origin: run.origin for run in runs}
    if len(group_of) == 1:
        return [list(runs)]
    for epoch in epochs_of(runs):
        copies = [pair for stretch in epoch.stretches for pair in itertools.pairwise(stretch.runs)]
        adjoining = [
            (a.runs[-1], b.runs[0])
            for a, b in itertools.pairwise(epoch.stretches)
            if a.last.end == b.first.first
        ]
        for a, b in copies + adjoining:
            kept, merged = group_of[a.origin], group_of[b.origin]
            if kept != merged:
                group_of = {o: kept if g == merged else g for o, g in group_of.items()}
    groups: dict[RunOrigin, list[StoredRun]] = collections.defaultdict(list)
    for run in runs:
        groups[group_of[run.origin]].append(run)
    return sorted(groups.values(), key=lambda group: min(run.first.time_ns for run in group))


def split_by_device(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Split the runs of one clock name into the fewest groups that can each be one device's."""
    devices: list[list[StoredRun]] = []
    for timeline in group_by_timeline(runs):
        if earlier := next(
            (device for device in devices if _may_be_one_device(device, timeline)), None
        ):
            earlier += timeline
        else:
            devices.append(timeline)
    return devices


def are_concurrent(ours: Sequence[StoredRun], theirs: Sequence[StoredRun]) -> bool:
    """Return whether any run of one collection overlaps in time with a run of the other."""
    spans = sorted(
        (run.first.time_ns, run.last.end_ns, side)
        for side, runs in enumerate((ours, theirs))
        for run in runs
    )
    until_ns = [-(2**63), -(2**63)]
    for since_ns, end_ns, side in spans:
        if since_ns < until_ns[not side]:
            return True
        until_ns[side] = max(until_ns[side], end_ns)
    return False


def concurrent_runs(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Return the runs of two boots that were different machines', or an empty list."""
    boot_ids = find_concurrent(uptime_of(run, run.origin) for run in runs) or ()
    return [[run for run in runs if run.description.boot_id == boot_id] for boot_id in boot_ids]


def boots_of(runs: Sequence[StoredRun]) -> set[tuple[str, str]]:
    """Return the pairs of a device's identity and a boot ID that occur in the runs."""
    return {(run.description.identity, run.description.boot_id) for run in runs}


def _may_be_one_device(earlier: Sequence[StoredRun], later: Sequence[StoredRun]) -> bool:
    """Return whether two groups of runs, with no segment in common, can be one device's.

    They must not overlap in time. They must also share a boot, or else have the same identity and
    rising epoch numbers wherever one group follows the other.
    """
    if are_concurrent(earlier, later):
        return False
    if boots_of(earlier) & boots_of(later):
        return True
    in_time = sorted([*earlier, *later], key=lambda run: run.first.time_ns)
    origins = {run.origin for run in later}
    return all(
        a.description.identity == b.description.identity and a.last.epoch < b.first.epoch
        for a, b in itertools.pairwise(in_time)
        if (a.origin in origins) != (b.origin in origins)
    )


@dataclass(eq=False)
class _OriginRuns:
    """The runs of one origin, and the name of their host."""

    runs: list[StoredRun]
    name: str
    #: Whether the user gave the name, with HOST=PATH.
    is_given: bool

    @property
    def former_names(self) -> set[str]:
        """Every name that the runs record for their host, unless HOST=PATH overrides them."""
        recorded = ((run.description.host, run.notes.former_host) for run in self.runs)
        return set() if self.is_given else {name for both in recorded for name in both} - {""}


def sort_by_host(runs: Sequence[StoredRun], given_host_of: Callable[[str], str]) -> dict[str, Host]:
    """Return the hosts that the runs belong to, keyed and ordered by name.

    `given_host_of` looks a file's path up in `Catalogue.given_hosts`, and returns the HOST of its
    HOST=PATH, or "". The returned runs are described with their host's current name, and their
    losses are corrected from exports' notes.
    """
    by_origin: dict[tuple[RunOrigin, str], list[StoredRun]] = collections.defaultdict(list)
    anonymous: list[StoredRun] = []
    for run in runs:
        given = given_host_of(run.path)
        is_placed = given or run.description.clock or run.description.host
        (by_origin[run.origin, given] if is_placed else anonymous).append(run)
    origins = [
        _OriginRuns(own, given or _newest_recorded_host(own), bool(given))
        for (_, given), own in by_origin.items()
    ]
    names = _current_names(origins)
    for origin_runs in _place_anonymous_runs(anonymous, names):
        names[origin_runs] = origin_runs.name
    hosts = {name: Host(name) for name in sorted(set(names.values()))}
    for origin_runs, name in names.items():
        host = hosts[name]
        host.runs += (_with_host_name(name, run, origin_runs.is_given) for run in origin_runs.runs)
        host.former_names |= origin_runs.former_names - {name}
        host.known_as.add((origin_runs.runs[0].origin.path, origin_runs.name))
    for host in hosts.values():
        apply_export_notes(host.runs)
        host.system_runs = [run for run in host.runs if run.description.clock in _SYSTEM_NAMES]
        host.runs = [run for run in host.runs if run.description.clock not in _SYSTEM_NAMES]
    return hosts


def _newest_recorded_host(runs: Iterable[StoredRun]) -> str:
    """Return the host name in the newest run that records one, or ""."""
    newest = max(runs, key=lambda run: (bool(run.description.host), run.last.time_ns))
    return newest.description.host


def _current_names(origins: Sequence[_OriginRuns]) -> dict[_OriginRuns, str]:
    """Return the current name of each origin's host.

    An export may date from before its host was renamed, or had any name. It takes the name of a
    newer origin that has the same boot of the same device, and that has the export's name as a
    former one.
    """
    names = {origin_runs: origin_runs.name for origin_runs in origins}
    #: The origins that an older export may belong with, by a device's identity and boot, and by the
    #: name that the older export would have.
    successors: dict[tuple[tuple[str, str], str], list[_OriginRuns]] = collections.defaultdict(list)
    # The newest come first, because each origin that is renamed may link on to an earlier boot.
    for origin_runs in sorted(origins, key=_recency, reverse=True):
        boots = {boot for boot in boots_of(origin_runs.runs) if all(boot)}
        if not origin_runs.is_given:
            others = {
                other: names[other] for b in boots for other in successors[b, origin_runs.name]
            }
            names[origin_runs] = _successor_name(origin_runs, others) or origin_runs.name
        if name := names[origin_runs]:
            for former in {"", *origin_runs.former_names} - {name}:
                for boot in boots:
                    successors[boot, former].append(origin_runs)
    return names


def _recency(origin_runs: _OriginRuns) -> tuple[bool, int]:
    """Return a sort key that puts named origins after unnamed ones, and newer after older."""
    return bool(origin_runs.name), max(run.last.end_ns for run in origin_runs.runs)


def _successor_name(origin_runs: _OriginRuns, others: dict[_OriginRuns, str]) -> str:
    """Return the one host among `others` that an older origin's runs fit, or "".

    Several daemons may run in one boot, so a shared boot does not settle it. A host whose segments
    overlap or adjoin these runs is preferred. Failing that, a host fits if it did not run at the
    same time.
    """
    boots = boots_of(origin_runs.runs)
    theirs: dict[str, list[StoredRun]] = collections.defaultdict(list)
    for other, name in others.items():
        theirs[name] += (run for run in other.runs if boots_of([run]) <= boots)
    fitting = [
        name for name, runs in theirs.items() if _share_timeline(origin_runs.runs, runs)
    ] or [name for name, runs in theirs.items() if not are_concurrent(origin_runs.runs, runs)]
    return fitting[0] if len(fitting) == 1 else ""


def _share_timeline(ours: Sequence[StoredRun], theirs: Sequence[StoredRun]) -> bool:
    """Return whether one origin's runs share or adjoin a segment of the other runs."""
    since_ns = min(run.first.time_ns for run in ours) - JOINT_NS
    until_ns = max(run.last.end_ns for run in ours) + JOINT_NS
    near = [run for run in theirs if run.first.time_ns < until_ns and run.last.end_ns > since_ns]
    origins = ({run.origin for run in timeline} for timeline in group_by_timeline([*ours, *near]))
    return any(ours[0].origin in timeline and len(timeline) > 1 for timeline in origins)


def _place_anonymous_runs(
    anonymous: Iterable[StoredRun], names: dict[_OriginRuns, str]
) -> Iterator[_OriginRuns]:
    """Yield each run that has lost its clock and host, under the name of its export's host.

    If the export holds several hosts or none, the run goes to the unknown host.
    """
    owners = collections.defaultdict(set)
    for origin_runs, name in names.items():
        owners[origin_runs.runs[0].origin._replace(number=0)].add(name)
    for run in anonymous:
        name, *others = owners[run.origin._replace(number=0)] or [""]
        yield _OriginRuns([run], "" if others else name, is_given=False)


def _with_host_name(name: str, run: StoredRun, is_given: bool) -> StoredRun:
    """Return the run described as the named host's, with any earlier name kept in its notes."""
    recorded = run.description.host
    replaced = recorded if recorded != name else ""
    former = "" if is_given else run.notes.former_host or replaced
    if (recorded, run.notes.former_host) == (name, former):
        return run
    description, notes = run.description._replace(host=name), run.notes._replace(former_host=former)
    return run._replace(description=description, notes=notes)


class UtcByHost:
    """The parts of a UTC history, grouped by host.

    A part belongs to the host of the runs in the same state directory or export. If that does not
    decide, the part's newest label does. The boot ID is no guide, as several daemons may share a
    boot.
    """

    def __init__(self, parts: Sequence[UtcPart], hosts: Mapping[str, Host], warn: Warn) -> None:
        self._warn = warn
        self._real_path = functools.cache(os.path.realpath)
        #: The current names of hosts, by the real path of an origin and then by the name that the
        #: host has in that origin.
        self._owners: dict[str, dict[str, set[str]]] = collections.defaultdict(dict)
        for host in hosts.values():
            for path, name in host.known_as:
                self._owners[self._real_path(path)].setdefault(name, set()).add(host.name)
        self._parts: dict[str, list[UtcPart]] = {}
        groups = collections.defaultdict(list)
        for part in parts:
            if not part.is_requested_span:
                groups[part.host, part.group].append(part)
        #: The hosts that have sections in each export, by the group of those sections.
        exported: dict[Hashable, dict[Hashable, str]] = collections.defaultdict(dict)
        for (given, key), group in groups.items():
            name = exported[group[0].export][key] = given or self._host_of(group)
            self._parts.setdefault(name, []).extend(group)
            self._owners[self._real_path(group[0].path)].setdefault(name, {name})
        spans = [part for part in parts if part.is_requested_span]
        counts = collections.Counter(part.export for part in spans)
        for part in spans:
            own = exported[part.export]
            # An export has a span for each of its hosts, or one span for all of them.
            is_shared = counts[part.export] == 1 or part.group not in own
            names = set(own.values()) if is_shared else {own[part.group]}
            for name in names or self._hosts_in(part.path):
                self._parts.setdefault(name, []).append(part)

    @property
    def names(self) -> Iterable[str]:
        return self._parts.keys()

    def of(self, names: Iterable[str]) -> UtcHistory:
        """Return the UTC history of the hosts with these names."""
        return UtcHistory([p for name in names for p in self._parts.get(name, ())], self._warn)

    def _host_of(self, group: Sequence[UtcPart]) -> str:
        """Return the current name of the host of a group of parts that were given no HOST=."""
        path = self._real_path(group[0].path)
        state_dir = os.path.dirname(folder := os.path.dirname(group[0].path))
        if (
            folder == utc_dir(state_dir)
            and len(found := self._hosts_in(history_dir(state_dir))) == 1
        ):
            return found.pop()
        name = _newest_label_host(group)
        name = group[0].read_host() if name is None else name
        if name is None:  # no period is readable, so the group is no evidence of another host
            return min(self._hosts_in(path), default="")
        owner, *others = self._owners[path].get(name, [name])
        return name if others else owner

    def _hosts_in(self, path: str) -> set[str]:
        """Return the current names of all hosts that have data in the origin at a path."""
        return set().union(*self._owners[self._real_path(path)].values())


def _newest_label_host(group: Iterable[UtcPart]) -> str | None:
    """Return the host name in the label of a group's newest period, or None if it has none."""
    for part in sorted(group, key=lambda part: part.until_ns, reverse=True):
        if found := part.blocks():
            block = max(found, key=lambda each: each.until_ns).block
            return block.labels[block.label_keys()[-1]].host
    return None
