"""The count by status that closes a conversion, with what went wrong."""

import collections
from collections.abc import Callable, Sequence

from phcsyncd.columns import BLANK, INVALID, MAX_REASONS, WORDS
from phcsyncd.reader.causes import explain
from phcsyncd.status import ADVICE, Cause, Status


class Tally:
    def __init__(self, allows_blank: bool = False) -> None:
        self._allows_blank = allows_blank
        #: Begins each note, where several files are counted together.
        self.prefix = ""
        self._counts: collections.Counter[int] = collections.Counter()
        self._notes: list[str] = []
        self._causes: collections.Counter[Cause] = collections.Counter()
        self._examples: dict[Cause, str] = {}
        #: By why stamps are unaligned, where the first was.
        self._unaligned: dict[str, str] = {}
        self._warnings: dict[str, str] = {}
        #: The logs that may still be refused. Piped output is held while there are any, because
        #: rows can't be recalled.
        self.doubters: set[object] = set()
        self.has_released = False

    @property
    def untimed(self) -> int:
        """How many stamps lack a time that they should have."""
        lacking = sum(count for status, count in self._counts.items() if status > Status.STEPPED)
        return lacking - self._counts[BLANK] * self._allows_blank

    def add(self, statuses: bytes) -> None:
        while statuses:
            rest = statuses.translate(None, statuses[:1])
            self._counts[statuses[0]] += len(statuses) - len(rest)
            statuses = rest

    def add_causes(
        self, causes: bytearray, stamps: Sequence[int], where: Callable[[int], str]
    ) -> None:
        for cause in Cause if causes != bytes(len(causes)) else ():
            if (row := causes.find(cause)) >= 0:
                self._causes[cause] += causes.count(cause)
                if cause not in self._examples:
                    advice = explain(cause, stamps[row])
                    self._examples[cause] = f"{self.prefix}{where(row)}: {advice}"

    def add_unaligned(self, place: str, why: str) -> None:
        self._unaligned.setdefault(why, self.prefix + place)

    def warn(self, kind: str, text: str) -> None:
        """Unlike a note it is always shown, but only the first of its kind."""
        self._warnings.setdefault(kind, self.prefix + text)

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings.values())

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def note(self, *texts: str) -> None:
        for text in (self.prefix + text for text in texts):
            if len(self._notes) < MAX_REASONS and text not in self._notes:
                self._notes.append(text)

    def reject(self, text: str, stamps: int) -> None:
        """Count stamps that could not even be found, and say why."""
        self._counts[INVALID] += stamps
        self.note(text)

    def summary(self) -> list[str]:
        counts, total = sorted(self._counts.items()), self._counts.total()
        advice = [
            f"{WORDS[status]}: {ADVICE[status]}"
            for status, _ in counts
            if status in ADVICE and status not in (Status.OUT_OF_RANGE, Status.UNALIGNED)
        ]
        advice += [
            f"{count} out_of_range, first at {self._examples[cause]}"
            for cause, count in sorted(self._causes.items())
        ]
        unaligned = [f"unaligned, first at {at}: {why}" for why, at in self._unaligned.items()]
        advice += unaligned[:MAX_REASONS]
        if more := len(unaligned[MAX_REASONS:]):
            advice.append(f"unaligned for {more} more reasons, which the report of `align` gives")
        if self._counts[BLANK] and not self._allows_blank:
            advice.append("blank: a cell has no stamp; if that is as expected, give --allow-blank")
        parts = ", ".join(f"{count} {WORDS[status]}" for status, count in counts)
        return [
            *self._notes,
            *advice,
            *self.warnings,
            f"{total} stamps{': ' if parts else ''}{parts}",
        ]
