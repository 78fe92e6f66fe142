"""The daemon's Prometheus metrics, and the HTTP server for them.

`MetricsCollector` reads every value from the daemon's parts at each scrape, so nothing is kept up
to date between scrapes. docs/metrics.md lists the metrics.

`MetricsServer` is a minimal HTTP server on the daemon's event loop. The server in prometheus-client
is not used, because it has no limits or timeouts.
"""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from phcsyncd import __version__, system
from phcsyncd.daemon.clock_state import ClockState, SupervisedClock
from phcsyncd.daemon.config.schema import parse_address
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.socket.server import ConnectionPool
from phcsyncd.daemon.supervisor import Supervisor
from phcsyncd.daemon.utc_thread import UtcThread
from phcsyncd.errors import Error
from phcsyncd.locations import PHC_SUFFIX
from phcsyncd.model.events import Event
from phcsyncd.reader.protocol import UtcFields
from phcsyncd.utc.breaches import BreachCounts
from phcsyncd.utc.reading import NO_SOURCE, SyncState

_log = logging.getLogger(__name__)
#: A connection beyond this number closes the oldest, so that idle connections cannot keep a scraper
#: out.
MAX_CONNECTIONS = 128
MAX_REQUEST_BYTES = 16384
#: How long a connection has to send its request and read the response.
REQUEST_TIMEOUT_S = 5
#: A function that gives a metric's value for a clock, or None to leave the clock out.
_ClockValue = Callable[[SupervisedClock], float | None]


class MetricsCollector(Collector):
    """Produces the daemon's metrics for prometheus-client."""

    def __init__(
        self,
        host: str,
        supervisor: Supervisor,
        history: HistoryThread,
        utc: UtcThread,
        connections: ConnectionPool,
    ) -> None:
        self._supervisor, self._history, self._connections = supervisor, history, connections
        self._utc = utc
        #: The host's name in its history. A reload may change it.
        self.host = host

    def collect(self) -> Iterator[Metric]:
        """Yield every metric. Clocks that their devices turned out not to have are left out."""
        self._supervisor.refresh()
        clocks = [clock for clock in self._supervisor.clocks.values() if not clock.is_absent]
        yield InfoMetricFamily("phcsyncd_build", "The daemon's version.", {"version": __version__})
        yield InfoMetricFamily("phcsyncd_host", "The host's name.", {"host": self.host})
        yield from _state_metrics(clocks)
        yield from self._timing_metrics(clocks)
        yield from self._history_metrics(clocks)
        utc = self._utc.describe()
        yield from _utc_metrics(utc, is_recorded=self._history.utc.is_on)
        yield from _limit_metrics(utc, self._utc.breach_counts())
        yield from _kernel_metrics()
        yield from self._socket_metrics()

    def _timing_metrics(self, clocks: list[SupervisedClock]) -> Iterator[Metric]:
        """Yield each clock's rates, bound and ages, scaled from ppb or ns to ratios or seconds."""
        gauges: list[tuple[str, str, _ClockValue]] = [
            (
                "drift_ratio",
                "The counter's rate over nominal, less one.",
                _model_value("drift_ppb"),
            ),
            (
                "system_rate_ratio",
                "The system clock's rate over CLOCK_MONOTONIC_RAW's, less one.",
                _model_value("system_rate_ppb"),
            ),
            ("error_bound_seconds", "The bound of a stamp taken now.", SupervisedClock.bound_ns),
            (
                "residual_seconds",
                "The newest burst less its prediction.",
                _model_value("residual_ns"),
            ),
            (
                "bracket_seconds",
                "The width of the newest burst's interval.",
                _model_value("bracket_ns"),
            ),
            (
                "sample_age_seconds",
                "The age of the newest accepted burst.",
                SupervisedClock.sample_age_ns,
            ),
            ("phc_offset_seconds", "PHC time less CLOCK_REALTIME.", self._phc_offset_ns),
        ]
        for name, text, value in gauges:
            yield _gauge(name, text, clocks, value, 1e9)

    def _phc_offset_ns(self, clock: SupervisedClock) -> int | None:
        """Return the offset of the clock's PHC, which is NAME.phc or else the clock itself."""
        return self._supervisor.clocks.get(clock.name + PHC_SUFFIX, clock).phc_offset_ns()

    def _history_metrics(self, clocks: list[SupervisedClock]) -> Iterator[Metric]:
        """Yield the metrics of each clock's history. They have no samples if it is turned off."""
        history, faults = self._history, self._history.faults
        clocks = clocks if history.days else []
        text = "Whether the history is being written and thinned without errors."
        yield _gauge("history_healthy", text, clocks, lambda c: not faults.get(c.name))
        text = "Segments written to the history."
        yield _counter("history_segments", text, clocks, lambda c: history.segments.get(c.name, 0))
        text = "Failed writes of the history."
        yield _counter("history_errors", text, clocks, lambda c: history.errors.get(c.name, 0))

    def _socket_metrics(self) -> Iterator[Metric]:
        """Yield the metrics of the Varlink socket."""
        pool, prefix = self._connections, "phcsyncd_socket"
        yield GaugeMetricFamily(f"{prefix}_connections", "Open connections.", pool.connection_count)
        yield GaugeMetricFamily(f"{prefix}_held_bytes", "Buffered for clients.", pool.held_bytes)
        yield CounterMetricFamily(f"{prefix}_requests", "Requests answered.", pool.requests)
        dropped = CounterMetricFamily(
            f"{prefix}_dropped", "Connections closed for exceeding a limit.", labels=["reason"]
        )
        for reason, count in pool.dropped.items():
            dropped.add_metric([reason], count)
        yield dropped


