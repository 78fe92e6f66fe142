"""Converts one batch of stamps, and returns the times with what the user should be told.

Tables and captures both come through `convert_columns`. It has each `Converter` prepare one
column's stamps, and passes them together to the input's `StampLog`, which chooses their windows and
looks them up. Each `Converter` then converts its stamps again if the timescale that was asked for
is not CLOCK_REALTIME, and works out why any stamp got no time.

The counts by status, and the explanations, are returned as `Findings`. A command merges those of
all its batches, and prints their summary at the end.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from phcsyncd.answers import Times, concatenate_times
from phcsyncd.columns import BLANK, INVALID, MAX_REASONS, WORDS, Column
from phcsyncd.convert.log import FileDates, RereadPlan, StampLog
from phcsyncd.convert.unwrap import ConvertedCluster, StampStream, StreamBatch
from phcsyncd.convert.window import WindowOptions
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.reader import lookup
from phcsyncd.reader.causes import ConversionRequest, ConversionResult, Diagnosis, explain_cause
from phcsyncd.reader.store import Store, counts_time, handovers_of
from phcsyncd.stamps import explain_not_packed
from phcsyncd.status import ADVICE, Cause, Status


class Findings:
    """The counts by status, the notes and the warnings of a batch or of a whole command.

    A note explains a fault in particular rows, and only the first few notes are kept. A warning is
    always kept, but only the first of each kind.
    """

    def __init__(self, allows_blank: bool = False) -> None:
        """Start with nothing found. With `allows_blank`, a blank cell does not count as a fault."""
        self._allows_blank = allows_blank
        #: The text before each message that is added. It names the file, when a command has
        #: several.
        self.prefix = ""
        self._counts: collections.Counter[int] = collections.Counter()
        self._notes: list[str] = []
        #: How many stamps were `out_of_range` for each cause, and the message for the first of
        #: them.
        self._causes: collections.Counter[Cause] = collections.Counter()
        self._examples: dict[Cause, str] = {}
        #: For each reason that stamps were `unaligned`, where the first such stamp is.
        self._unaligned: dict[str, str] = {}
        self._warnings: dict[str, str] = {}

    @property
    def untimed(self) -> int:
        """Return how many stamps should have got a time, but did not."""
        lacking = sum(count for status, count in self._counts.items() if status > Status.STEPPED)
        return lacking - self._counts[BLANK] * self._allows_blank

    def count(self, statuses: bytes) -> None:
        """Count some answers, given a status byte for each."""
        # A batch has few different statuses, so this makes one pass in C for each of them.
        while statuses:
            rest = statuses.translate(None, statuses[:1])
            self._counts[statuses[0]] += len(statuses) - len(rest)
            statuses = rest

    def count_causes(
        self, causes: bytearray, stamps: Sequence[int], where: Callable[[int], str]
    ) -> None:
        """Count why stamps were `out_of_range`, and explain the first stamp of each cause.

        `causes` has a byte for each stamp, which is 0 if the stamp was not out of range.
        """
        for cause in Cause if causes != bytes(len(causes)) else ():
            if (row := causes.find(cause)) >= 0:
                self._causes[cause] += causes.count(cause)
                if cause not in self._examples:
                    advice = explain_cause(cause, stamps[row])
                    self._examples[cause] = f"{self.prefix}{where(row)}: {advice}"

    def add_unaligned(self, place: str, why: str) -> None:
        """Record where a stamp was `unaligned`, if it is the first for that reason."""
        self._unaligned.setdefault(why, self.prefix + place)

    def warn(self, kind: str, text: str) -> None:
        """Add a warning, unless there is already one of the same kind."""
        self._warnings.setdefault(kind, self.prefix + text)

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings.values())

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def note(self, *texts: str) -> None:
        """Add notes, except for repeats and for any beyond the first `MAX_REASONS`."""
        for text in (self.prefix + text for text in texts):
            if len(self._notes) < MAX_REASONS and text not in self._notes:
                self._notes.append(text)

    def reject(self, text: str, stamps: int) -> None:
        """Count as invalid some stamps that a codec could not locate, and note why.

        If there are none, nothing else would show that input was passed over, so it is a warning.
        """
        if stamps:
            self._counts[INVALID] += stamps
            self.note(text)
        else:
            self.warn(text, text)

    def merge(self, other: Self) -> None:
        """Add the findings of a later batch to these. Its messages get this object's prefix."""
        self._counts.update(other._counts)
        self._causes.update(other._causes)
        self.note(*other._notes)
        for cause, example in other._examples.items():
            self._examples.setdefault(cause, self.prefix + example)
        for why, place in other._unaligned.items():
            self.add_unaligned(place, why)
        for kind, text in other._warnings.items():
            self.warn(kind, text)

    def summary(self) -> list[str]:
        """Return the lines that end a conversion: notes, advice, warnings, and last the counts."""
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
        by_status = ", ".join(f"{count} {WORDS[status]}" for status, count in counts)
        return [
            *self._notes,
            *advice,
            *self.warnings,
            f"{total} stamps{': ' if by_status else ''}{by_status}",
        ]


