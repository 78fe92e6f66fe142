"""The socket's connections, and the limits that keep any one user from wedging it.

A connection is read only while it has no whole request waiting, and answered only while its last
reply has been taken. Anything costly waits its user's turn, one request a turn.

The listening socket, which is ours or systemd's, and is made again if it loses its name.
"""

import asyncio
import contextlib
import logging
import os
import select
import socket
import stat
import struct
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

from phcsyncd import files, locations
from phcsyncd.daemon.socket.varlink import CLOCKS, Refusal, Replies, invalid_parameter
from phcsyncd.errors import Error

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
        self._path = os.path.join(runtime_dir, locations.SOCKET_NAME)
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
            with locations.socket_address(self._runtime_dir) as address:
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


MAX_REQUEST_BYTES = 1 << 20
MAX_CONNECTIONS, MAX_CONNECTIONS_PER_UID = 1024, 256
#: Unanswered requests and unread replies.
MAX_HELD_BYTES, MAX_HELD_BYTES_PER_UID = 32 << 20, 8 << 20
#: The longest that a request may take to arrive, or a reply to be read. Idling is free.
STALL_S = 10
#: A request this small costs less to answer than to queue.
SMALL_REQUEST_BYTES = 1024

_OVERLOADED = Refusal(f"{CLOCKS}.Overloaded").reply
_TOO_LONG = invalid_parameter("message").reply


class User:
    def __init__(self, uid: int) -> None:
        self.uid = uid
        #: Oldest first.
        self.connections: dict[Connection, None] = {}
        self.held_bytes = 0
        self._turns: deque[Connection] = deque()

    def queue(self, connection: "Connection") -> None:
        self._turns.append(connection)
        if len(self._turns) == 1:
            asyncio.get_running_loop().call_soon(self._take_turn)

    def _take_turn(self) -> None:
        try:
            self._turns[0].take_turn()
        finally:
            self._turns.popleft()
            if self._turns:
                asyncio.get_running_loop().call_soon(self._take_turn)