def _model_value(name: str) -> _ClockValue:
    """Return a function that reads a named value of a clock's model, unless the clock is lost."""

    def value(clock: SupervisedClock) -> float | None:
        figures = clock.report.figures
        return getattr(figures, name) if figures and clock.state != ClockState.LOST else None

    return value


def _by_clock(
    kind: type[GaugeMetricFamily] | type[CounterMetricFamily],
    name: str,
    text: str,
    clocks: list[SupervisedClock],
    value: _ClockValue,
    per_unit: float = 1,
) -> Metric:
    """Build a metric family with a sample for each clock: its `value`, divided by `per_unit`."""
    family = kind(f"phcsyncd_{name}", text, labels=["clock"])
    for clock in clocks:
        if (number := value(clock)) is not None:
            family.add_metric([clock.name], number / per_unit)
    return family


_gauge, _counter = partial(_by_clock, GaugeMetricFamily), partial(_by_clock, CounterMetricFamily)


def _state_metrics(clocks: list[SupervisedClock]) -> Iterator[Metric]:
    """Yield each clock's state, and its counts of events and failures."""
    text = "1 for the state that the clock is in."
    states = GaugeMetricFamily("phcsyncd_clock_state", text, labels=["clock", "state"])
    text = "Discontinuities, such as clock steps and counter resets."
    events = CounterMetricFamily("phcsyncd_discontinuities", text, labels=["clock", "kind"])
    for clock in clocks:
        for state in ClockState:
            states.add_metric([clock.name, state], clock.state == state)
        counts = clock.events
        for kind in Event:
            events.add_metric([clock.name, kind], counts[kind])
    text = "The counter that the clock's name means at present."
    identities = InfoMetricFamily("phcsyncd_clock", text, labels=["clock"])
    for clock in clocks:
        if clock.planned.sampler:
            identities.add_metric([clock.name], {"identity": clock.planned.identity})
    yield from (states, events, identities)
    text = "0 for a clock that was discovered but has never worked."
    yield _gauge("clock_expected", text, clocks, lambda c: c.is_expected)
    text = "Readings that were rejected."
    yield _counter("rejected_samples", text, clocks, lambda c: c.rejected_readings)
    text = "Samplers that died or hung."
    yield _counter("sampler_restarts", text, clocks, lambda c: c.sampler_restarts)


def _utc_metrics(utc: UtcFields, is_recorded: bool) -> Iterator[Metric]:
    """Yield the host's synchronisation status and, if it has one, its bound to UTC."""
    prefix, text = "phcsyncd_utc", "1 for the state that the source of UTC is in."
    states = GaugeMetricFamily(f"{prefix}_state", text, labels=["source", "state"])
    for word in (state.name.lower() for state in SyncState):
        states.add_metric([utc["source"], word], utc["state"] == word)
    yield states
    reference = {"reference": utc["reference"] or "", "stratum": str(utc["stratum"] or "")}
    yield InfoMetricFamily(
        f"{prefix}_reference", "The reference that the source follows.", reference
    )
    if utc["bound_ns"] is not None and utc["terms"]:
        text = "How far the system clock may be from UTC."
        yield GaugeMetricFamily(f"{prefix}_bound_seconds", text, utc["bound_ns"] / 1e9)
        terms = GaugeMetricFamily(
            f"{prefix}_term_seconds", "The terms of the bound to UTC.", labels=["term"]
        )
        for name, term_ns in utc["terms"].items():
            terms.add_metric([name.removesuffix("_ns")], term_ns / 1e9)
        yield terms
    if is_recorded:
        text = "Whether the last write of the UTC history worked."
        yield GaugeMetricFamily(f"{prefix}_history_healthy", text, not utc["history_fault"])


