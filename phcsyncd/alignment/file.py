"""An alignment file: a header, a block for each clock, and an index. See docs/alignment-file.md."""

import json
import os
import stat
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Self

from phcsyncd import places
from phcsyncd.alignment import coding
from phcsyncd.alignment.contents import AlignedClock, Heading
from phcsyncd.errors import Error, Unavailable, printable

MAGIC = b"PHCALIGN"
VERSION = 1

_HEADER = struct.Struct("<8sI")
#: The index's length and checksum, and the magic again.
_TRAILER = struct.Struct("<II8s")
#: A pipe is read whole.
_MAX_PIPED_BYTES = 2**30
_CURE = "use another copy, or run `phcsyncd align` again"

#: Takes a length and an offset.
_Read = Callable[[int, int], bytes]


class _Entry(NamedTuple):
    offset: int
    length: int
    checksum: int


def write(out: BinaryIO, heading: Heading, clocks: Iterable[AlignedClock]) -> None:
    """It never seeks, and holds one clock at a time."""
    out.write(_HEADER.pack(MAGIC, VERSION))
    entries = []
    for clock in clocks:
        try:
            block = coding.encode(clock)
        except ValueError as error:
            raise Error(
                f"the alignment of {printable(clock.name)} can't be written, as {error}; "
                "align a shorter run, or leave that clock's messages out"
            ) from error
        out.write(block)
        entries.append([clock.name, len(block), zlib.crc32(block)])
    flags = {"is_realtime": bool(heading.is_realtime), "is_assumed": bool(heading.is_assumed)}
    index = zlib.compress(coding.as_text(heading._asdict() | flags | {"clocks": entries}))
    out.write(index + _TRAILER.pack(len(index), zlib.crc32(index), MAGIC))


class AlignmentFile:
    """Opening one reads only its index. Its pickle holds all of its bytes."""

    def __init__(self, label: str, read: _Read, size: int) -> None:
        #: What messages call it.
        self.label, self._read, self._size = label, read, size
        _check_header(label, read(_HEADER.size, 0))
        try:
            self.heading, self._entries = self._index()
        except ValueError as error:
            raise Unavailable(f"{label} is damaged, as {error}; {_CURE}") from None

    @classmethod
    def open(cls, path: places.StrPath) -> Self:
        """The file is held open, so it may then be moved, replaced or removed."""
        label = printable(os.fsdecode(path))
        try:
            with open(os.fspath(path), "rb") as file:
                about = os.fstat(file.fileno())
                if not stat.S_ISREG(about.st_mode):
                    return cls.of_bytes(label, _piped(label, file))
                read = partial(os.pread, fd := os.dup(file.fileno()))
            weakref.finalize(read, os.close, fd)
            return cls(label, read, about.st_size)
        except OSError as error:
            raise Unavailable(
                f"can't read {label}: {error.strerror}; give the --output of `phcsyncd align`"
            ) from None

    @classmethod
    def of_bytes(cls, label: str, data: bytes) -> Self:
        return cls(label, lambda length, offset: data[offset : offset + length], len(data))

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def block(self, name: str) -> bytes:
        """What `clock_in` takes."""
        entry = self._entries[name]
        block = self._read(entry.length, entry.offset)
        if zlib.crc32(block) != entry.checksum:
            raise _damaged(self.label, name, "its checksum is wrong")
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        # One read gives no more than 2 GB.
        parts = (self._read(2**30, offset) for offset in range(0, self._size, 2**30))
        return type(self).of_bytes, (self.label, b"".join(parts))

    def _index(self) -> tuple[Heading, dict[str, _Entry]]:
        end = self._size - _TRAILER.size
        trailer = self._read(_TRAILER.size, end) if end >= _HEADER.size else b""
        if len(trailer) < _TRAILER.size or not trailer.endswith(MAGIC):
            raise ValueError("it is cut short, or has something after its end")
        length, checksum, _ = _TRAILER.unpack(trailer)
        if length > min(end - _HEADER.size, coding.MAX_TEXT_BYTES):
            raise ValueError("its index's size is impossible")
        index = self._read(length, end - length)
        if zlib.crc32(index) != checksum:
            raise ValueError("its index's checksum is wrong")
        try:
            return _parse_index(coding.inflate(index, coding.MAX_TEXT_BYTES), end - length)
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError("its index is not one") from error


def clock_in(label: str, name: str, block: bytes) -> AlignedClock:
    try:
        return coding.decode(name, block)
    except ValueError as error:
        raise _damaged(label, name, str(error)) from None


def _damaged(label: str, name: str, why: str) -> Unavailable:
    return Unavailable(f"{label} is damaged at the clock {printable(name)}, as {why}; {_CURE}")


def _piped(label: str, file: BinaryIO) -> bytes:
    data = bytearray(file.read(_HEADER.size))
    _check_header(label, bytes(data))
    while part := file.read(2**20):
        data += part
        if len(data) > _MAX_PIPED_BYTES:
            raise Unavailable(f"{label} is a pipe of over 1 GiB; save it, and give the file")
    return bytes(data)


def _check_header(label: str, header: bytes) -> None:
    if not header:
        raise Unavailable(f"{label} is empty; {_CURE}")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        is_history = header.startswith(b"PHCHIST")
        what = "a history, for --history (open_history), and " if is_history else ""
        raise Unavailable(
            f"{label} is {what}not an alignment; give the --output of `phcsyncd align`, "
            "as it was written"
        )
    if len(header) < _HEADER.size:
        raise Unavailable(f"{label} is damaged, as it is cut short; {_CURE}")
    _, version = _HEADER.unpack(header)
    if version != VERSION:
        raise Unavailable(
            f"{label} is an alignment of version {version}, and this phcsyncd reads version "
            f"{VERSION}; upgrade phcsyncd, or run this one's `phcsyncd align` again"
        )


def _parse_index(text: bytes, index_offset: int) -> tuple[Heading, dict[str, _Entry]]:
    fields = json.loads(text)
    heading = Heading(*(fields[name] for name in Heading._fields))
    entries, offset = {}, _HEADER.size
    for name, length, checksum in fields["clocks"]:
        if type(length) is not int or length <= 0 or name in entries:
            raise TypeError
        entries[name] = _Entry(offset, length, checksum)
        offset += length
    names = [heading.reference, *entries, *heading.aliases.values()]
    flags = heading.is_realtime, heading.is_assumed
    if {*map(type, names)} != {str} or {*map(type, flags)} != {bool}:
        raise TypeError
    if offset != index_offset:
        raise ValueError("its size is not what its index says")
    return heading, entries
