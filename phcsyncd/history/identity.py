"""Decides which device a name means, and follows it through a history as its name changes."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from phcsyncd import places
from phcsyncd.errors import NoSuchClock, Unavailable
from phcsyncd.history.hosts import are_concurrent, boots_of, devices_of, hosts_of
from phcsyncd.history.mend import may_be_one_counter
from phcsyncd.history.records import Description
from phcsyncd.history.runs import History
from phcsyncd.history.stored_run import Complain, Run

_MOST_CHOICES = 8


class Device(NamedTuple):
    #: Oldest first.
    runs: list[Run]
    #: Runs that may be its own or another's. They give no time, but can make a stamp ambiguous.
    doubtful: list[Run]


def device_named(
    history: History, name: str, complain: Complain, beside: Sequence[Run] = ()
) -> Device:
    """The device that last had this name, under whichever name each run was written.

    Given another clock's runs, only its host is searched.
    """
    named = history.runs(name) if places.CLOCK_NAME.fullmatch(name) else []
    if beside:
        origins, boots = {run.origin for run in beside}, {r.description.boot_id for r in beside}
        named = [r for r in named if r.origin in origins or r.description.boot_id in boots]
    if not named:
        raise NoSuchClock(name, history.clock_names())
    check_one_host(name, named, complain)
    named.sort(key=lambda run: run.first.time_ns)
    newest = max(named, key=lambda run: (not run.description.is_lost, run.last.time_ns))
    identity = newest.description.identity
    doubtful = [run for run in history.runs("") if may_be_one_counter(run, newest)]
    if not places.split_identity(identity):
        return Device(named, doubtful)  # only a device's identity is its own
    runs = named
    if any(run.description.identity not in (identity, "") for run in named):
        complain(f"another device was once named {name}; only {identity}'s history is used")
        runs, unsure = _without_other_devices(named, identity)
        doubtful += unsure
    for run in _under_other_names(history, runs, newest.description):
        # Where both names were written at once, keep ours.
        ours = [other.first.time_ns for other in runs if _overlap(other, run)]
        if part := run.until(min(ours)) if ours else run:
            runs.append(part)
    return Device(sorted(runs, key=lambda run: run.first.time_ns), doubtful)


def check_one_host(name: str, runs: Sequence[Run], complain: Complain) -> None:
    """Refuse runs of one name that are from several hosts."""
    devices = devices_of(runs)
    if len(devices) > 1:
        choices = "; ".join(map(_choice, devices[:_MOST_CHOICES]))
        raise Unavailable(
            f"{len(devices)} devices are named {name}, as in several hosts' exports, and a stamp "
            f"does not say whose it is: {choices}{'; and more' * (len(devices) > _MOST_CHOICES)}. "
            "Give the export of the host that took the stamps, by itself"
        )
    hosts = hosts_of(runs)
    if any(not boots_of(a) & boots_of(b) for a, b in itertools.pairwise(hosts)):
        complain(
            f"exports of {name} from different boots are taken for one host's; "
            "if they are not, give one host's by itself"
        )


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


def _under_other_names(history: History, ours: Sequence[Run], about: Description) -> list[Run]:
    """Another host may have a device at the same address, so the host must be ours."""
    renamed = [
        run
        for run in history.runs()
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
