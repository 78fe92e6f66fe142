"""What an output's name says of its format and its compression."""

import contextlib
from collections.abc import Iterable
from typing import BinaryIO

from phcsyncd.cli import show
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Piece, TableFormat
from phcsyncd.formats.input_file import InputFile, Name, compressing
from phcsyncd.formats.registry import CAPTURE_SUFFIXES, FOREIGN_SUFFIXES, WRITERS
from phcsyncd.formats.rewriting import writer_for


def choose_writer(
    file: InputFile, codec: TableFormat, suffix: str, is_to_stdout: bool, flag: str
) -> str:
    """As `writer_for`, with a word if that is not what the name leads one to expect."""
    if suffix in CAPTURE_SUFFIXES and suffix != file.suffix:
        raise Error(f"{file.name} is a table, and can't be a capture; give {flag} FILE.csv")
    writer = ".csv" if is_to_stdout and codec.written_as else writer_for(file, codec, suffix)
    is_binary = writer not in ("", ".csv", suffix)
    if suffix not in ("", file.suffix) and (is_binary or suffix in FOREIGN_SUFFIXES):
        kind = writer[1:] or codec.name
        show.warn(f"the output is {kind}, as {suffix} is none of {', '.join(WRITERS)}")
    return writer


def write_pieces(pieces: Iterable[Piece], out: BinaryIO, name: Name, is_piped: bool) -> None:
    with contextlib.ExitStack() as stack:
        if name.compression:
            out = stack.enter_context(compressing(name.compression, out))
        for piece in pieces:
            out.write(piece)
            if is_piped and not name.compression:
                out.flush()
