"""Decides whether the daemon's clocks are ready for use, and waits until they are.

This is the logic of `phcsyncd wait`, which scripts and service units run before they start a
program that converts stamps. A clock is ready when its state is `tracking`. If the caller names no
clocks, the host's NIC clocks are required. The daemon marks every clock as `expected`, except one
that was discovered but has never worked, such as Soft-RoCE's. Such a clock is also `absent` if its
device turned out to have no clock of that kind.
"""

import time
from collections.abc import Sequence

from phcsyncd import locations
from phcsyncd.errors import Error, NoSuchClock, Unavailable
from phcsyncd.reader.client import connect
from phcsyncd.reader.protocol import ClockFields
from phcsyncd.status import STATUS_WORDS

_POLL_INTERVAL_S = 0.05
#: The limits on each poll's socket timeout. The lower one lets a wait of 0 s get one answer.
_MIN_SOCKET_TIMEOUT_S, _MAX_SOCKET_TIMEOUT_S = 1, 10


def wait_until_ready(
    runtime_dir: str, names: Sequence[str], timeout_s: float, *, any_clock: bool, allow_no_nic: bool
) -> None:
    """Poll the daemon until the required clocks are tracking, or raise Error after `timeout_s`.

    With `any_clock`, one tracking clock of any kind is enough. With `allow_no_nic`, a host that has
    no NIC clock counts as ready. Every failure is retried, even an unknown name, because the daemon
    may not have started or found its devices yet. The error reports the last failure.
    """
    deadline_s = time.monotonic() + timeout_s
    while True:
        left_s = deadline_s - time.monotonic()
        socket_timeout_s = min(max(left_s, _MIN_SOCKET_TIMEOUT_S), _MAX_SOCKET_TIMEOUT_S)
        try:
            with connect(runtime_dir=runtime_dir, timeout=socket_timeout_s) as client:
                clocks = client.list()
                own = {clock["name"] for clock in clocks}
                of_system = [n for n in names if n not in own and locations.system_clock_named(n)]
                for name in of_system:
                    if not (status := client.now(name).time.status).has_time:
                        raise Unavailable(f"{name} is {STATUS_WORDS[status]}")
            if any_clock and any(clock["state"] == "tracking" for clock in clocks):
                return
            required = _named_clocks([n for n in names if n not in of_system], clocks, runtime_dir)
            for clock in required if names else _default_clocks(clocks, allow_no_nic):
                if clock["state"] != "tracking":
                    raise Unavailable(state_and_reason(clock))
        except Error as error:
            if left_s <= 0:
                raise Error(f"gave up after {timeout_s:g} s: {error}") from None
            time.sleep(_POLL_INTERVAL_S)
        else:
            return


def state_and_reason(clock: ClockFields) -> str:
    """Return a phrase such as "nic is lost: no device is called mlx5_0"."""
    reason = f": {clock['reason']}" if clock["reason"] else ""
    return f"{clock['name']} is {clock['state']}{reason}"


def _named_clocks(
    names: Sequence[str], clocks: list[ClockFields], runtime_dir: str
) -> list[ClockFields]:
    """Return the clocks with these names, or raise NoSuchClock.

    A name may be an alias, which is a symbolic link in the runtime directory.
    """
    from phcsyncd.sources.sysfs import link_name

    folder = locations.clocks_dir(runtime_dir)
    targets = [link_name(f"{folder}/{name}") or name for name in names]
    by_name = {clock["name"]: clock for clock in clocks}
    for name in targets:
        if name not in by_name:
            raise NoSuchClock(name, by_name)
    return [by_name[name] for name in targets]


def _default_clocks(clocks: list[ClockFields], allow_no_nic: bool) -> list[ClockFields]:
    """Return the clocks that must be tracking when the caller names none.

    These are the NIC clocks that are expected to work. If none is expected, the other NIC clocks
    are returned, so that the wait fails with a real clock's reason. On a host with no NIC clock,
    `allow_no_nic` requires only the expected clocks of other kinds, such as `cpu`.
    """
    # The hardware modules are slow to load, and users of `state_and_reason` do not need them.
    from phcsyncd.sources.kind import SourceKind
    from phcsyncd.sources.registry import KINDS

    # A clock whose device could not be opened may have the source "none". It counts as a NIC's.
    nics = [clock for clock in clocks if KINDS.get(clock["source"], SourceKind).is_nic]
    if allow_no_nic and all(clock["absent"] for clock in nics):
        return [clock for clock in clocks if clock["expected"]]
    if not nics:
        raise Unavailable(
            "no NIC clock was found; see `phcsyncd doctor`, or give --clock cpu or --allow-no-nic"
        )
    present = [clock for clock in nics if not clock["absent"]]
    return [clock for clock in present if clock["expected"]] or present or nics
