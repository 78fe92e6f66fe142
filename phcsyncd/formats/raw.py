"""Raw uint64 stamps. They come out as CSV, so that each keeps its bound and status."""

from array import array
from collections.abc import Iterator

from phcsyncd.formats.converter import Tally
from phcsyncd.formats.delimited import extend_rows
from phcsyncd.formats.source import Source
from phcsyncd.formats.table import DEFAULT_HEADINGS, Batch


class RawStamps:
    def __init__(self, source: Source, is_big_endian: bool, tally: Tally) -> None:
        self._source, self._is_big_endian, self._tally = source, is_big_endian, tally

    def batches(self) -> Iterator[Batch]:
        header = ",".join(DEFAULT_HEADINGS) + "\n"
        yield Batch([[]], str, lambda _: header)
        count, rest = 0, b""
        for chunk in self._source.chunks():
            data = rest + chunk
            whole = len(data) // 8 * 8
            stamps, rest = array("Q", data[:whole]), data[whole:]
            if self._is_big_endian:
                stamps.byteswap()
            yield _batch(list(map(str, stamps)), count)
            count += len(stamps)
        if rest:
            self._tally.reject(
                f"the last {len(rest)} bytes are not a whole stamp; is the file cut short?"
            )


def _batch(cells: list[str], before: int) -> Batch:
    return Batch(
        [cells],
        lambda i: f"stamp number {before + i + 1}",
        lambda answers: "\n".join([*extend_rows(cells, answers, ","), ""]),
    )
