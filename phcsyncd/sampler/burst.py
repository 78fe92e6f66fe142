"""Makes one burst: the counter's readings, then the system clocks."""

from collections.abc import Sequence

from phcsyncd.model.burst import Burst, Pair, Reading
from phcsyncd.native import read_system

PAIRS_PER_BURST = 4


def burst_of(
    readings: Sequence[Reading],
    jumped: bool = False,
    synchronised: bool = False,
    pairs: int = PAIRS_PER_BURST,
) -> Burst:
    """Call it as soon as the readings are taken."""
    clocks = read_system(pairs)
    return Burst(
        readings,
        list(map(Pair._make, clocks.pairs)),
        clocks.pair_ns,
        clocks.step_ns,
        clocks.tai_offset_s,
        clocks.suspended_ns,
        synchronised,
        jumped,
    )
