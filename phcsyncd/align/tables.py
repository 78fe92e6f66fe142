"""Gathers the rows of tables into flows, a batch at a time."""

from array import array
from collections.abc import Callable, Sequence
from itertools import compress
from operator import mul

import numpy as np
from numpy.typing import NDArray

from phcsyncd.align.messages import Flow, Messages, Rows, Stamps, Statuses
from phcsyncd.columns import BLANK, DOTTED, INVALID, MAX_REASONS, Column
from phcsyncd.convert.converter import Findings
from phcsyncd.convert.tables import MAX_CLOCKS, Labels
from phcsyncd.errors import Error
from phcsyncd.formats.codec import EncodedLabels, TableBatch
from phcsyncd.native import bulk
from phcsyncd.stamps import explain_time_is_not_count

#: A batch has these labels and columns, in this order.
NAMES, STAMPS = ("from", "to"), ("sent", "received")
MAX_ROWS = 2**32 - 1

#: The code of a blank name.
_NAMELESS = MAX_CLOCKS
#: A row's pair is its sender's code times MAX_CLOCKS, plus its receiver's; or else this.
_NO_PAIR = MAX_CLOCKS**2

_Codes = NDArray[np.uint32]


class Gatherer:
    def __init__(self, tally: Findings, counts_time: Callable[[str], bool]) -> None:
        self._tally, self._counts_time = tally, counts_time
        self._labels = Labels("from and to", MAX_CLOCKS)
        self._labels[""] = _NAMELESS
        self._is_pair_seen = np.zeros(_NO_PAIR + 1, bool)
        #: By code: whether `counts_time` has been asked, and whether it said no.
        self._is_asked, self._counts_ticks = np.zeros((2, _NAMELESS + 1), bool)
        # These grow in place, where a list of pieces would have to be joined.
        self._pairs, self._statuses = array("I"), bytearray()
        self._stamps = [array("Q") for _ in STAMPS]
        #: Lost messages leave blanks, which must not crowd out the reasons for invalid rows.
        self._blank_notes: list[str] = []

    def __len__(self) -> int:
        return len(self._statuses)

    def add(self, batch: TableBatch) -> None:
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
            statuses = self._judge(batch.columns, masks, codes)
            pairs[statuses != 0] = _NO_PAIR
        self._is_pair_seen[pairs] = True
        self._pairs.frombytes(pairs.data.cast("B"))
        self._statuses += statuses.data
        for stamps, column in zip(self._stamps, batch.columns, strict=True):
            stamps.frombytes(memoryview(column.values).cast("B"))

    def finish(self) -> Messages:
        """It lets go of each column as it sorts it, and so can be called only once."""
        self._tally.note(*self._blank_notes)
        if alike := self._labels.lookalikes():
            text = "{!r:.64} and {!r:.64} are two clocks; if they are one, spell them alike"
            self._tally.warn("lookalikes", text.format(*alike))
        pairs, names = self._pairs_by_name(), np.array(self._labels.names, object)
        rows, places, ends = self._sort(pairs)
        sent, received = (_placed(self._stamps.pop(0), places) for _ in STAMPS)
        senders, receivers = (names[codes] for codes in np.divmod(pairs, MAX_CLOCKS))
        flows = [
            Flow(sender, receiver, rows[a:b], sent[a:b], received[a:b])
            for sender, receiver, a, b in zip(senders, receivers, [0, *ends], ends, strict=False)
        ]
        return Messages(flows, np.frombuffer(self._statuses, np.uint8))

    def _codes(self, cells: Sequence[str], is_invalid: NDArray[np.bool_]) -> _Codes:
        """An invalid row's cells may have shifted, so they are not taken for names."""
        try:
            codes = self._labels.codes(_blanked(cells, is_invalid) if is_invalid.any() else cells)
        except Error:
            raise Error(
                f"from and to have over {MAX_CLOCKS} different names; check that they name clocks "
                "or hosts, and align a larger fleet in parts"
            ) from None
        return np.asarray(codes)

    def _judge(
        self, columns: Sequence[Column], masks: list[Statuses], codes: list[_Codes]
    ) -> Statuses:
        """Return the rows' statuses, and explain the first faults."""
        masks = list(map(self._without_times, columns, masks, codes))
        statuses: Statuses = np.maximum(*masks)
        blanks = [*(each == _NAMELESS for each in codes), *(mask == BLANK for mask in masks)]
        statuses[np.any(blanks, axis=0) & (statuses == 0)] = BLANK
        for row in np.flatnonzero(statuses == BLANK)[: MAX_REASONS - len(self._blank_notes)]:
            name = next(compress((*NAMES, *STAMPS), (is_blank[row] for is_blank in blanks)))
            place = self._tally.prefix + columns[0].where(int(row))
            self._blank_notes.append(f"{place}: {name!r} is blank")
        return statuses

    def _without_times(self, column: Column, mask: Statuses, codes: _Codes) -> Statuses:
        """As Column.for_clock, with each row on its own clock."""
        self._tally.note(*column.reasons)
        if DOTTED not in column.mask:
            return mask
        is_time = mask == DOTTED
        for code in np.unique(codes[is_time & ~self._is_asked[codes] & (codes != _NAMELESS)]):
            self._is_asked[code] = True
            self._counts_ticks[code] = not self._counts_time(self._labels.names[code])
        mask, refused = mask.copy(), np.flatnonzero(is_time & self._counts_ticks[codes])
        mask[is_time], mask[refused] = 0, INVALID
        for row in refused[:MAX_REASONS].tolist():
            self._tally.note(
                f"{column.where(row)}: {explain_time_is_not_count(column.values[row])}"
            )
        return mask

    def _pairs_by_name(self) -> NDArray[np.intp]:
        names, pairs = self._labels.names, np.flatnonzero(self._is_pair_seen[:_NO_PAIR])
        ranks = np.argsort(sorted(range(len(names)), key=names.__getitem__))
        return pairs[
            np.argsort(ranks[pairs // MAX_CLOCKS] * MAX_CLOCKS + ranks[pairs % MAX_CLOCKS])
        ]

    def _sort(self, pairs: NDArray[np.intp]) -> tuple[Rows, Rows, list[int]]:
        """As bulk.sort_rows, by flow. The rows that are in none come last."""
        flow_of = np.zeros(_NO_PAIR + 1, np.uint32)
        flow_of[pairs], flow_of[_NO_PAIR] = np.arange(len(pairs)), len(pairs)
        flows = bulk.take(flow_of.data, self._pairs)
        del self._pairs[:]
        rows, places, ends = bulk.sort_rows(flows, len(pairs) + 1)
        return np.asarray(rows), np.asarray(places), ends.tolist()


def _blanked(cells: Sequence[str], is_blanked: NDArray[np.bool_]) -> Sequence[str]:
    """A text that is also another row's may stay."""
    if not isinstance(cells, EncodedLabels):
        return list(map(mul, cells, (~is_blanked).tolist()))
    uses = np.bincount(np.asarray(cells.indices)[~is_blanked], minlength=len(cells.texts))
    return EncodedLabels(_blanked(cells.texts, uses == 0), cells.indices)


def _placed(stamps: "array[int]", places: Rows) -> Stamps:
    placed = np.empty(len(stamps), np.uint64)
    placed[places] = np.asarray(stamps)
    return placed
