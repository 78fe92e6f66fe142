"""Resolves a name, CLOCK or HOST/CLOCK, to a host of a history and to one device's runs.

Names change over the life of a history. A host may be renamed, a device may be given another clock
name, and a name may pass to another device. The rule is that a name means the device that last had
it, under whichever names that device was recorded. Where a name fits several hosts or devices, it
is refused with the choices, because a stamp does not say which of them took it. A device's
identity may stand in place of CLOCK, and always means that device.

`device_named` serves everything that converts stamps. `select_hosts` serves the commands that
report on whole hosts. Both find the host in the same way.
"""

import functools
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from phcsyncd import locations
from phcsyncd.errors import NoSuchClock, Unavailable, format_names, printable
from phcsyncd.history.boots import SeveralHosts, boot_spans_in, check_not_concurrent, uptime_of
from phcsyncd.history.catalogue import History, is_state_dir
from phcsyncd.history.handovers import Handover, find_handovers
from phcsyncd.history.hosts import (
    Host,
    UtcByHost,
    are_concurrent,
    boots_of,
    concurrent_runs,
    group_by_timeline,
    split_by_device,
)
from phcsyncd.history.names import normalized
from phcsyncd.history.records import Description
from phcsyncd.history.runs import StoredRun, Warn, may_be_one_counter
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.locations import SystemClock
from phcsyncd.units import NS_PER_S

#: The most devices that an error message lists.
_MAX_CHOICES = 8


class DeviceHistory(NamedTuple):
    """The runs of one device, as a name resolves to them."""

    #: The device's runs, oldest first.
    runs: list[StoredRun]
    #: Runs with no description, which may be this device's or another's. They give no time, but can
    #: make a stamp ambiguous.
    unattributed: list[StoredRun]
    #: The device's host. The unknown host comes before it if a bare name also matches exports that
    #: name no host.
    hosts: Sequence[Host]
    #: The spans in which the name that was asked for belonged to another device.
    handovers: Sequence[Handover] = ()

    @property
    def identity(self) -> str:
        return _newest(self.runs).description.identity


def device_named(
    history: History, name: str, warn: Warn, beside: DeviceHistory | None = None, identity: str = ""
) -> DeviceHistory:
    """Return the runs of the device that last had the name CLOCK or HOST/CLOCK.

    Runs that the device recorded under other names are included, and those of an earlier device
    with this name are left out. If `beside` is given, only that device's origins and boots are
    searched, which is how a NIC's PHC is found from its counter. If `identity` is given, and that
    device has had the name, it is chosen even if another has had the name since.

    CLOCK may be an identity, which gives that device's runs under all of its names. It may
    also be one of the system's monotonic clocks.
    """
    if found_system := None if beside else system_clock_in(history, name, warn):
        return _system_history(name, *found_system, warn)
    return _counter_history(history, name, warn, beside, identity)


def _counter_history(
    history: History, name: str, warn: Warn, beside: DeviceHistory | None, identity: str
) -> DeviceHistory:
    """Do the work of `device_named` for any clock but the system's own."""
    clock = name.rpartition("/")[2]
    if identified := None if beside else runs_identified(history, name, warn):
        hosts, own = list(identified), [run for runs in identified.values() for run in runs]
        check_one_host(name, own, lambda _: None)
        clock, identity = _newest(own).description.clock, own[0].description.identity
    else:
        hosts = list(beside.hosts) if beside else _hosts_for(history, name, warn)
    named = [run for host in hosts for run in host.clocks.get(clock, ())]
    if beside:
        origins = {run.origin for run in beside.runs}
        boots = {run.description.boot_id for run in beside.runs}
        named = [r for r in named if r.origin in origins or r.description.boot_id in boots]
    if not (named and locations.CLOCK_NAME.fullmatch(clock)):
        raise _no_such_clock(history, name, hosts)
    if len(hosts) > 1 and len(split_by_device(named)) > 1:
        raise _ambiguous_name_error(clock, hosts)
    check_one_host(name, named, warn)
    check_one_machine(hosts[-1])
    named.sort(key=lambda run: run.first.time_ns)
    chosen = [run for run in named if identity and run.description.identity == identity]
    newest = _newest(chosen or named)
    identity = newest.description.identity
    owners = dict.fromkeys(filter(None, [*hosts, history.hosts.get("")]))
    nameless = [run for host in owners for run in host.clocks.get("", ())]
    unattributed = [run for run in nameless if may_be_one_counter(run, newest)]
    if not locations.split_identity(identity):
        # Only hardware has an identity that survives renaming.
        return DeviceHistory(named, unattributed, hosts)
    runs = named
    handovers = []
    if any(run.description.identity not in (identity, "") for run in named):
        if not (identified or beside):
            warn(f"another device was once named {name}; only {identity}'s history is used")
            # A clock that is kept with its device is in no doubt once the name has left it.
            every = [run for host in hosts for run in host.runs]
            found = find_handovers(name, identity, every)
            handovers = [each for each in found if each.since_ns < newest.last.end_ns]
        runs, undescribed = _without_other_devices(named, identity)
        unattributed += undescribed
    for run in _under_other_names(hosts, runs, newest.description):
        # Where the device was recorded under two names at once, the requested name is used.
        ours = [other.first.time_ns for other in runs if _overlap(other, run)]
        if part := run.until(min(ours)) if ours else run:
            runs.append(part)
    runs = sorted(runs, key=lambda run: run.first.time_ns)
    return DeviceHistory(runs, unattributed, hosts, handovers)