class InputSettings(NamedTuple):
    """How one input's stamps are to be read, and on which timescale their times are given."""

    stated: WindowOptions = WindowOptions()
    to: str = "realtime"
    is_packed: bool = False
    #: These return the file's modification time and its creation time, or None if unknown.
    #: `InputPass.open_each` sets them, and the two fields after them, for each input.
    written_ns: Callable[[], int | None] = lambda: None
    created_ns: Callable[[], int | None] = lambda: None
    plan: RereadPlan = RereadPlan()
    #: Is called with each log that `new_log` makes. It adds the log to a list in `InputPass`, which
    #: calls `StampLog.finish` on each when the input has ended.
    on_log: Callable[[StampLog], None] = lambda log: None

    def new_log(self) -> StampLog:
        """Return a new log for this input's stamps."""
        log = StampLog(self.stated, FileDates(self.written_ns, self.created_ns), self.plan)
        self.on_log(log)
        return log


class Converter:
    """Prepares the stamps of one clock in one column or interface, and completes their answers."""

    def __init__(self, store: Store, settings: InputSettings) -> None:
        self._store, self._settings = store, settings
        # A packed stamp is an integer, so it may not be written as seconds with a dot.
        self._counts_time = counts_time(store) and not settings.is_packed
        self._stream = stream = StampStream(store)
        self._diagnosis = Diagnosis.over(store, lambda: stream.coverage)

    def prepare(
        self, column: Column, rows: "Integers | None"
    ) -> tuple[StreamBatch, bytearray, Sequence[str]]:
        """Turn a column's values into stamps as the clock counts them.

        Return the stamps, a mask with the status of each cell that holds no stamp, and the reasons
        why the first few cells are invalid.
        """
        column = column.for_clock(self._counts_time)
        if self._settings.is_packed:
            column = column.in_ns(unit_ns=1, is_packed=True, why=explain_not_packed)
        batch = StreamBatch(self._stream, memoryview(column.values), column.where, rows)
        return batch, bytearray(column.mask or len(column.values)), column.reasons

    def answer(
        self, batch: StreamBatch, mask: bytearray, clusters: Sequence[ConvertedCluster]
    ) -> tuple[Times, bytearray]:
        """Turn the log's CLOCK_REALTIME answers into the final answers for a prepared column.

        For another timescale, each cluster is converted again in the same window. Also return a
        byte for each stamp, which is its `Cause` if it is `out_of_range`, and otherwise 0.
        """
        to, answers, causes = self._settings.to, [], bytearray()
        for begin, end, window, realtime in clusters:
            stamps, times = batch.stamps[begin:end], realtime
            if to != "realtime":
                times = lookup.convert_in_window(self._store, stamps, window, to)
            bulk.overlay(times.status, memoryview(mask)[begin:end])
            lookup.check_name(handovers_of(self._store), times, realtime)
            request = ConversionRequest(window, to, is_window_inferred=self._stream.is_unwrapped)
            causes += self._diagnosis.causes(stamps, ConversionResult(times, realtime), request)
            answers.append(times)
        return answers[0] if len(answers) == 1 else concatenate_times(answers), causes

    def explain_unaligned(self, batch: StreamBatch, row: int) -> tuple[str, str]:
        """Return where an `unaligned` stamp is, and why the alignment does not cover it."""
        place = f"{batch.where(row)}, on {self._store.name}"
        return place, self._diagnosis.why_unaligned(batch.stamps[row])


class BatchColumn(NamedTuple):
    """The stamps of a batch that one converter is to convert."""

    converter: Converter
    column: Column
    #: The row of each stamp in the batch, in rising order, or None if every row has a stamp.
    rows: "Integers | None" = None


def convert_columns(log: StampLog, columns: Sequence[BatchColumn]) -> tuple[list[Times], Findings]:
    """Convert a batch. Return the answers for each column, and the batch's findings.

    The columns are converted together, because the time of each row helps to place the stamps of
    the next.
    """
    prepared = [each.converter.prepare(each.column, each.rows) for each in columns]
    all_clusters = log.convert([batch for batch, _, _ in prepared])
    answers, findings = [], Findings()
    for each, (batch, mask, reasons), clusters in zip(columns, prepared, all_clusters, strict=True):
        times, causes = each.converter.answer(batch, mask, clusters)
        answers.append(times)
        findings.note(*reasons)
        findings.count(statuses := times.status.tobytes())
        findings.count_causes(causes, batch.stamps, batch.where)
        if (row := statuses.find(Status.UNALIGNED)) >= 0:
            findings.add_unaligned(*each.converter.explain_unaligned(batch, row))
    return answers, findings
