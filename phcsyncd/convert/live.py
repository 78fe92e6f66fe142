"""Opens a live clock for a command, by its name or by its identity.

A program that calls `open` converts the stamps that it takes from then on. A command converts
stamps that were taken earlier, perhaps while the clock's name was another device's. Shared memory
does not say when a name moved, so for a clock that has been renamed the history is read too. It
holds only this boot, so the history is also read for the bound to UTC of an old `realtime` stamp.
"""

import bisect
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property

from phcsyncd import locations, native, system
from phcsyncd.answers import NO_BOUND, NO_TIME, BatchResult, Times, no_time, set_answer
from phcsyncd.errors import Error, NoSuchClock, Unavailable
from phcsyncd.history.boots import bounds_of_boots
from phcsyncd.history.catalogue import History
from phcsyncd.history.handovers import Handover, find_handovers
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.native import bulk
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm.names import identity_at, names_of
from phcsyncd.status import Status


class LiveStore(SharedStore):
    """A `SharedStore` that knows when its name was another device's, and of earlier boots."""

    def __init__(self, name: str, runtime_dir: str) -> None:
        self._folder = locations.clocks_dir(runtime_dir)
        self._live_phc: LiveStore | None = None
        self._opened_ns = time.time_ns()
        if not locations.split_identity(name):
            super().__init__(name, runtime_dir)
            system.refuse_if_shifted(self.system_clock)
            return
        names = locations.clock_names(self._folder)
        own = (each for each in names if identity_at(os.path.join(self._folder, each)) == name)
        super().__init__(next(own, name), runtime_dir)
        if self.header().identity != name.encode():  # the name has just moved
            raise NoSuchClock(name, names)
        self.handovers = ()

    @cached_property
    def handovers(self) -> Sequence[Handover]:
        """The spans in which the state directory shows that the name was another device's.

        This raises Unavailable if a served device once had the name, and no history says when.
        """
        if not self._names_had(self.name):
            return ()
        header, runs = self.header(), []
        identity = header.identity.decode(errors="replace")
        boot_id = header.boot_id.decode(errors="replace")
        with contextlib.suppress(Error, OSError):
            history = History(locations.state_dir(None), _ignore)
            runs = [run for run in history.runs() if run.description.boot_id == boot_id]
        known = {"", identity, *(run.description.identity for run in runs)}
        for name in locations.clock_names(self._folder):
            other = identity_at(os.path.join(self._folder, name))
            if other not in known and self.name in self._names_had(name):
                raise Unavailable(
                    f"the name {self.name} passed from {other} to {identity}, and no readable "
                    "history says when; give one of those in place of the name, or set "
                    "PHCSYNCD_STATE_DIR to the daemon's state directory"
                )
        return find_handovers(self.name, identity, runs)

    def find_to_utc(self, find: Callable[[native.Finder], BatchResult]) -> BatchResult:
        found = super().find_to_utc(find)
        self.allow_for_earlier_boots(found.times)
        return found

    def allow_for_earlier_boots(self, times: Times) -> None:
        """Give each `realtime` answer on UTC the worst bound of the boots that showed its time.

        A stamp that is no older than the holdover limit is taken to be of this boot. A file's date
        is no such evidence, since an earlier boot's clock may have set it.
        """
        if self.system_clock != locations.REALTIME:
            return
        timed = bulk.column_statistics(times.time_ns, NO_TIME)
        fresh_ns = self._opened_ns - self.limits().holdover_ns
        if not (timed.present and timed.least < fresh_ns and self._earlier_boots):
            return
        history, boots = self._earlier_boots
        table = bounds_of_boots(history, timed.least, min(timed.most, fresh_ns), boots)
        if not table or table.since_ns[0] > timed.most or table.since_ns[-1] <= timed.least:
            return
        for row, answer in enumerate(times):
            if answer.status.has_time and answer.time_ns < fresh_ns:
                # Before the first row the index is -1, and the last row is always uncovered.
                bound_ns = table.bound_ns[bisect.bisect(table.since_ns, answer.time_ns) - 1]
                if bound_ns == NO_BOUND:
                    set_answer(times, row, no_time(Status.UNSYNCHRONISED))
                else:
                    times.bound_ns[row] = max(answer.bound_ns, bound_ns)

    @cached_property
    def _earlier_boots(self) -> tuple[UtcHistory, set[str]] | None:
        """The state directory's UTC history and its other boots, if it has any besides this one."""
        boot_id = self.header().boot_id.decode(errors="replace")
        with contextlib.suppress(Error, OSError):
            catalogue = History(locations.state_dir(None), _ignore).catalogue
            history = UtcHistory(catalogue.utc_parts(_ignore), _ignore)
            if (boots := history.boots()) > {boot_id}:
                return history, boots - {boot_id}
        return None

    def _names_had(self, name: str) -> Sequence[str]:
        """Return the names that a timeline has had, or none if it has never been moved."""
        with contextlib.suppress(OSError), open(os.path.join(self._folder, name), "rb") as file:
            return names_of(file.fileno())
        return ()

    def phc(self) -> "LiveStore":
        """Return the same NIC's PHC. The user chose it by this name, so it is as much in doubt."""
        if self._live_phc is None:
            self._live_phc = LiveStore(super().phc().name, self.runtime_dir)
            self._live_phc.handovers = self.handovers
        return self._live_phc


def _ignore(warning: str) -> None:
    """Drop a warning about corruption in a history that the user did not ask to read."""
