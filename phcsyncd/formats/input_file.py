"""An input file: its first bytes, and then all its bytes or its text, in pieces.

Compressed files, in and out, through xopen. It is loaded only if there is one.
"""

import codecs
import io
import os
import re
import select
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import chain
from typing import IO, Any, BinaryIO, NamedTuple

from phcsyncd.errors import Error
from phcsyncd.formats.text_encoding import Encoding, decode_text


class Compression(NamedTuple):
    program: str
    #: xopen's name for it comes first.
    suffixes: tuple[str, ...]
    #: Longer than xopen's own, which one file of raw stamps in 65,536 would begin with.
    magic: bytes
    level: int


#: The levels are quick ones. xz's usual 6 would take 94 MB.
_ALL = (
    Compression("gzip", (".gz", ".gzip"), rb"\x1f\x8b\x08[\x00-\x1f]", 2),
    Compression("zstd", (".zst", ".zstd"), rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", 3),
    Compression("xz", (".xz",), rb"\xfd7zX", 1),
    Compression("bzip2", (".bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P)", 9),
)


class Name(NamedTuple):
    """A file's name, in parts."""

    stem: str
    #: In lower case, as is the next.
    suffix: str
    compressed_suffix: str

    @classmethod
    def of(cls, path: str) -> "Name":
        stem, suffix = os.path.splitext(path)
        if not any(suffix.lower() in each.suffixes for each in _ALL):
            return cls(stem, suffix.lower(), "")
        stem, inner = os.path.splitext(stem)
        return cls(stem, inner.lower(), suffix.lower())

    @property
    def compression(self) -> Compression | None:
        return next((each for each in _ALL if self.compressed_suffix in each.suffixes), None)


def compression_of(head: bytes) -> Compression | None:
    return next((each for each in _ALL if re.match(each.magic, head)), None)


class _Replay(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)


def replayed(chunks: Iterator[bytes]) -> io.BufferedIOBase:
    """As a file."""
    return io.BufferedReader(_Replay(chunks))


def expanded(compression: Compression, chunks: Iterator[bytes]) -> io.BufferedIOBase:
    stream: io.BufferedIOBase = _open(compression, _Replay(chunks), "rb")
    return stream


def compressing(compression: Compression, out: BinaryIO) -> BinaryIO:
    """Closing it leaves `out` open."""
    stream: BinaryIO = _open(compression, out, "wb")
    return stream


def _open(compression: Compression, file: Any, mode: Any) -> Any:
    from xopen import xopen

    return xopen(file, mode, compression.level, threads=0, format=compression.suffixes[0][1:])


#: Files are read this much at a time, whatever their size.
CHUNK_BYTES = 1 << 18
MAX_LINE_LENGTH = 1 << 24
#: Where files were joined, one may begin a line.
BOM = "\ufeff"

#: A pipe's chunk ends when nothing has come for this long, or it has taken this long.
_PATIENCE_MS, _LONGEST_WAIT_S = 20, 0.2
_MAGIC_BYTES = 4
_LINE = re.compile(rb"[^\s\0][ \t\0]*[\r\n]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Dialect(NamedTuple):
    """What the user says of a table. Whatever is None is guessed."""

    delimiter: str | None = None
    #: Counted from 1. With 0, there is no header.
    header_line: int | None = None
    #: The fields of a binary record.
    layout: str | None = None


GUESSED = Dialect()


class _Watched(io.BufferedIOBase):
    """Tells how much is read of a file, wherever in it."""

    def __init__(self, file: io.BufferedIOBase, on_read: Callable[[int], None]) -> None:
        self._file, self._on_read = file, on_read

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        self._on_read(len(data := self._file.read(size)))
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)


class InputFile:
    """If it is compressed, all is as if it were not."""

    def __init__(
        self,
        file: io.BufferedIOBase,
        name: str,
        on_read: Callable[[int], None] | None = None,
        dialect: Dialect = GUESSED,
    ) -> None:
        self._file, self.name, self._on_read, self.dialect = file, name, on_read, dialect
        self.suffix = Name.of(name).suffix
        self._arrivals = None
        if not file.seekable():
            self._arrivals = select.poll()
            self._arrivals.register(file)
        self._read_some: Callable[[int], bytes] = self._read_stored
        self.head = b""
        self.read_head(_MAGIC_BYTES)
        self._compression = compression_of(self.head)
        if self._compression:
            stored = chain([self.head], iter(partial(self._read_stored, CHUNK_BYTES), b""))
            stream = expanded(self._compression, stored)
            self._read_some, self.head = partial(self._expand, self._compression, stream), b""
            self.read_head(_MAGIC_BYTES)

    def read_head(self, least_bytes: int) -> None:
        """A slow pipe's head is only what had come, so wait for more if that is too little."""
        while len(self.head) < least_bytes and (more := self._read()):
            self.head += more

    def read_first_line(self) -> None:
        """Likewise, for text."""
        while len(self.head) < CHUNK_BYTES and not _LINE.search(self.head):
            if not (more := self._read()):
                break
            self.head += more

    def is_idle(self) -> bool:
        """Whether it is a pipe that has nothing more for now."""
        return bool(self._arrivals and not self._arrivals.poll(_PATIENCE_MS))

    @cached_property
    def encoding(self) -> Encoding:
        # The longest BOM has four bytes, and the library looks for no BOM of UTF-16 in fewer.
        return decode_text(self.head[:4].ljust(4)).file_encoding

    @property
    def opening(self) -> bytes:
        """How its text begins, in ASCII whatever the encoding, less any white space."""
        return self.head[len(self.encoding.bom) :].replace(b"\0", b"").lstrip()

    def chunks(self, skip: int = 0, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        """All but the first `skip` bytes, which must be among the head's."""
        yield self.head[skip:]
        yield from iter(partial(self._read, size), b"")

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes] | io.BufferedIOBase]:
        """For a format that is read from its end. A pipe is first copied to a nameless file."""
        if not (self._compression or self._arrivals) and self._file.tell() == len(self.head):
            self._file.seek(0)
            yield _Watched(self._file, self._on_read) if self._on_read else self._file
            return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(self.chunks())
            copy.seek(0)
            yield copy

    def lines(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Whole lines, a chunk's worth at a time, in UTF-8 or whatever is not wide."""
        chunks, rest = self.chunks(len(self.encoding.bom), size), bytearray()
        length = 0
        for chunk in self._narrowed(chunks) if self.encoding.is_wide else chunks:
            end = (chunk.rfind(b"\n") + 1) or (chunk.rfind(b"\r", 0, -1) + 1)
            if end:
                yield b"".join([rest, memoryview(chunk)[:end]])
                rest.clear()
            rest += chunk[end:]
            length = (0 if end else length) + len(self.decode(chunk[end:]))
            if length > MAX_LINE_LENGTH:
                raise Error(f"{self.name} has a line of over 16 MiB; is it a table?")
        if rest:
            yield bytes(rest)

    def _narrowed(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Half of a last character costs only itself."""
        name, errors = self.encoding.name, self.encoding.errors
        try:
            yield from map(
                self.narrow, map(codecs.getincrementaldecoder(name)(errors).decode, chunks)
            )
        except UnicodeError:
            raise Error(f"{self.name} is not valid {name}; save it again as UTF-8") from None

    def texts(self) -> Iterator[str]:
        return map(self.decode, self.lines())

    def decode(self, data: bytes | bytearray) -> str:
        """Of what `lines` gives."""
        return data.decode("utf-8", self.encoding.errors)

    def narrow(self, text: str) -> bytes:
        """As `lines` would give it."""
        return text.encode("utf-8", self.encoding.errors)

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding.name, self.encoding.errors)

    def readable(self, text: str) -> str:
        """A piece of `texts` as its author saw it, even one that Windows saved."""
        # The space keeps the first bytes of the text from being taken for a BOM.
        return decode_text(b" " + self.narrow(text)).text[1:]

    def all_readable(self, cells: list[str]) -> list[str]:
        text = "".join(cells)
        if text.isascii() or not _SURROGATE.search(text):
            return cells
        return list(map(cache(self.readable), cells))

    def _read(self, size: int = CHUNK_BYTES) -> bytes:
        """A whole chunk, but a slow pipe's rows don't wait for one."""
        parts = [self._read_some(size)]
        deadline_s = time.monotonic() + _LONGEST_WAIT_S
        while parts[-1] and (size := size - len(parts[-1])) > 0:
            if self._arrivals and (time.monotonic() > deadline_s or self.is_idle()):
                break
            parts.append(self._read_some(size))
        return b"".join(parts)

    def _read_stored(self, size: int) -> bytes:
        data = self._file.read1(size)
        if self._on_read:
            self._on_read(len(data))
        return data

    def _expand(self, compression: Compression, stream: io.BufferedIOBase, size: int) -> bytes:
        try:
            return stream.read1(size)
        except Exception as error:  # each library under xopen has its own
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise Error(
                f"{self.name} is {'cut short' if isinstance(error, EOFError) else 'damaged'}, as "
                f"{compression.program} reads it; copy it again, or convert the whole lines that "
                f"`{compression.program} -dc` still gives"
            ) from None


def split_lines(text: str) -> list[str]:
    """Endings are kept. Unlike str.splitlines, only CR and LF end a line."""
    return io.StringIO(text, newline="").readlines()
