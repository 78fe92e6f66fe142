"""The daemon's life: start, reload and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import shlex
import signal
import sys
from typing import NamedTuple

from phcsyncd import __version__, locations, system
from phcsyncd.daemon import metrics as exporter
from phcsyncd.daemon.clock_state import ClockState
from phcsyncd.daemon.config.load import load_config
from phcsyncd.daemon.config.schema import MAX_CLOCKS, Config
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.log import start_log
from phcsyncd.daemon.metrics import Metrics
from phcsyncd.daemon.runtime_dir import RuntimeDir
from phcsyncd.daemon.sampler_process import TICK_S
from phcsyncd.daemon.socket import server
from phcsyncd.daemon.socket.methods import Methods
from phcsyncd.daemon.socket.server import Listener
from phcsyncd.daemon.supervisor import Supervisor
from phcsyncd.daemon.systemd import Systemd
from phcsyncd.daemon.utc_thread import UtcThread
from phcsyncd.errors import Error
from phcsyncd.utc.reading import Standing

_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": None})

#: It is ready once no clock is starting, or after this long even so.
READY_S = 15
#: Descriptors kept back from the socket's clients, for metrics, samplers and files.
#: A clock has two pipes from its sampler, its timeline and a day file.
RESERVED_FDS = 256 + 4 * MAX_CLOCKS
_STOPS = {signal.SIGTERM, signal.SIGINT}


class Invocation(NamedTuple):
    """What `phcsyncd run` was given."""

    config_path: str | None
    runtime_dir: str
    state_dir: str
    #: Overrides the config's.
    metrics: str | None


def run(given: Invocation) -> None:
    """Call it with SIGHUP and SIGTERM blocked, so that one which comes early waits its turn."""
    start_log()
    config = load_config(given.config_path)
    if system.is_time_shifted():
        raise Error(
            "this time namespace shifts the monotonic clocks, which would make answers wrong; "
            "run the daemon in the host's time namespace"
        )
    os.umask(0o022)  # readers of any user must reach the timelines and the history
    asyncio.run(_Daemon(given, config).run())


class _Daemon:
    def __init__(self, given: Invocation, config: Config) -> None:
        self._given, self._config = given, config
        self._systemd = Systemd()
        self._directory = RuntimeDir(given.runtime_dir)
        self._history = HistoryThread(given.state_dir)
        self._supervisor = Supervisor(self._directory, self._history)
        self._utc = UtcThread(given.runtime_dir, config.utc, self._history.utc)
        self._utc_standing: Standing | None = None
        methods = Methods(self._supervisor, self._history, self._utc)
        self._connections = server.Pool(methods.answer, _room_for_connections())
        self._exporter = exporter.Exporter(
            Metrics(self._supervisor, self._history, self._utc, self._connections)
        )
        #: Those that wait for a sampler to end.
        self._unfinished_reloads = 0
        self._signals: set[int] = set()
        self._wake = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (*_STOPS, signal.SIGHUP):
            loop.add_signal_handler(number, self._on_signal, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [*_STOPS, signal.SIGHUP])
        async with contextlib.AsyncExitStack() as stack:
            # The handlers end with the loop, and a late signal must not spoil the exit status.
            stack.callback(signal.pthread_sigmask, signal.SIG_BLOCK, [*_STOPS, signal.SIGHUP])
            await self._exporter.listen(exporter.bind_metrics(self._metrics_address(self._config)))
            stack.callback(self._exporter.close)
            self._history.start(self._config)
            stack.callback(self._history.stop)
            stack.callback(self._utc.stop)
            stack.push_async_callback(self._supervisor.stop)
            stack.callback(self._connections.close)
            listener = Listener(
                self._given.runtime_dir,
                self._config.socket_mode,
                self._systemd.listener,
                lambda: server.Connection(self._connections),
            )
            stack.callback(listener.close)
            _log.info("phcsyncd %s, in %s", __version__, self._given.runtime_dir)
            self._utc.start()
            self._supervisor.configure(self._config)
            await listener.serve()
            gc.freeze()
            stack.callback(self._systemd.stopping)
            await self._supervise(listener)
        _log.info("stopped")

    async def _supervise(self, listener: Listener) -> None:
        loop, is_ready = asyncio.get_running_loop(), False
        ready_s, tick_s = loop.time() + READY_S, loop.time() + TICK_S
        self._supervisor.watchers.add(self._wake.set)
        self._supervisor.on_arranged = self._wake.set
        while not self._signals & _STOPS:
            timer = loop.call_at(tick_s, self._wake.set)
            await self._wake.wait()
            self._wake.clear()
            timer.cancel()
            if signal.SIGHUP in self._signals:
                self._signals.discard(signal.SIGHUP)
                await self._reload(listener, is_ready)
            if loop.time() >= tick_s:
                tick_s = loop.time() + TICK_S
                await self._tick(listener)
            while self._unfinished_reloads and self._supervisor.is_arranged:
                self._unfinished_reloads -= 1
                _log.info("reloaded")
                if is_ready:
                    self._systemd.ready()
            self._systemd.status(self._status_line())
            if not is_ready and (not self._supervisor.is_starting or loop.time() >= ready_s):
                is_ready = True
                self._greet()
                self._systemd.ready()

    async def _tick(self, listener: Listener) -> None:
        self._directory.check(listener.mend, self._utc.mend, self._supervisor.mend)
        await listener.serve()
        self._supervisor.tick()
        before, self._utc_standing = self._utc_standing, self._utc.present.standing
        if before and before != self._utc_standing:
            self._supervisor.tell_watchers()
        if self._supervisor.take_progress():
            self._systemd.feed_watchdog()

    def _on_signal(self, number: int) -> None:
        self._signals.add(number)
        self._wake.set()

    async def _reload(self, listener: Listener, is_ready: bool) -> None:
        self._systemd.reloading()
        try:
            config = load_config(self._given.config_path)
            if self._metrics_address(config) != self._metrics_address(self._config):
                await self._exporter.listen(exporter.bind_metrics(self._metrics_address(config)))
        except Error as error:
            _log.error("not reloaded, so the old config stays: %s", error)
            if is_ready:
                self._systemd.ready()
        else:
            self._config = config
            self._history.configure(config)
            self._utc.configure(config.utc)
            self._supervisor.configure(config)
            listener.set_mode(config.socket_mode)
            self._unfinished_reloads += 1

    def _metrics_address(self, config: Config) -> str:
        return self._given.metrics or config.metrics

    def _status_line(self) -> str:
        clocks = [clock for clock in self._supervisor.clocks.values() if clock.is_expected]
        others = [f"; {c.name} {c.state}" for c in clocks if c.state != ClockState.TRACKING]
        return f"Tracking {len(clocks) - len(others)} of {len(clocks)} clocks{''.join(others)}"

    def _greet(self) -> None:
        names = [c.name for c in self._supervisor.clocks.values() if c.state == ClockState.TRACKING]
        # Spell the command so that it works as typed, in another terminal.
        program = os.path.abspath(sys.argv[0])
        command = [sys.executable, "-m", "phcsyncd"] if program.endswith(".py") else [program]
        command += ["now", "--clock", names[0]] if names else ["doctor"]
        if self._given.runtime_dir != locations.DEFAULT_RUNTIME_DIR:
            command += ["--runtime-dir", self._given.runtime_dir]
        _log.info("ready, with %s; try: %s", ", ".join(names) or "no clock", shlex.join(command))


def _room_for_connections() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, server.MAX_CONNECTIONS + 4 * RESERVED_FDS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(server.MAX_CONNECTIONS, max(soft - RESERVED_FDS, soft // 4))
