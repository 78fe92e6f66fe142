"""Answers: a Time for one stamp, and Times for a batch."""

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any, Literal, overload

from phcsyncd import _native
from phcsyncd._native import Time as Time
from phcsyncd.status import Status

#: The time of a stamp that got none: INT64_MIN, which is NumPy's NaT.
NO_TIME = -(2**63)
#: Its bound, so that a test of the bound fails safe.
NO_BOUND = 2**63 - 1

_HUGE_PAGE_BYTES = 2 << 20

_native.set_statuses((None, *Status))


def no_time(status: int) -> Time:
    return Time(NO_TIME, NO_BOUND, status, 0)


class Times(Sequence[Time]):
    """A batch's answers: a sequence of Time, kept as one buffer a field."""

    __slots__ = ("bound_ns", "epoch", "status", "time_ns")

    def __init__(self, count: int) -> None:
        self.time_ns = _column(count * 8, "q")
        self.bound_ns = _column(count * 8, "q")
        self.status = _column(count, "B")
        self.epoch = _column(count * 4, "I")

    def __len__(self) -> int:
        return len(self.status)

    @overload
    def __getitem__(self, index: int) -> Time: ...
    @overload
    def __getitem__(self, index: slice) -> list[Time]: ...
    def __getitem__(self, index: Any) -> Any:
        fields = self.time_ns[index], self.bound_ns[index], self.status[index], self.epoch[index]
        return list(map(Time, *fields)) if isinstance(index, slice) else Time(*fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Times({self[:3]!r}{f' and {len(self) - 3} more' if len(self) > 3 else ''})"

    def _put(self, index: int, time: Time) -> None:
        self.time_ns[index], self.bound_ns[index] = time.time_ns, time.bound_ns
        self.status[index], self.epoch[index] = time.status, time.epoch


def _column(size: int, code: Literal["q", "B", "I"]) -> memoryview:
    if size < _HUGE_PAGE_BYTES:
        return memoryview(bytearray(size)).cast(code)
    # Faulting in small pages would take longer than the conversion.
    memory = mmap.mmap(-1, size + -size % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size].cast(code)
