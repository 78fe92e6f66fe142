"""Decides which device a name means, and follows it through a history as its name changes."""

import itertools
import time
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from phcsyncd import locations
from phcsyncd.errors import NoSuchClock, Unavailable, listed, printable
from phcsyncd.history.fleet import Host
from phcsyncd.history.hosts import are_concurrent, boots_of, devices_of, hosts_of
from phcsyncd.history.records import Description
from phcsyncd.history.runs import History
from phcsyncd.history.stored_run import Complain, Run, may_be_one_counter

_MOST_CHOICES = 8


class Device(NamedTuple):
    #: Oldest first.
    runs: list[Run]
    #: Runs that may be its own or another's. They give no time, but can make a stamp ambiguous.
    doubtful: list[Run]
    #: One; and before it the nameless, if a bare name takes in exports that have no host.
    hosts: Sequence[Host]


def device_named(
    history: History, name: str, complain: Complain, beside: Device | None = None
) -> Device:
    """The device that last had this CLOCK or HOST/CLOCK, under whichever name each run was written.

    Given another clock, only its host is searched.
    """
    clock = name.rpartition("/")[2]
    hosts = beside.hosts if beside else hosts_for(history, name, complain)
    named = [run for host in hosts for run in host.clocks.get(clock, ())]
    if beside:
        origins = {run.origin for run in beside.runs}
        boots = {run.description.boot_id for run in beside.runs}
        named = [r for r in named if r.origin in origins or r.description.boot_id in boots]
    if not (named and locations.CLOCK_NAME.fullmatch(clock)):
        raise no_such_clock(history, name, hosts)
    if len(hosts) > 1 and len(devices_of(named)) > 1:
        raise _fits_several(clock, hosts)
    check_one_host(name, named, complain)
    check_one_machine(hosts[-1])
    named.sort(key=lambda run: run.first.time_ns)
    newest = max(named, key=lambda run: (not run.description.is_lost, run.last.time_ns))
    identity = newest.description.identity
    owners = dict.fromkeys(filter(None, [*hosts, history.hosts.get("")]))
    nameless = [run for host in owners for run in host.clocks.get("", ())]
    doubtful = [run for run in nameless if may_be_one_counter(run, newest)]
    if not locations.split_identity(identity):
        return Device(named, doubtful, hosts)  # only a device's identity is its own
    runs = named
    if any(run.description.identity not in (identity, "") for run in named):
        complain(f"another device was once named {name}; only {identity}'s history is used")
        runs, unsure = _without_other_devices(named, identity)
        doubtful += unsure
    for run in _under_other_names(hosts, runs, newest.description):
        # Where both names were written at once, keep ours.
        ours = [other.first.time_ns for other in runs if _overlap(other, run)]
        if part := run.until(min(ours)) if ours else run:
            runs.append(part)
    return Device(sorted(runs, key=lambda run: run.first.time_ns), doubtful, hosts)


def hosts_for(history: History, name: str, complain: Complain) -> list[Host]:
    """The host of HOST/CLOCK, or those that have a bare CLOCK, of which one at most has a name."""
    host_name, has_host, clock = name.rpartition("/")
    if not has_host:
        hosts = history.hosts_with(clock)
        if len(hosts) > 1 and hosts[-2].name:
            raise _fits_several(clock, hosts)
        return hosts
    host_name = unicodedata.normalize("NFC", host_name)
    renamed = history.hosts_once_named(host_name)
    if host := history.hosts.get(host_name):
        if renamed:
            others = listed([other.name for other in renamed])
            complain(f"{host_name} was once the name of {others}; only its present host is used")
        return [host]
    if len(renamed) > 1:
        choices = listed([other.full_name(clock) for other in renamed])
        raise Unavailable(
            printable(f"{len(renamed)} hosts were once named {host_name}; give one of {choices}")
        )
    return renamed


