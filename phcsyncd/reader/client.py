"""The socket client that blocks."""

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
from phcsyncd.reader.protocol import DEFAULT_TIMEOUT_S, ClockFields, Now, UtcFields


def connect(
    *, runtime_dir: locations.StrPath | None = None, timeout: float | None = DEFAULT_TIMEOUT_S
) -> "Client":
    """Connect to the daemon. `timeout` is how many seconds it may stay silent in a call."""
    return Client(locations.runtime_dir(runtime_dir), timeout)


class _Connection:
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
        with contextlib.suppress(BrokenPipeError):  # a refusal may be waiting to be read
            self.socket.sendall(request, socket.MSG_NOSIGNAL)

    def receive(self) -> bytes:
        chunks = [self._unread]
        while b"\0" not in chunks[-1]:
            chunks.append(self.socket.recv(65536))
            if not chunks[-1]:
                raise ConnectionResetError
        message, _, self._unread = b"".join(chunks).partition(b"\0")
        return message


class Client:
    """It connects again if the daemon restarts, and is safe across threads and forks."""

    def __init__(self, runtime_dir: str, timeout_s: float | None) -> None:
        self._runtime_dir, self._timeout_s = runtime_dir, timeout_s
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._is_closed = False
        try:
            self._connection: _Connection | None = _Connection(runtime_dir, timeout_s)
        except OSError as error:
            raise protocol.unreachable(runtime_dir, error) from None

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
        """Convert any number of stamps.

        `settle` waits for a new burst, and then a few seconds for final answers. With no stamps
        it waits only for the burst.
        """
        times, requests = protocol.convert_requests(clock, stamps, near_ns, within_ns, to, settle)
        for start, request in requests:
            protocol.read_times(self._call(request), times, start)
        return times

    def to_stamp(self, clock: str, times_ns: Iterable[int]) -> list[Stamp]:
        """Return a Stamp for each of any number of times. One that gets none has the stamp 0."""
        requests = protocol.to_stamp_requests(clock, times_ns)
        return [
            found for request in requests for found in protocol.read_stamps(self._call(request))
        ]

    def now(self, clock: str, *, to: str = "realtime") -> Now:
        """Return the counter at the next burst, and its time."""
        return protocol.read_now(self._call(protocol.now_request(clock, to)))

    def watch(self) -> Iterator[list[ClockFields]]:
        """Yield the clocks now, and again at each change of state."""
        try:
            connection = _Connection(self._runtime_dir, None)
            with connection.socket:
                connection.send(protocol.request("Watch", more=True))
                while True:
                    yield protocol.read_clocks(connection.receive())
        except OSError as error:
            raise protocol.unreachable(self._runtime_dir, error) from None

    def list(self) -> list[ClockFields]:
        """Return each clock's fields, as the socket's Clock type has them."""
        return protocol.read_clocks(self._call(protocol.request("List")))

    def utc(self) -> UtcFields:
        """Return the host's bound to UTC, as the socket's Utc type has it."""
        return protocol.read_utc(self._call(protocol.request("List")))

    def close(self) -> None:
        self._is_closed = True
        self._hang_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _call(self, request: bytes) -> bytes:
        if self._is_closed:
            raise protocol.closed()
        if self._pid != os.getpid():
            self._lock, self._pid = threading.Lock(), os.getpid()
            self._hang_up()
        with self._lock:
            try:
                try:
                    return self._exchange(request)
                except ConnectionResetError:  # no call changes anything, so any may be repeated
                    return self._exchange(request)
            except OSError as error:
                raise protocol.unreachable(self._runtime_dir, error) from None

    def _exchange(self, request: bytes) -> bytes:
        try:
            connection = self._connection or _Connection(self._runtime_dir, self._timeout_s)
            self._connection = connection
            connection.send(request)
            return connection.receive()
        except BaseException:
            self._hang_up()  # or a late reply would be taken for the next call's
            raise

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.socket.close()
