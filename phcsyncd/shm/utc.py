"""The host's bound to UTC in shared memory: its one writer, and a look at the present.

The UTC file's parts, as phcsync.h declares them. See docs/shared-memory.md.
"""

import contextlib
import mmap
import os
import struct
import time
from array import array
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from phcsyncd import locations, native
from phcsyncd.answers import NO_BOUND
from phcsyncd.errors import printable
from phcsyncd.files import is_at
from phcsyncd.model.segment import RATE_BITS, U64
from phcsyncd.shm.files import mark_retired, open_regular, scratch, set_retired
from phcsyncd.shm.layout import SEQUENCE_OFFSET, WORD, take_snapshot
from phcsyncd.system import boot_id
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import LEAST_OVERDUE_PPB, UNCOVERED, BoundTable, Present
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


class UtcFile:
    """Takes over this boot's file, so that its readers carry on, or makes one. Raises OSError."""

    def __init__(self, runtime_dir: locations.StrPath) -> None:
        self._path = locations.utc_path(os.fspath(runtime_dir))
        self._header = UtcHeader(boot_id=boot_id().encode()[:63])
        self._state = UtcState()
        self.table = BoundTable()
        if not self._take_over():
            self.table.cover(0, _dated_until_ns(os.fspath(runtime_dir)))
            self._make()
        #: What the last daemon left.
        self.left = present_of(self._state)

    @property
    def is_lost(self) -> bool:
        return self._is_cut_short() or not is_at(self._path, os.fstat(self._file.fileno()))

    def publish(self, present: Present) -> None:
        """Write the present, and the table's latest rows. Older ones are dropped from it."""
        self._state = state_of(present)
        if self._is_cut_short():  # a store would be SIGBUS
            self.mend()
        else:
            self._flip(self._memory)

    def mend(self) -> None:
        """Give its name to a new file that says the same, and send readers there."""
        file, memory = self._file, self._memory
        self._make()
        set_retired(file)
        memory.close()
        file.close()

    def close(self) -> None:
        """The file stays, and the bound in it goes on growing."""
        self._memory.close()
        self._file.close()

    def _is_cut_short(self) -> bool:
        return os.fstat(self._file.fileno()).st_size < FILE_BYTES

    def _take_over(self) -> bool:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as undo:
            file = undo.enter_context(open(self._path, "r+b", opener=open_regular))
            memory = undo.enter_context(mmap.mmap(file.fileno(), FILE_BYTES))
            header, state = _read(memory)
            if header._replace(sequence=0) != self._header:
                return False
            self.table = _table_in(memory, _state_offset(header.sequence), state.row_count)
            self._file: BinaryIO = file
            self._memory, self._state = memory, state
            undo.pop_all()
            return True
        return False

    def _make(self) -> None:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with scratch(self._path, FILE_BYTES) as file:
            memory = mmap.mmap(file.fileno(), FILE_BYTES)
            HEADER.pack_into(memory, 0, *self._header)
            self._flip(memory)
            mark_retired(self._path)
            os.rename(file.name, self._path)
            self._file, self._memory = os.fdopen(os.dup(file.fileno()), "r+b"), memory

    def _flip(self, memory: mmap.mmap) -> None:
        """Write the copy that readers are not using, then send them to it."""
        self.table.trim(MAX_ROWS)
        sequence = (WORD.unpack_from(memory, SEQUENCE_OFFSET)[0] + 1) & U64
        offset, state = _state_offset(sequence), self._state._replace(row_count=len(self.table))
        native.store_words(memory, offset, STATE.pack(*state))
        native.store_words(memory, offset + SINCE_OFFSET, self.table.since_ns)
        native.store_words(memory, offset + BOUND_OFFSET, self.table.bound_ns)
        native.store_words(memory, SEQUENCE_OFFSET, WORD.pack(sequence))


def read_present(runtime_dir: locations.StrPath) -> Present | None:
    """What the last poll of this boot found, however long ago that was."""
    try:
        with (
            open(locations.utc_path(os.fspath(runtime_dir)), "rb", opener=open_regular) as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory,
        ):
            header, state = _read(memory)
    except (OSError, ValueError):
        return None
    # A container may have a boot id of its own, so the poll must also predate the boot.
    is_old = abs(time.time_ns() - state.realtime_ns) >= time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    if header.retired or (is_old and header.boot_id != boot_id().encode()):
        return None
    return present_of(state)


def _read(memory: mmap.mmap) -> tuple[UtcHeader, UtcState]:
    """Raises ValueError if it is no UTC file."""
    while True:
        header = unpack_header(native.load_words(memory, 0, HEADER.size))
        offset = header.state_offset + header.sequence % 2 * header.state_bytes
        is_known = (header.magic, header.version) == (MAGIC, VERSION)
        if not is_known or offset > len(memory):
            raise ValueError("not a UTC file of this version")
        state = native.load_words(memory, offset, STATE.size)
        if native.load_words(memory, SEQUENCE_OFFSET, WORD.size) == WORD.pack(header.sequence):
            return header, UtcState._make(STATE.unpack(state))


def _state_offset(sequence: int) -> int:
    return STATE_OFFSET + sequence % 2 * STATE_BYTES


def _table_in(memory: mmap.mmap, offset: int, rows: int) -> BoundTable:
    """Raises ValueError if no table could have had those rows."""
    if rows > MAX_ROWS:
        raise ValueError("too many rows")
    table = BoundTable()
    table.since_ns, table.bound_ns = (
        array("q", native.load_words(memory, offset + column, rows * WORD.size))
        for column in (SINCE_OFFSET, BOUND_OFFSET)
    )
    is_ordered = all(a < b for a, b in pairwise(table.since_ns))
    if rows and not (is_ordered and min(table.bound_ns) == table.bound_ns[-1] == UNCOVERED):
        raise ValueError("damaged rows")
    return table


def _dated_until_ns(runtime_dir: str) -> int:
    """How far the timelines go that are older than the file, as after an upgrade.

    Their stamps have no bound. Were those times merely uncovered, a step back would lend them one.
    """
    until_ns = 0
    for name in locations.clock_names(locations.clocks_dir(runtime_dir)):
        with contextlib.suppress(OSError):
            timeline = native.Timeline(os.fsencode(runtime_dir), name)
            until_ns = max(until_ns, take_snapshot(timeline).state.newest_ns)
    return until_ns
