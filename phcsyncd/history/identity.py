"""Follows a device through a history, as its name changes."""

from phcsyncd import places
from phcsyncd.errors import NoSuchClock
from phcsyncd.history.runs import Complain, History, Run


def runs_of(history: History, name: str, complain: Complain) -> list[Run]:
    """The runs of the device that last had this name, under whichever name each was written."""
    named = history.runs(name) if places.CLOCK_NAME.fullmatch(name) else []
    if not named:
        raise NoSuchClock(name, history.clock_names())
    newest = max(named, key=lambda run: (bool(run.description.identity), run.last.time_ns))
    identity = newest.description.identity
    if not places.split_identity(identity):
        return named  # only a device's identity is its own: any two clocks may be `cpu`
    runs = [run for run in named if run.description.identity in (identity, "")]
    if len(runs) < len(named):
        complain(f"another device was once named {name}; only {identity}'s history is used")
    for run in history.runs():
        if run.description.identity == identity and run.description.clock != name:
            # Where both names were written at once, keep ours.
            ours = [other.first.time_ns for other in runs if _overlap(other, run)]
            if part := run.before(min(ours)) if ours else run:
                runs.append(part)
    return sorted(runs, key=lambda run: run.first.time_ns)


def _overlap(a: Run, b: Run) -> bool:
    """Whether they were written at once, under two names."""
    return (
        a.description.clock != b.description.clock
        and a.description.boot_id == b.description.boot_id
        and a.first.time_ns < b.last.end_ns
        and a.last.end_ns > b.first.time_ns + 1
    )
