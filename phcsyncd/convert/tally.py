"""The count by status that closes a conversion, with what went wrong."""

import collections

from phcsyncd.columns import INVALID, MAX_REASONS, WORDS
from phcsyncd.status import ADVICE, Status


class Tally:
    def __init__(self) -> None:
        self._counts: collections.Counter[int] = collections.Counter()
        self._notes: list[str] = []

    @property
    def untimed(self) -> int:
        return sum(count for status, count in self._counts.items() if status > Status.STEPPED)

    def add(self, statuses: bytes) -> None:
        while statuses:
            rest = statuses.replace(statuses[:1], b"")
            self._counts[statuses[0]] += len(statuses) - len(rest)
            statuses = rest

    def note(self, *texts: str) -> None:
        for text in texts:
            if len(self._notes) < MAX_REASONS and text not in self._notes:
                self._notes.append(text)

    def reject(self, text: str, stamps: int) -> None:
        """Count stamps that could not even be found, and say why."""
        self._counts[INVALID] += stamps
        self.note(text)

    def summary(self) -> list[str]:
        counts, total = sorted(self._counts.items()), self._counts.total()
        advice = [f"{WORDS[status]}: {ADVICE[status]}" for status, _ in counts if status in ADVICE]
        parts = ", ".join(f"{count} {WORDS[status]}" for status, count in counts)
        return [*self._notes, *advice, f"{total} stamps{': ' if parts else ''}{parts}"]