class Pool:
    """All open connections, and what they hold."""

    def __init__(self, answer: Callable[[bytes], Replies], max_connections: int) -> None:
        self.answer, self._max_connections = answer, max_connections
        self._users: dict[int, User] = {}
        #: Shared, since each read is taken out of it at once.
        self.read_buffer = memoryview(bytearray(65536))
        self.connection_count = self.held_bytes = self.requests = 0
        self.dropped = dict.fromkeys(("connections", "memory", "oversized", "stalled"), 0)

    def admit(self, connection: "Connection", uid: int) -> User:
        user = self._users.get(uid) or self._users.setdefault(uid, User(uid))
        user.connections[connection] = None
        self.connection_count += 1
        return user

    def release(self, connection: "Connection", user: User) -> None:
        del user.connections[connection]
        self.connection_count -= 1
        if not user.connections:
            del self._users[user.uid]

    def limit_connections(self, newest: "Connection", user: User) -> None:
        """When all places are taken, the user who has most gives one up."""
        if len(user.connections) > min(MAX_CONNECTIONS_PER_UID, self._max_connections // 2):
            newest.drop("connections", _OVERLOADED)
        elif self.connection_count > self._max_connections:
            greediest = max(self._users.values(), key=lambda user: len(user.connections))
            next(reversed(greediest.connections)).drop("connections", _OVERLOADED)

    def limit_memory(self, user: User) -> None:
        while user.held_bytes > MAX_HELD_BYTES_PER_UID or self.held_bytes > MAX_HELD_BYTES:
            greediest = max(self._users.values(), key=lambda user: user.held_bytes)
            max(greediest.connections, key=lambda c: c.held_bytes).drop("memory", _OVERLOADED)

    def close(self) -> None:
        for user in list(self._users.values()):
            for connection in list(user.connections):
                connection.close()


class Connection(asyncio.BufferedProtocol):
    _transport: asyncio.Transport
    _user: User

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._unread = bytearray()
        self._has_request = self._is_queued = self._is_unsent = self._is_ended = False
        self._is_closed = False
        self._task: asyncio.Task[None] | None = None
        self._sent = asyncio.Event()
        self._stall: asyncio.TimerHandle | None = None
        self.held_bytes = 0

    # What asyncio calls

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(0)
        peer = transport.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, 12
        )
        _pid, uid, _gid = struct.unpack("iII", peer)
        self._user = self._pool.admit(self, uid)
        self._pool.limit_connections(self, self._user)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._pool.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = self._pool.read_buffer[:nbytes].tobytes()
        end = data.find(0)
        is_one_small_request = end == nbytes - 1 and nbytes <= SMALL_REQUEST_BYTES
        if is_one_small_request and not (self._unread or self._task or self._is_unsent):
            self._answer(data[:end])
            if not self._is_unsent:
                return
        elif len(self._unread) + (nbytes if end < 0 else end) > MAX_REQUEST_BYTES:
            self.drop("oversized", _TOO_LONG)
        else:
            self._unread += data
            self._has_request |= end >= 0
        self._review()

    def eof_received(self) -> bool:
        self._is_ended = True
        self._review()
        return True

    def pause_writing(self) -> None:
        self._is_unsent = True

    def resume_writing(self) -> None:
        self._is_unsent = False
        self._sent.set()
        self._clear_stall()
        # Later, as the transport does not expect to be closed from here.
        asyncio.get_running_loop().call_soon(self._review)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    # What the pool calls

    def take_turn(self) -> None:
        self._is_queued = False
        if not self._is_closed:
            end = self._unread.index(0)
            message = bytes(self._unread[:end])
            del self._unread[: end + 1]
            self._has_request = 0 in self._unread
            self._clear_stall()
            self._answer(message)
            self._review()

    def drop(self, reason: str, reply: bytes = b"") -> None:
        self._pool.dropped[reason] += 1
        if not self._is_unsent:
            self._transport.write(reply)
        self.close()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._unread = bytearray()
        self._hold(0)
        self._clear_stall()
        if self._task:
            self._task.cancel()
        self._pool.release(self, self._user)
        self._transport.abort()

    # The rest

    def _answer(self, message: bytes) -> None:
        self._pool.requests += 1
        replies = self._pool.answer(message)
        if isinstance(replies, bytes):
            self._transport.write(replies)
        else:
            self._task = asyncio.create_task(self._send_each(replies))

    async def _send_each(self, replies: AsyncIterator[bytes]) -> None:
        try:
            async for reply in replies:
                self._transport.write(reply)
                self._review()
                while self._is_unsent:
                    self._sent.clear()
                    await self._sent.wait()
        except Refusal as refusal:
            self._transport.write(refusal.reply)
        self._task = None
        self._review()

    def _review(self) -> None:
        """Do whatever the connection's state now calls for."""
        if self._is_closed:
            return
        is_busy = self._task is not None or self._is_unsent
        if self._is_ended and (self._has_hung_up() if is_busy else not self._has_request):
            self.close()
            return
        if self._has_request and not is_busy and not self._is_queued:
            self._is_queued = True
            self._user.queue(self)
        if self._has_request or self._is_ended:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()
        self._time_stall()
        self._hold(len(self._unread) + self._transport.get_write_buffer_size())
        self._pool.limit_memory(self._user)

    def _time_stall(self) -> None:
        is_half_read = bool(self._unread) and not self._has_request
        # One that has stopped sending is timed too, as its later hanging up would go unseen.
        is_unwatched = self._task is not None and (self._is_ended or self._has_request)
        if not (self._is_unsent or is_half_read or is_unwatched):
            self._clear_stall()
        elif self._stall is None:
            self._stall = asyncio.get_running_loop().call_later(STALL_S, self.drop, "stalled")

    def _has_hung_up(self) -> bool:
        """A client that has only shut down its sending side still wants its replies."""
        poller = select.poll()
        poller.register(self._transport.get_extra_info("socket"), 0)
        return bool(poller.poll(0))

    def _hold(self, held_bytes: int) -> None:
        self._user.held_bytes += held_bytes - self.held_bytes
        self._pool.held_bytes += held_bytes - self.held_bytes
        self.held_bytes = held_bytes

    def _clear_stall(self) -> None:
        if self._stall:
            self._stall.cancel()
            self._stall = None
