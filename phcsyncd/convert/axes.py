"""Names the axis that a time is on: its timescale, and whose clock or alignment that is."""

import json
import zlib
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote, unquote

from phcsyncd import locations
from phcsyncd.history.runs import Run
from phcsyncd.reader.alignment import AlignedStores
from phcsyncd.reader.history import HistoryStore
from phcsyncd.reader.lookup import phc_of
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Store
from phcsyncd.system import read_text

REALTIME, UTC, PHC = "realtime", "utc", "phc"
#: An alignment's times: its reference's system clock, or the nanoseconds of that host's counter.
ALIGNED, COUNTER = "aligned", "counter"


class Axis(NamedTuple):
    """Two times can be subtracted only if they are on one axis."""

    timescale: str
    #: A host, HOST/PHC, or an alignment's reference. The host is "" if it is not known.
    owner: str = ""
    #: A digest of the host's boot, or of the alignment; or "". It tells apart owners of one name.
    instance: str = ""
    #: It comes from the history at hand, which has checked that one machine has this name.
    is_name_unique: bool = False

    @classmethod
    def parse(cls, text: str) -> "Axis":
        timescale, _, rest = text.strip().partition(":")
        owner, _, instance = rest.partition(":")
        return cls(timescale, unquote(owner), instance)

    def __str__(self) -> str:
        """Return ASCII with no space or quote, which is the same in any table's encoding."""
        return f"{self.timescale}:{quote(self.owner)}:{self.instance}".rstrip(":")

    @property
    def has_dates(self) -> bool:
        return self.timescale not in (PHC, COUNTER)

    def is_same(self, other: "Axis") -> bool:
        if SYSTEM_CLOCK in (self, other):
            return {self.timescale, other.timescale} <= {REALTIME, ALIGNED}
        if self.timescale != other.timescale:
            return False
        if self.owner == other.owner:
            is_unique = self.is_name_unique and other.is_name_unique
            is_undated = not (self.instance and other.instance) and _is_a_name(self.owner)
            return self.instance == other.instance or is_unique or is_undated
        # A history that 1.0.0 wrote names no host, but its boot shows whose it is.
        (host, _, clock), (other_host, _, other_clock) = (
            axis.owner.partition("/") for axis in (self, other)
        )
        is_one_boot = bool(self.instance) and self.instance == other.instance
        return is_one_boot and clock == other_clock and not (host and other_host)


#: Readings of CLOCK_REALTIME. A bare number does not say whose, so the user is taken at their word.
SYSTEM_CLOCK = Axis(REALTIME, instance="any")


class Axes:
    """Numbers the epochs of the clocks that one command converts on, and their times' axes."""

    def __init__(
        self, to: str = REALTIME, runtime_dir: str = "", alignment: AlignedStores | None = None
    ) -> None:
        self.to, self._runtime_dir, self._alignment = to, runtime_dir, alignment
        #: By their codes. The first stands for a row with no clock.
        self.epochs: list[tuple[Store | None, int]] = [(None, 0)]
        self._epoch_codes = {self.epochs[0]: 0}
        #: The axes and their spellings, by their codes; and the code of each epoch's axis.
        self.axes: list[Axis] = []
        self.texts: list[str] = []
        self._axis_codes: dict[Axis, int] = {}
        self.axis_of_epoch = [self.axis_code(Axis(""))]

    def axis_code(self, axis: Axis) -> int:
        if axis not in self._axis_codes:
            self._axis_codes[axis] = len(self.axes)
            self.axes.append(axis)
            self.texts.append(str(axis))
        return self._axis_codes[axis]

    def epoch_code(self, store: Store | None, epoch: int) -> int:
        """An answer with no time has epoch 0. Only in an alignment may others have it too."""
        if not (store and (epoch or store.aligned)):
            return 0
        if (store, epoch) not in self._epoch_codes:
            self._epoch_codes[store, epoch] = len(self.epochs)
            self.epochs.append((store, epoch))
            self.axis_of_epoch.append(self.axis_code(self._axis(store, epoch)))
        return self._epoch_codes[store, epoch]

    def _axis(self, store: Store, epoch: int) -> Axis:
        if self._alignment:
            return self._aligned_axis
        if self.to == UTC:
            return Axis(UTC)
        if isinstance(store, HistoryStore):
            host, is_unique = store.host, _is_a_name(store.host)
            boots = {run.description.boot_id for run in runs_of(store, epoch)} - {""}
        else:
            assert isinstance(store, SharedStore)
            host, is_unique = self._live_host, False
            boots = {store.header().boot_id.decode(errors="replace")} - {""}
        if self.to == PHC:
            host += "/" + phc_of(store).name.rpartition("/")[2]
        return Axis(self.to, host, _digest(*sorted(boots)) if boots else "", is_unique)

    @cached_property
    def _aligned_axis(self) -> Axis:
        """What the reference showed, and when, tells an alignment from one of another run."""
        assert self._alignment
        reference, names = self._alignment.heading.reference, self._alignment.names.names
        shown = (self._alignment.store(name).extents() for name in names if name == reference)
        numbers = [str(n) for extents in shown for extent in extents for n in extent[:4]]
        return Axis(ALIGNED if self._alignment.has_dates else COUNTER, reference, _digest(*numbers))

    @cached_property
    def _live_host(self) -> str:
        """The daemon's config is read as plain JSON, as its schema is slow to import."""
        try:
            return str(json.loads(read_text(locations.config_path(self._runtime_dir)))["host"])
        except (ValueError, LookupError, TypeError):
            return ""


def runs_of(store: HistoryStore, epoch: int) -> list[Run]:
    return [run for run in store.runs if run.first.epoch == epoch]


def _is_a_name(owner: str) -> bool:
    return locations.is_given_name(owner.partition("/")[0])


def _digest(*texts: str) -> str:
    return f"{zlib.crc32(' '.join(texts).encode()):08x}"
