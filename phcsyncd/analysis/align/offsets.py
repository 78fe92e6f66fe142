"""How far each host's clock was from the reference's."""

from typing import NamedTuple

from phcsyncd.analysis.align.aligner import Aligned
from phcsyncd.analysis.align.messages import Ints


class Offsets(NamedTuple):
    """Its system clock less the reference's. With no history, it is the stamps' own clock."""

    #: By the reference.
    at_ns: Ints
    offset_ns: Ints
    least_ns: Ints
    most_ns: Ints


def offsets_of(counter: str, aligned: Aligned) -> Offsets | None:
    solution = aligned.solution
    ours, theirs = map(aligned.clocks.recorded, (counter, solution.reference))
    if not (ours and theirs and (readings := solution.readings.get(counter))):
        return None
    own, reference = ours.realtime.at(readings.own_ns), theirs.realtime.at(readings.reference_ns)
    offset_ns = own.value_ns - reference.value_ns
    bound_ns = (own.bound_ns + reference.bound_ns) * (counter != solution.reference)
    least_ns = offset_ns - readings.below_ns - bound_ns
    most_ns = offset_ns + readings.above_ns + bound_ns
    is_known = own.is_known & reference.is_known
    columns = reference.value_ns, offset_ns, least_ns, most_ns
    return Offsets._make(column[is_known] for column in columns) if is_known.any() else None
