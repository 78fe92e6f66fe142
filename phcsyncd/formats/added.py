"""The columns that a table gains when it is written again: some numbers, a status, and any axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from phcsyncd.answers import NO_TIME
from phcsyncd.columns import DELAY_WORDS, WORDS
from phcsyncd.errors import Error
from phcsyncd.native import bulk

TIME_SUFFIX, BOUND_SUFFIX, AXIS_SUFFIX = "_time_ns", "_bound_ns", "_axis"


@dataclass(frozen=True, eq=False)
class Addition:
    """A kind of them."""

    #: The last is the status's.
    suffixes: tuple[str, ...]
    words: Mapping[int, str]
    #: For a table that has them already.
    cure: str
    #: What their names begin with. With none, each column of stamps gains its own.
    stem: str = ""
    #: So many of its numbers, from the first, are too long for many readers of JSON.
    long_numbers: int = 0
    #: The status is followed by the axis that the numbers are on.
    has_axis: bool = False

    def stems(self, stamps: Sequence[str]) -> Sequence[str]:
        return [self.stem] if self.stem else stamps

    def names(self, stamps: Sequence[str]) -> list[str]:
        suffixes = self.suffixes + (AXIS_SUFFIX,) * self.has_axis
        return [stem + suffix for stem in self.stems(stamps) for suffix in suffixes]

    def refusal(self, file_name: str, column: str) -> Error:
        return Error(f"{file_name} already has a column {column!r}; {self.cure}")


TIMES = Addition(
    (TIME_SUFFIX, BOUND_SUFFIX, "_status"),
    WORDS,
    "convert the original file",
    long_numbers=1,
    has_axis=True,
)
DELAYS = Addition(
    ("_ns", "_least_ns", "_most_ns", "_status"),
    DELAY_WORDS,
    "--delays adds one of that name, so rename it, or align the original file",
    "delay",
)


class Added(NamedTuple):
    """One stem's cells in some rows."""

    #: Of int64. A cell is blank if it, or its row's first, is NO_TIME.
    numbers: Sequence[memoryview]
    #: Keys of Addition.words.
    status: memoryview
    #: Different ASCII texts, and for each row a uint32 index into them. A row whose first number is
    #: NO_TIME has a blank axis. All stems of a batch have the same texts.
    axes: Sequence[str] = ()
    axis_codes: "bulk.Integers | bytes" = b""


def has_blanks(numbers: memoryview) -> bool:
    return bulk.outline(numbers, NO_TIME).present < len(numbers)
