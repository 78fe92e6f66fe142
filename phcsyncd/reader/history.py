"""Opens a clock in a history, and provides the `Store` through which its stamps are converted.

`HistoryStore` resolves the name to one device's runs. It hands the positions of those runs, and of
the holes and gaps between them, to the native `Archive`, which reads records on demand and finds
stamps in them. The bound to UTC comes from the host's UTC history, which is read only for the boots
and days that the stamps lie in.
"""

import collections
import contextlib
import logging
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from phcsyncd import locations, native, system
from phcsyncd.answers import BatchResult, Times, boot_numbers_of, columns_of
from phcsyncd.errors import Error, NoSuchClock, Unavailable
from phcsyncd.history.boots import bounds_of_boots
from phcsyncd.history.catalogue import History
from phcsyncd.history.epochs import Hole, StoredStretch, epochs_of, gaps_of
from phcsyncd.history.hosts import Host
from phcsyncd.history.records import (
    MAX_LONG_SPAN,
    Description,
    LongSegment,
    pack_stored,
    with_checksum,
)
from phcsyncd.history.resolver import (
    DeviceHistory,
    check_one_system_clock,
    device_named,
    phc_beside,
    runs_identified,
    system_clock_in,
)
from phcsyncd.history.runs import StoredRun, Warn, changed_file_message, tai_settings
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS, CounterTraits, Gap, any_value, pack_gap
from phcsyncd.model.segment import RATE_BITS, U64, TaiSetting
from phcsyncd.reader.clock import Clock, clock_over
from phcsyncd.reader.lookup import as_instant
from phcsyncd.reader.store import RunExtent, StoreLimits
from phcsyncd.stamps import PLAUSIBLE_DATES_NS
from phcsyncd.status import Status
from phcsyncd.units import NS_PER_DAY
from phcsyncd.utc.period import BoundTable

_log = logging.getLogger("phcsyncd")

#: This many of a clock's newest files are held open, so that they stay readable if they are moved
#: or removed. Any other file is opened whenever it is read.
HELD_FILES = 8
#: All clocks together hold at most the process's limit on open files, divided by this.
_HELD_DIVISOR = 4
#: A counter has a hidden wrap if its stamps are wider than its period. The narrowest such period is
#: that of mlx5 when read by `page`. A run with no description is assumed to have it.
_NARROWEST_HIDDEN_WRAP_BITS = 41
#: No counter that began within such a wrap reaches these positions, so a run here has no hidden
#: wrap.
_BEYOND_HIDDEN_WRAPS = range(2**59, 2**63)

#: The descriptors that all clocks hold open.
_held_fds: set[int] = set()

#: The number of tables of UTC bounds that a clock caches. A day's table takes about 140 kB.
_CACHED_TABLES = 256
#: A stamp whose own bound spans more days than this gets no bound to UTC. That happens at a step of
#: years, and would otherwise need every day's periods.
_MAX_TABLE_DAYS = 3
#: Stands for a boot's ID where a time may be from any boot.
_EVERY_BOOT = "*"
#: A boot and days that no answer has. Given these, `widen_by_rows` returns the first ones needed.
_NO_DAYS = native.BootDays(boot=-1, first_day=0, last_day=0)


def open_history(
    path: locations.StrPath | Iterable[locations.StrPath],
    name: str,
    *,
    since_ns: int | None = None,
    until_ns: int | None = None,
) -> Clock:
    """Open a clock in an export or a state directory, or in several, as it stands now.

    A path may be HOST=PATH, and the name HOST/CLOCK. CLOCK may be "realtime", "monotonic" or
    "monotonic_raw", for readings of the host's own clocks. `since_ns` and `until_ns` say when the
    stamps were taken; with neither, that may be at any time that the host has recorded. Any
    corruption of the files is reported as a warning on the "phcsyncd" logger.

    A stamp from a time when the name was another device's raises Unavailable. To convert it, give
    the device's identity, such as "0000:03:00.0/phc", in place of CLOCK.
    """
    since_ns = None if since_ns is None else as_instant("since_ns", since_ns)
    until_ns = None if until_ns is None else as_instant("until_ns", until_ns)
    if since_ns is not None and until_ns is not None and until_ns < since_ns:
        raise Error("until_ns is earlier than since_ns; swap them")
    return clock_over(_open(History(path, _log.warning), name, since_ns, until_ns))


