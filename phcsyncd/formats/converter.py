"""Converts a file's stamps batch by batch, and keeps the count that closes a run."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from phcsyncd.answers import Times
from phcsyncd.clock import Clock
from phcsyncd.errors import InvalidStamp
from phcsyncd.formats.source import readable
from phcsyncd.stamps import byte_order_hint, parse_stamp, swapped, unpack
from phcsyncd.status import ADVICE, STATUS_WORDS, Status

#: Two more statuses, for cells that hold no stamp. They exist only in files.
BLANK, INVALID = 254, 255
WORDS = STATUS_WORDS | {BLANK: "blank", INVALID: "invalid"}
MAX_NOTES = 5


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        #: What went wrong, for the first few cases.
        self.notes: list[str] = []

    @property
    def untimed(self) -> int:
        return sum(count for status, count in self.counts.items() if status > Status.STEPPED)

    def add(self, statuses: bytes) -> None:
        while statuses:
            rest = statuses.replace(statuses[:1], b"")
            self.counts[statuses[0]] += len(statuses) - len(rest)
            statuses = rest

    def note(self, text: str) -> None:
        if len(self.notes) < MAX_NOTES and text not in self.notes:
            self.notes.append(text)

    def reject(self, text: str, stamps: int = 1) -> None:
        """Count stamps that could not even be found, and say why."""
        self.counts[INVALID] += stamps
        self.note(text)

    def summary(self) -> list[str]:
        counts = sorted(self.counts.items())
        advice = [f"{WORDS[status]}: {ADVICE[status]}" for status, _ in counts if status in ADVICE]
        parts = ", ".join(f"{count} {WORDS[status]}" for status, count in counts)
        return [*self.notes, *advice, f"{self.counts.total()} stamps{': ' if parts else ''}{parts}"]


class Options(NamedTuple):
    near_ns: int | None = None
    to: str = "realtime"
    is_packed: bool = False


def parse_cells(
    cells: Sequence[str], tally: Tally, where: Callable[[int], str]
) -> tuple["array[int]", dict[int, int]]:
    """Return the stamps, with 0 for each cell that holds none, and those cells' statuses."""
    try:
        joined = "".join(cells)
        if joined.isascii() and joined.encode().isdigit():
            return array("Q", map(int, cells)), {}
    except (ValueError, OverflowError):
        pass
    stamps, faults = array("Q", bytes(8 * len(cells))), {}
    for i, cell in enumerate(cells):
        text = (cell if cell.isascii() else readable(cell)).strip()
        # Spreadsheets keep a long number whole as ="123" or '123.
        text = text.removeprefix("=").strip("\"'") if text[:1] in "=\"'" else text
        try:
            stamps[i] = parse_stamp(text)
        except InvalidStamp as error:
            faults[i] = INVALID if text else BLANK
            if text and len(tally.notes) < MAX_NOTES:
                tally.note(f"{where(i)}: {error}")
    return stamps, faults


class Converter:
    """One column's or interface's stamps, in the file's order: each is sought near the last."""

    def __init__(self, clock: Clock, options: Options, tally: Tally) -> None:
        self.clock, self._options, self._tally = clock, options, tally
        self._cursor = clock._cursor(options.near_ns)
        if self._cursor:
            self._cursor[2] = min(clock._rate(), 2**63 - 1)
        self._has_probed = False

    def convert_cells(self, cells: Sequence[str], where: Callable[[int], str]) -> Times:
        stamps, faults = parse_cells(cells, self._tally, where)
        return self.convert(stamps, where, faults)

    def convert(
        self,
        stamps: "array[int]",
        where: Callable[[int], str],
        faults: dict[int, int] | None = None,
    ) -> Times:
        faults = faults or {}
        if self._options.is_packed:
            stamps = array("Q", stamps)
            for i, stamp in enumerate(stamps):
                try:
                    stamps[i] = unpack(stamp)
                except InvalidStamp as error:
                    stamps[i], faults[i] = 0, INVALID
                    self._tally.note(f"{where(i)}: {error}")
        times = self.clock._convert_batch(
            memoryview(stamps), self._cursor, self._options.to, follow=True
        )
        for i, status in faults.items():
            times.status[i] = status
        statuses = times.status.tobytes()
        self._tally.add(statuses)
        if not self._has_probed and (i := statuses.find(Status.OUT_OF_RANGE)) >= 0:
            self._has_probed = True
            if self.clock._find(swapped(stamps[i]), self._options.near_ns).status.has_time:
                self._tally.note(f"{where(i)}: {byte_order_hint(stamps[i])}")
        return times
