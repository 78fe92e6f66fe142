"""Chooses the store that each clock's name means, and names the axis that its times are on.

A command takes its clocks from one of three places: an alignment file, the histories of --history,
or the running daemon's shared memory. `choose_opener` picks the place, and returns a function that
opens a store by its name.

An axis is a timescale together with the owner of that timescale, such as CLOCK_REALTIME on one host
in one boot. Every converted time is written with its axis, so that a later command can refuse to
subtract times that are not comparable. The common time axis that `align` solves for is one such
axis, and its owner is the reference clock.
"""

import contextlib
import json
import zlib
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple
from urllib.parse import quote, unquote

from phcsyncd import locations
from phcsyncd.convert.live import LiveStore
from phcsyncd.convert.window import WindowOptions
from phcsyncd.errors import Error, NoSuchClock
from phcsyncd.history.catalogue import History
from phcsyncd.history.names import is_system_clock
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.locations import PHC_SUFFIX
from phcsyncd.reader import lookup
from phcsyncd.reader.alignment import AlignedStores
from phcsyncd.reader.history import HistoryStore
from phcsyncd.reader.history import open_store as open_recorded
from phcsyncd.reader.lookup import phc_of
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Store, system_clock_of
from phcsyncd.system import read_text

# Stores

#: Takes a clock's name, and returns its store. `choose_opener` makes these functions.
OpenStore = Callable[[str], Store]


def store_opener(history_paths: Sequence[str], runtime_dir: str, warn: Warn) -> OpenStore:
    """Return a function that opens clocks in the histories, or live clocks if there are none.

    The function returns the same store each time that it is given the same name.
    """
    if not history_paths:
        return cache(lambda name: LiveStore(name, runtime_dir))
    history = History(history_paths, warn)
    return cache(lambda name: open_recorded(history, name, warn))


def _aligned_opener(stores: AlignedStores) -> OpenStore:
    """Return a function that opens an alignment's clocks. A clock's aliases share a store."""
    open_store = cache(stores.store)
    return lambda name: open_store(stores.names.resolve(name))


def store_for(open_store: OpenStore, name: str, is_packed: bool) -> Store:
    """Open the store for a clock's stamps. For packed stamps, that is the same NIC's PHC."""
    store = open_store(name)

    def sibling(other: str) -> Store:
        """Open a clock of the same NIC.

        In a history, looking the PHC up by a name with no host might find another host's.
        """
        return open_store(other) if other == store.name or store.aligned else store.phc()

    if is_packed:
        is_system = bool(system_clock_of(store) or (store.aligned and is_system_clock(store.name)))
        return sibling(phc_name(store.name, lambda other: sibling(other).is_phc(), is_system))
    return store


def phc_name(name: str, is_phc: Callable[[str], bool], is_system: bool) -> str:
    """Return the clock for packed stamps: `name` if that is a PHC, or else its NIC's PHC."""
    if is_system:
        raise Error(
            f"a packed stamp is PHC time, but {name} belongs to no NIC, so it has no PHC; "
            "leave out --packed, or name the NIC's clock"
        )
    if is_phc(name):
        return name
    counter = locations.split_identity(name)
    beside = counter._replace(is_phc=True).identity if counter else name + PHC_SUFFIX
    with contextlib.suppress(NoSuchClock):
        if is_phc(beside):
            return beside
    raise Error(
        f"a packed stamp is PHC time, but {name} counts cycles and has no {PHC_SUFFIX} clock"
    )


def choose_opener(
    alignment: AlignedStores | None,
    history_paths: Sequence[str],
    runtime_dir: str,
    warn: Warn,
) -> OpenStore:
    """Return the function that opens a command's clocks.

    An alignment takes precedence over histories, and histories over the running daemon.
    """
    if alignment:
        return _aligned_opener(alignment)
    return store_opener(history_paths, runtime_dir, warn)