def _limit_metrics(utc: UtcFields, counts: BreachCounts) -> Iterator[Metric]:
    """Yield the limit, and what an audit would find: in total, and in the last five minutes."""
    prefix, limit_ns, has_source = "phcsyncd_utc", utc["limit_ns"], utc["source"] != NO_SOURCE
    for name, kind, total_ns, recent_ns in (
        ("breach", "over the limit or with no bound", counts.breach_ns, counts.recent_breach_ns),
        ("unwatched", "with no poll of a source", counts.unwatched_ns, counts.recent_unwatched_ns),
    ):
        yield CounterMetricFamily(f"{prefix}_{name}_seconds", f"Time {kind}.", total_ns / 1e9)
        text = f"Time {kind}, in the last 5 minutes."
        yield GaugeMetricFamily(f"{prefix}_recent_{name}_seconds", text, recent_ns / 1e9)
    # The present bound has grown since the last period's end.
    if bounds_ns := [ns for ns in (counts.worst_bound_ns, utc["bound_ns"]) if ns is not None]:
        text = "The widest bound to UTC in the last 5 minutes."
        yield GaugeMetricFamily(f"{prefix}_worst_bound_seconds", text, max(bounds_ns) / 1e9)
    if limit_ns is not None:
        text = "The widest bound to UTC that the config allows."
        yield GaugeMetricFamily(f"{prefix}_limit_seconds", text, limit_ns / 1e9)
    is_watched = has_source and not counts.is_overdue
    yield GaugeMetricFamily(f"{prefix}_watched", "Whether a source is being polled.", is_watched)
    text = "1 if the host has a limit, or has had a source of UTC."
    yield GaugeMetricFamily(f"{prefix}_expected", text, limit_ns is not None or has_source)


def _kernel_metrics() -> Iterator[Metric]:
    """Yield the kernel's view of the system clock, unless a sandbox forbids reading it."""
    timex, prefix = system.read_timex(), "phcsyncd_kernel"
    if timex:
        text = "Whether the kernel calls the system clock synchronised."
        yield GaugeMetricFamily(f"{prefix}_synchronised", text, timex.synchronised)
        text = "The kernel's maximum error for the system clock."
        yield GaugeMetricFamily(f"{prefix}_max_error_seconds", text, timex.max_error_us / 1e6)
        text = "The kernel's TAI offset; 0 is unset."
        yield GaugeMetricFamily(f"{prefix}_tai_offset_seconds", text, timex.tai_offset_s)


def bind_metrics(text: str) -> socket.socket | None:
    """Return a socket that listens on HOST:PORT, or None for "off". Raises Error on failure.

    Binding is separate from serving, so that a reload with a bad address keeps the old server.
    """
    address = parse_address(text)
    if address is None:
        return None
    try:
        # An empty host, like [::], means every address of every family that the kernel has.
        is_dual = address.host in ("", "::") and socket.has_dualstack_ipv6()
        host = "::" if is_dual else address.host or "0.0.0.0"
        found = socket.getaddrinfo(host.encode(), address.port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(place, family=family, backlog=1024, dualstack_ipv6=is_dual)
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise Error(
            f"can't serve metrics on {text}: {cause}; choose another address with "
            "--metrics HOST:PORT or the config's `metrics`, or turn them off with --metrics off"
        ) from None


class MetricsServer:
    """Serves the metrics over HTTP, with one request for each connection."""

    def __init__(self, collector: Collector) -> None:
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(collector)
        self._server: asyncio.Server | None = None
        #: The open connections, oldest first.
        self._writers: dict[asyncio.StreamWriter, None] = {}
        #: Allows one page to be rendered in each iteration of the event loop, so that a flood of
        #: scrapes cannot starve the daemon's other work.
        self._render_lock = asyncio.Lock()

    async def listen(self, listener: socket.socket | None) -> None:
        """Stop serving on the previous socket, and serve on `listener` unless it is None."""
        self.close()
        if listener:
            self._server = await asyncio.start_server(
                self._serve, sock=listener, limit=MAX_REQUEST_BYTES, backlog=MAX_CONNECTIONS // 4
            )
            host, port, *_ = listener.getsockname()
            _log.info("metrics are on %s, port %d", host, port)
            # asyncio uses its `backlog` also as the number of connections to accept at once, so it
            # was given a small one. Lengthen the kernel's queue again.
            listener.listen(1024)

    def close(self) -> None:
        """Stop listening, and abort the open connections."""
        if self._server:
            self._server.close()
        self._server = None
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one connection's request within the time limit, and close the connection."""
        self._writers[writer] = None
        if len(self._writers) > MAX_CONNECTIONS:
            oldest = next(iter(self._writers))
            del self._writers[oldest]
            oldest.transport.abort()
        disconnected = OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError
        with contextlib.suppress(*disconnected):
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                request = await reader.readuntil(b"\r\n\r\n")
                async with self._render_lock:
                    await asyncio.sleep(0)
                    if not writer.is_closing():
                        writer.write(self._respond(request))
                writer.close()
                await writer.wait_closed()
        self._writers.pop(writer, None)
        writer.transport.abort()

    def _respond(self, request: bytes) -> bytes:
        """Return the complete HTTP response to a request's header."""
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
