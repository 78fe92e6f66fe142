"""The daemon's main process: start-up, reload and shutdown.

`run` builds the daemon's parts and runs them on one asyncio event loop. The main task sleeps until
a signal arrives, a clock changes state or the one-second tick is due. The tick restores files that
were removed from the runtime directory, checks on the samplers, and pings systemd's watchdog.

SIGHUP reloads the config. SIGTERM and SIGINT stop the parts in an order that lets each sampler take
a final burst, and lets the history record it.
"""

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
from phcsyncd.daemon.clock_state import ClockState
from phcsyncd.daemon.config.load import load_config
from phcsyncd.daemon.config.schema import MAX_CLOCKS, Config
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.log import start_log
from phcsyncd.daemon.metrics import MetricsCollector, MetricsServer, bind_metrics
from phcsyncd.daemon.runtime_dir import RuntimeDir
from phcsyncd.daemon.sampler_process import TICK_S
from phcsyncd.daemon.socket import server
from phcsyncd.daemon.socket.methods import SocketMethods
from phcsyncd.daemon.socket.server import Listener
from phcsyncd.daemon.supervisor import Supervisor
from phcsyncd.daemon.system_clocks import SystemClockServer
from phcsyncd.daemon.systemd import Systemd
from phcsyncd.daemon.utc_thread import UtcThread
from phcsyncd.errors import Error
from phcsyncd.utc.reading import SyncStatus

# Messages from this module are rare and important, so they have no topic and no rate limit.
_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": None})

#: The daemon tells systemd that it is ready once no clock is `starting`, or after this long.
READY_TIMEOUT_S = 15
#: File descriptors that the socket's clients may not use up, because metrics, samplers and files
#: need them. Each clock may need four: its sampler's two pipes, its timeline and a day file.
RESERVED_FDS = 256 + 4 * MAX_CLOCKS
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
#: A tick may come this much early, with a sampler's report, which saves a wake-up.
_EARLY_TICK_S = 0.8 * TICK_S


class RunOptions(NamedTuple):
    """The options of `phcsyncd run`."""

    config_path: str | None
    runtime_dir: str
    state_dir: str
    #: The address for metrics. If given, it overrides the config's.
    metrics: str | None


def run(options: RunOptions) -> None:
    """Run the daemon until it is told to stop. Raises Error if it cannot start or continue.

    Call this with SIGHUP and SIGTERM blocked, so that a signal that arrives during start-up stays
    pending until its handler is installed.
    """
    start_log()
    config = load_config(options.config_path)
    if system.is_time_shifted():
        raise Error(
            "this time namespace shifts the monotonic clocks, which would make answers wrong; "
            "run the daemon in the host's time namespace"
        )
    # Readers that run as any user must be able to open the timelines and the history.
    os.umask(0o022)
    asyncio.run(_Daemon(options, config).run())