def system_clock_in(history: History, name: str, warn: Warn) -> tuple[SystemClock, Host] | None:
    """Return the system clock that CLOCK or HOST/CLOCK means, and its host.

    The result is None for any other name, or if a clock was recorded under exactly this one. Every
    host has these clocks, so a bare name is refused if the history has several.
    """
    host_name, has_host, label = name.rpartition("/")
    if not (clock := locations.system_clock_named(label)):
        return None
    hosts = _hosts_for(history, name, warn)
    if any(label in host.clocks for host in hosts):
        return None
    if not hosts:
        every = {each: Host(each) for each in history.utc.names} | history.hosts
        wanted = [normalized(host_name)] if has_host else sorted(every)
        hosts = [every[each] for each in wanted if each in every]
    if not hosts:
        raise _no_such_clock(history, name, hosts)
    if len(hosts) > 1:
        raise _ambiguous_name_error(label, hosts)
    check_one_machine(hosts[0])
    return clock, hosts[0]


def _system_history(name: str, clock: SystemClock, host: Host, warn: Warn) -> DeviceHistory:
    """Return the runs of a host's monotonic clock, or raise `Unavailable` if it has none."""
    if not clock.is_recorded:
        raise Unavailable(
            f"{clock.name} has no segments, as it converts to itself; give HOST/ for the host's "
            "bound to UTC, or leave out --clock"
        )
    if not (runs := sorted(host.runs_of_system(clock), key=lambda run: run.first.time_ns)):
        raise Unavailable(
            printable(
                f"the history has no record of {name}, which 1.0.0 and 1.1.0 did not keep, and "
                "nor does a daemon with history_days = 0; only realtime stamps convert without one"
            )
        )
    check_one_host(name, runs, warn)
    nameless = [run for run in host.clocks.get("", ()) if may_be_one_counter(run, _newest(runs))]
    return DeviceHistory(runs, nameless, [host])


def runs_identified(history: History, name: str, warn: Warn) -> dict[Host, list[StoredRun]]:
    """Return by host the runs of the device that IDENTITY or HOST/IDENTITY means.

    The result is empty for any other name. As with a clock's name, a bare identity may match the
    unknown host and one named host, and is refused if it matches more.
    """
    if not locations.split_identity(name):
        return {}

    def matching(hosts: Iterable[Host], identity: str) -> dict[Host, list[StoredRun]]:
        found = {h: [r for r in h.runs if r.description.identity == identity] for h in hosts}
        return {host: found[host] for host in sorted(found, key=lambda h: h.name) if found[host]}

    bare = matching(history.hosts.values(), name)
    if len(choices := [host.full_name(name) for host in bare if host.name]) > 1:
        raise Unavailable(
            printable(f"several hosts have a device {name}; say which: {format_names(choices)}")
        )
    host_name, _, identity = name.partition("/")
    if bare or not locations.split_identity(identity):
        return bare
    return matching(_hosts_for(history, f"{host_name}/", warn), identity)


