"""An input file: its first bytes, and then all its bytes or its text, in pieces."""

import codecs
import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import BinaryIO, NamedTuple

from phcsyncd.errors import Error

#: Files are read this much at a time, whatever their size.
CHUNK_BYTES = 1 << 18
MAX_LINE_LENGTH = 1 << 24
#: Where files were joined, one may begin a line.
BOM = "\ufeff"


class Encoding(NamedTuple):
    name: str
    bom: bytes

    @property
    def is_wide(self) -> bool:
        return self.name != "utf-8"

    @property
    def errors(self) -> str:
        """Either way, what is not valid passes through, so encoding gives every byte back."""
        return "surrogatepass" if self.is_wide else "surrogateescape"


class Dialect(NamedTuple):
    """What the user says of a delimited table. Whatever is None is guessed."""

    delimiter: str | None = None
    #: Counted from 1. With 0, there is no header.
    header_line: int | None = None


GUESSED = Dialect()


class InputFile:
    def __init__(
        self,
        file: BinaryIO,
        name: str,
        on_read: Callable[[int], None] | None = None,
        dialect: Dialect = GUESSED,
    ) -> None:
        self._file, self.name, self._on_read, self.dialect = file, name, on_read, dialect
        _, self.suffix = os.path.splitext(name.lower())
        self.head = self._read()

    @cached_property
    def encoding(self) -> Encoding:
        from bs4.dammit import EncodingDetector  # loaded late, as only text needs it

        start = self.head[:4].ljust(4)
        rest, name = EncodingDetector.strip_byte_order_mark(start)
        return Encoding(codecs.lookup(name or "utf-8").name, bom=start[: len(start) - len(rest)])

    @cached_property
    def opening(self) -> bytes:
        """How its text begins, in ASCII whatever the encoding, less any white space."""
        return self.head[len(self.encoding.bom) :].replace(b"\0", b"").lstrip()

    def chunks(self, skip: int = 0) -> Iterator[bytes]:
        """All but the first `skip` bytes, which must be among the head's."""
        yield self.head[skip:]
        yield from iter(self._read, b"")

    def texts(self) -> Iterator[str]:
        """Whole lines, a chunk's worth at a time."""
        encoding, rest = self.encoding, ""
        decoder = codecs.getincrementaldecoder(encoding.name)(encoding.errors)
        try:
            for text in map(decoder.decode, self.chunks(len(encoding.bom))):
                end = (text.rfind("\n") + 1) or (text.rfind("\r", 0, -1) + 1)
                if end:
                    yield rest + text[:end]
                    rest = ""
                rest += text[end:]
                if len(rest) > MAX_LINE_LENGTH:
                    raise Error(f"{self.name} has a line of over 16 MiB; is it a table?")
        except UnicodeError:
            message = f"{self.name} is not valid {encoding.name}; save it again as UTF-8"
            raise Error(message) from None
        with suppress(UnicodeError):  # half of a last character costs only itself
            rest += decoder.decode(b"", final=True)
        if rest:
            yield rest

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding.name, self.encoding.errors)

    def readable(self, text: str) -> str:
        """A piece of `texts` as its author saw it, even one that Windows saved."""
        from bs4.dammit import UnicodeDammit

        # After a space, nothing in the piece can pass for a file's start, or for an empty file.
        data = b" " + text.encode("utf-8", self.encoding.errors)
        return str(UnicodeDammit(data, ["utf-8", "cp1252", "latin-1"]).unicode_markup)[1:]

    def _read(self) -> bytes:
        data = self._file.read(CHUNK_BYTES)
        if self._on_read:
            self._on_read(len(data))
        return data


def split_lines(text: str) -> list[str]:
    """Endings are kept. Unlike str.splitlines, only CR and LF end a line."""
    return io.StringIO(text, newline="").readlines()
