"""Serves the metrics over HTTP. prometheus-client's own server has no limits or time-outs."""

import asyncio
import contextlib
import errno
import logging
import socket

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.registry import Collector

from phcsyncd.config.schema import parse_address
from phcsyncd.errors import Error

_log = logging.getLogger(__name__)

#: One more than this cuts the oldest, so idle connections can't keep a scraper out.
MAX_CONNECTIONS = 128
MAX_REQUEST_BYTES = 16384
EXCHANGE_S = 5


def bind_metrics(text: str) -> socket.socket | None:
    address = parse_address(text)
    if address is None:
        return None
    try:
        return socket.create_server(
            address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise Error(
            f"can't serve metrics on {text}: {cause}; choose another address with "
            "--metrics HOST:PORT or the config's `metrics`, or turn them off with --metrics off"
        ) from None


class Exporter:
    def __init__(self, collector: Collector) -> None:
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(collector)
        self._server: asyncio.Server | None = None
        self._writers: dict[asyncio.StreamWriter, None] = {}
        #: One page a turn of the loop, however many ask at once.
        self._turn = asyncio.Lock()

    async def listen(self, listener: socket.socket | None) -> None:
        self.close()
        if listener:
            self._server = await asyncio.start_server(
                self._serve, sock=listener, limit=MAX_REQUEST_BYTES, backlog=MAX_CONNECTIONS // 4
            )
            host, port, *_ = listener.getsockname()
            _log.info("metrics are on %s, port %d", host, port)
            listener.listen(1024)  # asyncio also takes its backlog as how many to accept at once

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers[writer] = None
        if len(self._writers) > MAX_CONNECTIONS:
            oldest = next(iter(self._writers))
            del self._writers[oldest]
            oldest.transport.abort()
        gone = OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError
        with contextlib.suppress(*gone):
            async with asyncio.timeout(EXCHANGE_S):
                request = await reader.readuntil(b"\r\n\r\n")
                async with self._turn:
                    await asyncio.sleep(0)
                    if not writer.is_closing():
                        writer.write(self._respond(request))
                writer.close()
                await writer.wait_closed()
        self._writers.pop(writer, None)
        writer.transport.abort()

    def _respond(self, request: bytes) -> bytes:
        method, target, *_ = [*request.split(b" ", 2), b""]
        path, _, _query = target.partition(b"?")
        if method not in (b"GET", b"HEAD"):
            status, body = "405 Method Not Allowed", b"Use GET.\n"
        elif path not in (b"/", b"/metrics"):
            status, body = "404 Not Found", b"The metrics are at /metrics.\n"
        else:
            status, body = "200 OK", generate_latest(self._registry)
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)
