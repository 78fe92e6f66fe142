"""Generates and thins days of history, and checks that the thinned answers are still correct."""

import random

import pytest

from phcsyncd.history.catalogue import History
from phcsyncd.units import NS_PER_DAY as DAY
from tests.support.histories import (
    FIRST,
    T0,
    S,
    thin_history,
)
from tests.support.timelines import segment

US = 1000


def thin(state_dir, history_days=0, now_ns=T0 + 1000 * DAY, forget_days=None):
    """Thin a history, by default every day of it, and return `state_dir`."""
    thin_history(state_dir, history_days, now_ns, forget_days)
    return state_dir


def names(state_dir, clock="nic"):
    """Return the sorted names of a clock's history files."""
    return sorted(path.name for path in (state_dir / "history" / clock).iterdir())


def runs_of(path):
    """Return the runs of a history. Any warning about corruption fails the test."""
    return History(path, pytest.fail).runs()


def wandering(count, khz=250_000, ppb=300, time_ns=T0, first=FIRST, length_ns=S, **fields):
    """Return `count` adjoining segments whose rates are each up to `ppb` from nominal."""
    rng, span, found = random.Random(count), khz * length_ns // 10**6, []
    for _ in range(count):
        rate = (length_ns + length_ns * rng.randint(-ppb, ppb) // S << 48) // span
        found.append(segment(first, time_ns, rate, span, rng.randrange(400, 700), **fields))
        first, time_ns = found[-1].end, found[-1].end_ns
    return found


def check_answers(clock, segments, most_wider_ns=10 * US):
    """Check a thinned clock's answers against a sample of its original `segments`.

    Each new interval must contain the original one, and its bound must have grown by less than
    `most_wider_ns`. Batch and single conversions must agree.
    """
    rng = random.Random(1)
    chosen = sorted({segments[0], segments[-1], *rng.sample(segments, min(len(segments), 300))})
    asked = [(s, d) for s in chosen for d in (0, rng.randrange(s.span), s.span - 1)]
    batch = clock.convert_many([(s.first + d) % 2**64 for s, d in asked])
    for (old, offset), answer in zip(asked, batch, strict=True):
        moved_ns = abs(answer.time_ns - old.time_ns - (offset * old.rate >> 48))
        assert (answer.status, answer.epoch) == (old.status, old.epoch)
        assert old.bound_ns + moved_ns <= answer.bound_ns < old.bound_ns + most_wider_ns
        assert clock.convert((old.first + offset) % 2**64) == answer
