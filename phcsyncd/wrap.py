"""Arithmetic on values that wrap, such as a 48-bit cycle counter.

Two readings of a counter give the distance between them only modulo the counter's period. Where
the true distance is known to be under half a period, it is the remainder that is nearest to zero.
A step, in this module, is such a distance between two readings, and not a jump of a clock.
"""


def shortest_step(difference: int, period: int) -> int:
    """Reduce a difference modulo `period`, to the value that is nearest to zero.

    The result is negative if the shorter way round is backwards. Exactly half a period counts as
    backwards, as it does in the kernel's timecounter.
    """
    half = period // 2
    return (difference + half) % period - half