def open_aligned_stores(path: str, to: str, stated: WindowOptions, warn: Warn) -> AlignedStores:
    """Open the file of --align, and check that it can give times on the timescale `to`.

    Warn if its times are not dates, since a user would otherwise take them for dates.
    """
    stores = AlignedStores.open(path, warn)
    lookup.check_timescale(stores.metadata, to)
    if not stores.has_dates:
        unused = ", so --near, --within, --since and --until are left unused" * stated.is_stated
        warn(f"times are {lookup.axis_of(stores.metadata)}, and not dates{unused}")
    return stores


def clock_files(history_paths: Sequence[str], align_path: str | None, warn: Warn) -> list[str]:
    """Return the files of the histories and the alignment, which no output may replace.

    With an alignment the histories are not read, so a missing history is then no error.
    """
    if align_path is None:
        return History(history_paths, warn).files() if history_paths else []
    files = [align_path]
    for path in history_paths:
        with contextlib.suppress(Error):
            files += History([path], warn).files()
    return files


# Axes


REALTIME, UTC, PHC = "realtime", "utc", "phc"
#: The timescales of an alignment: its reference host's system clock, or that host's counter in
#: nanoseconds.
ALIGNED, COUNTER = "aligned", "counter"


class Axis(NamedTuple):
    """A timescale and its owner. Two times can be subtracted only if they are on the same axis."""

    timescale: str
    #: A host, HOST/PHC, or an alignment's reference clock. The host is "" if it is not known.
    owner: str = ""
    #: A digest of the host's boot ID or of the alignment, or "". It distinguishes owners that have
    #: the same name.
    instance: str = ""
    #: Whether the owner comes from a history that this command has opened, which has checked that
    #: only one machine has that name.
    is_name_unique: bool = False

    @classmethod
    def parse(cls, text: str) -> "Axis":
        """Read an axis from the text that `str` gives, as found in a converted table."""
        timescale, _, rest = text.strip().partition(":")
        owner, _, instance = rest.partition(":")
        return cls(timescale, unquote(owner), instance)

    def __str__(self) -> str:
        """Return the axis as ASCII with no space or quote, which any table can hold as it is."""
        return f"{self.timescale}:{quote(self.owner)}:{self.instance}".rstrip(":")

    @property
    def has_dates(self) -> bool:
        """Return whether times on the axis are sure to be counted from 1970."""
        return self.timescale not in (PHC, COUNTER)

    def is_same(self, other: "Axis") -> bool:
        """Return whether times on the two axes can be compared.

        Two machines may have the same name, so their instances must match too. The name alone is
        enough if it is known to be unique, or if an instance is missing and the host's name is set.
        """
        if SYSTEM_CLOCK in (self, other):
            return {self.timescale, other.timescale} <= {REALTIME, ALIGNED}
        if self.timescale != other.timescale:
            return False
        if self.owner == other.owner:
            is_unique = self.is_name_unique and other.is_name_unique
            lacks_instance = not (self.instance and other.instance) and _is_named_host(self.owner)
            return self.instance == other.instance or is_unique or lacks_instance
        # A history that 1.0.0 wrote names no host, but its boot ID identifies the host.
        (host, _, clock), (other_host, _, other_clock) = (
            axis.owner.partition("/") for axis in (self, other)
        )
        is_one_boot = bool(self.instance) and self.instance == other.instance
        return is_one_boot and clock == other_clock and not (host and other_host)


#: The axis of a column that the user says holds readings of CLOCK_REALTIME. The numbers don't show
#: which host's they are, so this axis matches any host's.
SYSTEM_CLOCK = Axis(REALTIME, instance="any")


