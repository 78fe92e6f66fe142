"""The daemon's side of systemd's protocols: notifications, the watchdog and socket activation.

sd_notify(3) and sd_listen_fds(3) describe them. They need only environment variables and a datagram
socket, so libsystemd is not used.
"""

import contextlib
import os
import socket
import time

#: SD_LISTEN_FDS_START: the descriptor at which systemd passes the first socket.
_FIRST_PASSED_FD = 3


class Systemd:
    """Notifies systemd of the daemon's state. Outside systemd, its methods do nothing.

    It removes systemd's variables from the environment, so that samplers do not inherit them.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._has_watchdog = bool(os.environ.pop("WATCHDOG_USEC", "")) and is_ours
        self._status = ""

        is_ours = os.environ.pop("LISTEN_PID", "") == str(os.getpid())
        is_passed = os.environ.pop("LISTEN_FDS", "0") != "0" and is_ours
        os.environ.pop("LISTEN_FDNAMES", None)
        #: The listening socket that systemd passed, or None.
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
        """Set the line that `systemctl status` shows, if it has changed."""
        if line != self._status:
            self._status = line
            self._notify(f"STATUS={line[:1000]}")

    def ping_watchdog(self) -> None:
        """Reset the watchdog's timer, if the unit has a watchdog."""
        if self._has_watchdog:
            self._notify("WATCHDOG=1")

    def _notify(self, message: str) -> None:
        """Send a message to systemd. A failure is ignored, and blocks for a second at most."""
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out,
            ):
                out.settimeout(1)
                out.sendto(message.encode(), self._address)
