"""Answers: a Time for one stamp, and Times for a batch."""

import contextlib
import mmap
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, overload

from phcsyncd import frames, native
from phcsyncd.native import Time as Time

#: The time of a stamp that got none: INT64_MIN, which is NumPy's NaT.
NO_TIME = -(2**63)
#: Its bound, so that a test of the bound fails safe.
NO_BOUND = 2**63 - 1

_HUGE_PAGE_BYTES = 2 << 20


def no_time(status: int) -> Time:
    return Time(NO_TIME, NO_BOUND, status, 0)


class Times(Sequence[Time]):
    """A batch's answers: a sequence of Time, kept as one buffer a field."""

    def __init__(self, count: int) -> None:
        self.time_ns = _memory(count * 8).cast("q")
        #: The other fields, once for each stretch of stamps that share them.
        self._pieces = memoryview(b"")
        # Not cached_property, whose lock a fork could inherit while it is held.
        self._columns: dict[str, memoryview] = {}
        self._index: Any = None

    @property
    def bound_ns(self) -> memoryview:
        return self._column("bound_ns", "q")

    @property
    def status(self) -> memoryview:
        return self._column("status", "B")

    @property
    def epoch(self) -> memoryview:
        return self._column("epoch", "I")

    def to_pandas(self) -> Any:
        """A DataFrame over the same memory, with nulls where there is no time.

        If the stamps were a Series, it has their index.
        """
        return frames.to_pandas(self, self._index)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """What `pyarrow.table`, Polars and DuckDB ask for."""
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
        if "polars" in sys.modules:  # it may be Polars that asks
            frames.introduce_to_polars(Time)
        return map(Time, self.time_ns, self.bound_ns, self.status, self.epoch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (len(self), [c.tobytes() for c in columns_of(self)], self._index)

    def __repr__(self) -> str:
        return f"Times({self[:3]!r}{f' and {len(self) - 3} more' if len(self) > 3 else ''})"

    def _column(self, field: str, code: Literal["q", "B", "H", "I"]) -> memoryview:
        if field not in self._columns:
            column = _memory(len(self) * struct.calcsize(code))
            native.spell_out(self._pieces, field, column)
            self._columns[field] = column.cast(code)
        return self._columns[field]


def _unpickled(count: int, columns: Sequence[bytes], index: Any) -> Times:
    times = Times(count)
    for column, data in zip(columns_of(times), columns, strict=True):
        column[:] = memoryview(data).cast(column.format)  # type: ignore[call-overload]
    times._index = index  # noqa: SLF001
    return times


def indexed_as(stamps: Any, times: Times) -> Times:
    times._index = frames.index_of(stamps)  # noqa: SLF001
    return times


def columns_of(times: Times) -> tuple[memoryview, memoryview, memoryview, memoryview]:
    return times.time_ns, times.bound_ns, times.status, times.epoch


def boots_of(times: Times) -> memoryview:
    """For answers from a history: the number of each one's boot."""
    return times._column("boot", "H")  # noqa: SLF001


def put(times: Times, index: int, time: Time) -> None:
    times.time_ns[index], times.bound_ns[index] = time.time_ns, time.bound_ns
    times.status[index], times.epoch[index] = time.status, time.epoch


def joined(parts: Sequence[Times]) -> Times:
    times = Times(sum(map(len, parts)))
    for field in ("time_ns", "bound_ns", "status", "epoch"):
        getattr(times, field).cast("B")[:] = b"".join(getattr(part, field) for part in parts)
    return times


class Found(NamedTuple):
    times: Times
    #: How many have no time on the timescale. A want of a bound to UTC is not counted.
    refused: int


def find_all(
    finder: native.Finder,
    stamps: memoryview,
    window: native.TimeWindow | None,
    search: native.Search,
) -> Found:
    # Room for a piece a stamp costs nothing until it is touched.
    times, pieces = Times(len(stamps)), _memory(len(stamps) * native.PIECE_BYTES)
    refused, count = finder.convert_into(stamps, times.time_ns, pieces, window, search)
    times._pieces = pieces[: count * native.PIECE_BYTES]  # noqa: SLF001
    return Found(times, refused)


def _memory(size: int) -> memoryview:
    if size < _HUGE_PAGE_BYTES:
        return memoryview(bytearray(size))
    # Faulting in small pages would take longer than the conversion.
    memory = mmap.mmap(-1, size + -size % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size]