def _open(
    history: History, name: str, since_ns: int | None, until_ns: int | None, identity: str = ""
) -> "HistoryStore":
    """Return a store that warns through the logger. Unpickling calls this too."""
    return open_store(history, name, _log.warning, (since_ns, until_ns), identity)


def open_store(
    history: History,
    name: str,
    warn: Warn,
    window_ns: tuple[int | None, int | None] = (None, None),
    identity: str = "",
) -> "HistoryStore":
    """Return the store of the clock that a name means. The arguments are `HistoryStore`'s."""
    if found := system_clock_in(history, name, warn):
        system.refuse_if_shifted(found[0])
        if found[0] == locations.REALTIME:
            return RealtimeStore(history, name, warn, found[1], window_ns)
    return HistoryStore(history, name, warn, window_ns=window_ns, identity=identity)


class HistoryStore:
    """The `Store` for one clock of a history, as the files stood when they were scanned.

    `beside` and `identity` narrow what the name means, as in `device_named`. `window_ns` is the
    span in which the user says that the stamps were taken, with None for an open end.
    """

    aligned = None
    #: The clock's name without its host, or its identity if it was asked for by that.
    label: str

    def __init__(
        self,
        history: History,
        name: str,
        warn: Warn,
        beside: DeviceHistory | None = None,
        window_ns: tuple[int | None, int | None] = (None, None),
        identity: str = "",
    ) -> None:
        device = device_named(history, name, warn, beside, identity)
        if locations.split_identity(identity) and device.identity != identity:
            raise Unavailable(
                f"the history no longer holds {identity} as {name}, which now means "
                f"{device.identity}; open the history again, or use an export"
            )
        self._set_up(history, name, warn, device, window_ns)
        self.system_clock = locations.system_clock_identified(device.identity)
        self._other_boots = _other_boots(history, device) if self.system_clock else []
        self._layout: _ArchiveLayout | _RealtimeLayout = _ArchiveLayout(device, self._other_boots)
        if not beside and runs_identified(history, name, lambda _: None):
            self.label = device.identity

    def _set_up(
        self,
        history: History,
        name: str,
        warn: Warn,
        device: DeviceHistory,
        window_ns: tuple[int | None, int | None],
    ) -> None:
        """Set every attribute that does not depend on how the segments are laid out."""
        self.name, self._history, self._warn, self._device = name, history, warn, device
        self.runs, self.handovers = device.runs, device.handovers
        self._is_phc = any(run.description.is_phc for run in self.runs)
        self.label = name.rpartition("/")[2]
        self._window_ns = window_ns
        self._warned: set[str] = set()
        self._phc: HistoryStore | None = None
        self._tai_settings: list[TaiSetting] | None = None
        self._utc: _RecordedUtc | None = None
        self._threads = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the paths, name and device. Unpickling opens the history as it then stands."""
        return _open, (self._history, self.name, *self._window_ns, self._device.identity)

    @property
    def host(self) -> str:
        """The host's current name, or "" if that is not known."""
        return self._device.hosts[-1].name

    @property
    def finder(self) -> native.Archive:
        """This thread's `Archive`. Each thread has its own, as it caches records without a lock."""
        archive: native.Archive | None = getattr(self._threads, "archive", None)
        if archive is None:
            archive = self._threads.archive = self._layout.new_archive()
            if self._window_ns != (None, None):
                archive.limit(*self.limits()[:2])
        return archive

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        """Warn of the corruption that lookups have met. Return False, as a retry cannot help."""
        while corrupt := self.finder.take_corruption():
            # The fault is a run's number and a record's, which is None if the file has changed.
            run, record = self._layout.runs[corrupt[0]], corrupt[1]
            self._warn_once(
                changed_file_message(run.path) if record is None else run.corruption_message(record)
            )
        return False

    def find_to_utc(self, find: Callable[[native.Finder], BatchResult]) -> BatchResult:
        """Have `find` convert a batch, and add the recorded bound to UTC to each answer's bound."""
        if self._utc is None:
            utc = self._history.utc.of(host.name for host in self._device.hosts)
            self._utc = _RecordedUtc(utc, self._layout.boot_ids)
        found = find(self.finder)
        self._utc.widen(found.times)
        return found

    def phc(self) -> "HistoryStore":
        """Return the store of the same NIC's PHC, or raise `NoSuchClock`."""
        if self.system_clock:
            raise NoSuchClock(self.name + locations.PHC_SUFFIX, [self.name])
        if self._phc is None:
            name, identity = phc_beside(self._device, self.name)
            if not identity and locations.split_identity(self.label):
                raise NoSuchClock(name, [self.name])
            phc = HistoryStore(self._history, name, self._warn, self._device, identity=identity)
            # The user chose the PHC by this clock's name, so it is as much in doubt.
            phc.handovers = self.handovers
            if locations.split_identity(self.label):
                phc.label = identity
            self._phc = phc
        return self._phc

    def is_phc(self) -> bool:
        return self._is_phc

    def bits(self) -> tuple[int, int]:
        return self._layout.newest.stamp_bits, self._layout.newest.wrap_bits

    def tick_ns(self) -> int:
        return max(run.description.tick_ns for run in self.runs)

    def knows_tai(self) -> bool:
        return bool(self.tai_settings())

    def tai_settings(self) -> list[TaiSetting]:
        """Return the recorded TAI offsets, oldest first. The first call may read the files."""
        if self._tai_settings is None:
            self._tai_settings = tai_settings(self.runs)
        return self._tai_settings

    def rate(self) -> int:
        return self.runs[-1].last.rate

    def extents(self) -> list[RunExtent]:
        """Return the positions and times of each unbroken stretch of the history."""
        ends = [(stretch.first, stretch.last) for stretch in self._layout.stretches]
        return [RunExtent(a.first, a.time_ns, b.end - 1, b.end_ns, b.epoch) for a, b in ends]

    def limits(self) -> StoreLimits:
        """Return the span in which stamps are sought: the user's window, or all recorded time."""
        since_ns, until_ns = self._window_ns
        return StoreLimits(
            self._layout.since_ns if since_ns is None else since_ns,
            self._layout.until_ns if until_ns is None else until_ns,
        )

    def boot_ids_of(self, epoch: int) -> set[str]:
        """Return the known boots to which the times of an epoch belong."""
        return {run.description.boot_id for run in self.runs if run.first.epoch == epoch} - {""}

    def has_boot(self, boot_id: str) -> bool:
        return boot_id in self._layout.boot_ids

    def is_of_one_boot(self) -> bool:
        """Return whether the history begins at the clock's first epoch and has only one boot."""
        boot_ids = {run.description.boot_id for run in self.runs}
        is_whole = not self._other_boots and min(run.first.epoch for run in self.runs) == 1
        return len(boot_ids) == 1 and is_whole

    def _warn_once(self, message: str) -> None:
        """Pass on a warning, unless this store has already done so."""
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)


