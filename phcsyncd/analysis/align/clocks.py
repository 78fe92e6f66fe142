"""Which clock each name in the messages means, and what the histories hold of it."""

import enum
from collections import defaultdict
from functools import cache

from phcsyncd.analysis.align.pieces import Pieces
from phcsyncd.analysis.align.recorded import Recorded, as_given, read_recorded
from phcsyncd.errors import Error, listed
from phcsyncd.history.identity import device_named
from phcsyncd.history.runs import History
from phcsyncd.history.stored_run import Complain
from phcsyncd.places import PHC_SUFFIX


class Kind(enum.StrEnum):
    """What the stamps are."""

    TICKS = "ticks"
    UNSTEERED = "unsteered"
    REALTIME = "realtime"


class Clocks:
    def __init__(
        self, kind: Kind, history: History | None, span_ns: range, complain: Complain
    ) -> None:
        self.kind, self._history, self._span_ns, self._complain = kind, history, span_ns, complain
        #: Each host's clocks. Where a history names no host, no two can be taken for one host's.
        self._of_host: dict[str, list[str]] = {}
        self._meant: dict[str, list[str]] = defaultdict(list)
        for host, bare_names in history.clocks_by_host().items() if history else ():
            for bare in bare_names:
                name = f"{host}/{bare}" if host else bare
                self._of_host.setdefault(host or bare, []).append(name)
                for label in {name, bare, host} - {""}:
                    self._meant[label].append(name)
        self._hosts = {name: host for host, names in self._of_host.items() for name in names}
        self.recorded, self.onto = cache(self._recorded), cache(self._onto)

    def named(self, label: str) -> str:
        """The clock that a name in the messages means. With no history, it is its own."""
        if label in self._hosts:
            return label
        names = self._of_host.get(label) or self._meant.get(label) or [label]
        if self.kind is Kind.REALTIME and label in self._of_host:
            return next(iter(self._free_counters(label)), names[0])
        if len(names) > 1:
            raise Error(
                f"{label!r:.80} may be {listed(names)}; in the messages, name the clock that "
                "took each stamp as HOST/CLOCK"
            )
        return names[0]

    def counts_time(self, label: str) -> bool:
        if self.kind is not Kind.TICKS:
            return True
        clock = self.recorded(self.named(label))
        return not clock or clock.about.is_phc

    def has_history(self, name: str) -> bool:
        return name in self._hosts

    def known(self) -> str:
        return listed(sorted(self._hosts)) or "none"

    def host_of(self, name: str) -> str:
        return self._hosts.get(name, name)

    def of_host(self, host: str) -> list[str]:
        return self._of_host.get(host, [])

    def counter_for(self, name: str) -> str:
        """A PHC is steered, so its NIC's free counter stands in for it, or else its host's."""
        clock = self.recorded(name)
        if not (clock and clock.about.is_phc):
            return name
        free, own = self._free_counters(self.host_of(name)), name.removesuffix(PHC_SUFFIX)
        return own if own in free else next(iter(free), name)

    def _free_counters(self, host: str) -> list[str]:
        """NICs' first, as a time in the messages may have been converted from one."""
        held = {name: clock for name in self.of_host(host) if (clock := self.recorded(name))}
        free = [name for name, clock in held.items() if not clock.about.is_phc]
        return sorted(free, key=lambda name: held[name].about.source == "cpu")

    def _recorded(self, name: str) -> Recorded | None:
        if self._history and name in self._hosts:
            runs = device_named(self._history, name, self._complain).runs
            return read_recorded(runs, self._span_ns, self._complain)
        return None if self.kind is Kind.TICKS else as_given(self.kind is Kind.REALTIME)

    def _onto(self, name: str, other: str) -> Pieces:
        """From one clock of a host to another."""
        ours, theirs = self.recorded(name), self.recorded(other)
        assert ours and theirs
        return ours.realtime.onto(theirs.realtime)
