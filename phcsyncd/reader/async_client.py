"""The socket client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Generator, Iterable
from typing import Any, Self

from phcsyncd import locations
from phcsyncd.answers import Times
from phcsyncd.reader import protocol
from phcsyncd.reader.lookup import Stamp
from phcsyncd.reader.protocol import DEFAULT_TIMEOUT_S, ClockFields, Now, UtcFields

_MAX_REPLY_BYTES = 1 << 24

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def connect_async(
    *, runtime_dir: locations.StrPath | None = None, timeout: float | None = DEFAULT_TIMEOUT_S
) -> "AsyncClient":
    """As `connect`. Await the result, or use it in `async with`."""
    return AsyncClient(locations.runtime_dir(runtime_dir), timeout)


class AsyncClient:
    """Client's methods, as coroutines. Tasks may share one, and cancel their calls."""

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
        times, requests = protocol.convert_requests(clock, stamps, near_ns, within_ns, to, settle)
        for start, request in requests:
            protocol.read_times(await self._call(request), times, start)
        return times

    async def to_stamp(self, clock: str, times_ns: Iterable[int]) -> list[Stamp]:
        stamps = []
        for request in protocol.to_stamp_requests(clock, times_ns):
            stamps += protocol.read_stamps(await self._call(request))
        return stamps

    async def now(self, clock: str, *, to: str = "realtime") -> Now:
        return protocol.read_now(await self._call(protocol.now_request(clock, to)))

    async def watch(self) -> AsyncIterator[list[ClockFields]]:
        try:
            reader, writer = await self._open()
            try:
                writer.write(protocol.request("Watch", more=True))
                while True:
                    yield protocol.read_clocks(await _receive(reader))
            finally:
                writer.close()
        except OSError as error:
            raise protocol.unreachable(self._runtime_dir, error) from None

    async def list(self) -> list[ClockFields]:
        return protocol.read_clocks(await self._call(protocol.request("List")))

    async def utc(self) -> UtcFields:
        return protocol.read_utc(await self._call(protocol.request("List")))

    async def close(self) -> None:
        self._is_closed = True
        self._hang_up()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            self._streams = self._streams or await self._open()
        except OSError as error:
            raise protocol.unreachable(self._runtime_dir, error) from None
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _open(self) -> _Streams:
        with locations.socket_address(self._runtime_dir) as address:
            return await asyncio.open_unix_connection(address, limit=_MAX_REPLY_BYTES)

    async def _call(self, request: bytes) -> bytes:
        if self._is_closed:
            raise protocol.closed()
        try:
            async with self._lock, asyncio.timeout(self._timeout_s):
                try:
                    return await self._exchange(request)
                except (ConnectionResetError, BrokenPipeError):
                    return await self._exchange(request)
        except OSError as error:
            raise protocol.unreachable(self._runtime_dir, error) from None

    async def _exchange(self, request: bytes) -> bytes:
        try:
            self._streams = reader, writer = self._streams or await self._open()
            writer.write(request)
            return await _receive(reader)
        except BaseException:
            self._hang_up()  # or a late reply would be taken for the next call's
            raise

    def _hang_up(self) -> None:
        streams, self._streams = self._streams, None
        if streams:
            _, writer = streams
            writer.close()


async def _receive(reader: asyncio.StreamReader) -> bytes:
    try:
        return (await reader.readuntil(b"\0"))[:-1]
    except asyncio.IncompleteReadError:
        raise ConnectionResetError from None
