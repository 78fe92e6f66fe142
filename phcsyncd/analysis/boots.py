"""When each boot of a UTC history ran, and whether they can all be one host's."""

import itertools
from collections.abc import Sequence

from phcsyncd.analysis.utc_walk import SEVERAL_HOSTS, end_raw_ns
from phcsyncd.errors import Error
from phcsyncd.history.utc_blocks import Block
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.model.burst import NS_PER_S, SERVO_LIMIT_PPB
from phcsyncd.utc.period import Period

#: A clock with no wider a bound than this has been set.
_SET_NS = NS_PER_S


class Extent:
    """It must see a block before it is asked."""

    def __init__(self, boot_id: str) -> None:
        self.boot_id = boot_id
        self._ends: list[Period] = []
        self.first_set: Period | None = None

    def see(self, block: Block) -> Block:
        self._ends = [self._ends[0] if self._ends else block.period(0), block.period(-1)]
        if not self.first_set:
            are_set = map(_SET_NS.__ge__, block.column("bound_ns"))
            number = next(itertools.compress(itertools.count(), are_set), None)
            self.first_set = None if number is None else block.period(number)
        return block

    @property
    def since_ns(self) -> int:
        """A host may start with its clock wrong, so this goes by the clock once it was set."""
        first, later = self._ends[0], self.first_set or self._ends[1]
        elapsed_ns = end_raw_ns(later) - first.raw_ns
        since_ns = later.until_ns - elapsed_ns
        steered_ns = _SET_NS + elapsed_ns * SERVO_LIMIT_PPB // NS_PER_S
        return since_ns if abs(since_ns - first.since_ns) > steered_ns else first.since_ns

    @property
    def until_ns(self) -> int:
        return self._ends[1].until_ns

    def left_at_ns(self, since_ns: int) -> int:
        """Its end, or else when its clock was stepped back to before a span."""
        last = self._ends[1]
        is_within = last.until_ns >= since_ns
        return last.until_ns if is_within else max(last.since_ns + last.length_ns, since_ns)

    def began_before_end_of(self, other: "Extent") -> bool:
        if self.first_set:
            return self.since_ns + self.first_set.bound_ns < other.until_ns
        return max(self.since_ns, self._ends[0].since_ns) < other.until_ns


def extents_of(history: UtcHistory) -> list[Extent]:
    extents: dict[str, Extent] = {}
    for block in history.blocks():
        extents.setdefault(block.boot_id, Extent(block.boot_id)).see(block)
    return list(extents.values())


def check_apart(extents: Sequence[Extent], wanted: Sequence[Extent], is_one_host: bool) -> None:
    """Refuse if a wanted boot ran beside another.

    In one state directory that is rather a clock that was never set, unless both were.
    """
    boot_ids = {extent.boot_id for extent in wanted}
    extents = [extent for extent in extents if extent.first_set or not is_one_host]
    for a in (extent for extent in extents if extent.boot_id in boot_ids):
        for b in extents:
            if a is not b and a.began_before_end_of(b) and b.began_before_end_of(a):
                raise Error(SEVERAL_HOSTS.format(a.boot_id, b.boot_id))
