"""Tells runs what their neighbours show: a lost description, and how far a loss reaches."""

import collections
import itertools
from collections.abc import Callable, Sequence

from phcsyncd.history.stored_run import NO_LOSS, NS_PER_DAY, Loss, Lost, Run
from phcsyncd.model.gaps import stamps_between

#: A segment ends this close to where the next begins.
JOINT_NS = 1000
#: A counter's rate changes by less than this factor, even under a servo.
_RATE_SPREAD = 1.5


def mend_days(days: Sequence[tuple[int, list[Run]]]) -> list[Run]:
    """Take a folder's day files in order, each with the time at which its day begins."""
    runs: list[Run] = []
    lost_since_ns = None
    for day_ns, found in days:
        if not found:
            lost_since_ns = day_ns if lost_since_ns is None else lost_since_ns
            if runs:
                runs[-1] = _lost_until(runs[-1], day_ns + NS_PER_DAY)
            continue
        first = found[0] if lost_since_ns is None else _lost_since(found[0], lost_since_ns)
        if runs and (runs[-1].after.what or first.before.what):
            runs[-1] = _lost_until(runs[-1], first.first.time_ns)
            first = _lost_since(first, runs[-1].last.end_ns)
        runs += [first, *found[1:]]
        lost_since_ns = None
    if any(run.description.is_lost for run in runs):
        _borrow(runs, lambda a, b: stamps_between(a.last, b.first) is not None)
        _borrow_from_both_sides(runs)
    return runs


def mend_exports(runs: list[Run]) -> list[Run]:
    """Take every export's runs in order."""
    _borrow(runs, _abut)
    return runs


def hold_to_notes(runs: list[Run]) -> None:
    """Take one host's runs, as another's export makes up for nothing that this one's lost."""
    clocks = collections.defaultdict(list)
    for i, run in enumerate(runs):
        if run.notes.epochs:
            clocks[run.origin, run.description.clock, run.description.identity].append(i)
    for numbers in clocks.values():
        held = _held_to_notes([runs[i] for i in numbers], runs)
        for i, run in zip(numbers, held, strict=True):
            runs[i] = run
    harmed = {key for key, numbers in clocks.items() if any(_has_loss(runs[i]) for i in numbers)}
    for key in harmed:
        whole = [runs[clocks[k][0]] for k in clocks if k not in harmed and k[1:] == key[1:]]
        for i in clocks[key]:
            is_noted = runs[i].notes.lost_before_ns or runs[i].notes.lost_after_ns
            if not is_noted and any(_covers(copy, runs[i]) for copy in whole):
                runs[i] = runs[i]._replace(before=NO_LOSS, after=NO_LOSS)


def _has_loss(run: Run) -> bool:
    return (run.before, run.after) != (NO_LOSS, NO_LOSS)


def _covers(a: Run, b: Run) -> bool:
    """Whether one's export spans all of the other's."""
    return a.notes.since_ns <= b.notes.since_ns and b.notes.until_ns <= a.notes.until_ns


def may_be_one_counter(a: Run, b: Run) -> bool:
    return max(a.last.rate, b.last.rate) < _RATE_SPREAD * min(a.last.rate, b.last.rate)


def _lost_until(run: Run, time_ns: int) -> Run:
    loss = Loss(time_ns - run.last.end_ns, Lost.MAYBE_OTHER_RUNS)
    return run._replace(after=run.after.joined(loss))


def _lost_since(run: Run, time_ns: int) -> Run:
    loss = Loss(run.first.time_ns - time_ns, Lost.MAYBE_OTHER_RUNS)
    return run._replace(before=run.before.joined(loss))


def _abut(a: Run, b: Run) -> bool:
    return a.last.end == b.first.first and abs(b.first.time_ns - a.last.end_ns) < JOINT_NS


def _borrow(runs: list[Run], is_one_line: Callable[[Run, Run], bool]) -> None:
    """A run in its neighbour's epoch, and on its line, is the same counter's in the same boot."""
    pairs = list(itertools.pairwise(range(len(runs))))
    for i, j in pairs + pairs[::-1]:
        a, b = runs[i], runs[j]
        is_one_lost = a.description.is_lost != b.description.is_lost
        if is_one_lost and a.last.epoch == b.first.epoch and is_one_line(a, b):
            lost, lender = (i, b) if a.description.is_lost else (j, a)
            runs[lost] = _described_as(runs[lost], lender)


def _borrow_from_both_sides(runs: list[Run]) -> None:
    """No boot comes back, so what lies between two runs of one is of it too."""
    described = [i for i, run in enumerate(runs) if not run.description.is_lost]
    for i, j in itertools.pairwise(described):
        a, b = runs[i], runs[j]
        for k in range(i + 1, j) if a.description.is_alike(b.description) else ():
            if a.last.epoch <= runs[k].last.epoch <= b.last.epoch:
                runs[k] = _described_as(runs[k], a)


def _described_as(run: Run, lender: Run) -> Run:
    description = lender.description._replace(tick_ns=0)  # its own may have been longer
    return run._replace(description=description, notes=lender.notes, origin=lender.origin)


def _held_to_notes(runs: list[Run], every: Sequence[Run]) -> list[Run]:
    """An export says what it holds of each clock, so what is missing need not be guessed."""
    notes = runs[0].notes
    is_whole = len(_epochs(runs)) >= notes.epochs or len(_found(runs[0], every)) >= notes.epochs
    what = Lost.OWN_SEGMENTS if is_whole else Lost.OTHER_EPOCHS
    since_ns = min(run.first.time_ns for run in runs)
    until_ns = max(run.last.end_ns for run in runs)

    def held(loss: Loss, room_ns: int, is_outermost: bool, noted: Loss) -> Loss:
        if loss.what or (is_outermost and room_ns > 0):
            return Loss(room_ns, what).joined(noted)
        return Loss(min(loss.reach_ns, room_ns)).joined(noted)

    return [
        run._replace(
            before=held(
                run.before,
                run.first.time_ns - notes.since_ns,
                run.first.time_ns == since_ns,
                _noted(run.notes.lost_before_ns, run.notes.lost_before),
            ),
            after=held(
                run.after,
                notes.until_ns - run.last.end_ns,
                run.last.end_ns == until_ns,
                _noted(run.notes.lost_after_ns, run.notes.lost_after),
            ),
        )
        for run in runs
    ]


def _noted(reach_ns: int, what: int) -> Loss:
    return Loss(reach_ns, Lost.OTHER_EPOCHS if what else Lost.OWN_SEGMENTS)


def _epochs(runs: Sequence[Run]) -> set[tuple[str, int]]:
    return {(run.description.boot_id, run.first.epoch) for run in runs}


def _found(run: Run, every: Sequence[Run]) -> set[tuple[str, int]]:
    """The epochs from an export's time that are left in it nameless, or in a copy of it."""
    about, notes = run.description, run.notes
    then = [r for r in every if notes.since_ns < r.last.end_ns and r.first.time_ns < notes.until_ns]
    named = _epochs(
        [r for r in then if r.description.identity == about.identity and _covers(r, run)]
    )
    nameless = [r for r in then if r.description.is_lost and r.path == run.path]
    numbers = {number for _, number in named}
    return named | _epochs(
        [r for r in nameless if may_be_one_counter(r, run) and r.first.epoch not in numbers]
    )
