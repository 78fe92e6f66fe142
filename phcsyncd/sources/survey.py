"""Keeps discovery up to date from a thread, as ethtool may keep its caller waiting."""

import signal
import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from phcsyncd.linux import sysfs
from phcsyncd.sources.device import Device
from phcsyncd.sources.discovery import Scope, discover

ETHTOOL_WAIT = "waiting for ethtool; another process may hold the kernel's RTNL lock"
#: Discovery is repeated soon after a change, as a device's entries do not all appear at once. It
#: is repeated anyway, as a bond's failover or `ethtool --set-hwtimestamp-cfg` leaves no trace.
SOON_S, ANYWAY_S = 0.5, 4.5


class _Result(NamedTuple):
    fingerprint: Hashable = None
    devices: list[Device] | None = None
    next_due_s: float = 0


class Survey:
    def __init__(self, scope: Scope, on_result: Callable[[], object] = lambda: None) -> None:
        """`on_result` is called in the thread."""
        self.scope, self._on_result = scope, on_result
        self._result = _Result()
        self._thread: threading.Thread | None = None

    @property
    def latest(self) -> list[Device] | None:
        return self._result.devices

    def current(self, wait_s: float = 0) -> list[Device] | None:
        """Look again if that is due. Return None while sysfs has changed since the latest."""
        fingerprint = sysfs.fingerprint(self.scope.named)
        is_stale = fingerprint != self._result.fingerprint
        is_due = is_stale or time.monotonic() >= self._result.next_due_s
        if is_due and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._look, args=(fingerprint,), daemon=True)
            self._thread.start()
        if is_stale and self._thread:
            self._thread.join(wait_s)
        result = self._result
        return result.devices if result.fingerprint == fingerprint else None

    def _look(self, fingerprint: Hashable) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        devices = discover(self.scope)
        after_s = ANYWAY_S if fingerprint == self._result.fingerprint else SOON_S
        self._result = _Result(fingerprint, devices, time.monotonic() + after_s)
        self._on_result()