class Axes:
    """Gives a small integer code to each epoch and each axis that one command meets.

    An epoch is a span in which a clock's counter ran without a reset. Each row of a batch carries
    only a code, so that an axis is worked out and formatted once, and not for each row.
    """

    def __init__(
        self, to: str = REALTIME, runtime_dir: str = "", alignment: AlignedStores | None = None
    ) -> None:
        self.to, self._runtime_dir, self._alignment = to, runtime_dir, alignment
        #: Each store and epoch, indexed by its code. Code 0 is for a row with no clock or no time.
        self.epochs: list[tuple[Store | None, int]] = [(None, 0)]
        self._epoch_codes = {self.epochs[0]: 0}
        #: The axes and their texts, indexed by axis code. `axis_of_epoch` maps an epoch's code to
        #: an axis code.
        self.axes: list[Axis] = []
        self.texts: list[str] = []
        self._axis_codes: dict[Axis, int] = {}
        self.axis_of_epoch = [self.axis_code(Axis(timescale=""))]

    def axis_code(self, axis: Axis) -> int:
        """Return the code of an axis, and assign one if the axis is new."""
        if axis not in self._axis_codes:
            self._axis_codes[axis] = len(self.axes)
            self.axes.append(axis)
            self.texts.append(str(axis))
        return self._axis_codes[axis]

    def epoch_code(self, store: Store | None, epoch: int) -> int:
        """Return the code of a store's epoch, and assign one if the epoch is new.

        Epoch 0 marks an answer with no time, and gets code 0. In an alignment, though, an answer
        that has a time may also have epoch 0.
        """
        if not (store and (epoch or store.aligned)):
            return 0
        if (store, epoch) not in self._epoch_codes:
            self._epoch_codes[store, epoch] = len(self.epochs)
            self.epochs.append((store, epoch))
            self.axis_of_epoch.append(self.axis_code(self._axis(store, epoch)))
        return self._epoch_codes[store, epoch]

    def _axis(self, store: Store, epoch: int) -> Axis:
        """Return the axis of the times that a store gives in one epoch."""
        if self._alignment:
            return self._aligned_axis
        if self.to == UTC:
            return Axis(UTC)
        if isinstance(store, HistoryStore):
            host, is_unique = store.host, _is_named_host(store.host)
            boots = store.boot_ids_of(epoch)
        else:
            assert isinstance(store, SharedStore)
            host, is_unique = self._live_host, False
            boots = {store.header().boot_id.decode(errors="replace")} - {""}
        if self.to == PHC:
            phc = phc_of(store)
            host += "/" + (phc.label if isinstance(phc, HistoryStore) else phc.name)
        return Axis(self.to, host, _digest(*sorted(boots)) if boots else "", is_unique)

    @cached_property
    def _aligned_axis(self) -> Axis:
        """Return the axis of the alignment's times.

        Its instance is a digest of the reference clock's stamps and times, which differ between
        alignments of different recordings.
        """
        assert self._alignment
        reference, names = self._alignment.metadata.reference, self._alignment.names.names
        clock_extents = (
            self._alignment.store(name).extents() for name in names if name == reference
        )
        # The first four fields of an extent are the stamp and the time at each of its ends.
        numbers = [str(n) for extents in clock_extents for extent in extents for n in extent[:4]]
        return Axis(ALIGNED if self._alignment.has_dates else COUNTER, reference, _digest(*numbers))

    @cached_property
    def _live_host(self) -> str:
        """Return the running daemon's name for its host, or "" if that can't be read.

        The daemon's configuration is read as plain JSON, because its schema is slow to import.
        """
        try:
            return str(json.loads(read_text(locations.config_path(self._runtime_dir)))["host"])
        except (ValueError, LookupError, TypeError):
            return ""


def runs_of(store: HistoryStore, epoch: int) -> list[StoredRun]:
    """Return the stored runs of a history that belong to one epoch."""
    return [run for run in store.runs if run.first.epoch == epoch]


def _is_named_host(owner: str) -> bool:
    """Return whether an owner's host has a name that identifies it, and not a default name."""
    return locations.is_host_name_set(owner.partition("/")[0])


def _digest(*texts: str) -> str:
    return f"{zlib.crc32(' '.join(texts).encode()):08x}"
