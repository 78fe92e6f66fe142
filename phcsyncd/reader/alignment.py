"""The stores in an alignment, and its public face.

Which of an alignment's clocks a name means.

Lays out an aligned clock's stretches and holes for the native Archive, which finds stamps.
"""

import itertools
import logging
import struct
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import sub
from typing import Any, NamedTuple, NoReturn

from phcsyncd import locations, native
from phcsyncd.errors import NoSuchClock, TimescaleUnavailable, Unavailable, listed, printable
from phcsyncd.history.alignment_file import AlignedClock, AlignmentFile, Heading, Stretch, clock_in
from phcsyncd.model.segment import RATE_BITS, SEGMENT, U64, TaiSetting
from phcsyncd.reader.clock import Clock, clock_over
from phcsyncd.reader.store import Aligned, Extent, Limits
from phcsyncd.status import Status

#: HOST/realtime takes that host's CLOCK_REALTIME.
SYSTEM_CLOCK = "realtime"


def host_of(name: str) -> str:
    """Empty if the name is not HOST/CLOCK."""
    return name.rpartition("/")[0]


def is_system_clock(name: str) -> bool:
    return name.endswith(f"/{SYSTEM_CLOCK}")


class Names:
    """A name in full comes first, then an alias, and then a bare CLOCK or HOST that fits one."""

    def __init__(self, names: Iterable[str], aliases: Mapping[str, str]) -> None:
        self.names = tuple(names)
        in_full = {name: [name] for name in self.names}
        known = {alias: [name] for alias, name in aliases.items() if name in in_full}
        clocks, hosts = defaultdict(list), defaultdict(list)
        for name in filter(host_of, self.names):
            clocks[name.rpartition("/")[2]].append(name)
            hosts[host_of(name)].append(name)
        for host, its in hosts.items():
            clocks[host] += [name for name in its if not is_system_clock(name)] or its
        self._fits = {**clocks, **known, **in_full}

    def resolve(self, name: str) -> str:
        fits = self._fits.get(name) or self._fits.get(unicodedata.normalize("NFC", name))
        if not fits:
            raise NoSuchClock(name, self.names)
        if len(set(fits)) > 1:
            choices = printable(listed(sorted(set(fits))))
            raise Unavailable(f"several clocks fit {name!r}; say which: {choices}")
        return fits[0]


#: A segment up to its status. The rest of a history's record is left zero.
_RECORD = struct.Struct("<QqQqIIB15x")
#: A whole number of nanoseconds this long gives a rate to a part in a million.
_TELLING_NS = 10**6


class Part(NamedTuple):
    """The positions of a stretch or a hole, and the times at its ends."""

    first: int
    end: int
    time_ns: int
    end_ns: int


