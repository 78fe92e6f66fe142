"""Writes and reads the UTC history, which records the bound between the system clock and UTC.

The daemon keeps this history in `utc/` in its state directory. A finished period is appended to
`YYYY-MM-DD.phcu`, or to `YYYY-MM-DD.long.phcu` if it reaches far outside its day. The period that
is still growing is rewritten every second in `open.phcu`. `UtcWriter` maintains these files.

A reader sees each such file, and each section of an export, as a `UtcPart` that it reads only when
a query touches the part's span. `UtcHistory` merges one host's parts, and yields each period once
however many files hold a copy.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from phcsyncd.errors import Unavailable
from phcsyncd.files import remove, write_all
from phcsyncd.history import day_log, records
from phcsyncd.history.day_log import DayLog, utc_dir
from phcsyncd.history.runs import Warn, changed_file_message, open_for_reading, skipped_if_gone
from phcsyncd.history.utc_records import (
    RECORD_BYTES,
    SUFFIX,
    PeriodBlock,
    TimedBlock,
    UtcLabel,
    UtcSection,
    find_blocks,
    find_in_section,
    header,
    host_named_in,
    label_of,
    pack_period,
)
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.units import NS_PER_DAY, NS_PER_S
from phcsyncd.utc.period import UtcPeriod

#: The file that holds the growing period. Its two slots are written in turn, so that one is always
#: intact.
GROWING_FILE_NAME = f"open{SUFFIX}"
_SLOT_BYTES = 4096
#: A period that reaches over `_REACH_NS` outside its day goes to a file with this suffix, which is
#: read for every query. The ordinary files can then be selected by their names.
_LONG_SUFFIX = f".long{SUFFIX}"
_REACH_NS = 2 * 3600 * NS_PER_S
#: A read may see half of a concurrent write, so a file that looks torn is read again after this
#: long.
_REREAD_AFTER_S = 0.02

#: Receives the path and the bytes of each UTC file that is read, and returns the bytes to use.
OnRead = Callable[[str, bytes], bytes]


def use_as_read(_path: str, data: bytes) -> bytes:
    return data


def _span_of_day_file(day: int) -> tuple[int, int]:
    """Return the earliest and the latest time that a period in a day's file can cover."""
    return day * NS_PER_DAY - _REACH_NS, (day + 1) * NS_PER_DAY + _REACH_NS


def file_for_period(period: UtcPeriod) -> tuple[int, str]:
    """Return the day and the suffix of the file that a finished period belongs in."""
    day = period.since_ns // NS_PER_DAY
    first_ns, last_ns = _span_of_day_file(day)
    is_near = all(first_ns <= since and until <= last_ns for since, until in period.spans)
    return day, SUFFIX if is_near else _LONG_SUFFIX


def _read_day_file(path: str, warn: Warn, on_read: OnRead = use_as_read) -> list[TimedBlock]:
    """Return the blocks in a file of finished periods, and warn of any corruption."""

    def on_corruption(start: int, end: int) -> None:
        warn(f"{path}: bytes {start} to {end - 1} are damaged; the rest is still used")

    data = _read(path)
    if not data or len(data) % RECORD_BYTES:
        time.sleep(_REREAD_AFTER_S)
        data = _read(path)
    if not data:
        warn(f"{path} is empty; any other files are still used")
    return find_blocks(on_read(path, data), path, warn, on_corruption)


def _read_growing_file(path: str, warn: Warn, on_read: OnRead = use_as_read) -> list[TimedBlock]:
    """Return the periods in both slots of the growing period's file.

    A slot that is being written may be torn, which is not reported. The other slot is a second
    older.
    """
    for wait_s in (0, _REREAD_AFTER_S):
        time.sleep(wait_s)
        data = _read(path)
        slots = data[:_SLOT_BYTES], data[_SLOT_BYTES : 2 * _SLOT_BYTES]
        found = [f for slot in slots for f in find_blocks(_trim(slot), path, _ignore, _ignore)]
        if found or not data:
            break
    else:
        warn(f"{path} is damaged, so the newest period is lost; any other files are still used")
    on_read(path, data)
    return found


def _trim(slot: bytes) -> bytes:
    """Return a slot without most of its zero padding, which is slow to search for records."""
    return slot[: len(slot.rstrip(b"\0")) + RECORD_BYTES]


def _ignore(*_: object) -> None:
    pass


