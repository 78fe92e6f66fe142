"""Reads an input file or pipe as bytes or as lines of text, and handles compression.

An `InputFile` first reads a head, from which `registry` recognises the format. A codec then streams
the whole file once, head included, as chunks of bytes or of whole lines. No seeking is needed, so a
pipe works like a file, and the rows of a slow pipe are passed on without waiting for a full chunk.

Text is passed to codecs as UTF-8, in which invalid bytes are preserved, so that unchanged cells are
written back byte for byte. `InputFile.redecode` gives the real characters of a name or label.

The libraries for compression are imported only when they are needed.
"""

import codecs
import io
import os
import re
import select
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import chain
from typing import IO, Any, NamedTuple

from phcsyncd.errors import Error
from phcsyncd.files import temporary_file
from phcsyncd.formats.text_encoding import Encoding, decode_text

#: Files are read this much at a time, whatever their size.
CHUNK_BYTES = 1 << 18
#: The longest line, in characters. The limit bounds memory use on a file that has no line ends.
MAX_LINE_LENGTH = 1 << 24
#: The byte order mark as a character. In concatenated files it can begin any line.
BOM = "\ufeff"

#: A chunk from a pipe ends early when no data has arrived for the first of these times, or when
#: collecting the chunk has taken the second.
_PIPE_IDLE_MS, _PIPE_MAX_WAIT_S = 20, 0.2
#: The head always has this many bytes, if the file does, for magic numbers and BOMs.
_MAGIC_BYTES = 4
#: Matches the end of a line that is not blank. NULs are skipped, for UTF-16 and UTF-32.
_END_OF_NONBLANK_LINE = re.compile(rb"[^\s\0][ \t\0]*[\r\n]")
#: `InputFile.decode` turns each byte that is not valid UTF-8 into a surrogate.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Compression(NamedTuple):
    """A compression format: its command-line program, and how to recognise and write it."""

    program: str
    #: The first suffix, without its dot, is also xopen's name for the format.
    suffixes: tuple[str, ...]
    #: A pattern for the first bytes. It is longer than the one that xopen checks, because one file
    #: of raw stamps in 65,536 would match a two-byte magic number by chance.
    magic: bytes
    level: int