def _other_boots(history: History, device: DeviceHistory) -> list[Gap]:
    """Return a gap for each boot of the host that has no record of one of its monotonic clocks.

    The daemon allows for those in its own state directory, but an export may hold others.
    """
    host, first_ns = device.hosts[-1], device.runs[0].first.time_ns
    times_ns: dict[str, list[int]] = collections.defaultdict(list)
    for run in host.all_runs:
        times_ns[run.description.boot_id] += run.first.time_ns, run.last.end_ns
    for block in history.utc.of([host.name]).blocks(until_ns=first_ns):
        times_ns[block.boot_id] += block.period(0).since_ns, block.period(-1).until_ns
    ours = {"", *(run.description.boot_id for run in device.runs)}
    return [any_value(min(ns), max(ns)) for boot_id, ns in times_ns.items() if boot_id not in ours]


class RealtimeStore(HistoryStore):
    """The `Store` for a host's CLOCK_REALTIME, in a history of any release.

    Every plausible date up to the present is its own time. Only its bound to UTC comes from the
    history, and is the worst of all the periods, of any boot, in which the host showed that time.
    """

    def __init__(
        self,
        history: History,
        name: str,
        warn: Warn,
        host: Host,
        window_ns: tuple[int | None, int | None],
    ) -> None:
        self._set_up(history, name, warn, DeviceHistory([], [], [host]), window_ns)
        self.system_clock, self._other_boots = locations.REALTIME, []
        utc, runs = history.utc.of([host.name]), host.all_runs
        check_one_system_clock(history, host, utc)
        self._boot_ids = {run.description.boot_id for run in runs} - {""}
        # The host's clock may have been ahead of this reader's, or not yet set.
        ends_ns = [ns for run in runs for ns in (run.first.time_ns, run.last.end_ns)]
        ends_ns += [PLAUSIBLE_DATES_NS.start, time.time_ns(), *(utc.span() or ())]
        self._layout = self._line = _RealtimeLayout(max(min(ends_ns), 1), max(ends_ns))

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (self._history, self.name, *self._window_ns)

    def tick_ns(self) -> int:
        return 1

    def rate(self) -> int:
        return 1 << RATE_BITS

    def extents(self) -> list[RunExtent]:
        since_ns, until_ns = self._line.since_ns, self._line.until_ns
        return [RunExtent(since_ns, since_ns, until_ns, until_ns, epoch=1)]

    def boot_ids_of(self, epoch: int) -> set[str]:
        """Return every boot of the host, or none if it has had several and its name will do."""
        is_named = locations.is_host_name_set(self.host)
        return set() if is_named and len(self._boot_ids) > 1 else self._boot_ids


