"""Takes one burst: the counter, then the system clocks."""

from phcsyncd.model.burst import Burst, Pair
from phcsyncd.native import read_system
from phcsyncd.sources.base import Jumped, Source

PAIRS_PER_BURST = 4


def take_burst(
    source: Source | None, synchronised: bool = False, pairs: int = PAIRS_PER_BURST
) -> Burst:
    """With no source, the system clocks alone. Raises Unusable if the device has gone."""
    try:
        readings, jumped = source.read() if source else [], False
    except Jumped:
        readings, jumped = [], True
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