def phc_beside(device: DeviceHistory, name: str) -> tuple[str, str]:
    """Return a name and the identity of the PHC that goes with the cycle counter `name`.

    That is the same device's PHC, under whichever name. If none is recorded, it is NAME.phc, whose
    identity is then returned as "".
    """
    counter = locations.split_identity(device.identity)
    identity = counter._replace(is_phc=True).identity if counter else None
    runs = (run for host in device.hosts for run in host.runs)
    clocks = {run.description.clock for run in runs if run.description.identity == identity}
    host, slash, clock = (name + locations.PHC_SUFFIX).rpartition("/")
    if identity and clocks:
        return host + slash + (clock if clock in clocks else min(clocks)), identity
    return host + slash + clock, ""


def by_latest_name(runs: Iterable[StoredRun]) -> dict[str, list[StoredRun]]:
    """Group one host's runs by clock name, with all of a renamed device's under its latest name.

    A device that was recorded under two names at once keeps both.
    """
    by_identity: dict[str, list[StoredRun]] = {}
    for run in runs:
        by_identity.setdefault(run.description.identity, []).append(run)
    clocks: dict[str, list[StoredRun]] = {}
    for identity, own in by_identity.items():
        if locations.split_identity(identity) and len({r.description.clock for r in own}) > 1:
            for group in (g for one_host in group_by_timeline(own) for g in _in_turn(one_host)):
                clocks.setdefault(_newest(group).description.clock, []).extend(group)
        else:
            for run in own:
                clocks.setdefault(run.description.clock, []).append(run)
    return dict(sorted(clocks.items()))


