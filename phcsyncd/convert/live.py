"""Opens a live clock for a command, by its name or by its identity.

A program that calls `open` converts the stamps that it takes from then on. A command converts
stamps that were taken earlier, perhaps while the clock's name was another device's. Shared memory
does not say when a name moved, so for a clock that has been renamed the history is read too.
"""

import contextlib
import os
from collections.abc import Sequence
from functools import cached_property

from phcsyncd import locations, system
from phcsyncd.errors import Error, NoSuchClock, Unavailable
from phcsyncd.history.catalogue import History
from phcsyncd.history.handovers import Handover, find_handovers
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm.names import identity_at, names_of


class LiveStore(SharedStore):
    """A `SharedStore` that knows when its name was another device's."""

    def __init__(self, name: str, runtime_dir: str) -> None:
        self._folder = locations.clocks_dir(runtime_dir)
        self._live_phc: LiveStore | None = None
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
            history = History(locations.state_dir(None), lambda warning: None)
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