def check_one_host(name: str, runs: Sequence[Run], complain: Complain) -> None:
    """Refuse runs of one name that are from several hosts."""
    devices = devices_of(runs)
    if len(devices) > 1:
        choices = "; ".join(map(_choice, devices[:_MOST_CHOICES]))
        raise Unavailable(
            f"{len(devices)} devices are named {name}, as in several hosts' exports, and a stamp "
            f"does not say whose it is: {choices}{'; and more' * (len(devices) > _MOST_CHOICES)}. "
            "Give the export of the host that took the stamps, by itself; "
            "or give each its own host with HOST=PATH, and name the clock HOST/CLOCK"
        )
    if all(locations.is_given_name(run.description.host) for run in runs):
        return
    if any(not boots_of(a) & boots_of(b) for a, b in itertools.pairwise(hosts_of(runs))):
        complain(
            f"exports of {name} from different boots are taken for one host's; "
            "if they are not, give one host's by itself"
        )


def check_one_machine(host: Host) -> None:
    """Its clocks would pass for ones that share a system clock, whatever their names."""
    if host.rivals:
        raise Unavailable(
            f"two machines that ran at once are both named {host.name}: "
            f"{'; '.join(map(_choice, host.rivals))}. Give each its own host with HOST=PATH"
        )


def no_such_clock(history: History, name: str, hosts: Sequence[Host]) -> NoSuchClock:
    searched = hosts or list(history.hosts.values())
    is_full = "/" in name or len(history.hosts) > 1
    known = {h.full_name(c) if is_full else c for h in searched for c in h.clocks if c}
    may_be_nameless = "/" in name and not hosts and "" in history.hosts
    return NoSuchClock(name, known, "a history with no host needs HOST=PATH" * may_be_nameless)


def _fits_several(clock: str, hosts: Sequence[Host]) -> Unavailable:
    named = [host.full_name(clock) for host in hosts if host.name]
    text = f"several hosts have a clock named {clock}; say which: {listed(named)}"
    if not hosts[0].name:
        origin = hosts[0].clocks[clock][0].origin
        text += f"; or give {origin.path}, which names no host, as HOST=PATH"
    return Unavailable(printable(text))


def _choice(runs: Sequence[Run]) -> str:
    newest = max(runs, key=lambda run: run.last.time_ns)
    since, until = (
        time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time_ns // 10**9))
        for time_ns in (min(run.first.time_ns for run in runs), newest.last.end_ns)
    )
    return f"{newest.description.identity} in {newest.origin}, from {since} to {until}"


def _without_other_devices(named: list[Run], identity: str) -> tuple[list[Run], list[Run]]:
    """The device's runs, and those with no description that may be either's."""
    groups = [list(g) for _, g in itertools.groupby(named, lambda run: run.description.identity)]
    runs, doubtful = [], []
    for i, group in enumerate(groups):
        around = [g[0].description.identity for g in groups[max(i - 1, 0) : i + 2]]
        if group[0].description.identity == identity or (i and set(around) == {identity, ""}):
            runs += group
        elif group[0].description.is_lost:
            doubtful += [run._replace(description=Description()) for run in group]
    return runs, doubtful


def _under_other_names(hosts: Sequence[Host], ours: Sequence[Run], about: Description) -> list[Run]:
    """Another host may have a device at the same address, so the host must be ours."""
    renamed = [
        run
        for host in hosts
        for run in host.runs
        if run.description.identity == about.identity and run.description.clock != about.clock
    ]
    origins, found = {run.origin for run in ours}, []
    for host in hosts_of([*ours, *renamed]) if renamed else ():
        if any(run.origin in origins for run in host) or (
            boots_of(host) & boots_of(ours) and not are_concurrent(host, ours)
        ):
            found += [run for run in host if run.description.clock != about.clock]
    return found


def _overlap(a: Run, b: Run) -> bool:
    """Whether they were written at once, under two names."""
    return (
        a.description.clock != b.description.clock
        and a.description.boot_id == b.description.boot_id
        and a.first.time_ns < b.last.end_ns
        and a.last.end_ns > b.first.time_ns + 1
    )