class _RealtimeLayout:
    """One run in which each position is its own time, in the form of an `_ArchiveLayout`."""

    newest = Description(khz=10**6)
    runs: Sequence[StoredRun] = ()
    stretches: Sequence[StoredStretch] = ()
    boot_ids = ("", _EVERY_BOOT)

    def __init__(self, since_ns: int, until_ns: int) -> None:
        self.since_ns, self.until_ns = since_ns, until_ns
        line = LongSegment(0, 0, 1 << RATE_BITS, 0, 0, 1, Status.SETTLED, False, 0, 0)
        packed = [
            pack_stored(
                line._replace(first=ns, time_ns=ns, span=min(until_ns + 1 - ns, MAX_LONG_SPAN))
            )
            for ns in range(since_ns, until_ns + 1, MAX_LONG_SPAN)
        ]
        self._records = b"".join(with_checksum(body, 0) for body in packed)
        self._run = native.ArchiveRun(
            packed[0],
            packed[-1],
            until_ns + 1 - since_ns,
            U64,
            U64,
            is_width_known=True,
            epoch_id=0,
            records=len(packed),
            boot=self.boot_ids.index(_EVERY_BOOT),
        )

    def new_archive(self) -> native.Archive:
        return native.Archive((self._run,), b"", U64, None, self._records)


class _ArchiveLayout:
    """One device's runs, holes and gaps, in the form that the native `Archive` takes.

    It is built once and shared by every thread's `Archive`, and it owns the files that are held
    open.
    """

    def __init__(self, device: DeviceHistory, unrecorded: Sequence[Gap]) -> None:
        described = [run for run in device.runs if not run.description.is_lost] or device.runs
        #: The newest description that is not lost, which gives the counter's widths.
        self.newest = described[-1].description
        self._fds = _hold_open([run.path for run in reversed(device.runs)])
        weakref.finalize(self, _close, list(self._fds.values()))
        #: The runs, indexed by the numbers that the `Archive` reports.
        self.runs: list[StoredRun] = []
        boot_ids = dict.fromkeys(["", *(run.description.boot_id for run in reversed(device.runs))])
        #: The boot IDs, indexed likewise, newest first. Index 0 is "", and stands for any unknown
        #: boot.
        self.boot_ids = list(boot_ids)[: native.MAX_BOOTS]
        self._boots = {boot_id: number for number, boot_id in enumerate(self.boot_ids)}
        readable: list[native.ArchiveRun] = []
        missing: list[native.ArchiveRun] = []
        epochs = epochs_of(device.runs)
        self.stretches = [stretch for epoch in epochs for stretch in epoch.stretches]
        for number, epoch in enumerate(epochs):
            runs = [run for stretch in epoch.stretches for run in stretch.parts]
            self.runs += runs
            readable += [self._archive_run(run, number) for run in runs]
            missing += [_archive_hole(hole, runs[0].description, number) for hole in epoch.holes()]
        # Unattributed runs become holes. They matter only if they are this device's, so they can be
        # given its widths.
        for number, epoch in enumerate(epochs_of(device.unattributed), len(epochs)):
            holes = [Hole(run.first, run.span) for run in epoch.runs] + epoch.holes()
            missing += [_archive_hole(hole, self.newest, number) for hole in holes]
        if any(run.description.may_lack_carry for run in described):
            # A run that has lost its description, and so its width, may be the mlx4's too.
            readable = [
                run if run.is_width_known else run._replace(may_lack_carry=True) for run in readable
            ]
        self._runs_and_holes = (*readable, *missing)
        gaps = gaps_of(epochs, CounterTraits(self.newest.wrap_bits, self.newest.is_phc))
        gaps += unrecorded
        self._gaps = b"".join(map(pack_gap, gaps))
        spans = [(each.first.time_ns, each.last.end_ns) for each in self.stretches]
        spans += [(gap.since_ns, gap.until_ns) for gap in gaps if not gap.is_outside]
        #: The first and the last time of all that the host is known to have recorded.
        self.since_ns = max(min(map(min, spans)), EARLIEST_NS)
        self.until_ns = min(max(map(max, spans)), LATEST_NS)

    def new_archive(self) -> native.Archive:
        """Return a new `Archive`. It keeps this object, and so the held files, alive."""
        wrap_mask = 2**self.newest.wrap_bits - 1
        return native.Archive(self._runs_and_holes, self._gaps, wrap_mask, self)

    def _archive_run(self, run: StoredRun, epoch_id: int) -> native.ArchiveRun:
        """Return the `Archive`'s entry for a run, which is a hole's entry plus the records."""
        return _archive_hole(Hole(run.first, run.span), run.description, epoch_id)._replace(
            last=pack_stored(run.last),
            path=os.fsencode(run.path),
            fd=self._fds.get(run.path, -1),
            offset=run.offset,
            records=run.length,
            boot=self._boots.get(run.description.boot_id, 0),
        )


