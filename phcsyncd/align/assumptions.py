"""How long work says how far it has come.

What is assumed of the clocks, and how the estimate is tuned to that.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from phcsyncd.model.segment import DRIFT_LIMIT_PPB_PER_S
from phcsyncd.units import NS_PER_S

#: How far a stamp may lie from the moment that it marks, beside its tick.
STAMP_NOISE_NS = 50
#: The most that a crystal's rate is off by.
RATE_ERROR = 200e-6
#: Nothing is carried across a longer silence. In its middle the bound would pass 0.7 ms.
LONGEST_SILENCE_NS = 120 * NS_PER_S


class Assumptions(NamedTuple):
    #: The fastest that two clocks' rates part, in ppb a second. The bounds rest on this alone.
    drift_limit: float
    #: Only the fastest message of each bin and direction is used.
    bin_s: float
    #: Between the knots of a link's curve, and of the network's.
    link_knot_s: float
    network_knot_s: float
    #: The weight of a curve's squared curvature, in s^3.
    stiffness: float
    #: A fit starts from the hulls at each of these drifts, in ppb a second.
    start_drifts: tuple[float, ...]


FREE = Assumptions(2 * DRIFT_LIMIT_PPB_PER_S, 0.25, 1.0, 0.5, 30.0, (25, 100, 400))
#: A time daemon may bend its clock as it likes, so this limit is only what NTP usually keeps to.
STEERED = Assumptions(20_000, 0.125, 0.25, 0.25, 0.01, (400, 1500, 6000))


_T = TypeVar("_T")


class Progress(Protocol):
    def __call__(self, items: Sequence[_T], what: str, /) -> Iterable[_T]: ...


def unseen(items: Sequence[_T], what: str, /) -> Iterable[_T]:
    return items
