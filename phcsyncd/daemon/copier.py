"""Copies one timeline's settled segments to its history."""

import contextlib

from phcsyncd import native
from phcsyncd.errors import Unavailable
from phcsyncd.history.records import Description
from phcsyncd.history.runs import day_files, read_runs
from phcsyncd.history.writer import DayFiles
from phcsyncd.model.segment import SEGMENT, pack_segment
from phcsyncd.timeline.layout import take_snapshot

_BATCH = 1024


class Copier:
    """Follows a timeline's ring, from wherever the history left off."""

    def __init__(self, timeline: native.Timeline, state_dir: str, description: Description) -> None:
        self.timeline, self.description = timeline, description
        self._files = DayFiles(state_dir, description)
        self._next = self._find_place()
        self.close = self._files.close

    def copy(self) -> int:
        """Write all that is new, and return how many segments that was."""
        copied = 0
        while True:
            snapshot = take_snapshot(self.timeline)
            self._next = max(self._next, snapshot.oldest)
            waiting = min(snapshot.state.count - self._next, _BATCH)
            if waiting <= 0:
                return copied
            segments = take_snapshot(self.timeline, self._next, waiting).segments
            self._files.append(segments)
            self._next += len(segments)
            copied += len(segments)
            if self._next == snapshot.state.count:
                return copied

    def _find_place(self) -> int:
        """The ring's number after the newest segment that a day file ends with."""
        snapshot = take_snapshot(self.timeline)
        _, slots = self.timeline.snapshot(snapshot.oldest, snapshot.state.count - snapshot.oldest)
        found = -1
        # After a step back, the file written last need not have the latest date.
        for path in day_files(self._files.folder):
            with contextlib.suppress(Unavailable):
                for run in read_runs(path, lambda _: None)[-1:]:
                    found = max(found, slots.rfind(pack_segment(run.last)) // SEGMENT.size)
        return snapshot.oldest + found + 1
