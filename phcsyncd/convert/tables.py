"""Converts the columns of stamps in tables, a batch of rows at a time.

`convert_tables` is the whole path, from a codec's batches to the bytes of the output. For each
batch, `StampColumns` applies the stamps' unit and converts them, `with_final_bounds` widens the
bounds of coarse stamps, and the new cells are added to the rows. The `latency` command uses the two
middle stages without writing a table. A column's quantum is the spacing of the values that it can
hold; `resolution.py` finds it.

A column is either on one clock, or each row names its clock in the column of --clock-column. In the
second case a batch is split into a group of rows for each clock, and the answers are put back in
the order of the rows. The last part of this module does that.
"""

import sys
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

from phcsyncd.answers import NO_BOUND, NO_TIME, Times, concatenate_times
from phcsyncd.columns import INVALID, Column
from phcsyncd.convert.clocks import Axes, OpenStore
from phcsyncd.convert.converter import (
    BatchColumn,
    Converter,
    Findings,
    InputSettings,
    convert_columns,
)
from phcsyncd.convert.output_names import OutputFormat
from phcsyncd.convert.outputs import refuse_terminal
from phcsyncd.convert.resolution import Resolution, ScaledStamps, StampFormat, clock_facts
from phcsyncd.errors import Error, NoSuchClock
from phcsyncd.formats.codec import EncodedLabels, OutputChunk, TableBatch, TableFormat, TableRequest
from phcsyncd.formats.delimited import CSV
from phcsyncd.formats.fields import AddedCells
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.registry import CAPTURE_SUFFIXES, FOREIGN_SUFFIXES, WRITERS
from phcsyncd.formats.rewriting import ExtendedBatch, SchemaChecker, rewrite
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.reader.store import Store

#: The most different names that a column of clocks may have. Each name is looked up in the history,
#: so a column of other text must be refused early. An alignment may have this many clocks.
MAX_CLOCKS = 4096
_UNNAMED = "it names no clock; fill in its cell of --clock-column"
#: At most this many batches are kept waiting for the rows that show whether their stamps are
#: coarse.
_MAX_WAITING_BATCHES = 8
#: The results of `choose_writer` that give text. Only text is written in its own format.
_TEXT_WRITERS = ("", ".csv", ".tsv", ".jsonl", ".ndjson", ".json")

_Batch = TypeVar("_Batch")


class InputTable(NamedTuple):
    """One opened table. It must be read to its end before the next table is opened."""

    file: InputFile
    codec: TableFormat
    settings: InputSettings


class TableOptions(NamedTuple):
    """The options that apply to all of a command's tables: how stamps are written, and the axes."""

    stamp_format: StampFormat
    axes: Axes


class ClockColumn(NamedTuple):
    """A column that names each row's clock, and the function that opens those clocks."""

    name: str
    open_store: OpenStore


class TableClocks(NamedTuple):
    """The columns of a table that hold stamps, and the clock of each."""

    #: The columns' names. If there are none, the format's default column is used.
    columns: Sequence[str]
    #: The store of each column, or of the default column. None means that each row names its own
    #: clock.
    stores: Sequence[Store | None]
    by_row: ClockColumn | None = None

    @property
    def labels(self) -> list[str]:
        """Return the names of the columns that must be read as text."""
        return [self.by_row.name] if self.by_row else []


class DictionaryColumn(NamedTuple):
    """A column with few different values, stored as those values and an index for each row."""

    values: Sequence[int]
    #: Each row's index into `values`.
    indices: Integers

    def mapped(self, table: Sequence[int]) -> "DictionaryColumn":
        """Return the column with each value replaced by `table[value]`."""
        return DictionaryColumn([table[value] for value in self.values], self.indices)

    def by_row(self) -> Integers:
        """Return the value of each row, as uint32."""
        values = array("I", self.values)
        return values * len(self.indices) if len(values) == 1 else bulk.take(values, self.indices)


