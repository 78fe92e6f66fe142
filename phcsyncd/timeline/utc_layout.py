"""The UTC file's parts, as phcsync.h declares them. See docs/shared-memory.md."""

import struct
from typing import NamedTuple

from phcsyncd.answers import NO_BOUND
from phcsyncd.errors import printable
from phcsyncd.model.burst import NS_PER_S
from phcsyncd.model.segment import RATE_BITS, U64
from phcsyncd.utc.period import LEAST_OVERDUE_PPB, Present
from phcsyncd.utc.reading import Standing, State, Terms

MAGIC = b"PHCSUTC\0"
VERSION = 1
MAX_ROWS = 16_384

#: `sequence` and `retired` lie where a timeline's do.
HEADER = struct.Struct("<8s3Q32x2Q48x64s")
STATE = struct.Struct("<4q3Q5q48s16s64s1024s32x")
TERMS = struct.Struct("<6q")
COLUMN_BYTES = MAX_ROWS * 8
SINCE_OFFSET = STATE.size
BOUND_OFFSET = SINCE_OFFSET + COLUMN_BYTES
STATE_BYTES = BOUND_OFFSET + COLUMN_BYTES

# Where this writer puts things. Readers take the offsets from the header.
STATE_OFFSET = 4096
FILE_BYTES = STATE_OFFSET + 2 * STATE_BYTES


class UtcHeader(NamedTuple):
    magic: bytes = MAGIC
    version: int = VERSION
    state_offset: int = STATE_OFFSET
    state_bytes: int = STATE_BYTES
    sequence: int = 0
    retired: int = 0
    boot_id: bytes = b""


class UtcState(NamedTuple):
    """The defaults are those of a file that has had no poll."""

    raw_ns: int = 0
    realtime_ns: int = 0
    bound_ns: int = NO_BOUND
    #: These three are for each nanosecond, with RATE_BITS fraction bits, so that no reader divides.
    rate: int = 0
    growth: int = 0
    overdue_growth: int = 0
    row_count: int = 0
    step_ns: int = 0
    rate_ppb: int = 0
    growth_ppb: int = 0
    state: int = 0
    stratum: int = 0
    terms: bytes = bytes(TERMS.size)
    source: bytes = b""
    reference: bytes = b""
    reason: bytes = b""


def unpack_header(data: bytes) -> UtcHeader:
    header = UtcHeader._make(HEADER.unpack_from(data))
    return header._replace(boot_id=header.boot_id.rstrip(b"\0"))


def state_of(present: Present) -> UtcState:
    standing = present.standing
    return UtcState(
        raw_ns=present.raw_ns,
        realtime_ns=present.realtime_ns,
        bound_ns=_signed(present.bound_ns) if standing.state.has_bound else NO_BOUND,
        rate=_signed(_per_ns(NS_PER_S + present.rate_ppb)),
        growth=min(_per_ns(max(present.growth_ppb, 0)), U64),
        overdue_growth=min(_per_ns(max(present.growth_ppb, LEAST_OVERDUE_PPB)), U64),
        step_ns=present.step_ns,
        rate_ppb=_signed(present.rate_ppb),
        growth_ppb=_signed(present.growth_ppb),
        state=standing.state,
        stratum=standing.stratum,
        terms=TERMS.pack(*map(_signed, present.terms)),
        source=standing.source.encode(),
        reference=standing.reference.encode(),
        reason=present.reason.encode(errors="replace"),
    )


def present_of(state: UtcState) -> Present | None:
    """None before the first poll, or if it makes no sense."""
    terms = Terms._make(TERMS.unpack(state.terms))
    if state.state not in list(State) or min(state.bound_ns, state.growth_ppb, *terms) < 0:
        return None
    return Present(
        Standing(_text(state.source), State(state.state), _text(state.reference), state.stratum),
        state.raw_ns,
        state.realtime_ns,
        state.step_ns,
        state.rate_ppb,
        state.bound_ns,
        state.growth_ppb,
        terms,
        _text(state.reason),
    )


def _per_ns(ppb: int) -> int:
    """Rounded up."""
    return -(-(ppb << RATE_BITS) // NS_PER_S)


def _signed(number: int) -> int:
    return max(-NO_BOUND, min(number, NO_BOUND))


def _text(field: bytes) -> str:
    return printable(field.rstrip(b"\0").decode(errors="ignore"))
