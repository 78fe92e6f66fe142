"""Two counters, and what the messages that passed both ways between them show."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phcsyncd.analysis.align import curve
from phcsyncd.analysis.align.assumptions import Assumptions
from phcsyncd.analysis.align.ceiling import Ceiling, Lags, fastest, without_impossible
from phcsyncd.analysis.align.legs import Leg, Track, spell_ends, spells_of
from phcsyncd.analysis.align.messages import Floats, Ints, Rows
from phcsyncd.model.burst import NS_PER_S

#: A link may have this many impossible messages in each ten minutes, if they are few of all.
MOST_DROPPED, _DROPPED_PER_S, _MOST_DROPPED_SHARE = 10, 600, 0.1
#: A short link's bins are narrower, so that it has this many.
_LEAST_BINS = 64
#: The rough line is from so many messages each way.
_SAMPLES = 256
#: Where that is off by more than this, it hides which message of a bin was the fastest.
_ROUGH_SLOPE_PPB, _MOST_FITS = 1000, 3
#: Counters whose rates are further apart do not count the same unit.
_MOST_RATIO = 1.25


class Fault(enum.Enum):
    """Why messages are contradictory."""

    IMPOSSIBLE = enum.auto()
    #: The same, but they would fit if each had gone the other way.
    TURNED = enum.auto()
    RATES = enum.auto()
    LOOP = enum.auto()


class Spell(NamedTuple):
    """The messages between two tracks, with no long silence among them."""

    first: Track
    second: Track
    out: Leg
    back: Leg

    def turned(self) -> "Spell":
        return self._replace(out=self.back.turned(), back=self.out.turned())

    @property
    def ends_ns(self) -> tuple[int, int]:
        """By the first's counter."""
        ours = self.out.sent_ns, self.back.received_ns
        return min(int(ns.min()) for ns in ours), max(int(ns.max()) for ns in ours)

    @property
    def shared_s(self) -> float:
        """For how long messages passed both ways."""
        ours = self.out.sent_ns, self.back.received_ns
        return (min(int(ns.max()) for ns in ours) - max(int(ns.min()) for ns in ours)) / NS_PER_S


def spells(first: Track, second: Track, out: Leg, back: Leg) -> Iterator[Spell]:
    starts_ns, _ = spell_ends([out.sent_ns, back.received_ns])
    backs = dict(back.split(spells_of(back.received_ns, starts_ns)))
    for number, part in out.split(spells_of(out.sent_ns, starts_ns)):
        if number in backs and (spell := Spell(first, second, part, backs[number])).shared_s > 0:
            yield spell


class Line(NamedTuple):
    """Roughly the second counter, by the first. Its origins are taken off before any float."""

    first_ns: int
    second_ns: int
    ratio: float

    def lags(self, leg: Leg, is_out: bool) -> Lags:
        """Both directions are timed by the first counter, and measured in the second's ns."""
        ours, theirs = (leg.sent_ns, leg.received_ns)[:: 1 if is_out else -1]
        since_ns = ours - self.first_ns
        ahead_ns = (theirs - self.second_ns) - since_ns * self.ratio
        return Lags(since_ns / NS_PER_S, ahead_ns if is_out else -ahead_ns)


@dataclass(frozen=True, eq=False)
class Link:
    first: Track
    second: Track
    line: Line
    #: On the second's offset from the line, and on the same negated.
    out: Ceiling
    back: Ceiling
    curve: curve.Curve
    #: Its first and last message, by the first's counter.
    ends_ns: tuple[int, int]
    #: The rows that were impossible.
    dropped: Rows
    #: What its estimate counts for, beside other links'.
    weight: float = 1.0

    @property
    def since_s(self) -> float:
        return max(self.out.since_s, self.back.since_s)

    @property
    def until_s(self) -> float:
        return min(self.out.until_s, self.back.until_s)

    @property
    def bounded_ns(self) -> tuple[int, int]:
        """The same, by the first's counter."""
        since_ns, until_ns = math.ceil(self.since_s * NS_PER_S), math.floor(self.until_s * NS_PER_S)
        return self.line.first_ns + since_ns + 1, self.line.first_ns + until_ns - 1

    @property
    def second_bounded_ns(self) -> tuple[int, int]:
        """Roughly the same, by the second's."""
        start_ns, second_ns = self.line.second_ns, self.line.ratio * NS_PER_S
        return start_ns + int(self.since_s * second_ns), start_ns + int(self.until_s * second_ns)

    @property
    def ratio(self) -> float:
        """The second's rate over the first's, or 1 if the link is too short to tell."""
        parting_ns = abs(self.line.ratio - 1) * (self.until_s - self.since_s) * NS_PER_S
        return self.line.ratio if parting_ns > 4 * abs(self.curve.half_trip_ns) else 1.0