class ConvertedColumn:
    """One column of a batch, with its answers. Its bounds are final only after `widen`."""

    def __init__(
        self,
        column: Column,
        times: Times,
        by_clock: Sequence[tuple[Store | None, ScaledStamps]],
        groups: bulk.RowGroups | None = None,
    ) -> None:
        """Keep the answers, and gather evidence of the stamps' quantum from them.

        `by_clock` has one entry if the column has one clock. If each row names its clock, it has an
        entry for each of `groups`.
        """
        self.column, self.times, self.by_clock, self.groups = column, times, by_clock, groups
        #: What `widen` added to each bound, if anything.
        self.widening_ns: Integers | None = None
        for (_, scaled), statuses in zip(by_clock, self._split(times.status), strict=True):
            scaled.observe(statuses.tobytes())

    def _split(self, field: memoryview) -> list[memoryview]:
        """Split one field of the answers into the rows of each clock."""
        if not self.groups:
            return [field]
        return [bulk.take(field, rows) for rows in self.groups.rows.values()]

    def epoch_codes(self, axes: Axes) -> DictionaryColumn:
        """Return each row's index into `axes.epochs`."""
        found = []
        for (store, _), epochs in zip(self.by_clock, self._split(self.times.epoch), strict=True):
            distinct, indices = bulk.number_values(epochs)
            found.append(
                DictionaryColumn([axes.epoch_code(store, epoch) for epoch in distinct], indices)
            )
        if not self.groups:
            return found[0]
        rows = bulk.view(b"".join(each.by_row() for each in found), "I")
        distinct, indices = bulk.number_values(bulk.take(rows, self.groups.inverse_order))
        return DictionaryColumn(list(distinct), indices)

    def widen(self, has_table_ended: bool) -> None:
        """Add the quantum of each clock's stamps to their bounds. Call this only once.

        `has_table_ended` says that no more evidence of the quantum will come.
        """
        found = [scaled.widening_ns(has_table_ended, self.times) for _, scaled in self.by_clock]
        if all(each is None for each in found):
            return
        all_ns = b"".join(
            bytes(8 * len(scaled.column.values)) if each is None else each
            for (_, scaled), each in zip(self.by_clock, found, strict=True)
        )
        added_ns = bulk.view(all_ns, "q")
        self.widening_ns = (
            bulk.take(added_ns, self.groups.inverse_order) if self.groups else added_ns
        )
        sums_ns = bulk.add_bounds(self.times.bound_ns, self.widening_ns)
        self.times.bound_ns[:] = bulk.view(sums_ns, "q")


def choose_writer(
    file: InputFile,
    codec: TableFormat,
    wanted: OutputFormat,
    out: BinaryIO,
    flag: str,
    warn: Callable[[str], None],
) -> str:
    """Return the suffix of the format in which to write a table to `out`, or "" for its own.

    Warn if that is not the format that the output's name suggests. `flag` is the option that named
    the output, for messages.
    """
    suffix = wanted.suffix
    if suffix in CAPTURE_SUFFIXES and (wanted.is_stated or suffix != file.suffix):
        hint = "--output-format csv" if wanted.is_stated else f"{flag} FILE.csv"
        raise Error(f"{file.name} is a table, and can't be a capture; give {hint}")
    if suffix not in WRITERS:
        writer = ".csv" if out is sys.stdout.buffer and codec.written_as else codec.written_as
    else:
        # An extension may be a mere name, so text keeps its own form under its own extension, and
        # its delimiter under .csv. Only --output-format overrules that.
        keeps_delimiter = codec is CSV and suffix == ".csv" and file.suffix != ".tsv"
        is_kept = codec.is_text and (suffix == file.suffix or keeps_delimiter)
        is_own = (is_kept and not wanted.is_stated) or codec.renders_as(file, suffix)
        writer = "" if is_own else suffix
    is_binary = writer not in _TEXT_WRITERS
    if is_binary or wanted.compression:
        refuse_terminal(out, flag)
    if suffix not in ("", file.suffix, writer) and (is_binary or suffix in FOREIGN_SUFFIXES):
        kind = writer[1:] or codec.name
        warn(f"the output is {kind}, as {suffix} is none of {', '.join(WRITERS)}")
    return writer


