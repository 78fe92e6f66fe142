"""The files in a state directory's utc/: their names, and how each is read."""

import os
import time

from phcsyncd.history import day_log
from phcsyncd.history.stored_run import Complain, opened
from phcsyncd.history.utc_records import RECORD_BYTES, SUFFIX, Found, find_blocks
from phcsyncd.units import NS_PER_DAY
from phcsyncd.utc.period import Period

#: Holds the growing period, in two slots that are written in turn.
OPEN_NAME = f"open{SUFFIX}"
SLOT_BYTES = 4096
#: A period that strays further from its day goes to a file that is read for every span.
LONG_SUFFIX = f".long{SUFFIX}"
_REACH_NS = 2 * 3600 * 10**9
#: A reader can overtake a write, so what looks torn is read again after this long.
_WRITE_S = 0.02


def reach_of(day: int) -> tuple[int, int]:
    """No period in a day's file has a span outside these times."""
    return day * NS_PER_DAY - _REACH_NS, (day + 1) * NS_PER_DAY + _REACH_NS


def name_for(period: Period) -> str:
    day = period.since_ns // NS_PER_DAY
    first_ns, last_ns = reach_of(day)
    is_near = all(first_ns <= since and until <= last_ns for since, until in period.spans)
    return f"{day_log.date_of(day)}{SUFFIX if is_near else LONG_SUFFIX}"


def day_of(name: str) -> int | None:
    """None for any but a day's own file."""
    return day_log.day_of(name, SUFFIX)


def read_closed(path: str, complain: Complain) -> list[Found]:
    def on_damage(start: int, end: int) -> None:
        complain(f"{path}: bytes {start} to {end - 1} are damaged; the rest is still used")

    data = _read(path)
    if not data or len(data) % RECORD_BYTES:
        time.sleep(_WRITE_S)
        data = _read(path)
    if not data:
        complain(f"{path} is empty; any other files are still used")
    return find_blocks(data, path, complain, on_damage)


def read_open(path: str, complain: Complain) -> list[Found]:
    """One slot may be torn, as it is being written. The other is then a second older."""
    for wait_s in (0, _WRITE_S):
        time.sleep(wait_s)
        data = _read(path)
        slots = data[:SLOT_BYTES], data[SLOT_BYTES : 2 * SLOT_BYTES]
        found = [f for slot in slots for f in find_blocks(_trim(slot), path, _ignore, _ignore)]
        if found or not data:
            return found
    complain(f"{path} is damaged, so the newest period is lost; any other files are still used")
    return []


def _trim(slot: bytes) -> bytes:
    """Drop the padding, which is slow to search."""
    return slot[: len(slot.rstrip(b"\0")) + RECORD_BYTES]


def _ignore(*_: object) -> None:
    pass


def _read(path: str) -> bytes:
    with opened(path) as fd:
        return os.pread(fd, os.fstat(fd).st_size, 0)
