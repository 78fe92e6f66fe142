"""The socket's listener and connections, and the limits that protect the daemon from clients.

`Listener` owns the listening socket, which the daemon creates or systemd passes in.
`ServerConnection` turns one client's bytes into requests and writes the replies. `ConnectionPool`
counts connections and buffered bytes, in total and for each `PeerUser`.

Any local user may connect, so no client may exhaust the daemon or starve the others:

- A connection is read only while it has no complete request waiting, and is answered only once the
  client has taken the previous reply. That bounds what one connection can buffer.
- Large or pipelined requests wait in a queue for each user. Each iteration of the event loop
  answers one request from each user's queue.
- When a limit on connections or memory is reached, the user who has the most loses a connection.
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
from phcsyncd.daemon.socket.varlink import CLOCKS, Replies, VarlinkError, invalid_parameter
from phcsyncd.errors import Error

_log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 1 << 20
MAX_CONNECTIONS, MAX_CONNECTIONS_PER_UID = 1024, 256
#: Limits on the bytes buffered in unanswered requests and unread replies.
MAX_HELD_BYTES, MAX_HELD_BYTES_PER_UID = 32 << 20, 8 << 20
#: How long a client may take to finish sending a request, or to read a reply. An idle connection
#: has no time limit.
STALL_TIMEOUT_S = 10
#: A request up to this size is answered at once, which costs less than queueing it.
SMALL_REQUEST_BYTES = 1024
_OVERLOADED = VarlinkError(f"{CLOCKS}.Overloaded").reply
_TOO_LONG = invalid_parameter("message").reply
#: asyncio's `backlog`, which is also how many connections it accepts in one iteration.
_ACCEPTS_AT_ONCE = 32
# From Python 3.13, closing a server unlinks its socket file. That must not happen, because the file
# may be systemd's or another daemon's.
_KEEP_FILE: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}


class Listener:
    """The listening socket, which is bound again if its file is removed.

    The caller must hold the runtime directory's lock, so any other socket file there was left by a
    daemon that has died, and may be replaced. `connect` makes the protocol object for each new
    connection. The constructor raises Error if the socket cannot be created.
    """

    def __init__(
        self,
        runtime_dir: str,
        mode: int,
        systemd_socket: socket.socket | None,
        connect: Callable[[], asyncio.BaseProtocol],
    ) -> None:
        """`connect` makes the `ServerConnection` for each client that is accepted."""
        self._runtime_dir, self._mode, self._connect = runtime_dir, mode, connect
        self._path = os.path.join(runtime_dir, locations.SOCKET_NAME)
        self._is_from_systemd = systemd_socket is not None
        #: False if systemd listens at some other path, which the daemon then does not maintain.
        self._is_at_our_path = systemd_socket is None or _is_bound_to(systemd_socket, self._path)
        #: The socket file's status when it was bound or adopted, to detect its replacement.
        self._file: os.stat_result | None = None
        self._server: asyncio.Server | None = None
        #: A socket that is listening, but that `serve` has not yet given to asyncio.
        self._pending = systemd_socket
        try:
            if systemd_socket is None:
                self._bind()
            elif self._is_at_our_path:
                self._adopt()
        except OSError as error:
            raise Error(f"can't make {self._path}: {error.strerror}; remove it") from None

    def repair(self) -> None:
        """Bind a new socket if the file has been removed or replaced. Call `serve` afterwards."""
        if self._is_at_our_path and not self._is_in_place():
            self._bind()
            _log.warning("%s was removed, and has been made again", self._path)

    async def serve(self) -> None:
        """Start accepting on the newest socket, if there is a new one. Connections stay open."""
        listener, self._pending = self._pending, None
        if listener:
            self._stop_accepting()
            self._server = await asyncio.get_running_loop().create_unix_server(
                self._connect, sock=listener, backlog=_ACCEPTS_AT_ONCE, **_KEEP_FILE
            )
            # asyncio has shortened the kernel's queue to its `backlog`, so lengthen it again.
            listener.listen(socket.SOMAXCONN)

    def set_mode(self, mode: int) -> None:
        """Change the socket file's permissions, unless the socket is systemd's."""
        self._mode = mode
        if not self._is_from_systemd and self._is_in_place():
            with contextlib.suppress(OSError):
                os.chmod(self._path, mode)

    def close(self) -> None:
        """Stop accepting connections, and remove the socket file unless systemd passed a socket."""
        # A file that replaced systemd's is left, so that the next daemon can copy its mode and
        # group.
        if not self._is_from_systemd and self._is_in_place():
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._stop_accepting()

    def _stop_accepting(self) -> None:
        if self._server:
            self._server.close()

    def _is_in_place(self) -> bool:
        return self._file is not None and files.has_path(self._path, self._file)

    def _adopt(self) -> None:
        """Use systemd's socket if clients can still reach it, and otherwise bind a replacement.

        systemd keeps passing its socket even after the file has been removed.
        """
        with contextlib.suppress(FileNotFoundError):
            self._file = os.lstat(self._path)
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            try:
                probe.connect(self._path)
            except (FileNotFoundError, ConnectionRefusedError):
                self._bind()
            except (PermissionError, BlockingIOError):
                # Something is listening, but this user may not connect or its queue is full.
                pass

    def _bind(self) -> None:
        """Replace whatever is at the socket's path with a new listening socket."""
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            files.remove(self._path)
            with locations.socket_address(self._runtime_dir) as address:
                listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            self._set_access()
            self._file, self._pending = os.lstat(self._path), listener
            on_failure.pop_all()

    def _set_access(self) -> None:
        """Set the permissions of a newly bound socket file.

        A replacement for systemd's socket copies the old file's mode and group, so that it admits
        nobody new. If the group cannot be set, the file's group gets only the access that others
        have.
        """
        mode = self._mode
        if self._is_from_systemd and self._file:
            mode = stat.S_IMODE(self._file.st_mode)
            try:
                os.chown(self._path, -1, self._file.st_gid)
            except PermissionError:
                mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        os.chmod(self._path, mode)


