"""Tells whether runs from several exports are one device's.

A history may name no host, or one that two machines call themselves, and neither a clock's name nor
its identity is unique among hosts. But one host has a single timeline: its exports agree wherever
they overlap, and its epochs' numbers rise.
"""

import collections
import itertools
from collections.abc import Sequence

from phcsyncd.history.epochs import epochs_of
from phcsyncd.history.stored_run import Origin, Run


def hosts_of(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs whose origins are surely one host's, as they share or adjoin a segment."""
    host_of = {run.origin: run.origin for run in runs}
    if len(host_of) == 1:
        return [list(runs)]
    for epoch in epochs_of(runs):
        copies = [pair for stretch in epoch.stretches for pair in itertools.pairwise(stretch.runs)]
        joints = [
            (a.runs[-1], b.runs[0])
            for a, b in itertools.pairwise(epoch.stretches)
            if a.last.end == b.first.first
        ]
        for a, b in copies + joints:
            kept, merged = host_of[a.origin], host_of[b.origin]
            if kept != merged:
                host_of = {o: kept if host == merged else host for o, host in host_of.items()}
    hosts: dict[Origin, list[Run]] = collections.defaultdict(list)
    for run in runs:
        hosts[host_of[run.origin]].append(run)
    return sorted(hosts.values(), key=lambda host: min(run.first.time_ns for run in host))


def devices_of(runs: Sequence[Run]) -> list[list[Run]]:
    """Split the runs of one name into as few groups as can each be one host's."""
    devices: list[list[Run]] = []
    for host in hosts_of(runs):
        if earlier := next((device for device in devices if _may_go_on(device, host)), None):
            earlier += host
        else:
            devices.append(host)
    return devices


def are_concurrent(ours: Sequence[Run], theirs: Sequence[Run]) -> bool:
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


def rival_boots(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs of two boots that ran at once and share no origin, or else none."""
    described = sorted((r for r in runs if r.description.boot_id), key=lambda r: r.first.time_ns)
    origins = collections.defaultdict(set)
    for run in described:
        origins[run.description.boot_id].add(run.origin)
    furthest = itertools.accumulate(described, lambda *both: max(both, key=lambda r: r.last.end_ns))
    for earlier, run in zip(furthest, described[1:], strict=False):
        a, b = earlier.description.boot_id, run.description.boot_id
        if run.first.time_ns < earlier.last.end_ns and origins[a].isdisjoint(origins[b]):
            return [[r for r in described if r.description.boot_id == boot] for boot in (a, b)]
    return []


def boots_of(runs: Sequence[Run]) -> set[tuple[str, str]]:
    return {(run.description.identity, run.description.boot_id) for run in runs}


def _may_go_on(earlier: Sequence[Run], later: Sequence[Run]) -> bool:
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
