"""Matches the names that users type against the clocks of many hosts.

A clock's full name is HOST/CLOCK, or just CLOCK where the host is not known. Users may shorten it
while it stays unambiguous. `ClockNames` is the one index for that, in histories and alignments
alike. It knows only names: `resolver.py` goes on from a name to a history's runs. This module
imports nothing else of the history, so that an alignment file opens quickly.
"""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Self

from phcsyncd.errors import NoSuchClock, Unavailable, format_names, printable
from phcsyncd.locations import REALTIME

#: HOST/realtime is the name of that host's CLOCK_REALTIME.
SYSTEM_CLOCK = REALTIME.name


def host_part(name: str) -> str:
    """Return the HOST of HOST/CLOCK, or "" for a bare name."""
    return name.rpartition("/")[0]


def is_system_clock(name: str) -> bool:
    return name.endswith(f"/{SYSTEM_CLOCK}")


def full_name(host: str, clock: str) -> str:
    """Return HOST/CLOCK, or the bare CLOCK if the host is not known."""
    return f"{host}/{clock}" if host else clock


def normalized(name: str) -> str:
    """Return a typed name in the Unicode form in which hosts' names are stored."""
    return unicodedata.normalize("NFC", name)


class ClockNames:
    """An index of the clocks in a history or an alignment, by every name that may mean them."""

    def __init__(
        self, clocks: Iterable[tuple[str, str]], aliases: Mapping[str, str] | None = None
    ) -> None:
        """`clocks` has each one's host, which may be "", and its name on that host.

        `aliases` maps other names to full names.
        """
        self._hosts_by_clock: dict[str, list[str]] = {}
        self._names_by_host: dict[str, list[str]] = {}
        self._host_by_name: dict[str, str] = {}
        for host, clock in clocks:
            name = full_name(host, clock)
            self._host_by_name[name] = host
            self._hosts_by_clock.setdefault(clock, []).append(host)
            if host:
                self._names_by_host.setdefault(host, []).append(name)
        self._aliases = aliases or {}
        #: The full names, in the order in which the clocks were given.
        self.names = tuple(self._host_by_name)

    @classmethod
    def from_full_names(cls, names: Iterable[str], aliases: Mapping[str, str]) -> Self:
        pairs = ((host_part(name), name) for name in names)
        return cls(((h, name[len(h) + 1 :] if h else name) for h, name in pairs), aliases)

    def hosts_with(self, clock: str) -> list[str]:
        """Return the hosts that have a clock with this bare name. "" is an unknown host."""
        return self._hosts_by_clock.get(clock, [])

    def on_host(self, host: str) -> list[str]:
        """Return the full names of a named host's clocks."""
        return self._names_by_host.get(host, [])

    def matches(self, name: str) -> list[str]:
        """Return the full names of the clocks that a name may mean.

        A full name means that clock alone, and otherwise so does an alias. Any other name is taken
        both as a bare CLOCK and as a HOST. A HOST means its system clock only if it has no other.
        """
        if name in self._host_by_name:
            return [name]
        if (aliased := self._aliases.get(name)) in self._host_by_name:
            return [aliased]
        on_host = self.on_host(name)
        counters = [each for each in on_host if not is_system_clock(each)]
        bare = [full_name(host, name) for host in self.hosts_with(name)]
        return list(dict.fromkeys(bare + (counters or on_host)))

    def resolve(self, name: str) -> str:
        """Return the full name of the one clock that a name means, or raise with the choices."""
        matches = self.matches(name) or self.matches(normalized(name))
        if not matches:
            raise NoSuchClock(name, self.names)
        if len(matches) > 1:
            choices = printable(format_names(sorted(matches)))
            raise Unavailable(f"several clocks fit {name!r}; say which: {choices}")
        return matches[0]
