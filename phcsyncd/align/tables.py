"""Reads tables of messages into flows, and writes their rows out again with the delays.

`MessageFiles` opens the inputs, in any table format that `convert` reads, and treats them as one
table. It passes each batch of rows to a `FlowBuilder`, which keeps only the two stamps and a code
for the pair of names, and finally sorts the rows by direction.

The other columns are not kept, because all the messages must fit in memory. For --delays, the
inputs are therefore read a second time, and each batch is written out with its delays added.
"""

import contextlib
from array import array
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import compress
from operator import mul
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.messages import DelayColumns, Messages, RawFlow, Rows, Stamps, Statuses
from phcsyncd.columns import BLANK, DOTTED, INVALID, MAX_REASONS, Column
from phcsyncd.convert import inputs
from phcsyncd.convert.converter import Findings
from phcsyncd.convert.inputs import RereadableInput
from phcsyncd.convert.output_names import OutputFormat
from phcsyncd.convert.outputs import write_chunks
from phcsyncd.convert.tables import MAX_CLOCKS, Labels, choose_writer
from phcsyncd.errors import Error
from phcsyncd.formats.codec import (
    CaptureFormat,
    EncodedLabels,
    TableBatch,
    TableFormat,
    TableRequest,
)
from phcsyncd.formats.fields import DELAY_COLUMNS, AddedCells
from phcsyncd.formats.input_file import Dialect, InputFile
from phcsyncd.formats.records import U64, U64BE
from phcsyncd.formats.registry import recognise
from phcsyncd.formats.rewriting import ExtendedBatch, SchemaChecker, rewrite
from phcsyncd.formats.table import NoSuchColumn
from phcsyncd.native import bulk
from phcsyncd.stamps import explain_time_is_not_count

#: The columns of names and the columns of stamps, in the order in which a batch has them.
_NAMES, _STAMPS = ("from", "to"), ("sent", "received")
#: Row numbers are stored in 32 bits.
MAX_ROWS = 2**32 - 1

#: Each name gets a code below MAX_CLOCKS. This is the code of a blank name.
_NAMELESS = MAX_CLOCKS
#: A row's *pair* is its sender's code times MAX_CLOCKS, plus its receiver's code. A blank or
#: invalid row has this value instead.
_NO_PAIR = MAX_CLOCKS**2

#: What the codecs are asked to read, and the columns that --delays adds.
_REQUEST = TableRequest(
    _STAMPS,
    is_written=True,
    labels=_NAMES,
    other_names=[f"{name}_ns" for name in _STAMPS],
    addition=DELAY_COLUMNS,
)
_COLUMNS_HINT = "align needs the columns from, to, sent and received (or sent_ns and received_ns)"
_SCHEMA_HINT = "make them alike, or leave out --delays"

_Codes = NDArray[np.uint32]