def link_of(spell: Spell, assumed: Assumptions) -> Link | Fault:
    line = _rough_line(spell)
    if not 1 / _MOST_RATIO < line.ratio < _MOST_RATIO:
        return Fault.RATES
    link = _fitted(spell, line, assumed)
    return link or (Fault.TURNED if _fitted(spell.turned(), line, assumed) else Fault.IMPOSSIBLE)


def _rough_line(spell: Spell) -> Line:
    """By medians, as some stamps are late, and a few may be wrong."""
    out, back = _sampled(spell.out), _sampled(spell.back)
    slopes = np.append(
        _slopes(out.sent_ns, out.received_ns), _slopes(back.received_ns, back.sent_ns)
    )
    ratio = float(np.median(slopes))
    # A link of a few milliseconds shows more of its queues than of its rates.
    if abs(ratio - 1) <= np.median(np.abs(slopes - ratio)):
        ratio = 1.0
    middle = len(out.rows) // 2
    line = Line(int(out.sent_ns[middle]), int(out.received_ns[middle]), ratio)
    return line._replace(second_ns=line.second_ns + int(np.median(line.lags(out, True).lag_ns)))


def _sampled(leg: Leg) -> Leg:
    ends = [end(ns) for ns in (leg.sent_ns, leg.received_ns) for end in (np.argmin, np.argmax)]
    return leg.take(np.union1d(np.linspace(0, len(leg.rows) - 1, _SAMPLES).astype(np.int64), ends))


def _slopes(ours_ns: Ints, theirs_ns: Ints) -> Floats:
    """From each message of the first half to its like in the second."""
    order = np.unique(ours_ns, return_index=True)[1]
    early, late = order[: len(order) // 2], order[-(len(order) // 2) :]
    return (theirs_ns[late] - theirs_ns[early]) / (ours_ns[late] - ours_ns[early])


def _fitted(spell: Spell, line: Line, assumed: Assumptions) -> Link | None:
    for _ in range(_MOST_FITS):
        link = _fitted_on(spell, line, assumed)
        if not link or abs(link.curve.slope_ppb) < _ROUGH_SLOPE_PPB:
            break
        line = line._replace(ratio=line.ratio + link.curve.slope_ppb / NS_PER_S)
    return link


def _fitted_on(spell: Spell, line: Line, assumed: Assumptions) -> Link | None:
    every = line.lags(spell.out, True), line.lags(spell.back, False)
    bin_s = min(assumed.bin_s, max(float(np.ptp(lags.at_s)) for lags in every) / _LEAST_BINS)
    out, back = _Side(spell.out, every[0], bin_s), _Side(spell.back, every[1], bin_s)
    most_dropped = MOST_DROPPED * math.ceil(spell.shared_s / _DROPPED_PER_S)
    kept = without_impossible([out.loosened(), back.loosened()], assumed.drift_limit, most_dropped)
    if not kept:
        return None
    ceilings = [Ceiling(lags, assumed.drift_limit) for lags in kept]
    dropped = out.drop(kept[0], ceilings[1]), back.drop(kept[1], ceilings[0])
    if sum(map(len, dropped)) > most_dropped or not (out.is_mostly_sound and back.is_mostly_sound):
        return None
    if max(each.since_s for each in ceilings) >= min(each.until_s for each in ceilings):
        return None
    fitted = curve.fit(out.fastest(), back.fastest(), assumed)
    # Sparse messages leave the ceilings room even for a round trip that is negative.
    if fitted.half_trip_ns < -max(spell.out.slack_ns.max(), spell.back.slack_ns.max()):
        return None
    ends = spell.first, spell.second
    return Link(*ends, line, ceilings[0], ceilings[1], fitted, spell.ends_ns, np.append(*dropped))


class _Side:
    """One direction's messages, and which of them are used."""

    def __init__(self, leg: Leg, lags: Lags, bin_s: float) -> None:
        self._leg, self._lags, self._used = leg, lags, fastest(lags, bin_s)
        self.is_mostly_sound = True

    def fastest(self) -> Lags:
        return self._lags.take(self._used)

    def loosened(self) -> Lags:
        at_s, lag_ns = self.fastest()
        return Lags(at_s, lag_ns + self._leg.slack_ns[self._used])

    def drop(self, kept: Lags, other: Ceiling) -> Rows:
        """Use only those that were kept. Return the impossible rows, used or not."""
        if len(kept.at_s) == len(self._used):
            return self._leg.rows[:0]
        is_kept = np.isin(self._lags.at_s[self._used], kept.at_s, assume_unique=True)
        is_impossible = longest_delays_ns(self._lags, self._leg, other) < 0
        is_impossible[self._used[~is_kept]] = True
        self._used = self._used[is_kept]
        self.is_mostly_sound = bool(is_impossible.mean() <= _MOST_DROPPED_SHARE)
        return self._leg.rows[is_impossible]


def longest_delays_ns(lags: Lags, leg: Leg, other: Ceiling) -> Floats:
    """By the ceiling from the other direction."""
    return lags.lag_ns + leg.slack_ns + other.at(lags.at_s)