def _read(path: str) -> bytes:
    """Return all the bytes of a file."""
    with open_for_reading(path) as fd:
        return os.pread(fd, os.fstat(fd).st_size, 0)


#: A label is written before and after its first period. It is repeated after 64 periods, which puts
#: a copy in another block of the disk, and then at intervals.
_LABEL_AGAIN, _LABEL_INTERVAL = 64, 2048


class UtcWriter(DayLog[UtcPeriod]):
    """Appends finished periods to the UTC day log, and keeps the growing period's file.

    It is not thread-safe. Any call may raise OSError, and may then be repeated.
    """

    def __init__(self, state_dir: str) -> None:
        super().__init__(utc_dir(state_dir), RECORD_BYTES)
        #: The host's name, for the labels of later periods.
        self.host = ""
        self._growing_path = os.path.join(self.folder, GROWING_FILE_NAME)
        #: How many periods this writer has put in the open file, by the text of their label.
        self._uses = collections.Counter[bytes]()
        self._has_recovered = False
        #: The slot of the growing period's file that is written next.
        self._slot = 0
        #: The period in the newer slot, until a finished period that covers it has been appended.
        self._growing: UtcPeriod | None = None

    def append(self, period: UtcPeriod) -> None:
        """Append a finished period."""
        self._recover_growing()
        self._append(period)
        if self._growing and _is_within(self._growing, period):
            self._growing = None

    def publish_growing(self, period: UtcPeriod) -> None:
        """Publish an unfinished period. A later call has the same start, and is no shorter."""
        self._recover_growing()
        label = label_of(period, self.host)
        slot = (_slot_start(label) + pack_period(period, label.key)).ljust(_SLOT_BYTES, b"\0")
        fd = day_log.open_or_create(self._growing_path, os.O_WRONLY)
        try:
            os.lseek(fd, self._slot * _SLOT_BYTES, os.SEEK_SET)
            write_all(fd, slot)
        finally:
            os.close(fd)
        self._slot, self._growing = 1 - self._slot, period

    def close(self) -> None:
        """Close the day's file. An unfinished period stays in its file, for the next writer."""
        self._close_file()
        if self._has_recovered and not self._growing:
            with contextlib.suppress(OSError):
                os.unlink(self._growing_path)

    def _recover_growing(self) -> None:
        """Before the first write, append the period that the previous writer left unfinished."""
        if self._has_recovered:
            return
        with contextlib.suppress(FileNotFoundError, Unavailable):
            found = _read_growing_file(self._growing_path, lambda _: None)
            left = sorted(period for each in found for period in each.block.periods())
            for period in {(p.boot_id, p.raw_ns): p for p in left}.values():
                self._append(period)
        self._close_file()
        remove(self._growing_path)
        self._has_recovered = True

    def _append(self, period: UtcPeriod) -> None:
        """Append a period. A file that another process has changed is simply opened again."""
        self._close_file_if_modified()
        self._append_items([period])

    def _file_for(self, item: UtcPeriod) -> tuple[int, str]:
        return file_for_period(item)

    def _restart_encoder(self, record_count: int) -> None:
        self._uses.clear()

    def _encode(self, item: UtcPeriod) -> bytes:
        """Return a period's record, with the header and copies of its label where they are due."""
        label = label_of(item, self.host)
        uses, data = self._uses[label.text], pack_period(item, label.key)
        if uses == _LABEL_AGAIN or uses % _LABEL_INTERVAL == 0:
            data = label.pack() + data + (b"" if uses else label.pack())
        if not self._uses:
            data = header() + data
        self._uses[label.text] += 1
        return data


@functools.lru_cache(1)
def _slot_start(label: UtcLabel) -> bytes:
    """Return the records that precede the period in a slot of the growing period's file."""
    return header() + label.pack()


def forget_utc_days(state_dir: str, forget_days: int | None, now_ns: int) -> None:
    """Remove the days past `forget_days`, and the long-period files that ended by then."""
    folder, today = utc_dir(state_dir), now_ns // NS_PER_DAY
    paths = day_log.list_days(folder, SUFFIX)
    last_day = day_log.last_day_to_forget(forget_days, paths, today)
    if last_day is None:
        return
    oldest_kept = min(day for day in (*paths, today) if day > last_day)
    for path in day_log.list_days(folder, _LONG_SUFFIX).values():
        if _ends_before(path, oldest_kept * NS_PER_DAY):
            day_log.forget(path)
    list(day_log.forget_through(last_day, paths))


