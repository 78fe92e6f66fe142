"""Runs real daemons and commands, and finds the true time of a stamp without their help.

`Daemon` runs `phcsyncd run` with its own directories and metrics port, and `cli` runs any other
command. A simulated counter is an exact function of CLOCK_MONOTONIC_RAW, so a test can compute a
stamp itself between two readings of CLOCK_REALTIME. The result is a `Truth`, against which the
daemon's answers are checked.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families

import phcsyncd
from phcsyncd import Status
from tests.support.commands import needs_new_process, run_in_fork

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-P", "-m", "phcsyncd"]
#: The user and group ID of `nobody`.
NOBODY = 65534
#: Config for a simulated counter, which `simulated` can read, and for the CPU's counter.
SIM = '[[clock]]\nname = "sim"\nsource = "simulated"\nkhz = 156250\ndrift_ppb = 25000\nbits = 48\n'
CPU = '[[clock]]\nname = "cpu"\nsource = "cpu"\n'
#: Only these commands need the preloaded library that emulates devices. Loading it takes a new
#: process, so the other commands run without it, in a fork.
_COMMANDS_THAT_READ_DEVICES = ("run", "doctor", "record", "check-config")
#: The statuses of answers that will never change.
FINAL = (Status.SETTLED, Status.STEPPED)

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")


def need(*programs):
    """Skip the test unless all these programs are installed."""
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is missing; `make deps` installs it")


def wait_for(condition, what="the condition", timeout_s=60):
    """Poll `condition` until it returns a true value, and return that value.

    The test fails after `timeout_s`, with a message that names `what`.
    """
    deadline, pause_s = time.monotonic() + timeout_s, 0.02
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.15, 0.1)  # A long wait should leave the CPU to other tests.
    return result


def run(*command, status=0, **options):
    """Run a program, and fail unless it exits with `status`. None allows any status."""
    options.setdefault("text", True)
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)
    return _with_status(done, status)


def cli(*arguments, status=0, **options):
    """Run a `phcsyncd` command like `run`, and fail if it prints a traceback."""
    if needs_new_process(**options):
        done = run(*COMMAND, *arguments, status=status, **options)
    else:
        done = _with_status(run_in_fork(list(map(str, arguments)), **options), status)
    assert "Traceback" not in str(done.stderr), done.stderr
    return done


def _with_status(done, status):
    assert status in (None, done.returncode), f"{done.stdout[-6000:]}{done.stderr[-6000:]}"
    return done


def compile_c(output, *arguments, compiler="gcc"):
    """Compile C with warnings as errors and phcsync.h on the include path. Return `output`."""
    warnings = ["-Wall", "-Wextra", "-Werror"]
    run(compiler, "-O2", *warnings, *arguments, f"-I{phcsyncd.get_include()}", "-o", output)
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def raw_ns():
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)


class Truth(NamedTuple):
    """A stamp, and two readings of CLOCK_REALTIME between which the counter had that value."""

    stamp: int
    earliest_ns: int
    latest_ns: int

    def admits(self, answer):
        """Return whether an answer has a time, and its interval overlaps the true interval."""
        low, high = answer.time_ns - answer.bound_ns, answer.time_ns + answer.bound_ns
        return answer.status.has_time and low <= self.latest_ns and high >= self.earliest_ns


def bracket(read, count=lambda value: value):
    """Return a `Truth` from the narrowest of three reads between readings of CLOCK_REALTIME.

    `count` turns the value that `read` returns into a stamp, outside the timed interval.
    """
    tries = [(time.time_ns(), read(), time.time_ns()) for _ in range(3)]
    before, value, after = min(tries, key=lambda t: abs(t[2] - t[0]))
    return Truth(count(value), before, after)


def simulated(khz=156_250, drift_ppb=25_000, bits=48):
    """Return a `Truth` for a simulated counter's current value. The defaults match SIM."""
    return bracket(raw_ns, lambda ns: ns * khz * (10**9 + drift_ppb) // 10**15 % 2**bits)


def fetch(port_and_path):
    """Return the text at http://127.0.0.1:`port_and_path`, ignoring any configured proxy."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"http://127.0.0.1:{port_and_path}", timeout=30).read().decode()


def scrape(port):
    """Return a daemon's metrics as {(name, *label values): value}.

    The name lacks the prefix `phcsyncd_`, and the label values are sorted by their labels' names.
    """
    text = fetch(f"{port}/metrics")
    return {
        (
            sample.name.removeprefix("phcsyncd_"),
            *(v for _, v in sorted(sample.labels.items())),
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


class Daemon:
    """A real daemon whose config, log, runtime directory and state directory are in `folder`.

    `env` adds environment variables, and `prefix` is a command that wraps the daemon's own. Leaving
    a `with` block prints the log and stops the daemon, but entering one does not start it.
    """

    def __init__(self, folder, config=SIM, env=(), prefix=(), command=COMMAND):
        self.folder = Path(folder)
        self.runtime_dir, self.state_dir = self.folder / "run", self.folder / "state"
        self.config, self.log_path = self.folder / "phcsyncd.toml", self.folder / "log"
        self._write_config(config)
        self.port = free_port()
        places = {"PHCSYNCD_RUNTIME_DIR": self.runtime_dir, "PHCSYNCD_STATE_DIR": self.state_dir}
        self.env = os.environ | {key: str(value) for key, value in (places | dict(env)).items()}
        self.command = [*prefix, *command]
        self.process = None

    def _write_config(self, config):
        """Write the config, with no UTC source unless it has a [utc] table.

        By default the daemon would query any chronyd that runs on this machine.
        """
        self.config.write_text(config + '\n[utc]\nsource = "none"\n' * ("[utc]" not in config))

    def start(self, *tracking):
        """Start the daemon, wait until the named clocks are tracking, and return self."""
        arguments = ["run", "--config", self.config, "--metrics", f"127.0.0.1:{self.port}"]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen([*self.command, *arguments], env=self.env, stderr=log)
        wait_for(lambda: self.clocks() or self.process.poll() is not None, "the socket")
        assert self.process.poll() is None, self.log
        for name in tracking:
            self.wait_state(name, "tracking")
        return self

    def stop(self, number=signal.SIGTERM):
        """Send a signal and return the exit status. Fail if the log has a traceback.

        SIGCONT follows the signal, in case the test has suspended the daemon.
        """
        process, self.process = self.process, None
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        status = process.wait(60)
        assert "Traceback" not in self.log, self.log
        return status

    def __enter__(self):
        return self

    def __exit__(self, *error):
        print(self.log)
        if self.process:
            self.stop()

    @property
    def log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""

    def open(self, name="sim"):
        return phcsyncd.open(name, runtime_dir=self.runtime_dir)

    def connect(self):
        return phcsyncd.connect(runtime_dir=self.runtime_dir, timeout=60)

    def socket(self):
        """Return a raw connection to the daemon's socket."""
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.runtime_dir / "phcsyncd.sock"))
        connection.settimeout(60)
        return connection

    def call(self, method, **parameters):
        """Make one Varlink call without the package's client, and return the decoded reply."""
        with self.socket() as connection:
            message = {"method": f"io.phcsyncd.Clocks.{method}", "parameters": parameters}
            connection.sendall(json.dumps(message).encode() + b"\0")
            return receive(connection)

    def cli(self, *arguments, more_env=(), **options):
        """Run a `phcsyncd` command in the daemon's environment, with `more_env` added."""
        env = self.env
        if "FAKENIC_ROOT" in env and arguments[0] not in _COMMANDS_THAT_READ_DEVICES:
            env = {name: value for name, value in env.items() if name != "LD_PRELOAD"}
        return cli(*arguments, env=env | dict(more_env), **options)

    def clocks(self):
        """Return the daemon's list of clocks by name, or {} if the daemon does not answer."""
        with contextlib.suppress(phcsyncd.Unavailable), self.connect() as client:
            return {clock["name"]: clock for clock in client.list()}
        return {}

    def wait_state(self, name, state):
        """Wait until a clock is in this state, and return its entry in the list of clocks."""

        def reached():
            clock = self.clocks().get(name, {})
            return clock.get("state") == state and clock

        return wait_for(reached, f"{name} to be {state}")

    def wait_reason(self, name, words):
        """Wait until a clock's reason contains `words`, and return the clock's entry."""

        def reached():
            clock = self.clocks().get(name, {})
            return words in (clock.get("reason") or "") and clock

        return wait_for(reached, f"{name} to say {words!r}")

    def utc(self):
        with self.connect() as client:
            return client.utc()

    def wait_utc(self, state):
        """Wait until the UTC status has this state, and return the status."""
        return wait_for(lambda: (utc := self.utc())["state"] == state and utc, f"UTC to be {state}")

    def doctor(self, *arguments, status=0):
        """Return the report of `doctor --json`."""
        return json.loads(self.cli("doctor", "--json", *arguments, status=status).stdout)

    def metrics(self):
        return scrape(self.port)

    def samplers(self):
        """Return the process IDs of the daemon's children."""
        pid = self.process.pid
        return [
            int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        ]

    def reload(self, config):
        """Replace the config, send SIGHUP, and wait until the daemon logs the reload."""
        before = self.log.count("reloaded")
        self._write_config(config)
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.log.count("reloaded") > before, "the reload")


