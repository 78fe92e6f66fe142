"""Which of an alignment's clocks a name means."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping

from phcsyncd.errors import NoSuchClock, Unavailable, listed, printable

#: HOST/realtime takes that host's CLOCK_REALTIME.
SYSTEM_CLOCK = "realtime"


def host_of(name: str) -> str:
    """Empty if the name is not HOST/CLOCK."""
    return name.rpartition("/")[0]


def is_system_clock(name: str) -> bool:
    return name.endswith(f"/{SYSTEM_CLOCK}")


class Names:
    """A name in full comes first, then an alias, and then a bare CLOCK or HOST that fits one."""

    def __init__(self, names: Iterable[str], aliases: Mapping[str, str]) -> None:
        self.names = tuple(names)
        in_full = {name: [name] for name in self.names}
        known = {alias: [name] for alias, name in aliases.items() if name in in_full}
        clocks, hosts = defaultdict(list), defaultdict(list)
        for name in filter(host_of, self.names):
            clocks[name.rpartition("/")[2]].append(name)
            hosts[host_of(name)].append(name)
        for host, its in hosts.items():
            clocks[host] += [name for name in its if not is_system_clock(name)] or its
        self._fits = {**clocks, **known, **in_full}

    def resolve(self, name: str) -> str:
        fits = self._fits.get(name) or self._fits.get(unicodedata.normalize("NFC", name))
        if not fits:
            raise NoSuchClock(name, self.names)
        if len(set(fits)) > 1:
            choices = printable(listed(sorted(set(fits))))
            raise Unavailable(f"several clocks fit {name!r}; say which: {choices}")
        return fits[0]