#: The levels are chosen for speed. The default level of xz, 6, would use 94 MB of memory.
COMPRESSIONS = (
    Compression("gzip", (".gz", ".gzip"), rb"\x1f\x8b\x08[\x00-\x1f]", level=2),
    Compression("zstd", (".zst", ".zstd"), rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", level=3),
    Compression("xz", (".xz",), rb"\xfd7zX", level=1),
    Compression("bzip2", (".bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P)", level=9),
)


class FileName(NamedTuple):
    """A path split into its stem, format suffix and any compression suffix: log, .csv, .gz."""

    stem: str
    #: Both suffixes are in lower case, and are empty if the path has none.
    suffix: str
    compressed_suffix: str

    @classmethod
    def of(cls, path: str) -> "FileName":
        """Split a path into its parts."""
        stem, suffix = os.path.splitext(path)
        if not any(suffix.lower() in each.suffixes for each in COMPRESSIONS):
            return cls(stem, suffix.lower(), "")
        stem, inner = os.path.splitext(stem)
        return cls(stem, inner.lower(), suffix.lower())

    @property
    def compression(self) -> Compression | None:
        """The compression that the name implies, or None."""
        return next(
            (each for each in COMPRESSIONS if self.compressed_suffix in each.suffixes), None
        )


def compression_of(head: bytes) -> Compression | None:
    """Return the compression whose magic number begins `head`, or None."""
    return next((each for each in COMPRESSIONS if re.match(each.magic, head)), None)


class _ChunkStream(io.RawIOBase):
    """A raw, read-only stream over an iterator of chunks. An empty chunk ends the stream."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)


def open_chunks(chunks: Iterator[bytes]) -> io.BufferedIOBase:
    """Return a buffered file object that reads the chunks in order."""
    return io.BufferedReader(_ChunkStream(chunks))


def _decompress(compression: Compression, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the content of every stream of a compressed file, and raise at any other data.

    Python's readers of xz and bzip2 end silently at a later stream that is corrupt or padded.
    """
    stored, is_xz = open_chunks(chunks), compression.program == "xz"
    if compression.program in ("gzip", "zstd"):
        yield from iter(partial(open_compressed(compression, stored, "rb").read1, CHUNK_BYTES), b"")
        return
    import bz2
    import lzma

    data = stored.read1()
    while data:
        stream = lzma.LZMADecompressor(lzma.FORMAT_XZ) if is_xz else bz2.BZ2Decompressor()
        while not stream.eof:
            if stream.needs_input and not (data := data or stored.read1()):
                raise EOFError
            yield stream.decompress(data, CHUNK_BYTES)
            data = b""
        data, padding = stream.unused_data or stored.read1(), 0
        while is_xz and data.startswith(b"\0"):
            padding += len(data) - len(rest := data.lstrip(b"\0"))
            data = rest or stored.read1()
        if padding % 4:
            raise lzma.LZMAError("the padding after a stream must be a multiple of four bytes")


def open_compressed(compression: Compression, file: Any, mode: Any) -> Any:
    """Open a compressed stream in this process. Closing it leaves `file` open."""
    from xopen import xopen

    return xopen(file, mode, compression.level, threads=0, format=compression.suffixes[0][1:])


class Dialect(NamedTuple):
    """The user's options that describe a table's syntax. An option that is None is detected."""

    delimiter: str | None = None
    #: The header's line number, counted from 1. The value 0 means that there is no header.
    header_line: int | None = None
    #: The text of --layout, which lists the fields of a binary record.
    layout: str | None = None
    #: The regular expression of --pattern, whose named groups are the columns of a log's lines.
    pattern: str | None = None


DEFAULT_DIALECT = Dialect()


class InputFile:
    """One open input, which is decompressed transparently and can be streamed once.

    `head` holds the bytes that have been read ahead to recognise the format. `on_read` is called
    with the size of each read from the underlying file, before decompression.
    """

    def __init__(
        self,
        file: io.BufferedIOBase,
        name: str,
        on_read: Callable[[int], None] | None = None,
        dialect: Dialect = DEFAULT_DIALECT,
    ) -> None:
        self._file, self.name, self._on_read, self.dialect = file, name, on_read, dialect
        self.suffix = FileName.of(name).suffix
        self._pipe_poll = None
        if not file.seekable():
            self._pipe_poll = select.poll()
            self._pipe_poll.register(file)
        #: Reads once: `_read_raw`, or from `_decompressed` if the file is compressed.
        self._read_some: Callable[[int], bytes] = self._read_raw
        self.head = b""
        self.read_head(_MAGIC_BYTES)
        self._compression = compression_of(self.head)
        if self._compression:
            stored = chain([self.head], iter(partial(self._read_raw, CHUNK_BYTES), b""))
            content = open_chunks(self._decompressed(self._compression, stored))
            self._read_some, self.head = content.read1, b""
            self.read_head(_MAGIC_BYTES)

    def read_head(self, min_bytes: int) -> None:
        """Extend `head` to at least `min_bytes`, or to the end of the file.

        This matters for a slow pipe, whose head holds only what had arrived when it was opened.
        """
        while len(self.head) < min_bytes and (more := self._read()):
            self.head += more

    def read_first_line(self) -> None:
        """Extend `head` until it holds a whole line that is not blank, or a full chunk."""
        while len(self.head) < CHUNK_BYTES and not _END_OF_NONBLANK_LINE.search(self.head):
            if not (more := self._read()):
                break
            self.head += more

    def is_idle(self) -> bool:
        """Return whether the input is a pipe on which nothing arrives within a short wait."""
        return bool(self._pipe_poll and not self._pipe_poll.poll(_PIPE_IDLE_MS))

    @cached_property
    def encoding(self) -> Encoding:
        """The file's encoding, which is taken from its BOM."""
        # The longest BOM has four bytes, and the library looks for no BOM of UTF-16 in fewer.
        return decode_text(self.head[:4].ljust(4)).file_encoding

    @property
    def opening(self) -> bytes:
        """The head without its BOM and leading white space, for recognising a text format.

        NULs are removed, so ASCII characters have the same bytes in every encoding.
        """
        return self.head[len(self.encoding.bom) :].replace(b"\0", b"").lstrip()

    def chunks(self, skip: int = 0, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Yield the file's bytes in chunks, except for the first `skip` bytes of the head."""
        yield self.head[skip:]
        yield from iter(partial(self._read, size), b"")

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes] | io.BufferedIOBase]:
        """Provide the content as a seekable file, for a format whose index is at its end.

        The caller reports its progress. A pipe or a compressed file is first copied to $TMPDIR.
        """
        if not (self._compression or self._pipe_poll) and self._file.tell() == len(self.head):
            self._file.seek(0)
            yield self._file
            return
        with temporary_file(f"a copy of {self.name}") as copy:
            copy.writelines(self.chunks())
            copy.seek(0)
            self._on_read = None  # copying was all the progress
            yield copy

    def lines(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Yield chunks of about `size` bytes that each end at the end of a line or of the file.

        The BOM is dropped, and UTF-16 and UTF-32 are transcoded to UTF-8. A CR at the very end of a
        chunk does not count as a line end, because an LF may follow it.
        """
        chunks, rest = self.chunks(len(self.encoding.bom), size), bytearray()
        length = 0
        for chunk in self._transcode_chunks(chunks) if self.encoding.is_wide else chunks:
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

    def _transcode_chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Transcode chunks of UTF-16 or UTF-32 to UTF-8, dropping a truncated last character."""
        name, errors = self.encoding.name, self.encoding.errors
        try:
            yield from map(
                self.to_utf8, map(codecs.getincrementaldecoder(name)(errors).decode, chunks)
            )
        except UnicodeError:
            raise Error(f"{self.name} is not valid {name}; save it again as UTF-8") from None

    def decode(self, data: bytes | bytearray) -> str:
        """Return the text of bytes that came from `lines`. Invalid bytes become surrogates."""
        return data.decode("utf-8", self.encoding.errors)

    def to_utf8(self, text: str) -> bytes:
        """Return text as the bytes that `lines` would yield. This is the inverse of `decode`."""
        return text.encode("utf-8", self.encoding.errors)

    def encode(self, text: str) -> bytes:
        """Return text in the file's own encoding, for output."""
        return text.encode(self.encoding.name, self.encoding.errors)

    def redecode(self, text: str) -> str:
        """Return the real characters of some text that came from `decode`.

        Text that was saved as Windows-1252 comes from `decode` with surrogates in place of its
        non-ASCII characters. Each name, cell or line is decoded again separately, so a file may mix
        that encoding with UTF-8.
        """
        # The space keeps the first bytes of the text from being taken for a BOM.
        return decode_text(b" " + self.to_utf8(text)).text[1:]

    def is_utf8(self, data: bytes) -> bool:
        """Return whether bytes that came from `lines` are valid UTF-8, and need no `redecode`."""
        return data.isascii() or len(data.decode(errors="ignore").encode()) == len(data)

    def redecode_all(self, cells: list[str]) -> list[str]:
        """Apply `redecode` to a column of cells, if any cell has bytes that are not valid UTF-8."""
        text = "".join(cells)
        if text.isascii() or not _SURROGATE.search(text):
            return cells
        return list(map(cache(self.redecode), cells))

    def _read(self, size: int = CHUNK_BYTES) -> bytes:
        """Return the next `size` bytes, or fewer at the end of the file or if a pipe is slow."""
        parts = [self._read_some(size)]
        deadline_s = time.monotonic() + _PIPE_MAX_WAIT_S
        while parts[-1] and (size := size - len(parts[-1])) > 0:
            if self._pipe_poll and (time.monotonic() > deadline_s or self.is_idle()):
                break
            parts.append(self._read_some(size))
        return b"".join(parts)

    def _read_raw(self, size: int) -> bytes:
        """Read once from the underlying file, without decompressing, and report the progress."""
        self.report_progress(len(data := self._file.read1(size)))
        return data

    def report_progress(self, size: int) -> None:
        """Report that this many more bytes of the stored file have been read."""
        if self._on_read:
            self._on_read(size)

    def _decompressed(self, compression: Compression, stored: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the decompressed content, and turn a failure on corrupt data into an Error."""
        try:
            yield from filter(None, _decompress(compression, stored))
        except Exception as error:  # each library has its own exception class
            if isinstance(error, MemoryError | ImportError) or getattr(error, "errno", None):
                raise
            raise Error(
                f"{self.name} is {'cut short' if isinstance(error, EOFError) else 'damaged'}, so "
                f"{compression.program} can't read it; copy it again, or convert the whole lines "
                f"that `{compression.program} -dc` still gives"
            ) from None


def split_lines(text: str) -> list[str]:
    """Split text into lines, with their endings. Unlike in str.splitlines, only CR and LF count."""
    return io.StringIO(text, newline="").readlines()
