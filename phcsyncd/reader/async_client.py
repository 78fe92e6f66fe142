"""The asyncio client of the daemon's socket.

It mirrors the blocking client in client.py, and shares `protocol` with it. Calls take turns on one
connection. A call that fails or is cancelled drops the connection, and the next call opens a new
one.
"""

import asyncio
from collections.abc import AsyncIterator, Generator, Iterable
from typing import Any, Self

from phcsyncd import locations
from phcsyncd.answers import Times
from phcsyncd.reader import protocol
from phcsyncd.reader.lookup import Stamp
from phcsyncd.reader.protocol import DEFAULT_TIMEOUT_S, ClockFields, NowReply, UtcFields

#: The stream's limit on one message. asyncio's default of 64 KiB is too small for a full batch.
_MAX_REPLY_BYTES = 1 << 24

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def connect_async(
    *, runtime_dir: locations.StrPath | None = None, timeout: float | None = DEFAULT_TIMEOUT_S
) -> "AsyncClient":
    """Return an AsyncClient of the daemon's socket. Await it, or use it in `async with`.

    Args:
        runtime_dir: The daemon's runtime directory. The default is $PHCSYNCD_RUNTIME_DIR, or else
            /run/phcsyncd.
        timeout: How many seconds a request may wait for its reply. None waits for ever.

    Raises:
        Unavailable: When the client is awaited or entered, if no daemon is listening or this user
            may not use its socket.
    """
    return AsyncClient(locations.runtime_dir(runtime_dir), timeout)


class AsyncClient:
    """An asyncio connection to the daemon. Get one from `connect_async`.

    It has the methods of Client, as coroutines. Tasks may share a client, and may cancel their
    calls. It reconnects if the daemon restarts.

    Every call raises Unavailable if the daemon cannot be reached, does not answer in time or is
    overloaded, or if the client is closed.
    """

    def __init__(self, runtime_dir: str, timeout_s: float | None) -> None:
        self._runtime_dir, self._timeout_s = runtime_dir, timeout_s
        self._lock = asyncio.Lock()
        self._streams: _Streams | None = None
        self._is_closed = False

    async def convert(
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
            protocol.read_times(await self._call(request), times, start)
        return times

    async def to_stamp(self, clock: str, times_ns: Iterable[int]) -> list[Stamp]:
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
        stamps = []
        for request in protocol.to_stamp_requests(clock, times_ns):
            stamps += protocol.read_stamps(await self._call(request))
        return stamps

    async def now(self, clock: str, *, to: str = "realtime") -> NowReply:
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
            await self._call(protocol.encode_request("Now", clock=clock, to=to))
        )

    async def watch(self) -> AsyncIterator[list[ClockFields]]:
        """Yield the result of `list` at once, and again whenever a clock changes state.

        The iterator has its own connection, with no timeout. It raises Unavailable when the daemon
        stops.
        """
        try:
            reader, writer = await self._open()
            try:
                writer.write(protocol.encode_request("Watch", more=True))
                while True:
                    yield protocol.read_clocks(await _receive(reader))
            finally:
                writer.close()
        except OSError as error:
            raise protocol.unreachable_error(self._runtime_dir, error) from None

    async def list(self) -> list[ClockFields]:
        """Return a dictionary for each clock that the daemon serves.

        The keys are the fields of the socket's `Clock` type, such as "name", "state", "reason" and
        "bound_ns". They are what `phcsyncd status --json` shows.
        """
        return protocol.read_clocks(await self._call(protocol.encode_request("List")))

    async def utc(self) -> UtcFields:
        """Return how far the system clock may be from UTC, as a dictionary.

        The keys are the fields of the socket's `Utc` type, such as "source", "state" and
        "bound_ns". If there is no bound, "bound_ns" is None.
        """
        return protocol.read_utc(await self._call(protocol.encode_request("List")))

    async def close(self) -> None:
        """Close the connection. Later calls raise Unavailable."""
        self._is_closed = True
        self._disconnect()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            self._streams = self._streams or await self._open()
        except OSError as error:
            raise protocol.unreachable_error(self._runtime_dir, error) from None
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _open(self) -> _Streams:
        with locations.socket_address(self._runtime_dir) as address:
            return await asyncio.open_unix_connection(address, limit=_MAX_REPLY_BYTES)

    async def _call(self, request: bytes) -> bytes:
        """Send a request and return its reply, reconnecting once if the connection was reset."""
        if self._is_closed:
            raise protocol.closed_error()
        try:
            async with self._lock, asyncio.timeout(self._timeout_s):
                try:
                    return await self._exchange(request)
                except (ConnectionResetError, BrokenPipeError):
                    return await self._exchange(request)
        except OSError as error:
            raise protocol.unreachable_error(self._runtime_dir, error) from None

    async def _exchange(self, request: bytes) -> bytes:
        """Send a request and return its reply, connecting first if necessary."""
        try:
            self._streams = reader, writer = self._streams or await self._open()
            writer.write(request)
            return await _receive(reader)
        except BaseException:
            # If the connection stayed open, a late reply would be taken for the next call's.
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        streams, self._streams = self._streams, None
        if streams:
            _, writer = streams
            writer.close()


async def _receive(reader: asyncio.StreamReader) -> bytes:
    """Return the next message. Raises ConnectionResetError if the daemon has disconnected."""
    try:
        return (await reader.readuntil(b"\0"))[:-1]
    except asyncio.IncompleteReadError:
        raise ConnectionResetError from None
