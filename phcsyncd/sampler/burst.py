"""Makes one burst: the counter's readings, then the system clocks."""

from collections.abc import Sequence

from phcsyncd.model.burst import Burst, Reading, as_pair
from phcsyncd.native import read_system

PAIRS_PER_BURST = 4


def burst_of(
    readings: Sequence[Reading],
    jumped: bool = False,
    synchronised: bool = False,
    pairs: int = PAIRS_PER_BURST,
) -> Burst:
    """Call it as soon as the readings are taken."""
    taken, pair_ns, step_ns, tai_offset_s, suspended_ns = read_system(pairs)
    return Burst(
        readings,
        [*map(as_pair, taken)],
        pair_ns,
        step_ns,
        tai_offset_s,
        suspended_ns,
        synchronised,
        jumped,
    )
