from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, final, overload

from _typeshed import ReadableBuffer, WriteableBuffer

from phcsyncd.native import ArchiveRun, Search, TimeWindow, Window
from phcsyncd.status import Status

_T = TypeVar("_T")
# time_ns, bound_ns, status and epoch
_Columns: TypeAlias = tuple[memoryview, memoryview, memoryview, memoryview]

@final
class Time:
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
    # Returns how many stamps got no time, and how many pieces were written.
    def convert_into(
        self,
        stamps: ReadableBuffer,
        time_ns: WriteableBuffer,
        pieces: WriteableBuffer,
        window: TimeWindow | None,
        search: Search,
        /,
    ) -> tuple[int, int]: ...
    # The time of the moment nearest to the window's near_ns, or else its earliest, and whether
    # that moment is recorded
    def find_moment(
        self, stamp: int, window: TimeWindow, recorded_only: bool, /
    ) -> tuple[int, bool] | None: ...
    # The fields of a Stamp
    def to_stamp(self, time_ns: int, checked: bool, /) -> tuple[int, int, int, int]: ...

@final
class Timeline(Finder):
    @overload
    def __new__(cls, runtime_dir: bytes, name: str, /) -> Timeline: ...
    @overload
    def __new__(cls, memory: ReadableBuffer, /) -> Timeline: ...
    def convert_at(self, stamp: int, now_ns: int, /) -> Time: ...
    def convert_checked_at(
        self, stamp: int, realtime_ns: int, raw_ns: int, pair_ns: int, /
    ) -> Time: ...
    def header(self) -> bytes: ...
    # Whether a UTC file is mapped, and a daemon has written it within the last two seconds or so
    def is_utc_kept_up(self) -> bool: ...
    def system_line(self) -> tuple[int, int, int]: ...
    # Takes the system's line from before the batch was converted
    def widen_to_utc(self, columns: _Columns, line: tuple[int, int, int], /) -> None: ...
    # The state with its runs, and up to `most` of the ring's slots
    def snapshot(self, begin: int = 0, most: int = 0, /) -> tuple[bytes, bytes]: ...

@final
class Archive(Finder):
    # For one thread, and for any Reader. `gaps` are packed, one after another.
    # `keeper` is kept alive, with the descriptors that it owns. With `held`, the
    # runs' offsets are into that and no file, and records need no checksums. What no segment covers
    # has the status `uncovered`, but for a stamp that is zero or wider than `stamp_mask`.
    def __new__(
        cls,
        runs: tuple[ArchiveRun, ...],
        gaps: bytes,
        wrap_mask: int,
        keeper: object,
        held: bytes = ...,
        uncovered: int = Status.OUT_OF_RANGE,
        stamp_mask: int = 0,
        /,
    ) -> Archive: ...
    # Limits every later question to a window
    def limit(self, since_ns: int, until_ns: int, /) -> None: ...
    # A run that a stamp needed, with its damaged record, or with None if its file has changed
    def take_damage(self) -> tuple[int, int | None] | None: ...

class Reader:
    # What `convert` tries before `_convert`. With no PHC, an unchanged finder keeps its own.
    def _use(self, finder: Finder | None, phc: Finder | None, /) -> None: ...
    def convert(
        self,
        stamp: int,
        *,
        near_ns: int | None = None,
        within_ns: int | None = None,
        to: str = "realtime",
        checked: bool = True,
    ) -> Time: ...

def address(buffer: ReadableBuffer, /) -> int: ...
def spell_out(pieces: ReadableBuffer, field: str, column: WriteableBuffer, /) -> None: ...
def set_statuses(by_number: tuple[Any, ...], /) -> None: ...
def load_words(file: ReadableBuffer, offset: int, size: int, /) -> bytes: ...
def store_words(file: WriteableBuffer, offset: int, data: ReadableBuffer, /) -> None: ...

# Widens the answers of one window to UTC. Returns the fields of the next, if any answer is left.
def widen_by_rows(
    columns: _Columns,
    boots: WriteableBuffer,
    window: Window,
    since_ns: ReadableBuffer,
    bound_ns: ReadableBuffer,
    /,
) -> tuple[int, int, int] | None: ...

# The offset of the first sound record, or -1
def find_record(data: ReadableBuffer, /) -> int: ...

# How many records after the first carry its run on with no gap, ending with a sound one
def count_following(data: ReadableBuffer, /) -> int: ...

# The offset of the next sound UTC record, or else the end; how many periods adjoin from there, or 0
# for a record of another kind; and the earliest and the latest time in them
def find_periods(data: ReadableBuffer, offset: int, /) -> tuple[int, int, int, int]: ...

# The fields of SystemClocks
def read_system(pairs: int, /) -> tuple[list[tuple[int, int]], int, int, int, int]: ...

# RAW before, what was read, RAW after
def bracket(read: Callable[[], _T], /) -> tuple[int, _T, int]: ...
def read_cpu() -> tuple[int, int, int]: ...

# The same, or None if the high word would not stand still
def read_register(page: ReadableBuffer, offset: int, /) -> tuple[int, int, int] | None: ...

# None while the kernel is updating the page
def read_clock_page(page: ReadableBuffer, /) -> bytes | None: ...
