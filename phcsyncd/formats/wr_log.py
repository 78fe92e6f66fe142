"""iw_cxgb4's wr_log. It holds no host time, so it gives intervals and nothing else."""

import re
from collections.abc import Iterator

from phcsyncd.errors import Error
from phcsyncd.formats.converter import Tally
from phcsyncd.formats.source import Source

NO_WALL_TIME = (
    "a wr_log holds intervals only, with no host time to anchor them, so it can't give wall time; "
    "use `phcsyncd latency FILE --start post --end cqe`, with no clock"
)
EVENTS = ("post", "cqe", "poll")
#: A completion carries this many bits of the adapter's clock.
_TICK_BITS = 60
_LINE = re.compile(
    r".* post_sge_ts 0x([0-9a-f]{1,16}) cqe_sge_ts 0x([0-9a-f]{1,16}) "
    r"poll_sge_ts 0x([0-9a-f]{1,16}) post_poll_delta_ns ([0-9]{1,20}) "
    r"cqe_poll_delta_ns ([0-9]{1,20})\s*"
)


def intervals_ns(source: Source, start: str, end: str, tally: Tally) -> Iterator[int]:
    first, second = _event(start), _event(end)
    lines = (line for text in source.texts() for line in text.splitlines())
    for number, line in enumerate(lines, 1):
        match = _LINE.fullmatch(line)
        before_poll_ns = _before_poll_ns(match) if match else None
        if before_poll_ns:
            yield before_poll_ns[first] - before_poll_ns[second]
        elif line.strip():
            tally.reject(f"line {number} is not a whole wr_log entry")


def _event(name: str) -> int:
    event = name.lower().removesuffix("_sge_ts")
    if event not in EVENTS:
        raise Error(f"a wr_log has no column {name!r}; choose post, cqe or poll (or post_sge_ts)")
    return EVENTS.index(event)


def _before_poll_ns(match: re.Match[str]) -> tuple[int, int, int] | None:
    post, cqe, poll = (int(match[i], 16) for i in (1, 2, 3))
    post_ns, cqe_ns = int(match[4]), int(match[5])
    half = 1 << _TICK_BITS - 1
    post_ticks, cqe_ticks = ((poll - ticks + half) % (2 * half) - half for ticks in (post, cqe))
    if post_ticks <= 0 or post_ns >= 2**62:
        return None
    if cqe_ticks != poll - cqe or cqe_ticks < 0:  # the kernel's unsigned difference has wrapped
        cqe_ns = cqe_ticks * post_ns // post_ticks
    return (post_ns, cqe_ns, 0) if abs(cqe_ns) < 2**62 else None
