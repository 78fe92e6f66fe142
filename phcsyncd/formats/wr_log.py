"""Reads the work request log, wr_log, of the iw_cxgb4 RDMA driver.

Each line has the adapter's tick counts for three events of one work request: its posting, its
completion (cqe) and the poll that found the completion. It also has the nanoseconds from each of
the first two to the poll. The log holds no host time, so it gives only intervals.
"""

import re
from collections.abc import Iterator

from phcsyncd.errors import Error
from phcsyncd.formats.codec import IntervalFormat, RejectCallback
from phcsyncd.formats.input_file import InputFile, split_lines
from phcsyncd.formats.table import seems_truncated
from phcsyncd.wrap import shortest_step

_NO_WALL_TIME = (
    "a wr_log holds intervals only, with no host time to anchor them, so it can't give wall time; "
    "use `phcsyncd latency FILE --start post --end cqe`, with no clock"
)
EVENTS = ("post", "cqe", "poll")
#: A completion entry holds only this many bits of the adapter's counter.
_TICK_BITS = 60
_START = re.compile(rb"[0-9]{4,}: nsec [0-9]+ qid ")
_LINE = re.compile(
    r".* post_sge_ts 0x(?P<post>[0-9a-f]{1,16}) cqe_sge_ts 0x(?P<cqe>[0-9a-f]{1,16}) "
    r"poll_sge_ts 0x(?P<poll>[0-9a-f]{1,16}) post_poll_delta_ns (?P<post_ns>[0-9]{1,20}) "
    r"cqe_poll_delta_ns (?P<cqe_ns>[0-9]{1,20})\s*"
)


def _intervals_ns(file: InputFile, start: str, end: str, reject: RejectCallback) -> Iterator[int]:
    """Yield the nanoseconds from the event `start` to the event `end` for each valid line."""
    first, second = _event(start), _event(end)
    lines = (line for text in file.lines() for line in split_lines(file.decode(text)))
    for number, line in enumerate(lines, 1):
        match = _LINE.fullmatch(line)
        before_poll_ns = _before_poll_ns(match) if match else None
        if before_poll_ns:
            yield before_poll_ns[first] - before_poll_ns[second]
        elif file.redecode(line).strip():
            reject(f"line {number} is not a whole wr_log entry", 1)


def _event(name: str) -> str:
    """Return the event that a column's name refers to, with or without its `_sge_ts` suffix."""
    event = name.lower().removesuffix("_sge_ts")
    if event not in EVENTS:
        raise Error(f"a wr_log has no column {name!r}; choose post, cqe or poll (or post_sge_ts)")
    return event


def _before_poll_ns(match: re.Match[str]) -> dict[str, int] | None:
    """Return how many nanoseconds before the poll each event was, or None for an invalid line.

    The kernel's value for the completion is wrong if its unsigned subtraction wrapped. It is then
    recomputed from the ticks, at the rate that the interval from post to poll implies.
    """
    post, cqe, poll = (int(match[event], 16) for event in EVENTS)
    post_ns, cqe_ns = int(match["post_ns"]), int(match["cqe_ns"])
    post_ticks, cqe_ticks = (shortest_step(poll - ticks, 2**_TICK_BITS) for ticks in (post, cqe))
    if post_ticks <= 0 or post_ns >= 2**62:
        return None
    cqe_from_ticks_ns = cqe_ticks * post_ns // post_ticks
    if cqe_ticks != poll - cqe or cqe_ticks < 0:  # the kernel's unsigned difference has wrapped
        cqe_ns = cqe_from_ticks_ns
    elif match.end("cqe_ns") == len(match.string) and seems_truncated(cqe_ns, cqe_from_ticks_ns):
        return None
    return {"post": post_ns, "cqe": cqe_ns, "poll": 0} if abs(cqe_ns) < 2**62 else None


WR_LOG = IntervalFormat(
    "wr_log", lambda file: bool(_START.match(file.opening)), _intervals_ns, _NO_WALL_TIME
)
