"""One named clock in a sampler: its source, and its timeline's file and locks.

The model is not here, because several clocks may share one. See group.py.
"""

import collections
import mmap
import os
from typing import BinaryIO, NamedTuple

from phcsyncd import files, locations, system
from phcsyncd.daemon.sampler.pipeline import Pipeline
from phcsyncd.daemon.sampler.source_handle import SourceHandle
from phcsyncd.model.burst import Counter, Settings
from phcsyncd.model.checkpoint import Checkpoint
from phcsyncd.model.events import Event, Health
from phcsyncd.model.model import Model
from phcsyncd.shm.files import claim, lock_path, open_writer, read_header
from phcsyncd.shm.layout import TimelineHeader
from phcsyncd.shm.writer import TimelineWriter, new_header
from phcsyncd.sources.base import Unusable
from phcsyncd.sources.card import Card
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import SourceOpener, identity_of
from phcsyncd.sources.uverbs import MLX5_PAGE_BITS

#: The number of segments in a timeline's ring. At the highest rate at which the model settles
#: segments, the ring holds six hours.
RING_CAPACITY = 2**16
#: The clocks that have a stride, as most of a large card's do, divide this many slots among their
#: rings. Each gets one of these sizes, of which the smallest holds 25 minutes.
STRIDED_SLOTS, SMALL_RING_CAPACITIES = 2**19, (2**12, 2**13, 2**14, 2**15)
#: The fraction by which a nominal rate may differ between two openings of the same counter. Some
#: sources measure their nominal rate, so it is not exactly repeatable.
RATE_TOLERANCE = 0.001


def ring_capacity(plan: ClockPlan, strided_clocks: int) -> int:
    """Return the size of a new ring, on a card where this many clocks have a stride."""
    if plan.stride == 1:
        return RING_CAPACITY
    fitting = (size for size in SMALL_RING_CAPACITIES if size * strided_clocks <= STRIDED_SLOTS)
    return max(fitting, default=SMALL_RING_CAPACITIES[0])


class OwnStatus(NamedTuple):
    """The part of a clock's report that does not come from its group's model."""

    kind: str
    fault: str
    no_reading_reason: str
    is_absent: bool
    counter: Counter | None
    losses: int
    #: What must be added to the model's counts to give this clock's.
    events: tuple[tuple[Event, int], ...]
    rejected_readings: int