class MessageFiles:
    """The input tables, read as one table whose row numbers continue from file to file.

    Use it as a context manager, which removes the temporary copies of pipes.
    """

    def __init__(
        self,
        paths: Sequence[str],
        dialect: Dialect,
        is_rewritten: bool,
        warn: Callable[[str], None],
        progress: inputs.ReadProgress | None = None,
    ) -> None:
        """Prepare to read. Pass `is_rewritten` if `write_delays` will be called."""
        self._paths, self._dialect = paths, dialect
        self._warn, self._progress = warn, progress
        self._is_rewritten = is_rewritten
        self._stack = contextlib.ExitStack()
        #: Each input that will be read again, with the number of the row after its last.
        self._rereadable: list[tuple[RereadableInput, int]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, findings: Findings, counts_time: Callable[[str], bool]) -> Messages:
        """Read every input, and return the messages. Raise `Error` if no row is usable.

        `counts_time` is `FleetClocks.counts_time`, which says whether the clock that a name means
        may have its stamps written as times.
        """
        inputs.check_paths(self._paths, self._warn)
        builder, schema_checker = FlowBuilder(findings, counts_time), SchemaChecker(_SCHEMA_HINT)
        request = _REQUEST._replace(is_written=self._is_rewritten, is_read_again=True)
        for path in self._paths:
            rereadable = RereadableInput(path, self._stack) if self._is_rewritten else None
            with self._open(path, rereadable, findings) as (file, codec):
                # Text that can't be parsed as a row has no status, so it gets a warning.
                for batch in codec.read(file, request, lambda why, _: findings.warn("no row", why)):
                    if rereadable:
                        schema_checker.check(file.name, batch.table_schema)
                    builder.add(batch)
            if rereadable:
                self._rereadable.append((rereadable, len(builder)))
        names = ", ".join(map(inputs.name_of, self._paths))
        if not len(builder):
            raise Error(f"{names:.200} has no rows; give a table with a row for each message")
        messages = builder.finish()
        if not messages.flows:
            why = "".join(f" ({note})" for note in findings.notes[:1])
            raise Error(
                f"no row of {names:.200} has two names and two stamps{why}; write each stamp as a "
                "whole number, never through a float"
            )
        return messages

    def write_delays(self, out: BinaryIO, output_path: str, delays: DelayColumns) -> None:
        """Write every row with its delay. Call it after `read`.

        The extension of `output_path` chooses the format and the compression.
        """
        wanted = OutputFormat.of(output_path)
        with self._open(
            self._paths[0], self._rereadable[0][0], Findings(), may_show_progress=False
        ) as (file, codec):
            writer = choose_writer(file, codec, wanted, out, "--delays", self._warn)
        request = _REQUEST._replace(is_rendered=not writer)
        with contextlib.closing(
            self._batches_with_delays(request, delays, may_show_progress=not out.isatty())
        ) as batches:
            chunks = rewrite(batches, DELAY_COLUMNS, writer, self._warn)
            write_chunks(chunks, out, wanted.compression, is_piped=False)

    def _batches_with_delays(
        self, request: TableRequest, delays: DelayColumns, may_show_progress: bool
    ) -> Generator[ExtendedBatch, None, None]:
        """Read the inputs again, and yield each batch with its delays. Raise if one has changed."""
        schema_checker, end = SchemaChecker(_SCHEMA_HINT), 0
        for path, (rereadable, file_end) in zip(self._paths, self._rereadable, strict=True):
            with self._open(path, rereadable, Findings(), may_show_progress) as (file, codec):
                for batch in codec.read(file, request, lambda why, count: None):
                    # Check before each batch, because rows sent to a pipe can't be recalled.
                    rereadable.check()
                    schema_checker.check(file.name, batch.table_schema)
                    start, end = end, end + batch.length
                    if end > file_end:
                        break
                    yield ExtendedBatch(file, batch, [_delay_columns(delays, slice(start, end))])
            if end != file_end:
                raise rereadable.changed()

    @contextlib.contextmanager
    def _open(
        self,
        path: str,
        rereadable: RereadableInput | None,
        findings: Findings,
        may_show_progress: bool = True,
    ) -> Iterator[tuple[InputFile, TableFormat]]:
        """Open an input with its codec. While it is open, notes and errors name the file."""
        findings.prefix = f"{inputs.name_of(path)}: " * (len(self._paths) > 1)
        with (
            inputs.naming_the_file(findings),
            rereadable.open() if rereadable else inputs.open_bytes(path) as stored,
            inputs.as_input(
                stored, path, self._dialect, self._progress if may_show_progress else None
            ) as file,
        ):
            try:
                yield file, self._codec(file)
            except NoSuchColumn as error:
                problem = error if file.opening else f"{file.name} is empty"
                raise Error(f"{problem}; {_COLUMNS_HINT}") from None
        findings.prefix = ""

    def _codec(self, file: InputFile) -> TableFormat:
        """Return the codec of a file, or raise `Error` if the file is not a table."""
        codec = recognise(file, None)
        if codec in (U64, U64BE):
            raise Error(
                f"{file.name} is read as raw stamps, but {_COLUMNS_HINT}; for binary records give "
                "--layout, such as from:u2,to:u2,sent:u8,received:u8"
            )
        if not isinstance(codec, TableFormat):
            kind = "capture" if isinstance(codec, CaptureFormat) else codec.name
            raise Error(
                f"{file.name} is a {kind}, which has only one host's side; join the senders' and "
                f"the receivers' stamps in a table, as {_COLUMNS_HINT}"
            )
        return codec