def convert_tables(
    tables: Iterable[InputTable],
    clocks: TableClocks,
    writer: str,
    findings: Findings,
    options: TableOptions,
) -> Iterator[OutputChunk]:
    """Convert tables, and return the chunks of one output that has all their rows.

    `writer` is from `choose_writer`. If it is "", each row is kept as it was written, and the new
    cells are appended. The tables must have the same columns. As the chunks are taken, each
    batch's findings are merged into `findings`.
    """
    request = TableRequest(
        clocks.columns, is_written=True, is_rendered=not writer, labels=clocks.labels
    )
    schema_checker = SchemaChecker("give a folder as --output")

    def converted(table: InputTable) -> Iterator[tuple[TableBatch, list[ConvertedColumn]]]:
        """Yield each batch of a table with its answers, whose bounds are not yet widened."""
        columns = StampColumns(clocks, table.settings, options)
        for batch in table.codec.read(table.file, request, findings.reject):
            schema_checker.check(table.file.name, batch.table_schema)
            if batch.table_schema:
                columns.names = batch.table_schema.stamps
            answers, found = columns.convert(batch.columns, batch.labels)
            findings.merge(found)
            yield batch, answers

    def extended() -> Iterator[ExtendedBatch]:
        """Yield each batch of every table with the final cells that are added to it."""
        for table in tables:
            for batch, columns in with_final_bounds(converted(table), table.file.is_idle):
                findings.merge(resolution_warnings(columns))
                yield ExtendedBatch(table.file, batch, _added_cells(columns, options.axes))

    return rewrite(extended(), request.addition, writer, lambda text: findings.warn(text, text))


class StampColumns:
    """Converts one table's columns of stamps. Pass its answers through `with_final_bounds`."""

    def __init__(self, clocks: TableClocks, settings: InputSettings, options: TableOptions) -> None:
        self._converter, self._stores = _TableConverter(clocks, settings), clocks.stores
        self._format = options.stamp_format
        self._labels = Labels("--clock-column", MAX_CLOCKS)
        self._resolutions: dict[tuple[int, Store], Resolution] = {}
        #: The columns' names, for messages. The caller sets them once the header has been read.
        self.names: Sequence[str] = ()

    def convert(
        self, columns: Sequence[Column], labels: Sequence[Sequence[str]]
    ) -> tuple[list[ConvertedColumn], Findings]:
        """Convert one batch. Return each column with its answers, and the batch's findings.

        `labels` are the batch's columns of text. If rows name their own clocks, the first has those
        names.
        """
        by_row, groups = self._converter.by_row, None
        if by_row and labels and len(labels[0]):
            # Each cell's text is looked up only here. Passing on the codes makes the second split,
            # in `_TableConverter`, cheap.
            codes = self._labels.codes(labels[0])
            labels = [EncodedLabels(list(self._labels.names), codes)]
            groups = by_row.split(labels[0])
        prepared: list[
            tuple[Column, list[tuple[Store | None, ScaledStamps]], bulk.RowGroups | None]
        ] = []
        for i, (column, store) in enumerate(zip(columns, self._stores, strict=False)):
            if store or not (by_row and groups):
                scaled = self._scale(i, column, store)
                prepared.append((scaled.column, [(store, scaled)], None))
                continue
            # Whether --unit applies depends on the clock, so each clock's rows are scaled apart.
            by_clock: list[tuple[Store | None, ScaledStamps]] = []
            is_changed = False
            for code, rows in groups.rows.items():
                row_store, unscaled = by_row.store(code), column.take(rows)
                scaled = self._scale(i, unscaled, row_store)
                by_clock.append((row_store, scaled))
                is_changed |= scaled.column is not unscaled
            if is_changed:
                column = column.rejoined(
                    [each.column for _, each in by_clock], groups.inverse_order
                )
            prepared.append((column, by_clock, groups))
        answers, findings = self._converter.convert([column for column, _, _ in prepared], labels)
        return [
            ConvertedColumn(column, times, by_clock, column_groups)
            for (column, by_clock, column_groups), times in zip(prepared, answers, strict=True)
        ], findings

    def _scale(self, index: int, column: Column, store: Store | None) -> ScaledStamps:
        """Scale the stamps that the column at `index` has on one clock."""
        if store is None:
            return ScaledStamps(column, None, self._format)
        if (index, store) not in self._resolutions:
            name = self.names[index] if self.names else ""
            clock_name = "" if self._stores[index] else store.name
            self._resolutions[index, store] = Resolution(
                clock_facts(store), self._format, name, clock_name
            )
        return ScaledStamps(column, self._resolutions[index, store], self._format)


def resolution_warnings(columns: Sequence[ConvertedColumn]) -> Findings:
    """Return a warning for each column whose bounds were widened by a detected quantum."""
    findings = Findings()
    for column in columns:
        for _, scaled in column.by_clock:
            if (resolution := scaled.resolution) and resolution.warning:
                findings.warn(f"resolution of {resolution.column_name}", resolution.warning)
    return findings


