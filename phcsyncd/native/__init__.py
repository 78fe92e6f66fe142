"""The C extension `_core`, with the Python types that it takes and returns.

C is used for what Python can't do: atomic access to shared memory, clock reads that must be close
together, and conversion at the cost of a few nanoseconds. No other module imports `_core`, and
_core.pyi documents it.

- include/ is the header-only reader that users' programs include. It is the only implementation of
  conversion, and the extension wraps it. phcsync.h is its interface, and phcsync/ the rest.
- The C files in this folder are the extension. native.h says how they fit together.
- library/ compiles the header into libphcsync.
- bulk/ is a second extension, with the inner loops over users' files.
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
LineMonitor = _core.LineMonitor
address = _core.address
bracket = _core.bracket
count_following = _core.count_following
expand_pieces = _core.expand_pieces
find_periods = _core.find_periods
has_name_passed = _core.has_name_passed
find_record = _core.find_record
load_words = _core.load_words
publish_state = _core.publish_state
read_clock_page = _core.read_clock_page
read_cpu = _core.read_cpu
read_register = _core.read_register
store_words = _core.store_words
widen_by_rows = _core.widen_by_rows

INCLUDE_DIR = os.path.join(os.path.dirname(__file__), "include")
#: The size of a Piece, in batch.h: the run-length encoded part of a batch's answers.
PIECE_BYTES = 24
#: An Archive's boot numbers must be below this, because they have 16 bits and the last is reserved.
MAX_BOOTS = 2**16 - 1

_core.set_statuses((None, *Status))


class ArchiveRun(NamedTuple):
    """One run of an Archive: consecutive positions of one epoch, and where their records are."""

    #: The packed segments at the run's two ends.
    first: bytes
    last: bytes
    #: How many positions the run covers.
    span: int
    stamp_mask: int
    #: If the counter's width is not known, each stamp is assumed to wrap at its own width, up to
    #: this: the narrowest wrap that a counter with wider stamps may have.
    wrap_mask: int
    is_width_known: bool
    #: Runs with the same id are of one epoch, and give the same time for the same position.
    epoch_id: int
    path: bytes = b""
    #: An open descriptor for the file. With -1, `path` is opened for each read.
    fd: int = -1
    #: Where the first record lies, in bytes.
    offset: int = 0
    #: How many records there are. If they were lost this is 0, and the run gives no answers:
    #: `first` then gives only a rough time, by which the run competes for a stamp.
    records: int = 0
    #: The number of the run's boot, which a batch keeps with each answer, or 0 if it is not known.
    boot: int = 0
    #: Whether a stamp in this run has two readings if its low 16 bits are zero, as on mlx4.
    may_lack_carry: bool = False


class BootDays(NamedTuple):
    """The part of the UTC history that an answer needs: its boot, and the days that it spans.

    Days are counted from 1970, and are those of the earliest and the latest time in its bound.
    """

    boot: int
    first_day: int
    last_day: int


class TimeWindow(NamedTuple):
    """The times on CLOCK_REALTIME, both ends included, in which a stamp is looked up."""

    since_ns: int = -(2**63)
    until_ns: int = 2**63 - 1
    #: If this is given, the stamp's occurrence nearest to it is used. Otherwise the window must
    #: contain only one occurrence.
    near_ns: int | None = None


class BatchOptions(NamedTuple):
    """The timescale that a batch is converted to, and whether its answers are checked."""

    tai: bool = False
    checked: bool = True
    #: The fields of each TaiSetting as int64s, oldest first. They supply the TAI offset for
    #: segments that recorded none.
    tai_settings: bytes = b""
    #: If this is given, times are on this PHC. It may be the finder that converts the batch.
    phc: Finder | None = None


class SystemClocks(NamedTuple):
    """A reading of the system's clocks, during which the system clock was not stepped."""

    #: Readings of CLOCK_MONOTONIC_RAW and CLOCK_REALTIME, each simultaneous to within `pair_ns`.
    pairs: list[tuple[int, int]]
    pair_ns: int
    #: CLOCK_REALTIME - CLOCK_MONOTONIC, which changes only at a step.
    step_ns: int
    tai_offset_s: int
    #: CLOCK_BOOTTIME - CLOCK_MONOTONIC, which is the time that the host has spent suspended.
    suspended_ns: int


def read_system(pairs: int = 1) -> SystemClocks:
    """Read the system's clocks, with 1 to 16 pairs of RAW and CLOCK_REALTIME."""
    return tuple.__new__(SystemClocks, _core.read_system(pairs))


#: The same as a plain tuple, which spares a sampler a Python call at each burst.
read_system_fields = _core.read_system
