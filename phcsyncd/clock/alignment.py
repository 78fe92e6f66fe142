"""The stores in an alignment, and its public face."""

import logging
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from phcsyncd import native, places
from phcsyncd.alignment.archive import AlignedPlan
from phcsyncd.alignment.contents import Heading
from phcsyncd.alignment.file import AlignmentFile, clock_in
from phcsyncd.alignment.names import Names
from phcsyncd.clock.reader import Clock, clock_over
from phcsyncd.clock.store import Aligned, Extent, Limits
from phcsyncd.errors import NoSuchClock, TimescaleUnavailable, printable
from phcsyncd.model.segment import TaiSetting

_log = logging.getLogger("phcsyncd")


def open_alignment(path: places.StrPath) -> "Alignment":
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
    def open(cls, path: places.StrPath, complain: Callable[[str], None]) -> "AlignedStores":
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
        raise NoSuchClock(self.name + places.PHC_SUFFIX)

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
