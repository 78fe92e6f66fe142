"""The UTC history's records: 72 bytes each, with a checksum of its own. See docs/history.md."""

import functools
import json
import struct
import zlib
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.history.records import U32
from phcsyncd.places import fits_host
from phcsyncd.utc.period import Period
from phcsyncd.utc.reading import Standing, State, Terms

MAGIC = b"PHCUTC\0"
VERSION = 1
SUFFIX = ".phcu"

RECORD_BYTES = 72
#: The top byte of a period's length, which is never negative.
KIND_OFFSET = 7
LABEL_KIND, HEADER_KIND = 0x80, 0x81

HEADER = struct.Struct("<7sBI56x")
LABEL_PART = struct.Struct("<BB5xB56sI")
_PART_TEXT_BYTES = 56
PERIOD = struct.Struct("<5q6II")
#: A period's record, for numpy.dtype. `expand` gives a term's nanoseconds.
FIELDS = [
    *((name, "<i8") for name in ("length_ns", "raw_ns", "since_ns", "until_ns", "bound_ns")),
    *((name, "<u4") for name in (*Terms._fields, "key", "checksum")),
]
#: A term is a number of this many bits, and above them a shift. So it is exact up to 67 ms.
_TERM_BITS = 26


class Label(NamedTuple):
    """What many periods have in common. Each names its own by `key`."""

    boot_id: str
    standing: Standing
    is_watched: bool
    #: As stored, with any keys that a later release has added.
    text: bytes
    host: str = ""

    @property
    def key(self) -> int:
        return zlib.crc32(self.text)

    def with_host(self, host: str) -> "Label":
        if host == self.host:
            return self
        fields = json.loads(self.text) | {"host": host}
        return self._replace(text=_encode(fields), host=host)

    def pack(self) -> bytes:
        size = _PART_TEXT_BYTES
        texts = [self.text[at : at + size] for at in range(0, len(self.text), size)]
        return b"".join(
            seal(LABEL_PART.pack(index, len(texts), LABEL_KIND, text, self.key))
            for index, text in enumerate(texts)
        )


def label_of(period: Period, host: str = "") -> Label:
    about = period.boot_id, period.standing, period.is_watched
    fields = {"boot_id": period.boot_id, **period.standing._asdict(), "watched": period.is_watched}
    return Label(*about, _encode(fields)).with_host(host)


def _encode(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


@functools.lru_cache(64)
def decode_label(text: bytes) -> Label | None:
    try:
        fields = json.loads(text)
        values = [fields[name] for name in ("boot_id", *Standing._fields, "watched")]
        if list(map(type, values)) != [str, str, int, str, int, bool]:
            return None
        boot_id, source, state, reference, stratum, is_watched = values
        standing, host = Standing(source, State(state), reference, stratum), fields.get("host", "")
        is_fit = isinstance(host, str) and (not host or fits_host(host))
        return Label(boot_id, standing, is_watched, text, host) if is_fit else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def seal(body: bytes) -> bytes:
    return body + U32.pack(zlib.crc32(body))


def header() -> bytes:
    return seal(HEADER.pack(MAGIC, HEADER_KIND, VERSION))


def _compress(term_ns: int) -> int:
    shift = max(term_ns.bit_length() - _TERM_BITS, 0)
    number = -(-term_ns >> shift)
    if number >> _TERM_BITS:  # rounding up carried
        number, shift = number >> 1, shift + 1
    return shift << _TERM_BITS | number


def expand(term: int) -> int:
    return min(term % 2**_TERM_BITS << (term >> _TERM_BITS), NO_BOUND)


def pack_period(period: Period, key: int) -> bytes:
    if min(period.length_ns, period.bound_ns, *period.terms) < 0:
        raise ValueError(f"a length, bound or term is negative in {period}")
    terms = [_compress(min(term_ns, NO_BOUND)) for term_ns in period.terms]
    # The bound rises with its terms, so that it is still no less than their sum.
    rounding_ns = max(sum(map(expand, terms)) - sum(period.terms), 0)
    bound_ns = min(period.bound_ns + rounding_ns, NO_BOUND)
    times = period.length_ns, period.raw_ns, period.since_ns, period.until_ns
    return seal(PERIOD.pack(*times, bound_ns, *terms, key))
