"""The results of converting stamps: a `Time` for one stamp, and `Times` for a batch.

`Time` is implemented in C. `Times` stores a batch as one buffer for each field, so that NumPy,
Arrow and pandas can use it without a copy. Consecutive stamps usually share a bound, status and
epoch, so the C code writes those fields run-length encoded, and each is expanded only when it is
first read.

The functions here build and edit batches for the rest of the package. They are not methods, so that
they stay out of the public interface of `Times`.
"""

import contextlib
import mmap
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from phcsyncd import frames, native
from phcsyncd.native import Time as Time

#: The time of a stamp that got none: INT64_MIN, which is NumPy's NaT.
NO_TIME = -(2**63)
#: The bound of a stamp that got no time: INT64_MAX, so that any test against a limit fails.
NO_BOUND = 2**63 - 1

_HUGE_PAGE_BYTES = 2 << 20


def no_time(status: int) -> Time:
    """Return the answer for a stamp that got no time, with the status that says why."""
    return Time(NO_TIME, NO_BOUND, status, 0)


if TYPE_CHECKING:
    _TimeSequence = Sequence[Time]
else:

    class _TimeSequence:
        """The methods that `collections.abc.Sequence` supplies, without that base class.

        Polars reads every instance of Sequence item by item, and would make a `Times` into one
        column of Python objects. For any other object it uses `__arrow_c_stream__`.
        """

        __contains__ = Sequence.__contains__
        __reversed__ = Sequence.__reversed__
        count = Sequence.count
        index = Sequence.index


class Times(_TimeSequence):
    """The answers for a batch of stamps, in the same order as the stamps.

    It behaves as a sequence of `Time`: it has a length, and can be indexed, sliced and iterated.
    For speed, use the fields, each of which is a buffer that `numpy.asarray` takes without a copy:

    - `time_ns` (int64): the time in nanoseconds, or NO_TIME if the stamp got none.
    - `bound_ns` (int64): the most that the time can be wrong by, or NO_BOUND.
    - `status` (uint8): the value of a `Status`.
    - `epoch` (uint32): a number that changes at each discontinuity of the counter, such as a reset.

    For a table, call `to_pandas`, or pass the object to `pyarrow.table`, `polars.DataFrame` or
    DuckDB.
    """

    def __init__(self, count: int) -> None:
        self.time_ns = _allocate(count * 8).cast("q")
        #: The other fields, run-length encoded: a piece for each stretch of equal values.
        self._pieces = memoryview(b"")
        # The columns that have been expanded from the pieces. cached_property is avoided, because a
        # forked child could inherit its lock while the lock is held.
        self._columns: dict[str, memoryview] = {}
        #: The index of the pandas Series that the stamps came from, if any.
        self._index: Any = None

    @property
    def bound_ns(self) -> memoryview:
        """The most that each time can be wrong by, as int64. It is NO_BOUND if there is no time."""
        return self._column("bound_ns", "q")

    @property
    def status(self) -> memoryview:
        """The `Status` of each answer, as uint8."""
        return self._column("status", "B")

    @property
    def epoch(self) -> memoryview:
        """The epoch of each answer, as uint32. A reset of the counter begins a new epoch."""
        return self._column("epoch", "I")

    def to_pandas(self) -> Any:
        """Return a pandas DataFrame that shares this memory, with nulls where there is no time.

        If the stamps were given as a Series, the DataFrame has that Series' index.
        """
        return frames.to_pandas(self, self._index)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Export the answers by the Arrow PyCapsule interface, for pyarrow, Polars and DuckDB."""
        return frames.to_arrow(self).__arrow_c_stream__(requested_schema)

    def __len__(self) -> int:
        return len(self.time_ns)

    @overload
    def __getitem__(self, index: int) -> Time: ...
    @overload
    def __getitem__(self, index: slice) -> list[Time]: ...
    def __getitem__(self, index: Any) -> Any:
        fields = self.time_ns[index], self.bound_ns[index], self.status[index], self.epoch[index]
        return list(map(Time, *fields)) if isinstance(index, slice) else Time(*fields)

    def __iter__(self) -> Iterator[Time]:
        return map(Time, self.time_ns, self.bound_ns, self.status, self.epoch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence | Times) and list(self) == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (len(self), [c.tobytes() for c in columns_of(self)], self._index)

    def __repr__(self) -> str:
        return f"Times({self[:3]!r}{f' and {len(self) - 3} more' if len(self) > 3 else ''})"

    def _column(self, field: str, code: Literal["q", "B", "H", "I"]) -> memoryview:
        """Return a field's buffer, expanding it from the pieces at the first call."""
        if field not in self._columns:
            column = _allocate(len(self) * struct.calcsize(code))
            native.expand_pieces(self._pieces, field, column)
            self._columns[field] = column.cast(code)
        return self._columns[field]


