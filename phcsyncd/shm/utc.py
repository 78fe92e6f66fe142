"""The UTC file, which holds the bound on how far the host's CLOCK_REALTIME is from UTC.

Its state has two parts. The *present* is the result of the latest poll of the time daemon, with the
rates at which readers must grow the bound after it. The *table* gives the bounds for earlier times,
as two columns: when each row begins, and its bound. Every update rewrites both under the seqlock,
so there is no ring.

The structures here mirror those in phcsync.h. docs/shared-memory.md gives every field's offset, and
how a reader combines them.
"""

import contextlib
import mmap
import os
import struct
import time
from array import array
from itertools import pairwise
from typing import NamedTuple

from phcsyncd import locations, native
from phcsyncd.answers import NO_BOUND
from phcsyncd.errors import printable
from phcsyncd.model.segment import RATE_BITS, U64
from phcsyncd.shm import files
from phcsyncd.shm.layout import take_state
from phcsyncd.shm.seqlock import WORD, SeqlockFormat, read_state
from phcsyncd.system import boot_id
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import LEAST_OVERDUE_PPB, UNCOVERED, BoundTable, PresentBound
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcTerms

MAGIC = b"PHCSUTC\0"
VERSION = 1
#: The most rows that the table holds. Older ones are dropped.
MAX_ROWS = 16_384

#: The padding puts `sequence` and `retired` at the same offsets as in a timeline.
HEADER = struct.Struct("<8s3Q32x2Q48x64s")
STATE = struct.Struct("<4q3Q5q48s16s64s1024s32x")
TERMS = struct.Struct("<6q")
COLUMN_BYTES = MAX_ROWS * 8
SINCE_OFFSET = STATE.size
BOUND_OFFSET = SINCE_OFFSET + COLUMN_BYTES
STATE_BYTES = BOUND_OFFSET + COLUMN_BYTES

# Where this version of the writer puts the state. Readers take the offsets from the header.
STATE_OFFSET = 4096
FILE_BYTES = STATE_OFFSET + 2 * STATE_BYTES


class UtcHeader(NamedTuple):
    """The start of the UTC file. Only `boot_id` differs between two new files."""

    magic: bytes = MAGIC
    version: int = VERSION
    state_offset: int = STATE_OFFSET
    state_bytes: int = STATE_BYTES
    sequence: int = 0
    retired: int = 0
    boot_id: bytes = b""


class UtcState(NamedTuple):
    """The present, as it is stored. The defaults describe a file that has had no poll yet."""

    raw_ns: int = 0
    realtime_ns: int = 0
    bound_ns: int = NO_BOUND
    #: These three are in nanoseconds per nanosecond, with RATE_BITS fraction bits, so that readers
    #: need no division.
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


UTC_FORMAT = SeqlockFormat(
    UtcHeader,
    HEADER,
    STATE_OFFSET,
    STATE_BYTES,
    text_fields=("boot_id",),
    variable_fields=("sequence",),
)
unpack_header = UTC_FORMAT.unpack_header


def _encode_present(present: PresentBound) -> UtcState:
    """Convert a poll's result to its stored form, clamping each number to fit its field."""
    sync_status = present.sync_status
    return UtcState(
        raw_ns=present.raw_ns,
        realtime_ns=present.realtime_ns,
        bound_ns=_clamp_signed(present.bound_ns) if sync_status.state.has_bound else NO_BOUND,
        rate=_clamp_signed(_fixed_point_rate(NS_PER_S + present.rate_ppb)),
        growth=min(_fixed_point_rate(max(present.growth_ppb, 0)), U64),
        overdue_growth=min(_fixed_point_rate(max(present.growth_ppb, LEAST_OVERDUE_PPB)), U64),
        step_ns=present.step_ns,
        rate_ppb=_clamp_signed(present.rate_ppb),
        growth_ppb=_clamp_signed(present.growth_ppb),
        state=sync_status.state,
        stratum=sync_status.stratum,
        terms=TERMS.pack(*map(_clamp_signed, present.terms)),
        source=sync_status.source.encode(),
        reference=sync_status.reference.encode(),
        reason=present.reason.encode(errors="replace"),
    )


def _decode_present(state: UtcState) -> PresentBound | None:
    """Convert a stored state back, or return None if it has had no poll or is invalid."""
    terms = UtcTerms._make(TERMS.unpack(state.terms))
    if state.state not in list(SyncState) or min(state.bound_ns, state.growth_ppb, *terms) < 0:
        return None
    return PresentBound(
        SyncStatus(
            _decode_text(state.source),
            SyncState(state.state),
            _decode_text(state.reference),
            state.stratum,
        ),
        state.raw_ns,
        state.realtime_ns,
        state.step_ns,
        state.rate_ppb,
        state.bound_ns,
        state.growth_ppb,
        terms,
        _decode_text(state.reason),
    )


