"""Holds a reading against others of the same counter."""

from phcsyncd.model.burst import SERVO_LIMIT_PPB, Counter, Reading


def lies_between(first: Reading, other: Reading, last: Reading, mask: int, slack: int) -> bool:
    """Whether `other` is where the readings on either side put it, within `slack` counts."""
    counts = (last.value - first.value) & mask
    least = counts * (other.before_ns - first.after_ns) / max(last.after_ns - first.after_ns, 1)
    most = counts * (other.after_ns - first.before_ns) / max(last.before_ns - first.before_ns, 1)
    return least - slack <= (other.value - first.value) & mask <= most + slack


def when_shown(value: int, near: Reading, counter: Counter) -> Reading:
    """When the counter showed a value, by a reading taken close to it."""
    half_wrap = counter.wrap_mask >> 1
    counts = ((value - near.value + half_wrap) & counter.wrap_mask) - half_wrap
    later_ns = counts * 10**6 // counter.khz
    room_ns = abs(later_ns) * SERVO_LIMIT_PPB // 10**9 + int(counter.resolution_ns) + 2
    return Reading(near.before_ns + later_ns - room_ns, value, near.after_ns + later_ns + room_ns)