def device_fields(report, key):
    """Return one field of each device in `doctor`'s report, by the device's name."""
    return {device["name"]: device[key] for device in report["devices"]}


def notes(report, subject):
    """Return the text of `doctor`'s notes on one device or clock."""
    return " ".join(note["text"] for note in report["notes"] if note["subject"] == subject)


def receive(connection):
    """Read and decode one Varlink reply, leaving any later bytes in the socket."""
    data = b""
    while not data.endswith(b"\0"):
        waiting = connection.recv(1 << 16, socket.MSG_PEEK)
        assert waiting, "the connection was closed"
        data += connection.recv(waiting.find(0) + 1 or len(waiting))
    return json.loads(data[:-1])


def settled(clock, truth):
    """Wait until the stamp of a `Truth` has a final answer, and return that answer."""

    def answer():
        [time] = clock.convert_many([truth.stamp], near_ns=truth.earliest_ns)
        return time.status in FINAL and time

    return wait_for(answer, "a final answer")


def clock_config(name, device, **keys):
    """Return a [[clock]] table in TOML, with these keys."""
    keys = {"name": name, "device": device, **keys}
    return "[[clock]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def check_answers(daemon, truth_of, count=40):
    """Check the final answers for `count` stamps of each clock. Return its median bound by name.

    `truth_of` maps each clock's name to a function that returns a `Truth` for the present.
    """
    truths = {name: [] for name in truth_of}
    for name in truth_of:
        daemon.wait_state(name, "tracking")
    for _ in range(count):
        time.sleep(0.005)  # spreads the stamps over several sampling intervals
        for name, read in truth_of.items():
            truths[name].append(read())
    bounds_ns = {}
    for name, taken in truths.items():
        with daemon.open(name) as clock:
            answers = [settled(clock, truth) for truth in taken]
        assert [(name, t, a) for t, a in zip(taken, answers, strict=True) if not t.admits(a)] == []
        bounds_ns[name] = statistics.median(answer.bound_ns for answer in answers)
    return bounds_ns


@contextlib.contextmanager
def child(work, user=None):
    """Run `work` in a forked process during the block, and fail afterwards if it raised.

    A child that runs as another `user` may be unable to import modules, such as those under /root.
    """
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            if user is not None:
                os.setgid(user)
                os.setuid(user)
            work()
            status = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    try:
        yield
    finally:
        assert os.waitpid(pid, 0)[1] == 0, "the child failed"
