"""Lists every input format and output writer, and recognises the format of an input.

To add an input format, define it in a module of its own with one of the classes in `codec`, and
list it in `_ALL`. To add an output format, list its function in `WRITERS`.
"""

from collections.abc import Callable, Iterator
from functools import partial

from phcsyncd.errors import Error
from phcsyncd.formats import (
    arrow,
    arrow_out,
    delimited,
    jsonl,
    pattern,
    pcap,
    records,
    text_out,
    wr_log,
)
from phcsyncd.formats.codec import Format, IntervalFormat, OutputChunk
from phcsyncd.formats.fields import OutputTable
from phcsyncd.formats.input_file import DEFAULT_DIALECT, InputFile, compression_of

#: Recognition tries the binary formats and then the text formats, each from the end of this list to
#: its start. CSV accepts any text, so it must stay first.
_ALL: tuple[Format, ...] = (
    delimited.CSV,
    jsonl.JSONL,
    wr_log.WR_LOG,
    arrow.ARROW,
    records.RECORDS,
    records.U64,
    records.U64BE,
    arrow.PARQUET,
    pcap.PCAP,
)

#: For each output suffix, the function that writes a table that was read in another format.
WRITERS: dict[str, Callable[[OutputTable], Iterator[OutputChunk]]] = {
    ".csv": partial(text_out.write_delimited, delimiter=","),
    ".tsv": partial(text_out.write_delimited, delimiter="\t"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], text_out.write_jsonl),
    **dict.fromkeys([".parquet", ".pq"], arrow_out.write_parquet),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], arrow_out.write_ipc_file),
    ".arrows": arrow_out.write_ipc_stream,
}
#: Suffixes of formats that a user might ask for and that cannot be written.
FOREIGN_SUFFIXES = (".xlsx", ".xls", ".orc", ".avro", ".npy", ".bin")
CAPTURE_SUFFIXES = (".pcap", ".pcapng")

#: The formats that hold stamps, by the name that `--format` takes.
FORMATS = {each.name: each for each in _ALL if not isinstance(each, IntervalFormat)}

#: The magic numbers of zip archives, which include .xlsx workbooks, and of .xls workbooks.
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def recognise(file: InputFile, name: str | None = None) -> Format:
    """Return the format of an input, and check that the user's options apply to that format.

    `name` is the value of --format, a key of FORMATS. Without it, --layout or --pattern, the format
    is detected from the file's first bytes and suffix.
    """
    if file.dialect.pattern is not None:
        has_others = name or file.dialect._replace(pattern=None) != DEFAULT_DIALECT
        if has_others or not _detect_format(file).is_text:
            raise Error("--pattern is only for text, and takes no other option for its format")
        return pattern.LOG
    if file.dialect.layout is not None and name not in (None, records.RECORDS.name):
        raise Error(f"--layout is only for binary records; remove either it or --format {name}")
    name = name if file.dialect.layout is None else records.RECORDS.name
    codec = FORMATS[name] if name else _detect_format(file)
    if file.dialect._replace(layout=None) != DEFAULT_DIALECT and codec is not delimited.CSV:
        raise Error(
            f"--delimiter and --header-line are only for CSV and the like, and {file.name} is "
            f"read as {codec.name}; leave them out, or convert with --format csv"
        )
    return codec


def _detect_format(file: InputFile) -> Format:
    """Return the first format that recognises the file."""
    for each in _ALL[::-1]:
        if not each.is_text and each.recognises(file):
            return each
    file.read_first_line()
    _refuse_binary(file)
    return next(each for each in _ALL[::-1] if each.is_text and each.recognises(file))


def _refuse_binary(file: InputFile) -> None:
    """Raise an Error for a binary file that no format recognised, before it is read as CSV.

    A file counts as binary if more than one in 16 of its first bytes is NUL, unless it has the BOM
    of UTF-16 or UTF-32.
    """
    if inner := compression_of(file.head):
        raise Error(f"{file.name} is compressed twice; undo one, as with `{inner.program} -d`")
    if file.head.startswith(_WORKBOOK_MAGICS):
        raise Error(
            f"{file.name} is a zip archive, which must be unpacked, or a workbook, which rounds "
            "stamps; use the original log"
        )
    start = file.head[:4096]
    if 16 * start.count(0) > len(start) and not file.encoding.is_wide:
        raise Error(
            f"{file.name} is not text or a capture; if it is UTF-16 or UTF-32 with no BOM, save it "
            "as UTF-8, as with `iconv -f UTF-16LE -t UTF-8`; for raw stamps give --format u64, and "
            "for binary records --layout"
        )
