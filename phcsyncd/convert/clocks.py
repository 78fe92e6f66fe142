"""Which store a file's stamps are converted through."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache

from phcsyncd.clock.alignment import AlignedStores
from phcsyncd.clock.history import HistoryStore
from phcsyncd.clock.shared import SharedStore
from phcsyncd.clock.store import Store
from phcsyncd.errors import Error, NoSuchClock
from phcsyncd.history.runs import Complain, History
from phcsyncd.places import PHC_SUFFIX

#: Takes a clock's name.
OpenStore = Callable[[str], Store]


def store_opener(history_paths: Sequence[str], runtime_dir: str, complain: Complain) -> OpenStore:
    """It gives the same store for the same name."""
    if not history_paths:
        return cache(lambda name: SharedStore(name, runtime_dir))
    history = History(history_paths, complain)
    return cache(lambda name: HistoryStore(history, name, complain))


def aligned_opener(stores: AlignedStores) -> OpenStore:
    """It gives the same store for each of a clock's names."""
    open_store = cache(stores.store)
    return lambda name: open_store(stores.names.resolve(name))


def store_for(open_store: OpenStore, name: str, is_packed: bool) -> Store:
    store = open_store(name)

    def beside(other: str) -> Store:
        """In a history, the PHC of a bare name might be another host's."""
        return open_store(other) if other == store.name or store.aligned else store.phc()

    if is_packed:
        return beside(phc_name(store.name, lambda other: beside(other).is_phc()))
    return store


def phc_name(name: str, is_phc: Callable[[str], bool]) -> str:
    """A packed stamp is PHC time, so it belongs to the NIC's other clock."""
    if is_phc(name):
        return name
    with contextlib.suppress(NoSuchClock):
        if is_phc(name + PHC_SUFFIX):
            return name + PHC_SUFFIX
    raise Error(
        f"a packed stamp is PHC time, but {name} counts cycles and has no {PHC_SUFFIX} clock"
    )
