"""A Unix datagram socket with a file of its own, to which a time daemon can send replies.

ptp4l and chronyd reply to the path that a request came from. So the client's socket needs a path,
which the time daemon must see too and be allowed to write to.
"""

import contextlib
import os
import socket

from phcsyncd.files import has_path, remove
from phcsyncd.locations import MAX_SOCKET_PATH_BYTES


class ReplySocket:
    """A socket that is bound at a path, and removes its file when it is closed."""

    def __init__(self, path: str) -> None:
        """Bind a socket at `path`, replacing any file there. Raises OSError."""
        self._path = os.path.abspath(path)
        with contextlib.ExitStack() as stack:
            self.socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            address = self._path
            if len(os.fsencode(address)) > MAX_SOCKET_PATH_BYTES:
                # The path is too long for a socket address, so reach it through a descriptor of its
                # folder. The peer resolves the name for each reply, so /proc/self would not work.
                folder = os.open(os.path.dirname(address), os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                address = f"/proc/{os.getpid()}/fd/{folder}/{os.path.basename(address)}"
            remove(self._path)
            self.socket.bind(address)
            self._file = os.stat(self._path)
            # The time daemon may run as any user. Once this socket is connected, the kernel lets no
            # other socket send to it.
            os.chmod(self._path, 0o666)
            self._resources = stack.pop_all()

    @property
    def is_lost(self) -> bool:
        """Whether the socket's file has been removed or replaced, so that replies cannot arrive."""
        return not has_path(self._path, self._file)

    def close(self) -> None:
        """Close the socket, and remove its file unless another socket has taken the path."""
        if not self.is_lost:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._resources.close()
