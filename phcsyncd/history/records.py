"""A history's records: 56 bytes each, with a checksum of its own. See docs/files.md."""

import json
import struct
import zlib
from typing import NamedTuple

from phcsyncd.model.segment import Segment
from phcsyncd.timeline.layout import SEGMENT, pack_segment

MAGIC = b"PHCHIST\0"
VERSION = 1
SUFFIX = ".phch"

RECORD_BYTES = 56
#: A segment's status lies here; other kinds of record have a number that no status takes.
KIND_OFFSET = 40
CONTEXT_KIND, HEADER_KIND = 0x80, 0x81

HEADER = struct.Struct("<8sI28xB7x")
CONTEXT_PART = struct.Struct("<40sBBB5x")
U32 = struct.Struct("<I")
#: The context is written twice, so that no one record's loss costs the run.
_CONTEXT_COPIES = 2


class Context(NamedTuple):
    """Whose segments a run holds. The defaults are safe ones for a run whose context is lost."""

    clock: str = ""
    identity: str = ""
    source: str = ""
    boot_id: str = ""
    khz: int = 0
    stamp_bits: int = 64
    wrap_bits: int = 64
    is_phc: bool = False

    @classmethod
    def decode(cls, text: bytes) -> "Context | None":
        try:
            fields = json.loads(text)
            context = cls(*(fields[name] for name in cls._fields))
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        is_typed = all(type(a) is type(b) for a, b in zip(context, cls(), strict=True))
        return context if is_typed and 0 < context.wrap_bits <= context.stamp_bits <= 64 else None


def seal(body: bytes | memoryview, run_start: int) -> bytes:
    data = bytes(body) + U32.pack(run_start)
    return data + U32.pack(zlib.crc32(data))


def is_sound(record: bytes | memoryview) -> bool:
    return len(record) == RECORD_BYTES and U32.pack(zlib.crc32(record[:-4])) == record[-4:]


def is_segment(record: bytes | memoryview) -> bool:
    return is_sound(record) and record[KIND_OFFSET] < CONTEXT_KIND


def run_start_of(record: bytes | memoryview) -> int:
    start: int = U32.unpack_from(record, SEGMENT.size)[0]
    return start


class Encoder:
    """Turns runs into the bytes that follow a file's first `count` records."""

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self._run_start = 0

    def begin_run(self, context: Context) -> bytes:
        header = [] if self.count else [seal(HEADER.pack(MAGIC, VERSION, HEADER_KIND), 0)]
        text = json.dumps(context._asdict(), separators=(",", ":")).encode()
        pieces = [text[at : at + 40] for at in range(0, len(text), 40)]
        parts = [CONTEXT_PART.pack(p, CONTEXT_KIND, i, len(pieces)) for i, p in enumerate(pieces)]
        self._run_start = self.count = self.count + len(header) + _CONTEXT_COPIES * len(parts)
        return b"".join(header + _CONTEXT_COPIES * [seal(part, self._run_start) for part in parts])

    def segment(self, segment: Segment) -> bytes:
        self.count += 1
        return seal(pack_segment(segment), self._run_start)
