"""The host's bound to UTC in shared memory: its one writer, and a look at the present."""

import contextlib
import mmap
import os
import time
from array import array
from itertools import pairwise
from typing import BinaryIO

from phcsyncd import native, places
from phcsyncd.linux.files import is_at
from phcsyncd.linux.system import boot_id
from phcsyncd.model.segment import U64
from phcsyncd.timeline import utc_layout
from phcsyncd.timeline.files import mark_retired, open_regular, scratch, set_retired
from phcsyncd.timeline.layout import SEQUENCE_OFFSET, WORD, take_snapshot
from phcsyncd.timeline.utc_layout import FILE_BYTES, MAX_ROWS, UtcHeader, UtcState
from phcsyncd.utc.period import Present
from phcsyncd.utc.table import UNCOVERED, BoundTable


class UtcFile:
    """Takes over this boot's file, so that its readers carry on, or makes one. Raises OSError."""

    def __init__(self, runtime_dir: places.StrPath) -> None:
        self._path = places.utc_path(os.fspath(runtime_dir))
        self._header = UtcHeader(boot_id=boot_id().encode()[:63])
        self._state = UtcState()
        self.table = BoundTable()
        if not self._take_over():
            self.table.cover(0, _dated_until_ns(os.fspath(runtime_dir)))
            self._make()
        #: What the last daemon left.
        self.left = utc_layout.present_of(self._state)

    @property
    def is_lost(self) -> bool:
        return self._is_cut_short() or not is_at(self._path, os.fstat(self._file.fileno()))

    def publish(self, present: Present) -> None:
        """Write the present, and the table's latest rows. Older ones are dropped from it."""
        self._state = utc_layout.state_of(present)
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
            utc_layout.HEADER.pack_into(memory, 0, *self._header)
            self._flip(memory)
            mark_retired(self._path)
            os.rename(file.name, self._path)
            self._file, self._memory = os.fdopen(os.dup(file.fileno()), "r+b"), memory

    def _flip(self, memory: mmap.mmap) -> None:
        """Write the copy that readers are not using, then send them to it."""
        self.table.trim(MAX_ROWS)
        sequence = (WORD.unpack_from(memory, SEQUENCE_OFFSET)[0] + 1) & U64
        offset, state = _state_offset(sequence), self._state._replace(row_count=len(self.table))
        native.store_words(memory, offset, utc_layout.STATE.pack(*state))
        native.store_words(memory, offset + utc_layout.SINCE_OFFSET, self.table.since_ns)
        native.store_words(memory, offset + utc_layout.BOUND_OFFSET, self.table.bound_ns)
        native.store_words(memory, SEQUENCE_OFFSET, WORD.pack(sequence))


def read_present(runtime_dir: places.StrPath) -> Present | None:
    """What the last poll of this boot found, however long ago that was."""
    try:
        with (
            open(places.utc_path(os.fspath(runtime_dir)), "rb", opener=open_regular) as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory,
        ):
            header, state = _read(memory)
    except (OSError, ValueError):
        return None
    # A container may have a boot id of its own, so the poll must also predate the boot.
    is_old = abs(time.time_ns() - state.realtime_ns) >= time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    if header.retired or (is_old and header.boot_id != boot_id().encode()):
        return None
    return utc_layout.present_of(state)


def _read(memory: mmap.mmap) -> tuple[UtcHeader, UtcState]:
    """Raises ValueError if it is no UTC file."""
    while True:
        header = utc_layout.unpack_header(native.load_words(memory, 0, utc_layout.HEADER.size))
        offset = header.state_offset + header.sequence % 2 * header.state_bytes
        is_known = (header.magic, header.version) == (utc_layout.MAGIC, utc_layout.VERSION)
        if not is_known or offset > len(memory):
            raise ValueError("not a UTC file of this version")
        state = native.load_words(memory, offset, utc_layout.STATE.size)
        if native.load_words(memory, SEQUENCE_OFFSET, WORD.size) == WORD.pack(header.sequence):
            return header, UtcState._make(utc_layout.STATE.unpack(state))


def _state_offset(sequence: int) -> int:
    return utc_layout.STATE_OFFSET + sequence % 2 * utc_layout.STATE_BYTES


def _table_in(memory: mmap.mmap, offset: int, rows: int) -> BoundTable:
    """Raises ValueError if no table could have had those rows."""
    if rows > MAX_ROWS:
        raise ValueError("too many rows")
    table = BoundTable()
    table.since_ns, table.bound_ns = (
        array("q", native.load_words(memory, offset + column, rows * WORD.size))
        for column in (utc_layout.SINCE_OFFSET, utc_layout.BOUND_OFFSET)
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
    for name in places.clock_names(places.clocks_dir(runtime_dir)):
        with contextlib.suppress(OSError):
            timeline = native.Timeline(os.fsencode(runtime_dir), name)
            until_ns = max(until_ns, take_snapshot(timeline).state.newest_ns)
    return until_ns
