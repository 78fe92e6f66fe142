"""Our end of ptp4l's management socket.

ptp4l blocks if its replies pile up unread. So there is never more than one question in its queue.
"""

import contextlib
import fcntl
import os
import socket
import termios
import time
from collections.abc import Iterator

from phcsyncd.linux.files import is_at, remove
from phcsyncd.places import MAX_SOCKET_PATH_BYTES
from phcsyncd.utc import ptp_wire
from phcsyncd.utc.datagrams import replies
from phcsyncd.utc.ptp_wire import DataSet

_NOTHING_QUEUED = bytes(4)


class PtpLink:
    """Raises OSError if it can't be made."""

    def __init__(self, reply_path: str, domain: int) -> None:
        self._path, self._domain = os.path.abspath(reply_path), domain
        self._sequence = int.from_bytes(os.urandom(2))
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            address = self._path
            if len(os.fsencode(address)) > MAX_SOCKET_PATH_BYTES:
                # ptp4l looks the name up for each reply, so /proc/self would not do.
                folder = os.open(os.path.dirname(address), os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                address = f"/proc/{os.getpid()}/fd/{folder}/{os.path.basename(address)}"
            remove(self._path)
            self._socket.bind(address)
            self._file = os.stat(self._path)
            # ptp4l may be any user. Once we are connected, the kernel lets no other socket send.
            os.chmod(self._path, 0o666)
            self._held = stack.pop_all()

    @property
    def is_lost(self) -> bool:
        """Whether the path has ceased to name our socket."""
        return not is_at(self._path, self._file)

    def connect(self, path: str) -> None:
        """Turn to whichever ptp4l has that path now."""
        self._socket.connect(path)

    def ask(self, kind: type[DataSet], deadline_s: float) -> Iterator[DataSet]:
        """Yield the answers, of which each port may give one. Raise TimeoutError after them."""
        self._wait_until_heard(deadline_s)
        self._sequence = (self._sequence + 1) % 2**16
        self._socket.setblocking(False)
        self._socket.send(ptp_wire.request(kind, self._domain, self._sequence))
        for reply in replies(self._socket, deadline_s):
            if answer := ptp_wire.parse(reply, kind, self._domain, self._sequence):
                yield answer
        raise TimeoutError

    def close(self) -> None:
        if not self.is_lost:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._held.close()

    def _wait_until_heard(self, deadline_s: float) -> None:
        while fcntl.ioctl(self._socket, termios.TIOCOUTQ, _NOTHING_QUEUED) != _NOTHING_QUEUED:
            if time.monotonic() >= deadline_s:
                raise TimeoutError
            next(replies(self._socket, deadline_s), None)