def _unpickle(count: int, columns: Sequence[bytes], index: Any) -> Times:
    """Rebuild a `Times` from the state that `Times.__reduce__` saved."""
    times = Times(count)
    for column, data in zip(columns_of(times), columns, strict=True):
        column[:] = memoryview(data).cast(column.format)  # type: ignore[call-overload]
    times._index = index  # noqa: SLF001
    return times


def with_index_of(stamps: Any, times: Times) -> Times:
    """Give `times` the index of `stamps` if that is a pandas Series, and return `times`."""
    times._index = frames.series_index(stamps)  # noqa: SLF001
    return times


def columns_of(times: Times) -> tuple[memoryview, memoryview, memoryview, memoryview]:
    """Return the four public buffers, in the order of the fields of `Time`."""
    return times.time_ns, times.bound_ns, times.status, times.epoch


def boot_numbers_of(times: Times) -> memoryview:
    """Return the number of the boot that each answer is from. Only a history sets these."""
    return times._column("boot", "H")  # noqa: SLF001


def set_answer(times: Times, index: int, time: Time) -> None:
    """Overwrite one answer of a batch."""
    times.time_ns[index], times.bound_ns[index] = time.time_ns, time.bound_ns
    times.status[index], times.epoch[index] = time.status, time.epoch


def concatenate_times(parts: Sequence[Times]) -> Times:
    """Return a new batch that holds the four public fields of several batches, end to end."""
    times = Times(sum(map(len, parts)))
    for field in ("time_ns", "bound_ns", "status", "epoch"):
        getattr(times, field).cast("B")[:] = b"".join(getattr(part, field) for part in parts)
    return times


class BatchResult(NamedTuple):
    """A batch's answers, with a count that lets callers skip the search for refused stamps."""

    times: Times
    #: How many stamps got no time on the timescale. Those that lack only a bound to UTC are not
    #: counted, and nor are zeros that are out of range.
    refused: int


def convert_with_finder(
    finder: native.Finder,
    stamps: memoryview,
    window: native.TimeWindow | None,
    options: native.BatchOptions,
) -> BatchResult:
    """Convert a buffer of uint64 stamps in one call to C, within `window` if one is given.

    The call is to `finder_convert_into` in native/finder.c, for every kind of store.
    """
    # Allow for the worst case of one piece for each stamp. Untouched pages use no memory.
    times, pieces = Times(len(stamps)), _allocate(len(stamps) * native.PIECE_BYTES)
    refused, count = finder.convert_into(stamps, times.time_ns, pieces, window, options)
    times._pieces = pieces[: count * native.PIECE_BYTES]  # noqa: SLF001
    return BatchResult(times, refused)


def _allocate(size: int) -> memoryview:
    """Return a writable buffer of zeros, in huge pages if it is large enough.

    For a large batch, faulting in 4 KiB pages would take longer than the conversion itself.
    """
    if size < _HUGE_PAGE_BYTES:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size + -size % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size]
