"""The daemon's life: start, reload and stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import shlex
import signal
import socket
import sys
from typing import Any, NamedTuple

from phcsyncd import __version__, places
from phcsyncd.config.load import load_config
from phcsyncd.config.schema import Config
from phcsyncd.daemon import exporter
from phcsyncd.daemon.clock_state import ClockState
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.log import start_log
from phcsyncd.daemon.metrics import Metrics
from phcsyncd.daemon.process import TICK_S
from phcsyncd.daemon.socket import connections
from phcsyncd.daemon.socket.methods import Methods
from phcsyncd.daemon.supervisor import Supervisor
from phcsyncd.daemon.systemd import Systemd
from phcsyncd.errors import Error
from phcsyncd.linux import files, system

_log = logging.LoggerAdapter(logging.getLogger(__name__), {"topic": None})

#: It is ready once no clock is starting, or after this long even so.
READY_S = 15
#: Descriptors kept back from the socket's clients, for metrics, samplers and files.
RESERVED_FDS = 768
_ACCEPTS_AT_ONCE = 32


class Invocation(NamedTuple):
    """What `phcsyncd run` was given."""

    config_path: str | None
    runtime_dir: str
    state_dir: str
    #: Overrides the config's.
    metrics: str | None


def run(given: Invocation) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    config = load_config(given.config_path)
    if system.is_time_shifted():
        raise Error(
            "this time namespace shifts the monotonic clocks, which would make answers wrong; "
            "run the daemon in the host's time namespace"
        )
    os.umask(0o022)  # readers of any user must reach the timelines and the history
    start_log()
    _hold_runtime_dir(given.runtime_dir)
    asyncio.run(_Daemon(given, config).run())


class _Daemon:
    def __init__(self, given: Invocation, config: Config) -> None:
        self._given, self._config = given, config
        self._systemd = Systemd()
        self._history = HistoryThread(given.state_dir)
        self._supervisor = Supervisor(given.runtime_dir, self._history)
        methods = Methods(self._supervisor, self._history)
        self._connections = connections.Pool(methods.answer, _room_for_connections())
        self._exporter = exporter.Exporter(
            Metrics(self._supervisor, self._history, self._connections)
        )
        self._socket_path = os.path.join(given.runtime_dir, places.SOCKET_NAME)
        self._signals: set[int] = set()
        self._wake = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._on_signal, number)
        async with contextlib.AsyncExitStack() as stack:
            await self._exporter.listen(exporter.bind_metrics(self._metrics_address(self._config)))
            stack.callback(self._exporter.close)
            self._history.start(self._config.history_days)
            stack.callback(self._history.stop)
            listener = self._systemd.listener or self._bind(stack)
            _log.info("phcsyncd %s, in %s", __version__, self._given.runtime_dir)
            self._supervisor.configure(self._config)
            stack.push_async_callback(self._supervisor.stop)
            # Python 3.13 would unlink the socket, which may be systemd's.
            keep: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
            accepting = await loop.create_unix_server(
                lambda: connections.Connection(self._connections),
                sock=listener,
                backlog=_ACCEPTS_AT_ONCE,
                **keep,
            )
            listener.listen(socket.SOMAXCONN)
            stack.callback(self._connections.close)
            stack.callback(accepting.close)
            gc.freeze()
            await self._supervise()
            self._systemd.stopping()
        _log.info("stopped")

    async def _supervise(self) -> None:
        loop, is_ready = asyncio.get_running_loop(), False
        ready_s, tick_s = loop.time() + READY_S, loop.time() + TICK_S
        self._supervisor.watchers.add(self._wake.set)
        while not self._signals & {signal.SIGTERM, signal.SIGINT}:
            timer = loop.call_at(tick_s, self._wake.set)
            await self._wake.wait()
            self._wake.clear()
            timer.cancel()
            if signal.SIGHUP in self._signals:
                self._signals.discard(signal.SIGHUP)
                await self._reload(is_ready)
            if loop.time() >= tick_s:
                tick_s = loop.time() + TICK_S
                self._supervisor.tick()
                if self._supervisor.take_progress():
                    self._systemd.feed_watchdog()
            self._systemd.status(self._status_line())
            if not is_ready and (not self._supervisor.is_starting or loop.time() >= ready_s):
                is_ready = True
                self._greet()
                self._systemd.ready()

    def _on_signal(self, number: int) -> None:
        self._signals.add(number)
        self._wake.set()

    async def _reload(self, is_ready: bool) -> None:
        self._systemd.reloading()
        try:
            config = load_config(self._given.config_path)
            if self._metrics_address(config) != self._metrics_address(self._config):
                await self._exporter.listen(exporter.bind_metrics(self._metrics_address(config)))
        except Error as error:
            _log.error("not reloaded, so the old config stays: %s", error)
        else:
            self._config = config
            self._history.configure(config.history_days)
            self._supervisor.configure(config)
            if not self._systemd.listener:
                with contextlib.suppress(FileNotFoundError):
                    os.chmod(self._socket_path, config.socket_mode)
            _log.info("reloaded")
        if is_ready:
            self._systemd.ready()

    def _metrics_address(self, config: Config) -> str:
        return self._given.metrics or config.metrics

    def _bind(self, stack: contextlib.AsyncExitStack) -> socket.socket:
        """We hold the directory's lock, so any socket here is a dead daemon's."""
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            _unlink(self._socket_path)
            with places.socket_address(self._given.runtime_dir) as address:
                listener.bind(address)
            os.chmod(self._socket_path, self._config.socket_mode)
        except OSError as error:
            raise Error(f"can't make {self._socket_path}: {error.strerror}; remove it") from None
        stack.callback(_unlink, self._socket_path)
        return listener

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
        if self._given.runtime_dir != places.DEFAULT_RUNTIME_DIR:
            command += ["--runtime-dir", self._given.runtime_dir]
        _log.info("ready, with %s; try: %s", ", ".join(names) or "no clock", shlex.join(command))


def _hold_runtime_dir(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
        files.lock(os.path.join(path, ".lock"))
        os.makedirs(places.clocks_dir(path), exist_ok=True)
    except BlockingIOError:
        raise Error(
            f"another phcsyncd is already running in {path}; "
            "stop it, or give this one its own --runtime-dir and --state-dir"
        ) from None
    except OSError as error:
        raise Error(
            f"can't use {path}: {error.strerror}; "
            "give a directory of your own with --runtime-dir or PHCSYNCD_RUNTIME_DIR"
        ) from None


def _room_for_connections() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, connections.MAX_CONNECTIONS + 4 * RESERVED_FDS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(connections.MAX_CONNECTIONS, max(soft - RESERVED_FDS, soft // 4))


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
