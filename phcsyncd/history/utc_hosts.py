"""Sorts a UTC history's parts by host. A boot does not tell, as several daemons may share one."""

import collections
import functools
import os
from collections.abc import Iterable, Mapping, Sequence

from phcsyncd.history.fleet import Host
from phcsyncd.history.paths import Source, history_dir, utc_dir
from phcsyncd.history.stored_run import Complain
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_parts import Part, find_parts


class UtcByHost:
    """A part goes with the runs that it lies beside, and if there are none, by its labels."""

    def __init__(
        self, sources: Sequence[Source], hosts: Mapping[str, Host], complain: Complain
    ) -> None:
        self._complain = functools.cache(complain)
        self._real = functools.cache(os.path.realpath)
        #: By the path of runs' origin, and then the name that they go by there.
        self._owners: dict[str, dict[str, set[str]]] = collections.defaultdict(dict)
        for host in hosts.values():
            for path, name in host.known_as:
                self._owners[self._real(path)].setdefault(name, set()).add(host.name)
        self._parts: dict[str, list[Part]] = {}
        parts = find_parts(sources, self._complain)
        groups = collections.defaultdict(list)
        for part in parts:
            if not part.is_asked:
                groups[part.host, part.group].append(part)
        for (given, _), group in groups.items():
            name = given or self._host_of(group)
            self._parts.setdefault(name, []).extend(group)
            self._owners[self._real(group[0].path)].setdefault(name, {name})
        for part in parts:
            for name in self._all_in(part.path) if part.is_asked else ():
                self._parts.setdefault(name, []).append(part)

    @property
    def names(self) -> Iterable[str]:
        return self._parts.keys()

    def of(self, names: Iterable[str]) -> UtcHistory:
        return UtcHistory([p for name in names for p in self._parts.get(name, ())], self._complain)

    def _host_of(self, group: Sequence[Part]) -> str:
        path = self._real(group[0].path)
        state_dir = os.path.dirname(folder := os.path.dirname(group[0].path))
        if folder == utc_dir(state_dir) and len(found := self._all_in(history_dir(state_dir))) == 1:
            return found.pop()
        name = _newest_name(group)
        if name is None:  # nothing is left of it, so it is no sign of another host
            return min(self._all_in(path), default="")
        owner, *others = self._owners[path].get(name, [name])
        return name if others else owner

    def _all_in(self, path: str) -> set[str]:
        return set().union(*self._owners[self._real(path)].values())


def _newest_name(group: Iterable[Part]) -> str | None:
    for part in sorted(group, key=lambda part: part.until_ns, reverse=True):
        if found := part.found():
            block = max(found, key=lambda each: each.until_ns).block
            return block.labels[block.label_keys()[-1]].host
    return None