def _archive_hole(hole: Hole, description: Description, epoch_id: int) -> native.ArchiveRun:
    """Return the `Archive`'s entry for a range of positions that has no records."""
    line, span, wrap_bits = pack_stored(hole.line), min(hole.span, U64), description.wrap_bits
    if description.is_lost and hole.line.first not in _BEYOND_HIDDEN_WRAPS:
        wrap_bits = _NARROWEST_HIDDEN_WRAP_BITS
    stamp_mask, wrap_mask = 2**description.stamp_bits - 1, 2**wrap_bits - 1
    return native.ArchiveRun(
        line,
        line,
        span,
        stamp_mask,
        wrap_mask,
        is_width_known=not description.is_lost,
        epoch_id=epoch_id,
        may_lack_carry=description.may_lack_carry,
    )


def _hold_open(paths: list[str]) -> dict[str, int]:
    """Open as many of the first paths as the limits allow, and return their descriptors by path."""
    fds = {}
    room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _HELD_DIVISOR - len(_held_fds)
    for path in list(dict.fromkeys(paths))[: min(max(room, 0), HELD_FILES)]:
        with contextlib.suppress(OSError):  # the failure is reported when a stamp needs the file
            fds[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    _held_fds.update(fds.values())
    return fds


def _close(fds: list[int]) -> None:
    """Close held files, and return their share of the limit."""
    _held_fds.difference_update(fds)
    for fd in fds:
        os.close(fd)


class _RecordedUtc:
    """Adds the recorded bound to UTC to answers from a history."""

    def __init__(self, history: UtcHistory, boot_ids: Sequence[str]) -> None:
        """`boot_ids` is indexed by the boot numbers that the `Archive` puts in its answers."""
        #: `_read_table`, with a cache. It takes a `BootDays`.
        self._get_table = lru_cache(_CACHED_TABLES)(partial(_read_table, history, boot_ids))

    def widen(self, times: Times) -> None:
        """Widen each answer's bound in place.

        Each call of `widen_by_rows` applies one table, which covers a few days of one boot. It
        returns the next boot and days that some answer needs, until there are none.
        """
        columns, boots = columns_of(times), boot_numbers_of(times)
        needed = native.widen_by_rows(columns, boots, _NO_DAYS, b"", b"")
        while needed:
            table = self._get_table(days := native.BootDays(*needed))
            needed = native.widen_by_rows(columns, boots, days, table.since_ns, table.bound_ns)


def _read_table(history: UtcHistory, boot_ids: Sequence[str], days: native.BootDays) -> BoundTable:
    """Return the UTC bounds of some days, or an empty table for an unknown boot or a long span."""
    table, boot_id = BoundTable(), boot_ids[days.boot]
    if boot_id and days.last_day - days.first_day < _MAX_TABLE_DAYS:
        since_ns, until_ns = days.first_day * NS_PER_DAY, (days.last_day + 1) * NS_PER_DAY
        if boot_id == _EVERY_BOOT:
            return bounds_of_boots(history, since_ns, until_ns)
        for period in history.periods(since_ns=since_ns, until_ns=until_ns, boots={boot_id}):
            table.add(period)
    return table