class AlignedPlan:
    """A hole is what the counter passed, and is not aligned. It competes for a stamp."""

    def __init__(self, clock: AlignedClock) -> None:
        self._masks = 2**clock.stamp_bits - 1, 2**clock.wrap_bits - 1
        self.rate = _mean_rate(clock)
        self.parts: list[Part] = []
        runs, held, kept, known = [], bytearray(), defaultdict(list), defaultdict(list)
        for stretch in clock.stretches:
            end = stretch.first + sum(stretch.spans)
            part = Part(stretch.first, end, stretch.time_ns[0], stretch.end_ns[-1])
            kept[stretch.epoch].append(part)
            records = b"".join(self._records(stretch))
            runs.append(self._run(part, stretch.epoch, records)._replace(offset=len(held)))
            held += records
            self.parts.append(part)
        for epoch, first, span, time_ns in clock.extents:
            known[epoch].append(self._reckoned(first, first + span, first, time_ns))
        for epoch in sorted(kept.keys() | known.keys()):
            holes = [h for h in self._holes(kept[epoch], known[epoch]) if h.first < h.end]
            runs += [self._run(hole, epoch) for hole in holes]
            self.parts += holes
        self._runs, self._held = tuple(runs), bytes(held)

    def new_archive(self) -> native.Archive:
        stamp_mask, wrap_mask = self._masks
        return native.Archive(
            self._runs, b"", wrap_mask, None, self._held, Status.UNALIGNED, stamp_mask
        )

    def _records(self, stretch: Stretch) -> Iterator[bytes]:
        firsts = itertools.accumulate(stretch.spans, initial=stretch.first)
        epoch, pack = stretch.epoch, _RECORD.pack
        for first, span, time_ns, end_ns, bound_ns, status in zip(
            firsts, *stretch[2:], strict=False
        ):
            # The least rate that comes to the end's time exactly.
            rate = -((time_ns - end_ns << RATE_BITS) // span)
            # It also tells how long a wrap is, so where it has leeway it keeps to the clock's own.
            if end_ns - time_ns < _TELLING_NS:
                most = ((end_ns - time_ns + 1 << RATE_BITS) - 1) // span
                rate = max(rate, min(self.rate, most))
            yield pack(first & U64, time_ns, rate, bound_ns, span, epoch, status)

    def _holes(self, kept: Sequence[Part], known: Sequence[Part]) -> Iterator[Part]:
        """One epoch's. Each is timed from a stretch beside it, as an extent's time is rougher."""
        earliest, end = min([*kept, *known]), max(part.end for part in [*kept, *known])
        anchor = kept[0] if kept else earliest
        first_kept = anchor.first if kept else end
        yield self._reckoned(earliest.first, first_kept, anchor.first, anchor.time_ns)
        for part, after in itertools.zip_longest(kept, kept[1:]):
            yield self._reckoned(part.end, after.first if after else end, part.end, part.end_ns)

    def _reckoned(self, first: int, end: int, at: int, at_ns: int) -> Part:
        ends_ns = (at_ns + ((position - at) * self.rate >> RATE_BITS) for position in (first, end))
        return Part(first, end, *(max(-(2**63), min(ns, 2**63 - 1)) for ns in ends_ns))

    def _run(self, part: Part, epoch: int, records: bytes = b"") -> native.ArchiveRun:
        ends = records or _RECORD.pack(part.first & U64, part.time_ns, self.rate, 0, 0, epoch, 0)
        first, last = ends[: SEGMENT.size], ends[-_RECORD.size :][: SEGMENT.size]
        span, count = min(part.end - part.first, U64), len(records) // _RECORD.size
        return native.ArchiveRun(first, last, span, *self._masks, True, epoch, records=count)


def _mean_rate(clock: AlignedClock) -> int:
    """The nominal one, if too little is aligned to tell."""
    total_ns = sum(sum(map(sub, each.end_ns, each.time_ns)) for each in clock.stretches)
    if total_ns < _TELLING_NS:
        return (10**6 << RATE_BITS) // clock.khz
    return (total_ns << RATE_BITS) // sum(sum(each.spans) for each in clock.stretches)


_log = logging.getLogger("phcsyncd")


def open_alignment(path: locations.StrPath) -> "Alignment":
    """Open the output of `phcsyncd align`.

    If its bounds are only assumed, that is a warning on the "phcsyncd" logger.
    """
    return Alignment(AlignedStores.open(path, _log.warning))


class Alignment:
    """Clocks of many hosts, whose times are all on the reference's axis."""

    def __init__(self, stores: "AlignedStores") -> None:
        self._stores = stores

    @property
    def reference(self) -> str:
        """The name of the clock that the others were aligned to."""
        return self._stores.heading.reference

    @property
    def clocks(self) -> list[str]:
        """Their names, with those that could not be aligned."""
        return list(self._stores.names.names)

    def clock(self, name: str) -> Clock:
        """Open HOST/CLOCK, or a bare CLOCK or HOST that fits only one."""
        return clock_over(self._stores.store(name))

    def __repr__(self) -> str:
        return f"<phcsyncd.Alignment of {len(self.clocks)} clocks to {self.reference!r}>"


class AlignedStores:
    def __init__(self, file: AlignmentFile) -> None:
        self._file, self.heading = file, file.heading
        self.names = Names(file.names, file.heading.aliases)

    @classmethod
    def open(cls, path: locations.StrPath, complain: Callable[[str], None]) -> "AlignedStores":
        file = AlignmentFile.open(path)
        if file.heading.is_assumed:
            complain(
                f"the bounds of {file.label} are only assumed, as it was made from a steered "
                "clock's stamps; for bounds that hold, align counters' stamps, or give `align` "
                "each host's --history"
            )
        return cls(file)

    @property
    def has_dates(self) -> bool:
        return self.heading.is_realtime

    def store(self, name: str) -> "AlignedStore":
        name, file = self.names.resolve(name), self._file
        return AlignedStore(file.label, self.heading._replace(aliases={}), name, file.block(name))


class AlignedStore:
    """All of it is in memory: 56 bytes a segment. Its pickle is only its block of the file."""

    def __init__(self, label: str, heading: Heading, name: str, block: bytes) -> None:
        self._arguments = label, heading, name, block
        clock = clock_in(label, name, block)
        self.name, self.aligned = name, Aligned(heading, printable(clock.reason))
        self._plan, self._about = AlignedPlan(clock), clock._replace(stretches=(), extents=())
        self._threads = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @property
    def finder(self) -> native.Archive:
        """Each thread has its own, as it keeps its place without a lock."""
        if not hasattr(self._threads, "archive"):
            self._threads.archive = self._plan.new_archive()
        archive: native.Archive = self._threads.archive
        return archive

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        return False

    def find_to_utc(self, find: object) -> NoReturn:
        raise TimescaleUnavailable("an alignment has no bound to UTC")

    def phc(self) -> NoReturn:
        raise NoSuchClock(self.name + locations.PHC_SUFFIX)

    def is_phc(self) -> bool:
        return self._about.counts_time

    def bits(self) -> tuple[int, int]:
        return self._about.stamp_bits, self._about.wrap_bits

    def tick_ns(self) -> int:
        return self._about.tick_ns

    def knows_tai(self) -> bool:
        return False

    def tai_settings(self) -> list[TaiSetting]:
        return []

    def rate(self) -> int:
        return self._plan.rate

    def extents(self) -> list[Extent]:
        return [Extent(p.first, p.time_ns, p.end - 1, p.end_ns) for p in self._plan.parts]

    def limits(self) -> Limits:
        return Limits()