def _added_cells(columns: Sequence[ConvertedColumn], axes: Axes) -> list[AddedCells]:
    """Return the time, bound, status and axis cells that each converted column adds to a batch."""
    epoch_codes = [column.epoch_codes(axes) for column in columns]
    # In `Axes`, code 0 is a placeholder for rows with no time. `AddedCells.axes` must list only
    # real axes, because it becomes an Arrow dictionary, so the placeholder is dropped and each code
    # falls by 1. The writers blank those rows whatever their code.
    texts, codes = axes.texts[1:] or [""], [max(n - 1, 0) for n in axes.axis_of_epoch]
    return [
        AddedCells((c.times.time_ns, c.times.bound_ns), c.times.status, texts, row_codes)
        for c, row_codes in zip(
            columns, (e.mapped(codes).by_row() for e in epoch_codes), strict=True
        )
    ]


def with_final_bounds(
    batches: Iterable[tuple[_Batch, list[ConvertedColumn]]], is_idle: Callable[[], bool]
) -> Iterator[tuple[_Batch, list[ConvertedColumn]]]:
    """Yield each batch once its bounds have been widened by the quanta of its columns.

    A batch with too few values to show its quantum waits for the next batches. If the input is
    idle, or too many batches are waiting, it is released with the coarsest quantum that its values
    allow. `is_idle` is the input's `InputFile.is_idle`.
    """
    waiting: list[tuple[_Batch, list[ConvertedColumn]]] = []

    def release(has_table_ended: bool) -> Iterator[tuple[_Batch, list[ConvertedColumn]]]:
        while waiting:
            for column in waiting[0][1]:
                column.widen(has_table_ended)
            yield waiting.pop(0)

    for batch in batches:
        waiting.append(batch)
        all_scaled = (
            scaled for _, columns in waiting for each in columns for _, scaled in each.by_clock
        )
        if (
            len(waiting) == _MAX_WAITING_BATCHES
            or not any(each.is_undecided for each in all_scaled)
            or is_idle()
        ):
            yield from release(has_table_ended=False)
    yield from release(has_table_ended=True)


# Clocks that are named row by row


def as_label(cell: str) -> str:
    """Return a cell's text without surrounding spaces, and with its accents in one normal form."""
    return unicodedata.normalize("NFC", cell.strip())


class Labels(dict[str, int]):
    """Maps each different text in a column to a code, from 0, and assigns new codes on lookup."""

    def __init__(self, option: str, most: int) -> None:
        """Allow up to `most` different texts. `option` names the column in the error for more."""
        self._option, self._most = option, most
        self.names: list[str] = []

    def __missing__(self, cell: str) -> int:
        """Return the code of a new text. It shares the code of its normalised form."""
        if (label := as_label(cell)) != cell:
            return self[label]
        if len(self.names) == self._most:
            raise Error(
                f"the column of {self._option} has over {self._most} different values; "
                "is it the right one?"
            )
        self[cell] = len(self.names)
        self.names.append(cell)
        return self[cell]

    def codes(self, cells: Sequence[str]) -> bulk.Integers:
        """Return the code of each cell, as uint32."""
        if isinstance(cells, EncodedLabels):
            return bulk.take(self.codes(cells.texts), cells.indices)
        return array("I", map(self.__getitem__, cells))

    def group(self, codes: bulk.Integers) -> bulk.RowGroups:
        """Return the rows that have each code."""
        return bulk.group_rows(codes, len(self.names))

    def lookalikes(self) -> tuple[str, str] | None:
        """Return two names that differ only in letter case or width, if there are any.

        The user may have meant them to be the same.
        """
        seen: dict[str, str] = {}
        for name in self.names:
            first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
            if first != name:
                return first, name
        return None


class _ClockConverters:
    """The converters of the columns on one clock, by column number, each made on first use."""

    def __init__(self, store: Store, settings: InputSettings) -> None:
        self.store = store
        self.converters: dict[int, Converter] = defaultdict(lambda: Converter(store, settings))


