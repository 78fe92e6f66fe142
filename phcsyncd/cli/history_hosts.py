"""Parts a history into the hosts that a command of `history` is about."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from phcsyncd.cli import show
from phcsyncd.errors import printable
from phcsyncd.history.fleet import Host
from phcsyncd.history.identity import hosts_for, no_such_clock
from phcsyncd.history.runs import History
from phcsyncd.history.stored_run import Complain, Run
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_hosts import UtcByHost


class Chosen(NamedTuple):
    """One host, and what --clock asked of it."""

    #: As in a Device.
    hosts: Sequence[Host]
    #: None at all is for every clock.
    names: Sequence[str]
    utc: UtcHistory
    #: The state directories and other files that it lies in.
    paths: Sequence[str]

    @property
    def name(self) -> str:
        return self.hosts[-1].name

    @property
    def title(self) -> str:
        former = sorted(self.hosts[-1].former_names)
        once = f" (once {', '.join(former):.200})" * bool(former)
        return printable(f"Host {self.name}{once}") if self.name else "No host named"

    @property
    def runs(self) -> list[Run]:
        return [run for host in self.hosts for run in host.runs]

    def recorded_as(self, name: str) -> list[Run]:
        return [run for host in self.hosts for run in host.clocks.get(name.rpartition("/")[2], ())]

    def say_title(self, among: Sequence["Chosen"]) -> None:
        if len(among) > 1:
            show.say("\n" * (self is not among[0]) + f"{self.title}:")


def choose(
    history: History, utc: UtcByHost, names: Sequence[str], complain: Complain
) -> list[Chosen]:
    """Every host, or those of the names. HOST/ is all of a host's clocks."""
    every = {name: Host(name) for name in utc.names} | history.hosts

    def chosen(hosts: Sequence[Host], its_names: Sequence[str]) -> Chosen:
        its_utc = utc.of(host.name for host in hosts)
        files = {run.path for host in hosts for run in host.runs} | its_utc.files
        return Chosen(hosts, its_names, its_utc, sorted(set(map(history.home_of, files))))

    if not names:
        return [chosen([every[name]], ()) for name in sorted(every)]
    asked: dict[str, dict[str, list[Host]]] = {}
    for name in names:
        host_name, _, clock = name.rpartition("/")
        hosts = hosts_for(history, name, complain)
        if not (hosts or clock) and host_name in every:
            hosts = [every[host_name]]  # it has only a UTC history
        if not (any(clock in host.clocks for host in hosts) if clock else hosts and host_name):
            raise no_such_clock(history, name, hosts)
        asked.setdefault(hosts[-1].name, {})[name] = hosts
    return [chosen(max(own.values(), key=len), _unless_all(own)) for own in asked.values()]


def _unless_all(names: Iterable[str]) -> list[str]:
    return [] if any(name.endswith("/") for name in names) else list(names)
