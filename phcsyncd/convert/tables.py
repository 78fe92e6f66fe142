"""Converts a table, as a stream."""

from collections.abc import Iterator, Sequence

from phcsyncd.clock.store import Store
from phcsyncd.convert.converter import Conversion, Converter
from phcsyncd.convert.tally import Tally
from phcsyncd.formats.codec import TableFormat, Wanted
from phcsyncd.formats.input_file import InputFile


def convert_table(
    file: InputFile,
    codec: TableFormat,
    columns: Sequence[str],
    store: Store,
    how: Conversion,
    tally: Tally,
) -> Iterator[bytes]:
    converters = [Converter(store, how, tally) for _ in range(len(columns) or 1)]
    bom = file.encoding.bom if codec.is_text else b""
    for batch in codec.read(file, Wanted(columns, is_rendered=True), tally.reject):
        pairs = zip(converters, batch.columns, strict=False)  # a column may be asked for twice
        answers = [converter.convert(column, batch.columns) for converter, column in pairs]
        yield bom + batch.render(answers)
        bom = b""
    yield bom
