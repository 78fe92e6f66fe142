"""All the C, and its typed face. No other module imports `_core`.

C is for memory ordering, tight clock reads and conversion. include/phcsync.h is the one
implementation of conversion, which the extension wraps and users' programs include.
"""

import os
from typing import NamedTuple

from phcsyncd.native import _core
from phcsyncd.status import Status

# _core.pyi describes these.
Time = _core.Time
Finder = _core.Finder
Timeline = _core.Timeline
Archive = _core.Archive
Reader = _core.Reader
address = _core.address
bracket = _core.bracket
count_following = _core.count_following
find_periods = _core.find_periods
find_record = _core.find_record
load_words = _core.load_words
read_clock_page = _core.read_clock_page
read_cpu = _core.read_cpu
read_register = _core.read_register
spell_out = _core.spell_out
store_words = _core.store_words
widen_by_rows = _core.widen_by_rows

INCLUDE_DIR = os.path.join(os.path.dirname(__file__), "include")
#: The size of batch.h's Piece.
PIECE_BYTES = 24
#: An Archive numbers its boots below this.
MOST_BOOTS = 2**16 - 1

_core.set_statuses((None, *Status))


class ArchiveRun(NamedTuple):
    """Positions that a counter passed in one epoch, and the records that give their times."""

    #: The segments at its ends, packed.
    first: bytes
    last: bytes
    span: int
    stamp_mask: int
    #: If the width is not known, the narrowest that a counter with wider stamps may have.
    wrap_mask: int
    is_width_known: bool
    #: Runs that share this give one time for one position.
    epoch_id: int
    path: bytes = b""
    #: Without one, the file is opened whenever it is read.
    fd: int = -1
    offset: int = 0
    #: 0 if the records were lost. `first` then gives a rough time, and no answer.
    records: int = 0
    #: The number of its boot, which a batch keeps with each answer. 0 if that is not known.
    boot: int = 0


class Window(NamedTuple):
    """A boot, and the days since 1970 in which an answer's bound begins and ends."""

    boot: int
    first_day: int
    last_day: int


class TimeWindow(NamedTuple):
    """The times, by CLOCK_REALTIME, among which a stamp's moment is sought."""

    since_ns: int = -(2**63)
    until_ns: int = 2**63 - 1
    #: If it is given, the moment nearest to it wins. Otherwise there must be only one.
    near_ns: int | None = None


class Search(NamedTuple):
    """What a batch asks for."""

    tai: bool = False
    checked: bool = True
    #: The fields of each TaiSetting as int64s, oldest first.
    tai_settings: bytes = b""
    #: Times are given as this clock's stamps. It may be the batch's own.
    phc: Finder | None = None


class SystemClocks(NamedTuple):
    """The system's clocks at one moment, with no step among the reads."""

    #: CLOCK_MONOTONIC_RAW and CLOCK_REALTIME, each pair true to within `pair_ns`.
    pairs: list[tuple[int, int]]
    pair_ns: int
    #: CLOCK_REALTIME - CLOCK_MONOTONIC.
    step_ns: int
    tai_offset_s: int
    #: CLOCK_BOOTTIME - CLOCK_MONOTONIC.
    suspended_ns: int


def read_system(pairs: int = 1) -> SystemClocks:
    return SystemClocks._make(_core.read_system(pairs))
