"""Looks up the Ethernet addresses that a clock's ports had at a given time."""

from itertools import groupby
from typing import NamedTuple

from phcsyncd import places
from phcsyncd.clock.history import HistoryStore
from phcsyncd.clock.shared import SharedStore
from phcsyncd.clock.store import Store
from phcsyncd.linux.addresses import AddressLog, Port, parse_ports

#: The daemon looks at the addresses every 4.5 s, and the history lags by a second or two. So the
#: recorded time of a change may be off by up to this much.
_CHANGE_UNCERTAINTY_NS = 10 * 10**9
_FOREVER_NS = 2**64


class Period(NamedTuple):
    """A span of system time in which the ports may have had these addresses."""

    since_ns: int
    until_ns: int
    #: It is empty if no address was recorded, as in the histories of 1.0.0 and 1.1.0.
    ports: list[Port]


class AddressHistory:
    """A history has the addresses in its runs, and a daemon publishes those of its live clocks.

    An alignment has none.
    """

    def __init__(self, store: Store) -> None:
        self.clock_name, self._store = store.name, store
        self._known: list[Period] | None = None

    def during(self, since_ns: int, until_ns: int) -> list[Period]:
        """Return the periods that touch a span of system time.

        If none does, return the nearest that has addresses, and extend it to cover the span.
        """
        periods = self._periods()
        touching = [p for p in periods if p.since_ns <= until_ns and since_ns <= p.until_ns]
        known = [period for period in periods if period.ports]
        if touching or not known:
            return touching
        nearest = min(known, key=lambda p: max(p.since_ns - until_ns, since_ns - p.until_ns))
        return [Period(since_ns, until_ns, nearest.ports)]

    def has_port(self, name: str) -> bool:
        return any(port.name == name for period in self._periods() for port in period.ports)

    def _periods(self) -> list[Period]:
        """A live clock's are read each time, as they may change while a pipe is converted."""
        if self._known is None or isinstance(self._store, SharedStore):
            self._known = []
            for text, group in groupby(_recorded(self._store), key=lambda span: span[2]):
                starts_ns, ends_ns, _ = zip(*group, strict=True)
                since_ns = min(starts_ns) - _CHANGE_UNCERTAINTY_NS
                until_ns = max(ends_ns) + _CHANGE_UNCERTAINTY_NS
                self._known.append(Period(since_ns, until_ns, parse_ports(text)))
        return self._known


def _recorded(store: Store) -> list[tuple[int, int, str]]:
    """Return the start, the end and the addresses of each span that was recorded, oldest first."""
    if isinstance(store, HistoryStore):
        runs = [run for run in store.runs if not run.description.is_lost]
        return sorted((r.first.time_ns, r.last.end_ns, r.description.addresses) for r in runs)
    if isinstance(store, SharedStore):
        log = AddressLog(places.addresses_path(store.runtime_dir))
        changes = log.changes.get(store.header().identity.decode(errors="replace"), [])
        ends_ns = [*(since_ns for since_ns, _ in changes[1:]), _FOREVER_NS]
        return [(ns, end_ns, text) for (ns, text), end_ns in zip(changes, ends_ns, strict=False)]
    return []
