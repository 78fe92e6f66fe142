"""Converts a whole file of any kind, as a stream."""

from collections.abc import Callable, Iterator, Sequence

from phcsyncd.errors import Error
from phcsyncd.formats.converter import Converter, Tally
from phcsyncd.formats.delimited import Delimited
from phcsyncd.formats.jsonl import JsonLines
from phcsyncd.formats.packets import CaptureClocks
from phcsyncd.formats.pcap import convert_pcap
from phcsyncd.formats.pcapng import convert_pcapng
from phcsyncd.formats.raw import RawStamps
from phcsyncd.formats.source import PCAPNG_MAGIC, Source
from phcsyncd.formats.table import Table


def open_table(
    source: Source, kind: str, columns: Sequence[str], tally: Tally, extend: bool
) -> Table:
    if kind == "csv":
        return Delimited(source, columns, extend)
    if kind == "jsonl":
        return JsonLines(source, columns, tally, extend)
    if columns:
        raise Error(f"{source.name} has no columns to choose from; it is {kind}")
    return RawStamps(source, kind == "u64be", tally)


def convert_table(
    source: Source,
    kind: str,
    columns: Sequence[str],
    new_converter: Callable[[], Converter],
    tally: Tally,
) -> Iterator[bytes]:
    table = open_table(source, kind, columns, tally, extend=True)
    converters = [new_converter() for _ in range(len(columns) or 1)]
    is_text = kind in ("csv", "jsonl")
    yield source.bom if is_text else b""
    for batch in table.batches():
        pairs = zip(converters, batch.cells, strict=False)  # a column may be asked for twice
        text = batch.render(
            [converter.convert_cells(cells, batch.where) for converter, cells in pairs]
        )
        yield source.encode(text) if is_text else text.encode()


def convert_capture(
    source: Source, clocks: CaptureClocks, tally: Tally
) -> Iterator[bytes | bytearray]:
    convert = convert_pcapng if source.head.startswith(PCAPNG_MAGIC) else convert_pcap
    return convert(source, clocks, tally)
