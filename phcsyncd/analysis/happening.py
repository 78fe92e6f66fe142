"""What `history events` lists, and the witnesses that it hears: each clock, and the UTC history."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from phcsyncd.history.stored_run import NS_PER_DAY
from phcsyncd.model.burst import NS_PER_S
from phcsyncd.utc.reading import Standing


class Kind(enum.StrEnum):
    STEP = "step"
    LEAP_SECOND = "leap_second"
    SLEW = "slew"
    RESET = "reset"
    PHC_STEP = "phc_step"
    RESTART = "restart"
    GAP = "gap"
    REBOOT = "reboot"
    STATE = "state"
    REFERENCE = "reference"


class Happening(NamedTuple):
    kind: Kind
    #: As the system clock showed them. A step came between the two, and both are from before it.
    since_ns: int
    until_ns: int
    #: How far a clock moved, or how long nothing was recorded. None if that is not known.
    size_ns: int | None = None
    #: Empty if it befell the host.
    clock: str = ""
    #: A slew's fastest, against the usual rate.
    rate_ppb: int | None = None
    #: The rate was not seen to come back.
    is_lasting: bool = False
    #: It has another explanation, as a step that may have been a brief slew.
    is_doubtful: bool = False
    #: Its size is an estimate, where others of its kind are exact.
    is_rough: bool = False
    before: Standing | None = None
    after: Standing | None = None
    #: The bound to UTC from then on.
    bound_ns: int | None = None

    @property
    def is_step(self) -> bool:
        return self.kind in (Kind.STEP, Kind.LEAP_SECOND)

    @property
    def time_ns(self) -> int:
        """The daemon looks at once after a step, and a restart ends the time that it was down."""
        return self.until_ns if self.is_step or self.kind == Kind.RESTART else self.since_ns


@dataclass
class Account:
    """What one witness saw of one boot."""

    boot_id: str
    first_ns: int
    last_ns: int
    #: Each with its place on a clock of the witness's that is never stepped.
    placed: list[tuple[int, Happening]] = field(default_factory=list)
    #: The times that it saw with no break.
    watched: list[range] = field(default_factory=list)
    #: The sum of the steps that it saw.
    stepped_ns: int = 0

    def in_order(self) -> list[Happening]:
        return [happening for _, happening in sorted(self.placed, key=lambda pair: pair[0])]

    def watch(self, since_ns: int, until_ns: int) -> None:
        if self.watched and abs(since_ns - self.watched[-1].stop) <= ROUNDING_NS:
            since_ns = self.watched.pop().start
        self.watched.append(range(since_ns, until_ns))


#: Where one segment ends and the next begins may differ by this much, with no step.
ROUNDING_NS = 2
#: How closely a leap second's size is measured, and how soon after midnight it is seen.
_LEAP_MISS_NS, _LEAP_LATE_NS = 10**6, 2 * NS_PER_S


def kind_of_step(size_ns: int, time_ns: int, tai_change_s: int = 0) -> Kind:
    """A leap second moves the kernel's TAI offset the other way. If it is unset, go by the hour."""
    from_midnight_ns = abs((time_ns + NS_PER_DAY // 2) % NS_PER_DAY - NS_PER_DAY // 2)
    is_leap = abs(abs(size_ns) - NS_PER_S) <= _LEAP_MISS_NS and (
        tai_change_s == (1 if size_ns < 0 else -1) or from_midnight_ns <= _LEAP_LATE_NS
    )
    return Kind.LEAP_SECOND if is_leap else Kind.STEP
