"""systemd's side of things: notifications, the watchdog and socket activation."""

import contextlib
import os
import socket
import time

_FIRST_PASSED_FD = 3


class Systemd:
    """With no systemd, it does nothing. It takes its variables, so that samplers see none."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._has_watchdog = bool(os.environ.pop("WATCHDOG_USEC", "")) and is_ours
        self._status = ""

        is_ours = os.environ.pop("LISTEN_PID", "") == str(os.getpid())
        is_passed = os.environ.pop("LISTEN_FDS", "0") != "0" and is_ours
        os.environ.pop("LISTEN_FDNAMES", None)
        self.listener = socket.socket(fileno=_FIRST_PASSED_FD) if is_passed else None
        if self.listener:
            self.listener.set_inheritable(False)

    def ready(self) -> None:
        self._notify("READY=1")

    def reloading(self) -> None:
        self._notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._notify("STOPPING=1")

    def status(self, line: str) -> None:
        if line != self._status:
            self._status = line
            self._notify(f"STATUS={line[:1000]}")

    def feed_watchdog(self) -> None:
        if self._has_watchdog:
            self._notify("WATCHDOG=1")

    def _notify(self, message: str) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out,
            ):
                out.settimeout(1)
                out.sendto(message.encode(), self._address)