def _delay_columns(delays: DelayColumns, rows: slice) -> AddedCells:
    """Return the delays of some rows, as the columns that a codec appends."""
    columns = delays.delay_ns, delays.least_ns, delays.most_ns
    numbers = [bulk.view(column[rows].tobytes(), "q") for column in columns]
    return AddedCells(numbers, memoryview(delays.statuses[rows].tobytes()))


class FlowBuilder:
    """Collects batches of rows, and sorts them into a flow for each pair of names."""

    def __init__(self, findings: Findings, counts_time: Callable[[str], bool]) -> None:
        self._findings, self._counts_time = findings, counts_time
        self._labels = Labels("from and to", MAX_CLOCKS)
        self._labels[""] = _NAMELESS
        self._is_pair_seen = np.zeros(_NO_PAIR + 1, bool)
        #: For each name's code, whether `counts_time` has been asked, and whether it said no. The
        #: answer may need a history to be read, so it is asked only when a stamp is written as a
        #: time.
        self._is_asked, self._counts_ticks = np.zeros((2, _NAMELESS + 1), bool)
        # These grow in place. Joining a list of batches would need twice the memory.
        self._pairs, self._statuses = array("I"), bytearray()
        self._stamps = [array("Q") for _ in _STAMPS]
        #: The notes on blank cells are kept until the end. Lost messages leave many blanks, which
        #: would otherwise use up the limit on notes before any invalid row was explained.
        self._blank_notes: list[str] = []

    def __len__(self) -> int:
        return len(self._statuses)

    def add(self, batch: TableBatch) -> None:
        """Append a batch's rows. A row with a blank or invalid cell gets a status and no flow."""
        if not (count := batch.length):
            return
        if len(self) + count > MAX_ROWS:
            raise Error(f"there are over {MAX_ROWS} messages; align a shorter time")
        batch = batch._replace(columns=[column.without_short_times() for column in batch.columns])
        masks = [np.frombuffer(column.mask or bytes(count), np.uint8) for column in batch.columns]
        is_invalid = np.maximum(*masks) == INVALID
        codes = [self._codes(cells, is_invalid) for cells in batch.labels]
        pairs = codes[0] * np.uint32(MAX_CLOCKS) + codes[1]
        statuses = np.zeros(count, np.uint8)
        if any(map(np.any, masks)) or max(map(np.max, codes)) == _NAMELESS:
            statuses = self._row_statuses(batch.columns, masks, codes)
            pairs[statuses != 0] = _NO_PAIR
        self._is_pair_seen[pairs] = True
        self._pairs.frombytes(pairs.data.cast("B"))
        self._statuses += statuses.data
        for stamps, column in zip(self._stamps, batch.columns, strict=True):
            stamps.frombytes(memoryview(column.values).cast("B"))

    def finish(self) -> Messages:
        """Return the messages, with the flows in order of name.

        Each column is freed as soon as it has been sorted, so this can be called only once.
        """
        self._findings.note(*self._blank_notes)
        if alike := self._labels.lookalikes():
            text = "{!r:.64} and {!r:.64} are two clocks; if they are one, spell them alike"
            self._findings.warn("lookalikes", text.format(*alike))
        pairs, names = self._pairs_by_name(), np.array(self._labels.names, object)
        rows, destinations, ends = self._sort(pairs)
        sent, received = (_reordered(self._stamps.pop(0), destinations) for _ in _STAMPS)
        senders, receivers = (names[codes] for codes in np.divmod(pairs, MAX_CLOCKS))
        flows = [
            RawFlow(sender, receiver, rows[a:b], sent[a:b], received[a:b])
            for sender, receiver, a, b in zip(senders, receivers, [0, *ends], ends, strict=False)
        ]
        return Messages(flows, np.frombuffer(self._statuses, np.uint8))

    def _codes(self, cells: Sequence[str], is_invalid: NDArray[np.bool_]) -> _Codes:
        """Return the code of each row's name.

        The cells of an invalid row may be in the wrong columns, so they are not accepted as new
        names.
        """
        try:
            codes = self._labels.codes(_blanked(cells, is_invalid) if is_invalid.any() else cells)
        except Error:
            raise Error(
                f"from and to have over {MAX_CLOCKS} different names; check that they name clocks "
                "or hosts, and align a larger fleet in parts"
            ) from None
        return np.asarray(codes)

    def _row_statuses(
        self, columns: Sequence[Column], masks: list[Statuses], codes: list[_Codes]
    ) -> Statuses:
        """Return the status of each row of a batch, and note the reasons for the first faults."""
        masks = list(map(self._check_times, columns, masks, codes))
        statuses: Statuses = np.maximum(*masks)
        blanks = [*(each == _NAMELESS for each in codes), *(mask == BLANK for mask in masks)]
        statuses[np.any(blanks, axis=0) & (statuses == 0)] = BLANK
        for row in np.flatnonzero(statuses == BLANK)[: MAX_REASONS - len(self._blank_notes)]:
            name = next(compress((*_NAMES, *_STAMPS), (is_blank[row] for is_blank in blanks)))
            place = self._findings.prefix + columns[0].where(int(row))
            self._blank_notes.append(f"{place}: {name!r} is blank")
        return statuses

    def _check_times(self, column: Column, mask: Statuses, codes: _Codes) -> Statuses:
        """Return a column's mask, with stamps that were written as times accepted or refused.

        A time is invalid on a clock that counts ticks. This is the rule of `Column.for_clock`, for
        a column in which each row has its own clock.
        """
        self._findings.note(*column.reasons)
        if DOTTED not in column.mask:
            return mask
        is_time = mask == DOTTED
        for code in np.unique(codes[is_time & ~self._is_asked[codes] & (codes != _NAMELESS)]):
            self._is_asked[code] = True
            self._counts_ticks[code] = not self._counts_time(self._labels.names[code])
        mask, refused = mask.copy(), np.flatnonzero(is_time & self._counts_ticks[codes])
        mask[is_time], mask[refused] = 0, INVALID
        for row in refused[:MAX_REASONS].tolist():
            self._findings.note(
                f"{column.where(row)}: {explain_time_is_not_count(column.values[row])}"
            )
        return mask

    def _pairs_by_name(self) -> NDArray[np.intp]:
        """Return the pairs that occur, sorted by the sender's name and then the receiver's."""
        names, pairs = self._labels.names, np.flatnonzero(self._is_pair_seen[:_NO_PAIR])
        ranks = np.argsort(sorted(range(len(names)), key=names.__getitem__))
        return pairs[
            np.argsort(ranks[pairs // MAX_CLOCKS] * MAX_CLOCKS + ranks[pairs % MAX_CLOCKS])
        ]

    def _sort(self, pairs: NDArray[np.intp]) -> tuple[Rows, Rows, list[int]]:
        """Sort the rows by flow, with the flows in the order of `pairs`.

        Return the row numbers in sorted order, each row's index in that order, and the index at
        which each flow ends. Rows that are in no flow come last.
        """
        flow_of = np.zeros(_NO_PAIR + 1, np.uint32)
        flow_of[pairs], flow_of[_NO_PAIR] = np.arange(len(pairs)), len(pairs)
        flows = bulk.take(flow_of.data, self._pairs)
        del self._pairs[:]
        rows, destinations, ends = bulk.sort_rows(flows, len(pairs) + 1)
        return np.asarray(rows), np.asarray(destinations), ends.tolist()


def _blanked(cells: Sequence[str], is_blanked: NDArray[np.bool_]) -> Sequence[str]:
    """Return the cells, with the masked ones blank.

    In a dictionary-coded column, a masked cell keeps its text if an unmasked row has the same text.
    """
    if not isinstance(cells, EncodedLabels):
        return list(map(mul, cells, (~is_blanked).tolist()))
    uses = np.bincount(np.asarray(cells.indices)[~is_blanked], minlength=len(cells.texts))
    return EncodedLabels(_blanked(cells.texts, uses == 0), cells.indices)


def _reordered(stamps: "array[int]", destinations: Rows) -> Stamps:
    """Return the stamps in sorted order, given each one's index in that order."""
    ordered = np.empty(len(stamps), np.uint64)
    ordered[destinations] = np.asarray(stamps)
    return ordered