def _fixed_point_rate(ppb: int) -> int:
    """Convert parts per billion to a ratio with RATE_BITS fraction bits, rounding up."""
    return -(-(ppb << RATE_BITS) // NS_PER_S)


def _clamp_signed(number: int) -> int:
    """Limit a number to what a signed 64-bit word holds."""
    return max(-NO_BOUND, min(number, NO_BOUND))


def _decode_text(field: bytes) -> str:
    """Decode a NUL-padded field, escaping control characters so that it is safe to print."""
    return printable(field.rstrip(b"\0").decode(errors="ignore"))


class UtcFile:
    """The writer of the UTC file. The caller updates `table`, and then calls `publish`."""

    def __init__(self, runtime_dir: locations.StrPath) -> None:
        """Adopt this boot's file, so that its readers carry on, or create one. Raises OSError."""
        self._path = locations.utc_path(os.fspath(runtime_dir))
        self._header = UtcHeader(boot_id=boot_id().encode()[:63])
        self._state = UtcState()
        self.table = BoundTable()
        if adopted := files.adopt(self._path, UTC_FORMAT, self._header, FILE_BYTES, self._load):
            self._file, self._memory = adopted
        else:
            self.table.cover(0, _newest_burst_ns(os.fspath(runtime_dir)))
            self._create()
        #: The last poll that the previous daemon published, if its file was adopted.
        self.inherited = _decode_present(self._state)

    @property
    def is_lost(self) -> bool:
        """Whether the file has been deleted, replaced or truncated, and so needs `repair`."""
        return self._is_truncated() or not self._file.is_in_place

    def publish(self, present: PresentBound) -> None:
        """Publish a poll's result with the table, which is first trimmed to MAX_ROWS."""
        self._state = _encode_present(present)
        # A store to the old mapping would raise SIGBUS.
        if self._is_truncated():
            self.repair()
        else:
            self._publish_state(self._memory)

    def repair(self) -> None:
        """Create a new file with the same contents, and retire the old one so that readers move."""
        file, memory = self._file, self._memory
        self._create()
        file.retire()
        memory.close()
        file.close()

    def close(self) -> None:
        """Close the file but leave it in place. Readers go on growing its last bound."""
        self._memory.close()
        self._file.close()

    def _is_truncated(self) -> bool:
        return self._file.size < FILE_BYTES

    def _load(self, memory: mmap.mmap) -> mmap.mmap:
        """Take the state and the table from a file that is being adopted. Return its mapping."""
        header, state = _read(memory)
        self.table = _read_table(memory, UTC_FORMAT.copy_offset(header.sequence), state.row_count)
        self._state = state
        return memory

    def _create(self) -> None:
        """Create a new file that holds the current state and table."""
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._file, self._memory = files.create(
            self._path, UTC_FORMAT, self._header, FILE_BYTES, self._publish_state
        )

    def _publish_state(self, memory: mmap.mmap) -> mmap.mmap:
        """Publish the state and the table's newest rows in a mapping, and return the mapping."""
        table = self.table
        table.trim(MAX_ROWS)
        state = STATE.pack(*self._state._replace(row_count=len(table)))
        UTC_FORMAT.publish(
            [memory], [(0, state), (SINCE_OFFSET, table.since_ns), (BOUND_OFFSET, table.bound_ns)]
        )
        return memory


def read_present(runtime_dir: locations.StrPath) -> PresentBound | None:
    """Return the latest poll of this boot, however old, or None if there is no valid one."""
    path = locations.utc_path(os.fspath(runtime_dir))
    try:
        with (
            open(path, "rb", opener=files.open_regular) as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory,
        ):
            header, state = _read(memory)
    except (OSError, ValueError):
        return None
    # A container may have its own boot id, so a different id alone does not prove that the file is
    # from an earlier boot.
    predates_boot = abs(time.time_ns() - state.realtime_ns) >= time.clock_gettime_ns(
        time.CLOCK_BOOTTIME
    )
    if header.retired or (predates_boot and header.boot_id != boot_id().encode()):
        return None
    return _decode_present(state)


def _read(memory: mmap.mmap) -> tuple[UtcHeader, UtcState]:
    """Return a UTC file's header and current state. Raises ValueError if it is not a UTC file."""
    header = unpack_header(native.load_words(memory, 0, HEADER.size))
    if (header.magic, header.version) != (MAGIC, VERSION):
        raise ValueError("not a UTC file of this version")
    state = read_state(memory, header.state_offset, header.state_bytes, STATE.size)
    return header, UtcState._make(STATE.unpack(state))


def _read_table(memory: mmap.mmap, offset: int, rows: int) -> BoundTable:
    """Read the table from the copy of the state at `offset`. Raises ValueError if it is corrupt.

    In a valid table the times rise, and the last row is UNCOVERED, which is the lowest possible
    value.
    """
    if rows > MAX_ROWS:
        raise ValueError("too many rows")
    table = BoundTable()
    table.since_ns, table.bound_ns = (
        array("q", native.load_words(memory, offset + column, rows * WORD.size))
        for column in (SINCE_OFFSET, BOUND_OFFSET)
    )
    is_ordered = all(a < b for a, b in pairwise(table.since_ns))
    if rows and not (is_ordered and min(table.bound_ns) == table.bound_ns[-1] == UNCOVERED):
        raise ValueError("corrupt rows")
    return table


def _newest_burst_ns(runtime_dir: str) -> int:
    """Return the time of the newest burst in any existing timeline, or 0 if there is none.

    Timelines can be older than the UTC file, as after an upgrade, and a new file marks their times
    as having no bound. If those times were only left uncovered, a backward step of the clock could
    cover them with the bound of a later moment.
    """
    until_ns = 0
    for name in locations.clock_names(locations.clocks_dir(runtime_dir)):
        with contextlib.suppress(OSError):
            timeline = native.Timeline(os.fsencode(runtime_dir), name)
            until_ns = max(until_ns, take_state(timeline).newest_ns)
    return until_ns
