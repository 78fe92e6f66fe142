"""The blocking client of the daemon's socket.

A Client keeps one connection and makes one call at a time on it. No method of the socket changes
anything in the daemon, so a call whose connection is reset is safely repeated on a new one. That is
how a client survives a restart of the daemon. `protocol` encodes and decodes the messages.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

from phcsyncd import locations
from phcsyncd.answers import Times
from phcsyncd.reader import protocol
from phcsyncd.reader.lookup import Stamp
from phcsyncd.reader.protocol import DEFAULT_TIMEOUT_S, ClockFields, NowReply, UtcFields


def connect(
    *, runtime_dir: locations.StrPath | None = None, timeout: float | None = DEFAULT_TIMEOUT_S
) -> "Client":
    """Connect to the daemon's socket, and return a Client.

    Args:
        runtime_dir: The daemon's runtime directory. The default is $PHCSYNCD_RUNTIME_DIR, or else
            /run/phcsyncd.
        timeout: How many seconds a call waits for the daemon to send anything. None waits for ever.

    Raises:
        Unavailable: No daemon is listening, or this user may not use its socket.
    """
    return Client(locations.runtime_dir(runtime_dir), timeout)


class Client:
    """A blocking connection to the daemon. Get one from `connect`.

    A Client reconnects if the daemon restarts. It may be shared by threads and used after a fork.
    In a `with` statement, it is closed at the end of the block.

    Every call raises Unavailable if the daemon cannot be reached, does not answer in time or is
    overloaded, or if the client is closed. To convert many stamps one by one, use `open`, which
    reads shared memory and is much faster.
    """

    def __init__(self, runtime_dir: str, timeout_s: float | None) -> None:
        self._runtime_dir, self._timeout_s = runtime_dir, timeout_s
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._is_closed = False
        try:
            self._connection: _ClientConnection | None = _ClientConnection(runtime_dir, timeout_s)
        except OSError as error:
            raise protocol.unreachable_error(runtime_dir, error) from None

    def convert(
        self,
        clock: str,
        stamps: Any,
        *,
        near_ns: int | None = None,
        within_ns: int | None = None,
        to: str = "realtime",
        settle: bool = False,
    ) -> Times:
        """Convert any number of stamps to times.

        Args:
            clock: The clock's name.
            stamps: A buffer of uint64, a column of a data frame, or an iterable of integers.
            near_ns: The approximate CLOCK_REALTIME of the events, which selects among the wraps of
                the counter.
            within_ns: How far the events may be from `near_ns`.
            to: The timescale: "realtime", "tai", "phc" or "utc".
            settle: Whether to wait for the daemon's next burst of readings, and then up to a few
                seconds for final answers. With no stamps, the call waits only for the burst.

        Returns:
            Times, with an entry for each stamp. The entry of a stamp that gets no time has NO_TIME
                and a status that says why.

        Raises:
            NoSuchClock: The daemon serves no clock of that name.
            InvalidStamp: `stamps` holds something other than integers.
            TimescaleUnavailable: The clock cannot give times on the timescale `to`.
        """
        times, requests = protocol.convert_requests(clock, stamps, near_ns, within_ns, to, settle)
        for start, request in requests:
            protocol.read_times(self._call(request), times, start)
        return times

    def to_stamp(self, clock: str, times_ns: Iterable[int]) -> list[Stamp]:
        """Return the first counter value at or after each of any number of times.

        Args:
            clock: The clock's name.
            times_ns: CLOCK_REALTIME nanoseconds, which may be in the future by up to the daemon's
                holdover limit.

        Returns:
            A Stamp for each time. If a time has no answer, its Stamp has the value 0, NO_BOUND and
                a status that says why.

        Raises:
            NoSuchClock: The daemon serves no clock of that name.
            InvalidStamp: `times_ns` is not an iterable of 64-bit integers.
        """
        requests = protocol.to_stamp_requests(clock, times_ns)
        return [
            found for request in requests for found in protocol.read_stamps(self._call(request))
        ]

    def now(self, clock: str, *, to: str = "realtime") -> NowReply:
        """Wait for the daemon's next reading of a counter, and return it with its time.

        Args:
            clock: The clock's name.
            to: "realtime", or "utc" for a bound to UTC.

        Returns:
            A named tuple of `stamp` and `time`. If no reading comes within 2 s, the stamp is 0 and
                the Time's status says why.

        Raises:
            NoSuchClock: The daemon serves no clock of that name.
            TimescaleUnavailable: `to` is neither "realtime" nor "utc".
        """
        return protocol.read_now_reply(
            self._call(protocol.encode_request("Now", clock=clock, to=to))
        )

    def watch(self) -> Iterator[list[ClockFields]]:
        """Yield the result of `list` at once, and again whenever a clock changes state.

        The iterator has its own connection, with no timeout. It raises Unavailable when the daemon
        stops.
        """
        try:
            connection = _ClientConnection(self._runtime_dir, timeout_s=None)
            with connection.socket:
                connection.send(protocol.encode_request("Watch", more=True))
                while True:
                    yield protocol.read_clocks(connection.receive())
        except OSError as error:
            raise protocol.unreachable_error(self._runtime_dir, error) from None

    def list(self) -> list[ClockFields]:
        """Return a dictionary for each clock that the daemon serves.

        The keys are the fields of the socket's `Clock` type, such as "name", "state", "reason" and
        "bound_ns". They are what `phcsyncd status --json` shows.
        """
        return protocol.read_clocks(self._call(protocol.encode_request("List")))

    def utc(self) -> UtcFields:
        """Return how far the system clock may be from UTC, as a dictionary.

        The keys are the fields of the socket's `Utc` type, such as "source", "state" and
        "bound_ns". If there is no bound, "bound_ns" is None.
        """
        return protocol.read_utc(self._call(protocol.encode_request("List")))

    def close(self) -> None:
        """Close the connection. Later calls raise Unavailable."""
        self._is_closed = True
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _call(self, request: bytes) -> bytes:
        """Send a request and return its reply, reconnecting once if the connection was reset."""
        if self._is_closed:
            raise protocol.closed_error()
        # After a fork, the connection is the parent's, and the lock may have been copied held.
        if self._pid != os.getpid():
            self._lock, self._pid = threading.Lock(), os.getpid()
            self._disconnect()
        with self._lock:
            try:
                try:
                    return self._exchange(request)
                # No call changes anything in the daemon, so any call may be repeated.
                except ConnectionResetError:
                    return self._exchange(request)
            except OSError as error:
                raise protocol.unreachable_error(self._runtime_dir, error) from None

    def _exchange(self, request: bytes) -> bytes:
        """Send a request and return its reply, connecting first if necessary."""
        try:
            connection = self._connection or _ClientConnection(self._runtime_dir, self._timeout_s)
            self._connection = connection
            connection.send(request)
            return connection.receive()
        except BaseException:
            # If the connection stayed open, a late reply would be taken for the next call's.
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.socket.close()


class _ClientConnection:
    """A connected socket that carries NUL-terminated messages."""

    def __init__(self, runtime_dir: str, timeout_s: float | None) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self._unread = b""
        try:
            self.socket.settimeout(timeout_s)
            with locations.socket_address(runtime_dir) as address:
                self.socket.connect(address)
        except OSError:
            self.socket.close()
            raise

    def send(self, request: bytes) -> None:
        # The daemon may have sent an error and closed the connection. `receive` reads that error.
        with contextlib.suppress(BrokenPipeError):
            self.socket.sendall(request, socket.MSG_NOSIGNAL)

    def receive(self) -> bytes:
        """Return the next message. Raises ConnectionResetError if the daemon has disconnected."""
        chunks = [self._unread]
        while b"\0" not in chunks[-1]:
            chunks.append(self.socket.recv(65536))
            if not chunks[-1]:
                raise ConnectionResetError
        message, _, self._unread = b"".join(chunks).partition(b"\0")
        return message
