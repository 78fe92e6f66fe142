"""The listening socket, which is ours or systemd's, and is made again if it loses its name."""

import asyncio
import contextlib
import logging
import os
import socket
import stat
import sys
from collections.abc import Callable
from typing import Any

from phcsyncd import places
from phcsyncd.errors import Error
from phcsyncd.linux import files

_log = logging.getLogger(__name__)

_ACCEPTS_AT_ONCE = 32
# Python 3.13 would unlink the socket, which may be systemd's or another daemon's.
_KEEP_FILE: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}


class Listener:
    """Its caller holds the directory's lock, so any other socket there is a dead daemon's."""

    def __init__(
        self,
        runtime_dir: str,
        mode: int,
        passed: socket.socket | None,
        connect: Callable[[], asyncio.BaseProtocol],
    ) -> None:
        self._runtime_dir, self._mode, self._connect = runtime_dir, mode, connect
        self._path = os.path.join(runtime_dir, places.SOCKET_NAME)
        self._is_passed = passed is not None
        #: systemd may have been told to listen elsewhere, and that is not ours to keep.
        self._is_here = passed is None or _is_bound_to(passed, self._path)
        #: As it was last seen.
        self._file: os.stat_result | None = None
        self._server: asyncio.Server | None = None
        self._unserved = passed
        try:
            if passed is None:
                self._bind()
            elif self._is_here:
                self._adopt()
        except OSError as error:
            raise Error(f"can't make {self._path}: {error.strerror}; remove it") from None

    def mend(self) -> None:
        if self._is_here and not self._is_in_place():
            self._bind()
            _log.warning("%s was removed, and has been made again", self._path)

    async def serve(self) -> None:
        """Accept on the newest socket. Open connections carry on."""
        listener, self._unserved = self._unserved, None
        if listener:
            self._stop_accepting()
            self._server = await asyncio.get_running_loop().create_unix_server(
                self._connect, sock=listener, backlog=_ACCEPTS_AT_ONCE, **_KEEP_FILE
            )
            listener.listen(socket.SOMAXCONN)

    def set_mode(self, mode: int) -> None:
        self._mode = mode
        if not self._is_passed and self._is_in_place():
            with contextlib.suppress(OSError):
                os.chmod(self._path, mode)

    def close(self) -> None:
        # One that stands in for systemd's stays, to show the next daemon its mode and group.
        if not self._is_passed and self._is_in_place():
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._stop_accepting()

    def _stop_accepting(self) -> None:
        if self._server:
            self._server.close()

    def _is_in_place(self) -> bool:
        return self._file is not None and files.is_at(self._path, self._file)

    def _adopt(self) -> None:
        """systemd goes on passing a socket that has lost its name."""
        with contextlib.suppress(FileNotFoundError):
            self._file = os.lstat(self._path)
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            try:
                probe.connect(self._path)
            except (FileNotFoundError, ConnectionRefusedError):
                self._bind()
            except (PermissionError, BlockingIOError):
                pass  # closed to us, or busy

    def _bind(self) -> None:
        with contextlib.ExitStack() as unless_bound:
            listener = unless_bound.enter_context(socket.socket(socket.AF_UNIX))
            files.remove(self._path)
            with places.socket_address(self._runtime_dir) as address:
                listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            self._set_access()
            self._file, self._unserved = os.lstat(self._path), listener
            unless_bound.pop_all()

    def _set_access(self) -> None:
        """One that stands in for systemd's lets in nobody whom that kept out."""
        mode = self._mode
        if self._is_passed and self._file:
            mode = stat.S_IMODE(self._file.st_mode)
            try:
                os.chown(self._path, -1, self._file.st_gid)
            except PermissionError:
                mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        os.chmod(self._path, mode)


def _is_bound_to(listener: socket.socket, path: str) -> bool:
    name = listener.getsockname()
    return isinstance(name, str) and os.path.realpath(name) == os.path.realpath(path)