def _in_turn(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Split one device's runs into as few groups as possible whose timelines follow each other."""
    timelines: dict[str, list[StoredRun]] = {}
    for run in runs:
        timelines.setdefault(run.description.timeline, []).append(run)
    groups: list[list[StoredRun]] = []
    for own in timelines.values():
        if earlier := next((group for group in groups if not are_concurrent(group, own)), None):
            earlier += own
        else:
            groups.append(own)
    return [sorted(group, key=lambda run: run.first.time_ns) for group in groups]


def _newest(runs: Iterable[StoredRun]) -> StoredRun:
    """Return the run that was recorded last, preferring those that have a description."""
    return max(runs, key=lambda run: (not run.description.is_lost, run.last.time_ns))


def _hosts_for(history: History, name: str, warn: Warn) -> list[Host]:
    """Return the host of HOST/CLOCK, or the hosts that have a bare CLOCK.

    HOST may be a former name. A bare CLOCK may match the unknown host and one named host, in that
    order, and is refused if it matches more. The list is empty if nothing matches.
    """
    host_name, has_host, clock = name.rpartition("/")
    if not has_host:
        hosts = [history.hosts[host] for host in history.clock_names.hosts_with(clock)]
        if len(hosts) > 1 and hosts[-2].name:
            raise _ambiguous_name_error(clock, hosts)
        return hosts
    host_name = normalized(host_name)
    renamed = history.hosts_once_named(host_name)
    if host := history.hosts.get(host_name):
        if renamed:
            others = format_names([other.name for other in renamed])
            warn(f"{host_name} was once the name of {others}; only its present host is used")
        return [host]
    if len(renamed) > 1:
        choices = format_names([other.full_name(clock) for other in renamed])
        raise Unavailable(
            printable(f"{len(renamed)} hosts were once named {host_name}; give one of {choices}")
        )
    return renamed


def check_one_host(name: str, runs: Sequence[StoredRun], warn: Warn) -> None:
    """Raise `Unavailable` if the runs of one clock name cannot all be from one host.

    Exports from different boots can only be presumed to be one host's. That gets a warning, unless
    they all have a distinctive host name.
    """
    devices = split_by_device(runs)
    if len(devices) > 1:
        choices = "; ".join(map(_describe_choice, devices[:_MAX_CHOICES]))
        raise Unavailable(
            f"{len(devices)} devices are named {name}, as in several hosts' exports, and a stamp "
            f"does not say whose it is: {choices}{'; and more' * (len(devices) > _MAX_CHOICES)}. "
            "Give the export of the host that took the stamps, by itself; "
            "or give each its own host with HOST=PATH, and name the clock HOST/CLOCK"
        )
    if all(locations.is_host_name_set(run.description.host) for run in runs):
        return
    if any(not boots_of(a) & boots_of(b) for a, b in itertools.pairwise(group_by_timeline(runs))):
        warn(
            f"exports of {name} from different boots are taken for one host's; "
            "if they are not, give one host's by itself"
        )


def check_one_machine(host: Host) -> None:
    """Raise `Unavailable` if two machines that ran at once both have this host's name.

    Even with different clock names, their clocks would wrongly be taken to share one system clock.
    """
    if host.concurrent_boots:
        choices = "; ".join(map(_describe_choice, host.concurrent_boots))
        raise Unavailable(
            f"two machines that ran at once are both named {host.name}: "
            f"{choices}. Give each its own host with HOST=PATH"
        )


def check_one_system_clock(history: History, host: Host, utc: UtcHistory) -> None:
    """Raise `SeveralHosts` if a host's runs and UTC periods are those of several machines.

    A `realtime` stamp shows neither its device nor its boot, so this holds for the unknown host
    too. A single state directory is one machine's, and is not read for this.
    """
    home_of, runs = functools.cache(history.catalogue.home_of), host.all_runs
    homes = set(map(home_of, {run.path for run in runs} | utc.files))
    if len(homes) == 1 and is_state_dir(*homes):
        return
    if both := concurrent_runs(runs):
        raise SeveralHosts.of_boots(*(own[0].description.boot_id for own in both))
    uptimes, files = [uptime_of(run, home_of(run.path)) for run in runs], utc.files_by_boot()
    for span in boot_spans_in(utc):
        uptimes += (span.uptime(home) for home in set(map(home_of, files[span.boot_id])))
    check_not_concurrent(uptimes)


def _no_such_clock(history: History, name: str, hosts: Sequence[Host]) -> NoSuchClock:
    """Return the error for an unknown name, with the clocks of `hosts` or else of all hosts."""
    searched = hosts or list(history.hosts.values())
    is_full = "/" in name or len(history.hosts) > 1
    known = {h.full_name(c) if is_full else c for h in searched for c in h.clocks if c}
    may_be_nameless = "/" in name and not hosts and "" in history.hosts
    return NoSuchClock(name, known, "a history with no host needs HOST=PATH" * may_be_nameless)


def _ambiguous_name_error(clock: str, hosts: Sequence[Host]) -> Unavailable:
    """Return the error for a bare clock name that several hosts have."""
    named = [host.full_name(clock) for host in hosts if host.name]
    text = f"several hosts have a clock named {clock}; say which: {format_names(named)}"
    if not hosts[0].name:
        runs = hosts[0].clocks.get(clock) or hosts[0].all_runs
        path = runs[0].origin.path if runs else "the history"
        text += f"; or give {path}, which names no host, as HOST=PATH"
    return Unavailable(printable(text))


def _describe_choice(runs: Sequence[StoredRun]) -> str:
    """Return a device's identity, origin and dates, by which a user can tell it from others."""
    newest = max(runs, key=lambda run: run.last.time_ns)
    since, until = (
        time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time_ns // NS_PER_S))
        for time_ns in (min(run.first.time_ns for run in runs), newest.last.end_ns)
    )
    return f"{newest.description.identity} in {newest.origin}, from {since} to {until}"


def _without_other_devices(
    named: list[StoredRun], identity: str
) -> tuple[list[StoredRun], list[StoredRun]]:
    """Split one name's runs, in order of time, into the device's own and the unattributable.

    Runs of another identity are dropped. Runs with no description are the device's own if they
    follow its runs and no other device's come next. Otherwise they may be either device's.
    """
    groups = [list(g) for _, g in itertools.groupby(named, lambda run: run.description.identity)]
    runs, unattributed = [], []
    for i, group in enumerate(groups):
        around = [g[0].description.identity for g in groups[max(i - 1, 0) : i + 2]]
        if group[0].description.identity == identity or (i and set(around) == {identity, ""}):
            runs += group
        elif group[0].description.is_lost:
            unattributed += [run._replace(description=Description()) for run in group]
    return runs, unattributed


def _under_other_names(
    hosts: Sequence[Host], ours: Sequence[StoredRun], description: Description
) -> list[StoredRun]:
    """Return the runs that a device recorded under other clock names.

    Another machine may have a device at the same address, so an equal identity is not enough. The
    runs must also be on our timeline, or be from one of our boots without overlapping our runs.
    """
    renamed = [
        run
        for host in hosts
        for run in host.runs
        if run.description.identity == description.identity
        and run.description.clock != description.clock
    ]
    origins, found = {run.origin for run in ours}, []
    for timeline in group_by_timeline([*ours, *renamed]) if renamed else ():
        if any(run.origin in origins for run in timeline) or (
            boots_of(timeline) & boots_of(ours) and not are_concurrent(timeline, ours)
        ):
            found += [run for run in timeline if run.description.clock != description.clock]
    return found


def _overlap(a: StoredRun, b: StoredRun) -> bool:
    """Return whether two runs were recorded at once in one boot, by two clocks of one device."""
    return (
        a.description.clock != b.description.clock
        and a.description.timeline != b.description.timeline
        and a.description.boot_id == b.description.boot_id
        and a.first.time_ns < b.last.end_ns
        and a.last.end_ns > b.first.time_ns + 1
    )


class SelectedHost(NamedTuple):
    """One host that a command reports on, and the clocks that the user selected on it."""

    #: The host, perhaps after the unknown host, as in `DeviceHistory.hosts`.
    hosts: Sequence[Host]
    #: The clock names as they were typed. An empty list selects every clock.
    names: Sequence[str]
    utc: UtcHistory
    #: The state directories and other files that hold the host's data.
    paths: Sequence[str]

    @property
    def name(self) -> str:
        return self.hosts[-1].name

    @property
    def title(self) -> str:
        """A heading for the host, with any former names."""
        former = sorted(self.hosts[-1].former_names)
        once = f" (once {', '.join(former):.200})" * bool(former)
        return printable(f"Host {self.name}{once}") if self.name else "No host named"

    @property
    def runs(self) -> list[StoredRun]:
        return [run for host in self.hosts for run in host.runs]

    @property
    def all_runs(self) -> list[StoredRun]:
        return [run for host in self.hosts for run in host.all_runs]

    def listed_clocks(self) -> dict[str, list[StoredRun]]:
        """Return the runs that a report of the whole host lists, by the name of their clock.

        The system's own clocks are listed only if the host has recorded nothing else.
        """
        if self.runs or self.utc.files:
            return by_latest_name(self.runs)
        own = {c.name: self.hosts[-1].runs_of_system(c) for c in locations.RECORDED_SYSTEM_CLOCKS}
        return {name: runs for name, runs in own.items() if runs}

    def label(self, name: str) -> str:
        """Return a clock's name or identity without its host."""
        identities = {run.description.identity for run in self.runs}
        own = (each for each in (name, name.partition("/")[2]) if each and each in identities)
        return next(own, name.rpartition("/")[2])

    def recorded_as(self, name: str) -> list[StoredRun]:
        """Return the runs that were recorded under a name, whichever device had it."""
        return [run for host in self.hosts for run in host.clocks.get(name.rpartition("/")[2], ())]


def select_hosts(
    history: History, utc: UtcByHost, names: Sequence[str], warn: Warn
) -> list[SelectedHost]:
    """Return the hosts that the names refer to, or every host if there are no names.

    A name is CLOCK, HOST/CLOCK, or HOST/ for all of a host's clocks. A host that has only a UTC
    history is included.
    """
    every = {name: Host(name) for name in utc.names} | history.hosts

    def selected(hosts: Sequence[Host], clock_names: Sequence[str]) -> SelectedHost:
        host_utc = utc.of(host.name for host in hosts)
        files = {run.path for host in hosts for run in host.all_runs} | host_utc.files
        return SelectedHost(
            hosts, clock_names, host_utc, sorted(set(map(history.catalogue.home_of, files)))
        )

    if not names:
        return [selected([every[name]], ()) for name in sorted(every)]
    requested: dict[str, dict[str, list[Host]]] = {}
    for name in names:
        host_name, _, clock = name.rpartition("/")
        if hosts := list(runs_identified(history, name, warn)):
            requested.setdefault(hosts[-1].name, {})[name] = hosts
            continue
        if found_system := system_clock_in(history, name, warn):
            requested.setdefault(found_system[1].name, {})[name] = [found_system[1]]
            continue
        hosts = _hosts_for(history, name, warn)
        if not (hosts or clock) and host_name in every:
            hosts = [every[host_name]]  # this host has only a UTC history
        if not (any(clock in host.clocks for host in hosts) if clock else hosts and host_name):
            raise _no_such_clock(history, name, hosts)
        requested.setdefault(hosts[-1].name, {})[name] = hosts
    return [
        selected(max(own.values(), key=len), _unless_whole_host(own)) for own in requested.values()
    ]


def _unless_whole_host(names: Iterable[str]) -> list[str]:
    """Return the names, or an empty list, which selects every clock, if any of them is HOST/."""
    return [] if any(name.endswith("/") for name in names) else list(names)