def _is_bound_to(listener: socket.socket, path: str) -> bool:
    """Return whether a socket was bound to `path`, after following links."""
    name = listener.getsockname()
    return isinstance(name, str) and os.path.realpath(name) == os.path.realpath(path)


class PeerUser:
    """The connections of one uid, and their queue of requests."""

    def __init__(self, uid: int) -> None:
        self.uid = uid
        #: The user's connections, oldest first.
        self.connections: dict[ServerConnection, None] = {}
        self.held_bytes = 0
        self._queue: deque[ServerConnection] = deque()

    def enqueue(self, connection: "ServerConnection") -> None:
        """Queue a connection that has a complete request."""
        self._queue.append(connection)
        if len(self._queue) == 1:
            asyncio.get_running_loop().call_soon(self._serve_next)

    def _serve_next(self) -> None:
        """Answer one queued request, and leave the next for the loop's next iteration."""
        try:
            self._queue[0].answer_next_request()
        finally:
            self._queue.popleft()
            if self._queue:
                asyncio.get_running_loop().call_soon(self._serve_next)


class ConnectionPool:
    """All the open connections, with the limits on their number and their memory.

    `answer` turns a request into its replies. It is the method of that name in `methods.py`.
    """

    def __init__(self, answer: Callable[[bytes], Replies], max_connections: int) -> None:
        self.answer, self._max_connections = answer, max_connections
        self._users: dict[int, PeerUser] = {}
        #: All connections read into this one buffer, since each copies its data out at once.
        self.read_buffer = memoryview(bytearray(65536))
        self.connection_count = self.held_bytes = self.requests = 0
        #: How many connections have been closed for exceeding each limit.
        self.dropped = dict.fromkeys(("connections", "memory", "oversized", "stalled"), 0)

    def admit(self, connection: "ServerConnection", uid: int) -> PeerUser:
        """Count a new connection, and return its user."""
        user = self._users.get(uid) or self._users.setdefault(uid, PeerUser(uid))
        user.connections[connection] = None
        self.connection_count += 1
        return user

    def release(self, connection: "ServerConnection", user: PeerUser) -> None:
        """Forget a closed connection, and its user if that has no other."""
        del user.connections[connection]
        self.connection_count -= 1
        if not user.connections:
            del self._users[user.uid]

    def limit_connections(self, newest: "ServerConnection", user: PeerUser) -> None:
        """Drop a connection if the newest one has exceeded a limit.

        A user over the limit for one uid loses the new connection. If the pool is full, the user
        who has the most connections loses the newest of them.
        """
        if len(user.connections) > min(MAX_CONNECTIONS_PER_UID, self._max_connections // 2):
            newest.drop("connections", _OVERLOADED)
        elif self.connection_count > self._max_connections:
            heaviest = max(self._users.values(), key=lambda user: len(user.connections))
            next(reversed(heaviest.connections)).drop("connections", _OVERLOADED)

    def limit_memory(self, user: PeerUser) -> None:
        """Drop the heaviest user's largest connection until the memory limits are met."""
        while user.held_bytes > MAX_HELD_BYTES_PER_UID or self.held_bytes > MAX_HELD_BYTES:
            heaviest = max(self._users.values(), key=lambda user: user.held_bytes)
            max(heaviest.connections, key=lambda c: c.held_bytes).drop("memory", _OVERLOADED)

    def close(self) -> None:
        """Close every connection."""
        for user in list(self._users.values()):
            for connection in list(user.connections):
                connection.close()


class ServerConnection(asyncio.BufferedProtocol):
    """One client's connection. Its requests are answered in order, one at a time.

    The callbacks record what has happened in flags, and `_update` then decides whether to read,
    queue a request, start the stall timer or close.
    """

    _transport: asyncio.Transport
    _user: PeerUser

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        #: Bytes that have been received and not yet answered.
        self._unread = bytearray()
        self._has_request = self._is_queued = self._has_unsent_reply = self._has_eof = False
        self._is_closed = False
        #: The task of a method that has to wait, while it runs.
        self._task: asyncio.Task[None] | None = None
        self._sent = asyncio.Event()
        self._stall_timer: asyncio.TimerHandle | None = None
        self.held_bytes = 0

    # Callbacks of asyncio's protocol

    def connection_made(self, transport: Any) -> None:
        """Identify the client's uid, and admit the connection if the limits allow."""
        self._transport = transport
        # With a limit of 0, `pause_writing` is called whenever any part of a reply is unsent.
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
        """Handle received bytes: answer a lone small request at once, and buffer anything else."""
        data = self._pool.read_buffer[:nbytes].tobytes()
        end = data.find(0)
        is_one_small_request = end == nbytes - 1 and nbytes <= SMALL_REQUEST_BYTES
        if is_one_small_request and not (self._unread or self._task or self._has_unsent_reply):
            self._answer(data[:end])
            if not self._has_unsent_reply:
                return
        elif len(self._unread) + (nbytes if end < 0 else end) > MAX_REQUEST_BYTES:
            self.drop("oversized", _TOO_LONG)
        else:
            self._unread += data
            self._has_request |= end >= 0
        self._update()

    def eof_received(self) -> bool:
        """Note that the client has finished sending, and stay open for the replies."""
        self._has_eof = True
        self._update()
        return True

    def pause_writing(self) -> None:
        self._has_unsent_reply = True

    def resume_writing(self) -> None:
        """Note that the whole reply has been sent, so that the next request can be answered."""
        self._has_unsent_reply = False
        self._sent.set()
        self._cancel_stall_timer()
        # Defer the update, because the transport does not expect to be closed from this callback.
        asyncio.get_running_loop().call_soon(self._update)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    # Methods for the pool and the user's queue

    def answer_next_request(self) -> None:
        """Answer the oldest buffered request. The user's queue calls this."""
        self._is_queued = False
        if not self._is_closed:
            end = self._unread.index(0)
            message = bytes(self._unread[:end])
            del self._unread[: end + 1]
            self._has_request = 0 in self._unread
            self._cancel_stall_timer()
            self._answer(message)
            self._update()

    def drop(self, reason: str, reply: bytes = b"") -> None:
        """Close the connection for exceeding a limit, and count it under `reason`.

        `reply` is sent first, unless an earlier reply is only partly sent.
        """
        self._pool.dropped[reason] += 1
        if not self._has_unsent_reply:
            self._transport.write(reply)
        self.close()

    def close(self) -> None:
        """Abort the connection, cancel its task and release its memory, the first time only."""
        if self._is_closed:
            return
        self._is_closed = True
        self._unread = bytearray()
        self._set_held_bytes(0)
        self._cancel_stall_timer()
        if self._task:
            self._task.cancel()
        self._pool.release(self, self._user)
        self._transport.abort()

    # Internals

    def _answer(self, message: bytes) -> None:
        """Send a request's reply, or start a task if the replies need a wait."""
        self._pool.requests += 1
        replies = self._pool.answer(message)
        if isinstance(replies, bytes):
            self._transport.write(replies)
        else:
            self._task = asyncio.create_task(self._send_each(replies))

    async def _send_each(self, replies: AsyncIterator[bytes]) -> None:
        """Send each reply as it is produced, waiting for the client to take the one before."""
        try:
            async for reply in replies:
                self._transport.write(reply)
                self._update()
                while self._has_unsent_reply:
                    self._sent.clear()
                    await self._sent.wait()
        except VarlinkError as error:
            self._transport.write(error.reply)
        self._task = None
        self._update()

    def _update(self) -> None:
        """Act on the connection's state: close it, queue its request, or pause or resume reading.

        This also updates the stall timer and the count of buffered bytes.
        """
        if self._is_closed:
            return
        is_busy = self._task is not None or self._has_unsent_reply
        if self._has_eof and (self._has_hung_up() if is_busy else not self._has_request):
            self.close()
            return
        if self._has_request and not is_busy and not self._is_queued:
            self._is_queued = True
            self._user.enqueue(self)
        if self._has_request or self._has_eof:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()
        self._update_stall_timer()
        self._set_held_bytes(len(self._unread) + self._transport.get_write_buffer_size())
        self._pool.limit_memory(self._user)

    def _update_stall_timer(self) -> None:
        """Run the stall timer only while the connection is waiting on the client."""
        has_partial_request = bool(self._unread) and not self._has_request
        # While a task runs and reading is paused, a client that disconnects would not be noticed,
        # so that state is timed too.
        is_unmonitored = self._task is not None and (self._has_eof or self._has_request)
        if not (self._has_unsent_reply or has_partial_request or is_unmonitored):
            self._cancel_stall_timer()
        elif self._stall_timer is None:
            self._stall_timer = asyncio.get_running_loop().call_later(
                STALL_TIMEOUT_S, self.drop, "stalled"
            )

    def _has_hung_up(self) -> bool:
        """Return whether the client has closed the connection completely.

        A client that has only shut down its sending side still wants its replies.
        """
        poller = select.poll()
        poller.register(self._transport.get_extra_info("socket"), 0)
        return bool(poller.poll(0))

    def _set_held_bytes(self, held_bytes: int) -> None:
        """Record how many bytes the connection buffers, in its user's and the pool's totals too."""
        self._user.held_bytes += held_bytes - self.held_bytes
        self._pool.held_bytes += held_bytes - self.held_bytes
        self.held_bytes = held_bytes

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
