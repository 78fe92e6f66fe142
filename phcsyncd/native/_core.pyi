"""The types and functions of the extension that is built from the C files in this folder."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar, final, overload

from _typeshed import ReadableBuffer, WriteableBuffer

from phcsyncd.native import ArchiveRun, BatchOptions, BootDays, TimeWindow
from phcsyncd.status import Status

_T = TypeVar("_T")
# The columns of a Times: time_ns, bound_ns, status and epoch.
_Columns: TypeAlias = tuple[memoryview, memoryview, memoryview, memoryview]

@final
class Time:
    """The answer for one stamp. The true time is within `bound_ns` of `time_ns`."""

    def __new__(cls, time_ns: int, bound_ns: int, status: int, epoch: int) -> Time: ...
    @property
    def time_ns(self) -> int: ...
    @property
    def bound_ns(self) -> int: ...
    @property
    def status(self) -> Status: ...
    @property
    def epoch(self) -> int: ...

class Finder:
    """A source of segments in which stamps and times are looked up: a Timeline or an Archive."""

    def convert_into(
        self,
        stamps: ReadableBuffer,
        time_ns: WriteableBuffer,
        pieces: WriteableBuffer,
        window: TimeWindow | None,
        options: BatchOptions,
        /,
    ) -> tuple[int, int]:
        """Convert a batch. Return how many stamps were refused, and how many pieces' room it used.

        The answers' other fields are run-length encoded in `pieces`, which must have PIECE_BYTES
        for each stamp. `expand_pieces` decodes them.
        """

    def find_candidate(
        self, stamp: int, window: TimeWindow, recorded_only: bool, /
    ) -> tuple[int, bool] | None:
        """Return a time at which the counter may have shown the stamp, and whether it is recorded.

        The time is the nearest to the window's `near_ns`, or else the earliest in the window.
        """

    def may_lack_carry(self) -> bool:
        """Return whether a stamp whose low 16 bits are zero may be 65,536 counts early."""

    def to_stamp(self, time_ns: int, checked: bool, /) -> tuple[int, int, int, int]:
        """Return the fields of the time's Stamp."""

@final
class Timeline(Finder):
    """A clock's shared memory, opened by name or read from a buffer that the caller has mapped."""

    @overload
    def __new__(cls, runtime_dir: bytes, name: str, /) -> Timeline: ...
    @overload
    def __new__(cls, memory: ReadableBuffer, /) -> Timeline: ...
    def convert_at(self, stamp: int, now_ns: int, /) -> Time:
        """Convert a stamp with no check, as if the present were `now_ns`."""

    def convert_checked_at(
        self, stamp: int, realtime_ns: int, raw_ns: int, pair_ns: int, /
    ) -> Time:
        """Convert a stamp, checked by the given system clocks, which agree to within `pair_ns`."""

    def header(self) -> bytes:
        """Return a copy of the file's header."""

    def is_utc_current(self) -> bool:
        """Return whether a UTC file is mapped, and was written within about two seconds."""

    def system_line(self) -> tuple[int, int, int]:
        """Return the daemon's prediction of CLOCK_REALTIME: a time, its RAW time, and a rate."""

    def widen_to_utc(self, columns: _Columns, line: tuple[int, int, int], /) -> None:
        """Widen a batch's bounds to UTC, in place. `line` is `system_line()` from before it."""

    def snapshot(self, begin: int = 0, most: int = 0, /) -> tuple[bytes, bytes]:
        """Return consistent copies of the state and of up to `most` segments from `begin` on."""

@final
class Archive(Finder):
    """The stored runs and gaps of one clock, from a history or an alignment.

    Its caches have no lock, so only one thread may call its methods. Any Reader may use it.
    """

    def __new__(
        cls,
        runs: tuple[ArchiveRun, ...],
        gaps: bytes,
        wrap_mask: int,
        owner: object,
        in_memory: bytes = ...,
        uncovered: int = Status.OUT_OF_RANGE,
        stamp_mask: int = 0,
        /,
    ) -> Archive:
        """Make an archive of the runs, and of the gaps, which are packed end to end.

        The archive keeps `owner` alive, so that the runs' descriptors stay open. If `in_memory`
        is given, the runs' offsets are into it and not into files, and its records need no
        checksums. A stamp or a time that no segment covers gets the status `uncovered`, except
        that a stamp which is zero or wider than `stamp_mask` is always OUT_OF_RANGE.
        """

    def limit(self, since_ns: int, until_ns: int, /) -> None:
        """Limit every later lookup of a stamp to this window."""

    def take_corruption(self) -> tuple[int, int | None] | None:
        """Return and clear one fault that a lookup has met, or return None if there is none.

        A fault is the run's index, with the number of its corrupt record, or with None if its file
        has changed or can't be read.
        """