class ClockWorker:
    """One clock's source and timeline.

    The timeline is created when the source is first opened, because it needs the counter's rate and
    width. It outlasts a failure of the source.
    """

    def __init__(
        self,
        plan: ClockPlan,
        settings: Settings,
        runtime_dir: str,
        last_epoch: int,
        capacity: int,
        card: Card,
    ) -> None:
        """`capacity` is the size of the clock's ring, if it needs a new one."""
        self.plan, self._runtime_dir, self._capacity = plan, runtime_dir, capacity
        self.settings = plan.settings_from(settings)
        self._path = os.path.join(locations.clocks_dir(runtime_dir), plan.name)
        self.source = SourceHandle(SourceOpener(plan, card))
        #: The descriptor of the clock's lock file, which excludes other samplers.
        self._lock: int | None = None
        #: A lock on the timeline itself. It excludes other samplers even if the lock file is
        #: deleted, and shows readers that a sampler is running.
        self._claim: BinaryIO | None = None
        #: The mapped timeline and the counter that it is for, or None until it has been opened.
        self.memory: mmap.mmap | None = None
        self.counter: Counter | None = None
        #: The highest epoch number that the clock had used before it joined its present group.
        self.last_epoch = last_epoch
        #: The newest burst in which the clock was seen to have its group's counter.
        self.checked_raw_ns = 0
        self._events: collections.Counter[Event] = collections.Counter()
        self._rejected_readings = 0
        #: True if the device turned out not to have this clock.
        self.is_absent = False

    @property
    def is_due_to_open(self) -> bool:
        return self.source.is_due_to_open and not self.is_absent

    def open_source(self) -> Counter | None:
        """Try to open the source. If this returns a counter, `open_timeline` must be called next.

        A clock that has ever worked in this sampler is never marked absent, so it is retried.
        """
        counter = self.source.open()
        self.is_absent = self.source.has_no_clock and self.memory is None
        return counter and self._match_timeline_width(counter)

    def open_timeline(self, counter: Counter) -> None:
        """Prepare the timeline for a newly opened source, and put that source into use.

        The timeline is kept if the counter is unchanged. If it cannot be prepared, the source is
        closed and tried again later.
        """
        try:
            if not (self.counter and self.is_same_counter(self.counter, counter)):
                self._map_timeline(counter)
            # Reading the header or mapping the file closed a descriptor, which released the claim.
            self._claim_file()
        except BlockingIOError:
            self.source.fail(Unusable("the last sampler has not ended; waiting for it"))
        except OSError as error:
            why = f"can't write the timeline in {self._runtime_dir}: {error.strerror}"
            self.source.fail(Unusable(why))
        else:
            self.source.confirm(counter)

    def start_pipeline(self) -> Pipeline:
        """Return a pipeline with a new model, which resumes from the timeline's checkpoint."""
        assert self.memory is not None and self.counter is not None
        writer, counter = TimelineWriter(self.memory), self.counter
        checkpoint = Checkpoint.resumable(writer.read_checkpoint(), system.raw_ns())
        if checkpoint and self.is_same_counter(checkpoint.origin.counter, counter):
            self.counter = counter = checkpoint.origin.counter
        else:
            checkpoint = None
        last_epoch = max(self.last_epoch, writer.last_epoch)
        model = Model(counter, self.settings, last_epoch, checkpoint, was_tracked=writer.count > 0)
        return Pipeline(model, writer)

    def add_counts(self, health: Health, sign: int) -> None:
        """Add a model's counts on leaving it, or with a sign of -1 subtract them on joining it."""
        self._events.update({kind: sign * count for kind, count in health.events.items()})
        self._rejected_readings += sign * health.rejected_readings

    def own_status(self) -> OwnStatus:
        source = self.source
        return OwnStatus(
            source.opener.kind,
            source.fault,
            source.no_reading_reason,
            self.is_absent,
            self.counter,
            source.losses,
            tuple(self._events.items()),
            self._rejected_readings,
        )

    def _match_timeline_width(self, counter: Counter) -> Counter:
        """Return the counter, narrowed to the width of its existing timeline if necessary.

        An earlier sampler in this boot may have read the counter through mlx5's clock page, which
        shows fewer bits than the source that is now open. A wider counter would need a new file,
        and would lose the segments and the readers of the old one. A source that the config names
        is never narrowed.
        """
        found = read_header(self._path)
        if self.plan.kind or not found or not _is_limited_by_mlx5_page(found, counter):
            return counter
        is_ours = found.identity == identity_of(self.plan).encode() and not found.retired
        if not is_ours or found.boot_id != system.boot_id().encode():
            return counter
        return counter._replace(stamp_bits=found.stamp_bits, wrap_bits=found.wrap_bits)

    def _map_timeline(self, counter: Counter) -> None:
        """Lock the timeline, and adopt or create one for `counter`.

        An existing ring keeps its size, because a new file would lose its segments and its readers.
        Raises BlockingIOError if another sampler holds it, and OSError if it cannot be written.
        """
        if self._lock is None:
            self._lock = files.lock(lock_path(self._path))
        self._claim_file()
        found, capacity = read_header(self._path), self._capacity
        if found and found.capacity in (RING_CAPACITY, *SMALL_RING_CAPACITIES):
            capacity = found.capacity
        header = new_header(counter, capacity, system.boot_id(), identity_of(self.plan))
        self.memory, self.counter = open_writer(self._path, header).memory, counter

    def _claim_file(self) -> None:
        """Lock the timeline file afresh. Raises BlockingIOError if another process has it."""
        if self._claim:
            self._claim.close()
        self._claim = claim(self._path)

    def is_same_counter(self, old: Counter, new: Counter) -> bool:
        """Return whether two descriptions are of one counter, so that its model can continue.

        The tick is ignored. The rates may differ by RATE_TOLERANCE, unless the config sets the
        rate.
        """
        tolerance_khz = 0 if self.plan.khz else RATE_TOLERANCE * old.khz
        is_alike = old == new._replace(khz=old.khz, tick_ns=old.tick_ns)
        return is_alike and abs(old.khz - new.khz) <= tolerance_khz


def _is_limited_by_mlx5_page(header: TimelineHeader, counter: Counter) -> bool:
    """Return whether a timeline was written through mlx5's clock page, and `counter` is wider.

    That page is the only source that shows fewer bits of a counter than its stamps have.
    """
    return MLX5_PAGE_BITS == header.wrap_bits < header.stamp_bits <= counter.wrap_bits
