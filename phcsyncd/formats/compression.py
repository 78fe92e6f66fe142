"""Compressed files, in and out, through xopen. It is loaded only if there is one."""

import io
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple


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