class _RowClocks:
    """Opens the clocks that are named in the column of --clock-column."""

    def __init__(self, open_store: OpenStore, settings: InputSettings) -> None:
        self._open_store, self._settings = open_store, settings
        self._labels = Labels("--clock-column", MAX_CLOCKS)
        #: The clock for each name's code, or the message that says why there is no such clock.
        self._clocks: dict[int, _ClockConverters | str] = {}

    def split(self, cells: Sequence[str]) -> bulk.RowGroups:
        """Group a batch's rows by the clock that they name."""
        return self._labels.group(self._labels.codes(cells))

    def store(self, code: int) -> Store | None:
        """Return the store for a name's code, or None if there is no such clock."""
        clock = self.clock(code)
        return None if isinstance(clock, str) else clock.store

    def clock(self, code: int) -> _ClockConverters | str:
        """Return the converters for a name's code, or why there is no such clock."""
        if code not in self._clocks:
            name = self._labels.names[code]
            try:
                self._clocks[code] = _ClockConverters(self._open_store(name), self._settings)
            except NoSuchClock as error:
                self._clocks[code] = str(error) if name else _UNNAMED
        return self._clocks[code]


def _without_clock(column: Column, why: str) -> tuple[Times, Findings]:
    """Return the answers and findings for rows whose clock does not exist.

    Their stamps are invalid, except that a blank cell stays blank, since it needs no clock.
    """
    count, column = len(column.values), column.for_clock(counts_time=True)
    times, findings = Times(count), Findings()
    times.time_ns[:], times.bound_ns[:] = (array("q", [n]) * count for n in (NO_TIME, NO_BOUND))
    times.status[:] = bytes([INVALID]) * count
    bulk.overlay(times.status, column.mask)
    if (row := (column.mask or bytes(1)).find(0)) >= 0:
        findings.warn("row's clock", f"{column.where(row)}: {why}")
    findings.note(*column.reasons)
    findings.count(times.status.tobytes())
    return times, findings


class _TableConverter:
    """Sends each of a table's scaled stamps to the converter for its column and its clock."""

    def __init__(self, clocks: TableClocks, settings: InputSettings) -> None:
        self._stores, self._log = clocks.stores, settings.new_log()
        self._clocks = {
            store: _ClockConverters(store, settings) for store in clocks.stores if store
        }
        self.by_row = clocks.by_row and _RowClocks(clocks.by_row.open_store, settings)

    def convert(
        self, columns: Sequence[Column], labels: Sequence[Sequence[str]]
    ) -> tuple[list[Times], Findings]:
        """Return the answers for each column of a batch in the order of the rows, and the findings.

        If rows name their own clocks, the first of `labels` has those names.
        """
        stores = self._stores
        if 0 < len(columns) < len(stores) and len(set(stores)) > 1:
            raise Error("a column is asked for twice, and so may have two clocks; give it once")
        groups = self.by_row.split(labels[0] if labels else ()) if self.by_row else None
        findings = Findings()
        # For each column, an entry for each clock: stamps to convert, or answers with no time.
        by_column: list[list[BatchColumn | Times]] = []
        for number, (column, store) in enumerate(zip(columns, stores, strict=False)):
            if store:
                by_column.append([BatchColumn(self._clocks[store].converters[number], column)])
                continue
            assert self.by_row and groups
            entries: list[BatchColumn | Times] = []
            for code, rows in groups.rows.items():
                if isinstance(clock := self.by_row.clock(code), str):
                    times, found = _without_clock(column.take(rows), clock)
                    entries.append(times)
                    findings.merge(found)
                else:
                    entries.append(BatchColumn(clock.converters[number], column.take(rows), rows))
            by_column.append(entries)
        stamps = [
            each for entries in by_column for each in entries if isinstance(each, BatchColumn)
        ]
        all_times, found = convert_columns(self._log, stamps)
        findings.merge(found)
        converted, answers = iter(all_times), []
        for store, entries in zip(stores, by_column, strict=False):
            clock_times = [
                next(converted) if isinstance(each, BatchColumn) else each for each in entries
            ]
            answers.append(
                _take_times(concatenate_times(clock_times), groups.inverse_order)
                if groups and not store
                else clock_times[0]
            )
        return answers, findings


def _take_times(times: Times, rows: bulk.Integers) -> Times:
    """Return the answers at the given indices, in that order."""
    taken = Times(len(rows))
    for field in ("time_ns", "bound_ns", "status", "epoch"):
        getattr(taken, field)[:] = bulk.take(getattr(times, field), rows)
    return taken