def _is_within(growing: UtcPeriod, finished: UtcPeriod) -> bool:
    """Return whether a finished period reaches at least as far as a growing one."""
    end_ns = finished.raw_ns + finished.length_ns
    return growing.boot_id == finished.boot_id and growing.raw_ns + growing.length_ns <= end_ns


def _ends_before(path: str, time_ns: int) -> bool:
    """Return whether a file is readable, has periods, and all of them end before a time."""
    try:
        found = _read_day_file(path, lambda _: None)
    except (OSError, Unavailable):
        return False
    return bool(found) and all(each.until_ns < time_ns for each in found)


class UtcPart(NamedTuple):
    """A UTC file or a section of an export: the unit in which periods are read and cached."""

    path: str
    size_bytes: int
    #: Returns the part's blocks, by `_read_day_file` or `find_in_section`. For the growing period's
    #: file, it returns a copy of the blocks that were read when the part was made.
    read: Callable[[], list[TimedBlock]]
    #: Parts with an equal value here belong to one host: a folder's files, or an export's sections
    #: for one host.
    group: Hashable
    #: No period in the part covers a time outside these two.
    since_ns: int = EARLIEST_NS
    until_ns: int = LATEST_NS
    #: Whether the part has no periods, and its times are the span that an export was requested for.
    is_requested_span: bool = False
    #: The HOST of the HOST=PATH that the part was found under, or "".
    host: str = ""
    #: Sections with an equal value here are of one export. One file may hold several exports.
    export: Hashable = None
    #: Returns the host that a section with no periods names, if any.
    read_host: Callable[[], str | None] = lambda: None

    def blocks(self) -> list[TimedBlock]:
        """Read and return the part's blocks. A file that has been removed has none."""
        with skipped_if_gone(self.path):
            return self.read()
        return []


def part_for_file(path: str, warn: Warn, on_read: OnRead = use_as_read) -> UtcPart:
    """Return the part for a UTC file.

    The file of the growing period is read at once, and any other only when it is needed. A day
    file's name gives the part's span. Any other file's part may cover any time.
    """
    (folder, name), size = os.path.split(path), os.stat(path).st_size
    if name == GROWING_FILE_NAME:
        return UtcPart(path, size, _read_growing_file(path, warn, on_read).copy, folder)
    day = day_log.day_of(name, SUFFIX)
    read = functools.partial(_read_day_file, path, warn, on_read)
    return UtcPart(path, size, read, folder, *(() if day is None else _span_of_day_file(day)))


def part_for_section(path: str, section: UtcSection, warn: Warn) -> UtcPart:
    """Return the part for a section of an export, which is read only when it is needed."""
    size = section.length * records.RECORD_BYTES

    def read() -> list[TimedBlock]:
        try:
            with open_for_reading(path) as fd:
                return find_in_section(os.pread(fd, size, section.offset), path, section, warn)
        except FileNotFoundError:
            warn(changed_file_message(path))
            return []

    def read_host() -> str | None:
        with skipped_if_gone(path), open_for_reading(path) as fd:
            return host_named_in(os.pread(fd, size, section.offset))
        return None

    group = path, section.owner or section.offset
    return UtcPart(path, size, read, group, *(section.span_ns or ()))._replace(
        is_requested_span=not size,
        export=section.owner and (path, section.owner[0]),
        read_host=read_host,
    )


#: How many parts are kept in memory. Each is about a megabyte.
_CACHED_PARTS = 8


class _BlockEntry(NamedTuple):
    """The position and extent of a block, so that blocks can be sorted without being in memory."""

    boot_id: str
    raw_ns: int
    end_raw_ns: int
    since_ns: int
    until_ns: int
    length: int
    part: UtcPart
    #: The block's index within its part.
    number: int


class UtcHole(NamedTuple):
    """A stretch of one boot that has no period, and the periods on each side of it."""

    #: None if the stretch begins with the boot.
    before: UtcPeriod | None
    length_ns: int
    after: UtcPeriod