class Reader:
    """The base of Clock. It converts in C where it can, and otherwise calls `self._convert`."""

    def _use(self, finder: Finder | None, phc: Finder | None, /) -> None:
        """Set the finder that `convert` tries first, and the finder of the clock's PHC.

        If `finder` is unchanged and `phc` is None, the PHC's finder is kept.
        """

    def convert(
        self,
        stamp: int,
        *,
        near_ns: int | None = None,
        within_ns: int | None = None,
        to: str = "realtime",
        checked: bool = True,
    ) -> Time:
        """Return the stamp's Time, or raise NoTime."""

def has_name_passed(timeline: Timeline, runtime_dir: bytes, name: str, /) -> bool:
    """Return whether sysfs gives `name` to another device. phcsync/names.h has the rule."""

def address(buffer: ReadableBuffer, /) -> int:
    """Return the address of a buffer's memory."""

def expand_pieces(pieces: ReadableBuffer, field: str, column: WriteableBuffer, /) -> None:
    """Decode a batch's "bound_ns", "status", "epoch" or "boot" into a value for each stamp."""

def set_statuses(by_number: tuple[Any, ...], /) -> None:
    """Give the extension the Status members, each at the index of its number."""

def load_words(file: ReadableBuffer, offset: int, size: int, /) -> bytes:
    """Load 64-bit words from shared memory atomically, and then issue an acquire fence."""

def store_words(files: Sequence[WriteableBuffer], offset: int, data: ReadableBuffer, /) -> None:
    """Issue a release fence, and then store 64-bit words into each file atomically."""

def publish_state(
    files: Sequence[WriteableBuffer],
    state_offset: int,
    state_bytes: int,
    parts: Sequence[tuple[int, ReadableBuffer]],
    /,
) -> None:
    """In each file, fill the copy of the state that readers are not using, and make it current.

    Each part is an offset within the state, and the data to store there.
    """

@final
class LineMonitor:
    """Compares bursts with a timeline's live line, and renews the line while they are quiet.

    It is made from the state that was last published, and is valid until another is.
    """

    def __new__(
        cls, files: Sequence[WriteableBuffer], corridor: tuple[object, ...], unique_counts: int, /
    ) -> Self:
        """`corridor` is a `Corridor`. `unique_counts` stamps from its start have one time only."""

    def renew(
        self,
        readings: Sequence[tuple[int, int, int]],
        pairs: Sequence[tuple[int, int]],
        pair_ns: int,
        /,
    ) -> bool:
        """If a burst is quiet, publish the line from there in every file, and return True."""

def widen_by_rows(
    columns: _Columns,
    boots: WriteableBuffer,
    days: BootDays,
    since_ns: ReadableBuffer,
    bound_ns: ReadableBuffer,
    /,
) -> tuple[int, int, int] | None:
    """Widen the answers that belong to `days` to UTC, by those days' table of the host's bounds.

    Return the fields of the next BootDays that an answer needs, or None once all are widened.
    To learn the first, pass a negative boot. `boots` is overwritten to mark the finished answers.
    """

def find_record(data: ReadableBuffer, /) -> int:
    """Return the offset of the first valid history record, at any alignment, or -1."""

def count_following(data: ReadableBuffer, /) -> int:
    """Return how many records after the first continue its run with no gap, up to a valid one."""

def find_periods(data: ReadableBuffer, offset: int, /) -> tuple[int, int, int, int]:
    """Find the next valid UTC record from `offset`, and the periods that follow it with no gap.

    Return its offset, or the end of the data if there is none; the number of periods, which is 0
    for a record of another kind; and the earliest and the latest time in them.
    """

def read_system(pairs: int, /) -> tuple[list[tuple[int, int]], int, int, int, int]:
    """Return the fields of SystemClocks."""

def bracket(read: Callable[[], _T], /) -> tuple[int, _T, int]:
    """Call `read`, and return CLOCK_MONOTONIC_RAW before it, its result, and RAW after it."""

def read_cpu() -> tuple[int, int, int]:
    """Return RAW before, the CPU's counter, and RAW after."""

def read_register(page: ReadableBuffer, offset: int, /) -> tuple[int, int, int] | None:
    """Return RAW before, a mapped counter, and RAW after, or None if its high word kept moving."""

def read_clock_page(page: ReadableBuffer, /) -> bytes | None:
    """Return a consistent copy of mlx5's clock-info page, or None if the kernel is updating it."""
