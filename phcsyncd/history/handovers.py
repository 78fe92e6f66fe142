"""Finds the times at which a clock's name belonged to another device, and refuses answers in them.

A name means the device that has it now. A stamp from before the name passed to that device may be
from either device, and both may have a time for it. Only the user knows which is meant, and says so
by giving the device's identity in place of the name.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from phcsyncd.errors import Unavailable, printable
from phcsyncd.history.names import full_name
from phcsyncd.history.runs import StoredRun
from phcsyncd.model.gaps import EARLIEST_NS
from phcsyncd.units import format_iso_ms


class Handover(NamedTuple):
    """A span of CLOCK_REALTIME in which a name was another device's, until it passed to ours."""

    name: str
    since_ns: int
    until_ns: int
    #: The identities of the name's earlier holders and of our device, as a user would give them.
    earlier: tuple[str, ...]
    present: str

    def error(self) -> Unavailable:
        """Return the refusal of a time in this span."""
        earlier = " or ".join(self.earlier)
        return Unavailable(
            printable(
                f"the name {self.name} passed from {earlier} to {self.present} at about "
                f"{format_iso_ms(self.until_ns)}, so before then it may mean either device; "
                f"in place of the name, give {earlier} for the device that had it then, or "
                f"{self.present} for the one that has it now"
            )
        )


def find_handovers(name: str, identity: str, runs: Sequence[StoredRun]) -> list[Handover]:
    """Return the spans in which `name` was not the device's, but another's that ran beside it.

    `runs` are all those of the device's host. A device that replaced another never ran beside it,
    and has no time for the other's stamps. If the device is not yet recorded under the name, as
    just after a rename, the last span ends where the records do.
    """
    host, _, clock = name.rpartition("/")
    ours = [run for run in runs if run.description.identity == identity]
    theirs = [
        run
        for run in runs
        if run.description.clock == clock and run.description.identity not in (identity, "")
    ]
    if not theirs:
        return []
    held = sorted((r.first.time_ns, r.last.end_ns) for r in ours if r.description.clock == clock)
    end_ns = max(run.last.end_ns for run in (*ours, *theirs))
    found, since_ns = [], EARLIEST_NS
    for until_ns, next_since_ns in [*held, (end_ns, end_ns)]:
        others = _overlapping(theirs, since_ns, until_ns)
        beside = _overlapping(ours, since_ns, until_ns) if others else []
        earlier = {
            full_name(host, run.description.identity)
            for run in others
            if _overlapping(beside, run.first.time_ns, run.last.end_ns)
        }
        if earlier:
            present = full_name(host, identity)
            found.append(Handover(name, since_ns, until_ns, tuple(sorted(earlier)), present))
        since_ns = max(since_ns, next_since_ns)
    return found


def _overlapping(runs: Iterable[StoredRun], since_ns: int, until_ns: int) -> list[StoredRun]:
    return [r for r in runs if max(r.first.time_ns, since_ns) < min(r.last.end_ns, until_ns)]


def check_times(handovers: Sequence[Handover], times_ns: Iterable[int]) -> None:
    """Raise `Unavailable` if the name was another device's at any of these times."""
    for time_ns in times_ns if handovers else ():
        for handover in handovers:
            if handover.since_ns <= time_ns < handover.until_ns:
                raise handover.error()