class UtcHistory:
    """One host's UTC periods. It holds no file open, and reports each corruption once."""

    def __init__(self, parts: Sequence[UtcPart], warn: Warn) -> None:
        self._warn = functools.cache(warn)
        self._parts = [part for part in parts if not part.is_requested_span]
        self._requested_spans = [part for part in parts if part.is_requested_span]
        self._entries: dict[UtcPart, list[_BlockEntry]] = {}
        self._read = functools.lru_cache(_CACHED_PARTS)(UtcPart.blocks)

    @property
    def files(self) -> set[str]:
        return {part.path for part in self._parts}

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self._parts)

    @property
    def files_with_span(self) -> set[str]:
        """The exports that record which span they cover."""
        return {part.path for part in self._requested_spans}

    def requested_span(self) -> tuple[int | None, int | None]:
        """Return the earliest start and the latest end of the spans that its exports cover.

        An end is None if no export records it, or if a source that does not has periods beyond it.
        """

        def others_span(recorded: list[UtcPart]) -> tuple[int, int]:
            exports = {part.export for part in recorded}
            others = [part for part in self._parts if part.export not in exports]
            return self._span_of(others) or (LATEST_NS, EARLIEST_NS)

        starts = [part for part in self._requested_spans if part.since_ns != EARLIEST_NS]
        ends = [part for part in self._requested_spans if part.until_ns != LATEST_NS]
        since_ns = min((part.since_ns for part in starts), default=None)
        until_ns = max((part.until_ns for part in ends), default=None)
        return (
            None if since_ns is None or others_span(starts)[0] < since_ns else since_ns,
            None if until_ns is None or others_span(ends)[1] > until_ns else until_ns,
        )

    def drop_cache(self) -> None:
        """Free the parts that are kept in memory. A command that reads many hosts calls this."""
        self._read.cache_clear()

    def boots(self, since_ns: int = EARLIEST_NS, until_ns: int = LATEST_NS) -> set[str]:
        """Return the IDs of the boots with periods in a span. With no span, every file is read."""
        return {entry.boot_id for entry in self._touching(since_ns, until_ns)}

    def files_by_boot(self) -> dict[str, set[str]]:
        """Return the files that hold each boot's periods. Every file is read."""
        files = collections.defaultdict(set)
        for entry in self._touching(EARLIEST_NS, LATEST_NS):
            files[entry.boot_id].add(entry.part.path)
        return files

    @functools.cached_property
    def holes(self) -> list[UtcHole]:
        """Each stretch that a boot has no period for, up to its last. Every file is read."""
        holes: list[UtcHole] = []
        furthest: dict[str, _BlockEntry] = {}
        for entry in sorted(self._touching(EARLIEST_NS, LATEST_NS), key=lambda e: e.raw_ns):
            last = furthest.get(entry.boot_id)
            if (length_ns := entry.raw_ns - (last.end_raw_ns if last else 0)) > 0:
                ends = (block.period(-1) for block, _ in self._load([last] if last else []))
                before = next(ends, None)
                holes += (UtcHole(before, length_ns, b.period(0)) for b, _ in self._load([entry]))
            if not last or entry.end_raw_ns > last.end_raw_ns:
                furthest[entry.boot_id] = entry
        return holes

    def span(self) -> tuple[int, int] | None:
        """Return the earliest and the latest time of any period, or None if there are none.

        Only the parts that could extend the span are read.
        """
        return self._span_of(self._parts)

    def _span_of(self, parts: Sequence[UtcPart]) -> tuple[int, int] | None:
        since_ns, until_ns = LATEST_NS, EARLIEST_NS
        for part in sorted(parts, key=lambda part: part.since_ns):
            if part.since_ns < since_ns:
                since_ns = min([since_ns, *(entry.since_ns for entry in self._index(part))])
        for part in sorted(parts, key=lambda part: -part.until_ns):
            if part.until_ns > until_ns:
                until_ns = max([until_ns, *(entry.until_ns for entry in self._index(part))])
        return (since_ns, until_ns) if since_ns <= until_ns else None

    def periods(
        self,
        since_ns: int = EARLIEST_NS,
        until_ns: int = LATEST_NS,
        boots: Collection[str] | None = None,
    ) -> Iterator[UtcPeriod]:
        """Yield each period that touches a span of CLOCK_REALTIME, ends included.

        The periods come boot by boot, earliest first, and within a boot in order of
        CLOCK_MONOTONIC_RAW. If `boots` is given, other boots are left out.
        """
        for block in self.blocks(since_ns, until_ns, boots):
            yield from block.periods()

    def blocks(
        self,
        since_ns: int = EARLIEST_NS,
        until_ns: int = LATEST_NS,
        boots: Collection[str] | None = None,
    ) -> Iterator[PeriodBlock]:
        """Yield the same periods as `periods` does, still packed in blocks."""
        by_boot: dict[str, list[_BlockEntry]] = {}
        for entry in sorted(self._touching(since_ns, until_ns), key=lambda e: e.since_ns):
            if boots is None or entry.boot_id in boots:
                by_boot.setdefault(entry.boot_id, []).append(entry)
        for entries in by_boot.values():
            entries.sort(key=lambda entry: (entry.raw_ns, -entry.end_raw_ns))
            for block, entry in _without_duplicates(self._load(entries)):
                if since_ns <= entry.since_ns and entry.until_ns <= until_ns:
                    yield block
                else:
                    yield from _within(block, since_ns, until_ns)

    def _touching(self, since_ns: int, until_ns: int) -> list[_BlockEntry]:
        """Return the entries of the blocks that overlap a span."""
        parts = [p for p in self._parts if p.since_ns <= until_ns and p.until_ns >= since_ns]
        entries = (entry for part in parts for entry in self._index(part))
        return [e for e in entries if e.since_ns <= until_ns and e.until_ns >= since_ns]

    def _index(self, part: UtcPart) -> list[_BlockEntry]:
        """Return a part's entries, and read the part if this is their first use."""
        if part not in self._entries:
            self._entries[part] = [
                _BlockEntry(
                    block.boot_id, *block.raw_ends_ns(), since_ns, until_ns, block.length, part, i
                )
                for i, (block, since_ns, until_ns) in enumerate(self._read(part))
            ]
        return self._entries[part]

    def _load(self, entries: list[_BlockEntry]) -> Iterator[tuple[PeriodBlock, _BlockEntry]]:
        """Yield each entry's block, or warn if the file has changed since it was indexed."""
        for entry in entries:
            found = self._read(entry.part)[entry.number : entry.number + 1]
            # The day's file may have grown since.
            block = found[0].block.cut(0, entry.length) if found else None
            if block and (block.boot_id, *block.raw_ends_ns()) == entry[:3]:
                yield block, entry
            else:
                self._warn(changed_file_message(entry.part.path))