class _Daemon:
    """Owns the parts of the main process, and runs its main loop."""

    def __init__(self, options: RunOptions, config: Config) -> None:
        self._options, self._config = options, config
        self._systemd = Systemd()
        self._directory = RuntimeDir(options.runtime_dir)
        self._history = HistoryThread(options.state_dir)
        self._supervisor = Supervisor(self._directory, self._history)
        self._utc = UtcThread(options.runtime_dir, options.state_dir, config.utc, self._history.utc)
        self._utc_sync_status: SyncStatus | None = None
        self._system_clocks = SystemClockServer(options.runtime_dir, self._history)
        methods = SocketMethods(self._supervisor, self._system_clocks, self._history, self._utc)
        self._connections = server.ConnectionPool(methods.answer, _connection_limit())
        self._collector = MetricsCollector(
            config.host, self._supervisor, self._history, self._utc, self._connections
        )
        self._metrics_server = MetricsServer(self._collector)
        #: The number of reloads that are waiting for an old sampler to exit.
        self._unfinished_reloads = 0
        self._signals: set[int] = set()
        self._wake = asyncio.Event()

    async def run(self) -> None:
        """Start each part, run the main loop until a stop signal, then stop them in reverse."""
        loop = asyncio.get_running_loop()
        for number in (*_STOP_SIGNALS, signal.SIGHUP):
            loop.add_signal_handler(number, self._on_signal, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [*_STOP_SIGNALS, signal.SIGHUP])
        async with contextlib.AsyncExitStack() as stack:
            # The handlers are removed with the loop. Block the signals again before that, so that a
            # late one cannot kill the process and change its exit status.
            stack.callback(
                signal.pthread_sigmask, signal.SIG_BLOCK, [*_STOP_SIGNALS, signal.SIGHUP]
            )
            await self._metrics_server.listen(bind_metrics(self._metrics_address(self._config)))
            stack.callback(self._metrics_server.close)
            self._history.start(self._config)
            stack.callback(self._history.stop)
            stack.callback(self._utc.stop)
            stack.callback(self._system_clocks.stop)
            stack.push_async_callback(self._supervisor.stop)
            stack.callback(self._connections.close)
            listener = Listener(
                self._options.runtime_dir,
                self._config.socket_mode,
                self._systemd.listener,
                lambda: server.ServerConnection(self._connections),
            )
            stack.callback(listener.close)
            _log.info("phcsyncd %s, in %s", __version__, self._options.runtime_dir)
            self._utc.start()
            self._supervisor.configure(self._config)
            self._system_clocks.configure(self._config.settings)
            await listener.serve()
            # The objects made so far are permanent, so spare the collector from scanning them.
            gc.freeze()
            stack.callback(self._systemd.stopping)
            await self._supervise(listener)
        _log.info("stopped")

    async def _supervise(self, listener: Listener) -> None:
        """Handle reloads and ticks, and keep systemd informed, until a stop signal arrives."""
        loop, is_ready = asyncio.get_running_loop(), False
        ready_deadline_s, next_tick_s = loop.time() + READY_TIMEOUT_S, loop.time() + TICK_S
        self._supervisor.watchers.add(self._wake.set)
        self._supervisor.on_reconciled = self._wake.set

        def wake_if_tick_is_near() -> None:
            if loop.time() >= next_tick_s - _EARLY_TICK_S:
                self._wake.set()

        self._supervisor.on_report = wake_if_tick_is_near
        while not self._signals & _STOP_SIGNALS:
            timer = loop.call_at(next_tick_s, self._wake.set)
            await self._wake.wait()
            self._wake.clear()
            timer.cancel()
            if signal.SIGHUP in self._signals:
                self._signals.discard(signal.SIGHUP)
                await self._reload(listener, is_ready)
            if loop.time() >= next_tick_s - _EARLY_TICK_S:
                next_tick_s = max(next_tick_s, loop.time()) + TICK_S
                await self._tick(listener)
            while self._unfinished_reloads and self._supervisor.is_reconciled:
                self._unfinished_reloads -= 1
                _log.info("reloaded")
                if is_ready:
                    self._systemd.ready()
            self._systemd.status(self._status_line())
            if not is_ready and (
                not self._supervisor.is_starting or loop.time() >= ready_deadline_s
            ):
                is_ready = True
                self._log_ready()
                self._systemd.ready()

    async def _tick(self, listener: Listener) -> None:
        """Do the periodic work: restore lost files, check the samplers and ping the watchdog.

        Watchers are also notified if the host's synchronisation status has changed. The watchdog is
        pinged only if some sampler has reported, so systemd restarts a daemon that has stopped
        sampling altogether.
        """
        self._directory.check(
            listener.repair, self._utc.repair, self._supervisor.repair, self._system_clocks.repair
        )
        await listener.serve()
        self._supervisor.tick()
        before, self._utc_sync_status = self._utc_sync_status, self._utc.present.sync_status
        if before and before != self._utc_sync_status:
            self._supervisor.notify_watchers()
        if self._supervisor.take_progress():
            self._systemd.ping_watchdog()

    def _on_signal(self, number: int) -> None:
        self._signals.add(number)
        self._wake.set()

    async def _reload(self, listener: Listener, is_ready: bool) -> None:
        """Load the config again and apply it. If it is invalid, log why and keep the old one.

        `_supervise` announces that the reload is complete, once the old samplers have exited.
        """
        self._systemd.reloading()
        try:
            config = load_config(self._options.config_path)
            if self._metrics_address(config) != self._metrics_address(self._config):
                await self._metrics_server.listen(bind_metrics(self._metrics_address(config)))
        except Error as error:
            _log.error("not reloaded, so the old config stays: %s", error)
            if is_ready:
                self._systemd.ready()
        else:
            self._config, self._collector.host = config, config.host
            self._history.configure(config)
            self._utc.configure(config.utc)
            self._supervisor.configure(config)
            self._system_clocks.configure(config.settings)
            listener.set_mode(config.socket_mode)
            self._unfinished_reloads += 1

    def _metrics_address(self, config: Config) -> str:
        return self._options.metrics or config.metrics

    def _status_line(self) -> str:
        """Return the one-line summary that `systemctl status` shows."""
        clocks = [clock for clock in self._supervisor.clocks.values() if clock.is_expected]
        others = [f"; {c.name} {c.state}" for c in clocks if c.state != ClockState.TRACKING]
        return f"Tracking {len(clocks) - len(others)} of {len(clocks)} clocks{''.join(others)}"

    def _log_ready(self) -> None:
        """Log that the daemon is ready, with a command that a new user can try next."""
        names = [c.name for c in self._supervisor.clocks.values() if c.state == ClockState.TRACKING]
        # Spell the command so that it works as typed, in another terminal.
        program = os.path.abspath(sys.argv[0])
        command = [sys.executable, "-m", "phcsyncd"] if program.endswith(".py") else [program]
        command += ["now", "--clock", names[0]] if names else ["doctor"]
        if self._options.runtime_dir != locations.DEFAULT_RUNTIME_DIR:
            command += ["--runtime-dir", self._options.runtime_dir]
        _log.info("ready, with %s; try: %s", ", ".join(names) or "no clock", shlex.join(command))


def _connection_limit() -> int:
    """Raise the limit on open files if allowed, and return how many clients may connect.

    Under a limit too low to set RESERVED_FDS aside, clients get a quarter of the descriptors.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, server.MAX_CONNECTIONS + 4 * RESERVED_FDS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(server.MAX_CONNECTIONS, max(soft - RESERVED_FDS, soft // 4))
