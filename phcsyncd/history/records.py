"""A history's records: 56 bytes each, with a checksum of its own. See docs/history.md."""

import json
import struct
import zlib
from typing import NamedTuple

from phcsyncd.model.segment import SEGMENT, Segment, pack_segment

MAGIC = b"PHCHIST\0"
VERSION = 1
SUFFIX = ".phch"

RECORD_BYTES = 56
#: A segment's status lies here; other kinds of record have a number that no status takes.
KIND_OFFSET = 40
DESCRIPTION_KIND, HEADER_KIND = 0x80, 0x81

HEADER = struct.Struct("<8sI28xB7x")
DESCRIPTION_PART = struct.Struct("<40sBBB5x")
U32 = struct.Struct("<I")
#: The description is written twice, so that no one record's loss costs the run.
_DESCRIPTION_COPIES = 2


class Description(NamedTuple):
    """Whose segments a run holds. The defaults are safe ones, for a run that has lost it."""

    clock: str = ""
    identity: str = ""
    source: str = ""
    boot_id: str = ""
    khz: int = 0
    stamp_bits: int = 64
    wrap_bits: int = 64
    is_phc: bool = False

    @classmethod
    def decode(cls, text: bytes) -> "Description | None":
        try:
            fields = json.loads(text)
            description = cls(*(fields[name] for name in cls._fields))
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        is_typed = all(type(a) is type(b) for a, b in zip(description, cls(), strict=True))
        return (
            description
            if is_typed and 0 < description.wrap_bits <= description.stamp_bits <= 64
            else None
        )


def seal(body: bytes | memoryview, run_start: int) -> bytes:
    data = bytes(body) + U32.pack(run_start)
    return data + U32.pack(zlib.crc32(data))


def is_sound(record: bytes | memoryview) -> bool:
    return len(record) == RECORD_BYTES and U32.pack(zlib.crc32(record[:-4])) == record[-4:]


def is_segment(record: bytes | memoryview) -> bool:
    return is_sound(record) and record[KIND_OFFSET] < DESCRIPTION_KIND


def run_start_of(record: bytes | memoryview) -> int:
    return int.from_bytes(record[SEGMENT.size : SEGMENT.size + U32.size], "little")


class Encoder:
    """Turns runs into the bytes that follow a file's first `count` records."""

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self._run_start = 0

    def begin_run(self, description: Description) -> bytes:
        header = [] if self.count else [seal(HEADER.pack(MAGIC, VERSION, HEADER_KIND), 0)]
        text = json.dumps(description._asdict(), separators=(",", ":")).encode()
        pieces = [text[at : at + 40] for at in range(0, len(text), 40)]
        parts = [
            DESCRIPTION_PART.pack(p, DESCRIPTION_KIND, i, len(pieces)) for i, p in enumerate(pieces)
        ]
        self._run_start = self.count = self.count + len(header) + _DESCRIPTION_COPIES * len(parts)
        return b"".join(
            header + _DESCRIPTION_COPIES * [seal(part, self._run_start) for part in parts]
        )

    def segment(self, segment: Segment) -> bytes:
        self.count += 1
        return seal(pack_segment(segment), self._run_start)