def _without_duplicates(
    blocks: Iterator[tuple[PeriodBlock, _BlockEntry]],
) -> Iterator[tuple[PeriodBlock, _BlockEntry]]:
    """Yield one boot's blocks, which are sorted by their starts, trimmed so that none overlap.

    Two copies of a period differ only if one was saved while it was still growing, and such a copy
    is always the last of its block. So each block is held back until the next shows whether its
    last period is superseded.
    """
    pending = next(blocks, None)
    if pending is None:
        return
    for block, entry in blocks:
        last, starts = pending[0].period(-1), block.column("raw_ns")
        end_ns, new = last.raw_ns + last.length_ns, bisect.bisect_left(starts, last.raw_ns)
        if new < block.length and _supersedes(block.period(new), last):
            pending = pending[0].cut(0, pending[0].length - 1), pending[1]
        elif (entry.end_raw_ns, starts[-1]) > (end_ns, last.raw_ns):
            new = max(bisect.bisect_right(starts, end_ns) - 1, 0)
        else:
            continue
        if pending[0].records:
            yield pending
        pending = block.cut(new, block.length), entry
    yield pending


def _supersedes(a: UtcPeriod, b: UtcPeriod) -> bool:
    """Return whether `a` is a later copy of the period `b`: longer, or with a wider bound."""
    return a.raw_ns == b.raw_ns and (a.length_ns, a.bound_ns) > (b.length_ns, b.bound_ns)


def _within(block: PeriodBlock, since_ns: int, until_ns: int) -> Iterator[PeriodBlock]:
    """Yield the parts of a block whose periods touch a span."""

    def touches(number: int) -> bool:
        since, until, length = sinces[number], untils[number], lengths[number]
        if min(since, until - length) > until_ns or max(since + length, until) < since_ns:
            return False
        # Only a backward step of the system clock splits a period into separate spans.
        return until >= since or any(
            first <= until_ns and last >= since_ns for first, last in block.period(number).spans
        )

    sinces, untils, lengths = map(block.column, ("since_ns", "until_ns", "length_ns"))
    for is_within, group in itertools.groupby(range(block.length), touches):
        if is_within:
            numbers = list(group)
            yield block.cut(numbers[0], numbers[-1] + 1)
