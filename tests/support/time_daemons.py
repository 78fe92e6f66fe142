"""Time daemons for tests, each on ports of its own. None of them can touch the clock."""

import contextlib
import fcntl
import functools
import json
import math
import os
import pwd
import random
import socket
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from tests.support.harness import NOBODY, ROOT, need, raw_ns, run, wait_for


def free_udp_port():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def utc_config(port, **keys):
    lines = ['source = "chrony"', f'address = "127.0.0.1:{port}"']
    return "\n".join(["[utc]", *lines, *(f"{key} = {value}" for key, value in keys.items()), ""])


@functools.cache
def unpacked_chrony():
    """Debian's package, unpacked. Installing it would start a service that steers the clock."""
    need("apt-get", "dpkg")
    cache = Path(tempfile.gettempdir()) / f"phcsyncd-chrony-{os.geteuid()}"
    cache.mkdir(exist_ok=True)
    assert cache.lstat().st_uid == os.geteuid(), f"{cache} is another user's"
    cache.chmod(0o755)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "done").exists():
            run("apt-get", "download", "chrony", cwd=cache)
            run("dpkg", "-x", max(cache.glob("chrony_*.deb")), cache / "tree")
            (cache / "done").touch()
    return cache / "tree"


class Chronyd:
    """A real chronyd, unprivileged and with -x. It answers at `port`, and serves at `ntp_port`."""

    def __init__(self, *directives):
        self.port, self.ntp_port = free_udp_port(), free_udp_port()
        self.directives, self.process = directives, None
        self._folder = tempfile.TemporaryDirectory(prefix="phc-chrony-")
        self._user = {}
        if os.geteuid() == 0:
            os.chown(self._folder.name, NOBODY, NOBODY)
            self._user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}

    @classmethod
    def local(cls):
        """One that follows nothing, and serves this machine's clock."""
        return cls("local stratum 1")

    @classmethod
    def following(cls, server, offset_s=0):
        """It polls 16 times a second, and takes UTC to be `offset_s` ahead of the server."""
        polling = f"minpoll -4 maxpoll -4 offset {offset_s:.9f}"
        return cls(f"server 127.0.0.1 port {server.ntp_port} {polling}")

    def start(self):
        own = [
            *(f"port {self.ntp_port}", "bindaddress 127.0.0.1", "allow 127.0.0.1"),
            *(f"cmdport {self.port}", "bindcmdaddress 127.0.0.1", "bindcmdaddress /"),
            f"pidfile {self._folder.name}/pid",
        ]
        Path(self._folder.name, "pid").unlink(missing_ok=True)
        user = pwd.getpwuid(os.geteuid() or NOBODY).pw_name
        command = [unpacked_chrony() / "usr/sbin/chronyd", "-x", "-U", "-d", "-4", "-u", user]
        self.process = subprocess.Popen([*command, *own, *self.directives], **self._user)
        wait_for(lambda: self.process.poll() is not None or self.tracking(), "chronyd")
        assert self.process.poll() is None, "chronyd ended; its log is below"
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def tracking(self):
        """What `chronyc tracking` prints, by name; or {}."""
        chronyc = unpacked_chrony() / "usr/bin/chronyc"
        done = run(chronyc, "-c", "-h", "127.0.0.1", "-p", self.port, "tracking", status=None)
        return {} if done.returncode else parse_tracking(done.stdout)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error):
        self.stop()
        self._folder.cleanup()


def parse_tracking(line):
    """A line of `chronyc -c tracking`. Its times are in seconds, and its rates in ppm."""
    identity, reference, *figures, leap = line.strip().split(",")
    names = "stratum time correction last_offset rms rate residual skew delay dispersion interval"
    found = dict(zip(names.split(), map(float, figures), strict=True))
    found["bound"] = abs(found["correction"]) + found["dispersion"] + found["delay"] / 2
    return found | {"id": identity, "reference": reference, "leap": leap}


def chrony_float(value):
    """Rounded towards zero, so that rounding up gives back a small count of nanoseconds."""
    fraction, exponent = math.frexp(value)
    return (exponent + 1) % 2**7 << 25 | int(fraction * 2**24) % 2**25


class _StandIn:
    """Runs `_serve` in a thread, on the socket that `start` has bound."""

    _thread = None

    def _begin_serving(self):
        self._socket.settimeout(0.05)
        self._is_running = True
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def stop(self):
        """As if killed: a socket's file stays."""
        if self._thread:
            self._is_running = False
            self._thread.join()
            self._socket.close()
            self._thread = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()


class StandInChronyd(_StandIn):
    """Answers `tracking` at `port` with its attributes, which a test may set at any time.

    Its bound is abs(offset_ns) + dispersion_ns + delay_ns / 2.
    """

    #: What it would add to the clock.
    offset_ns = 0
    dispersion_ns = 10_000
    delay_ns = 20_000
    skew_ppm = residual_ppm = 0.0
    #: 3 is "not synchronised".
    leap = 0
    stratum = 2
    #: 0x7F7F0101 is `local`. With no `address`, its four letters name a refclock.
    ref_id = 0xC0000201
    address = "192.0.2.1"
    #: It is updated when asked, at most this often, and only while `is_updated`.
    interval_s = 0.5
    is_updated = True
    #: "answer", "hang", "nonsense" or "flood"; or a function from the reply to a list of them.
    manner = "answer"

    def __init__(self, **attributes):
        self.port, self.requests, self.updates = 0, 0, 0
        self._updated_ns = 0
        self.set(**attributes)

    def set(self, **attributes):
        assert all(hasattr(self, name) for name in attributes), attributes
        vars(self).update(attributes)

    def start(self):
        """After `stop`, which leaves the port refused, it comes back on the same one."""
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", self.port))
        self.port = self._socket.getsockname()[1]
        return self._begin_serving()

    def reply(self, sequence):
        now_ns = time.time_ns() + self.offset_ns
        is_due = abs(now_ns - self._updated_ns) >= self.interval_s * 1e9
        if not self.updates or (self.is_updated and is_due):
            self.updates, self._updated_ns = self.updates + 1, now_ns
        family, address = 0, b""
        if self.address:
            family, kind = (2, socket.AF_INET6) if ":" in self.address else (1, socket.AF_INET)
            address = socket.inet_pton(kind, self.address)
        figures = [self.offset_ns / 1e9, self.updates / 1e9, 0, 0, self.residual_ppm, self.skew_ppm]
        figures += [self.delay_ns / 1e9, self.dispersion_ns / 1e9, self.interval_s]
        return (
            struct.pack("!BBxxHHH6xI8x", 6, 2, 33, 5, 0, sequence)
            + struct.pack("!I16sHxxHH", self.ref_id, address, family, self.stratum, self.leap)
            + struct.pack("!QI9I", *divmod(self._updated_ns, 10**9), *map(chrony_float, figures))
        )

    def _serve(self):
        while self._is_running:
            with contextlib.suppress(TimeoutError):
                request, self.client = self._socket.recvfrom(1500)
                self.requests += 1
                for reply in self._replies(self.reply(int.from_bytes(request[8:12]))):
                    self._socket.sendto(reply, self.client)

    def _replies(self, reply):
        manner = self.manner
        if callable(manner):
            yield from manner(reply)
        elif manner == "answer":
            yield reply
        elif manner == "nonsense":
            yield from (b"", reply[:-1], random.Random(self.requests).randbytes(len(reply)))
        elif manner == "flood":
            until_s = time.monotonic() + 2
            while self._is_running and self.manner == manner and time.monotonic() < until_s:
                yield bytes(len(reply))
        else:
            assert manner == "hang", manner


@functools.cache
def recorded_ptp4l(version="4.2"):
    """By scene: a real ptp4l's replies in domain 7, and for "following", what `pmc` printed."""
    return json.loads((ROOT / "tests/data/ptp4l.json").read_text())[version]


class StandInPtp4l(_StandIn):
    """Replays a real ptp4l's replies at `path`, with the fields that a test has `set`."""

    #: Each field's data set, its place there, and its layout.
    FIELDS = (
        ("ports", "DEFAULT_DATA_SET", 2, "!H"),
        ("steps", "CURRENT_DATA_SET", 0, "!H"),
        ("path_delay", "CURRENT_DATA_SET", 10, "!q"),
        ("clock_class", "PARENT_DATA_SET", 19, "B"),
        ("accuracy", "PARENT_DATA_SET", 20, "B"),
        ("grandmaster", "PARENT_DATA_SET", 24, "8s"),
        ("utc_offset_s", "TIME_PROPERTIES_DATA_SET", 0, "!h"),
        ("flags", "TIME_PROPERTIES_DATA_SET", 2, "B"),
        ("state", "PORT_DATA_SET", 10, "B"),
        ("peer_delay", "PORT_DATA_SET", 12, "!q"),
        ("log_sync_interval", "PORT_DATA_SET", 22, "b"),
        ("offset_ns", "TIME_STATUS_NP", 0, "!q"),
        ("ingress_ns", "TIME_STATUS_NP", 8, "!q"),
    )

    def __init__(self, path, scene="following", version="4.2"):
        recorded = recorded_ptp4l(version)[scene]["replies"]
        self.replies = {name: bytearray.fromhex(text) for name, text in recorded.items()}
        self.path, self.requests = str(path), []
        #: Whether a Sync has just come, whenever it is asked.
        self.has_syncs = scene == "following"
        #: The states of ports that answer before the recorded one.
        self.other_ports = ()
        #: While false, it leaves its socket unread.
        self.is_reading = True
        #: From each reply to what is sent instead.
        self.manner = lambda reply: [reply]

    def set(self, **values):
        for field, name, place, layout in self.FIELDS:
            if field in values:
                struct.pack_into(layout, self.replies[name], 54 + place, values.pop(field))
        assert not values, values

    def start(self):
        Path(self.path).unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.path)
        return self._begin_serving()

    def _serve(self):
        while self._is_running:
            with contextlib.suppress(OSError):  # nobody asked, or whoever did has gone
                self._socket.recv(1, socket.MSG_PEEK)
                if not self.is_reading:
                    time.sleep(0.01)
                    continue
                request, client = self._socket.recvfrom(1500)
                self.requests.append(request)
                for reply in self._replies(request):
                    for sent in self.manner(reply):
                        self._socket.sendto(sent, client)

    def _replies(self, request):
        if self.has_syncs:
            self.set(ingress_ns=raw_ns())
        for name, recorded in self.replies.items():
            if (request[4], request[52:54]) == (recorded[4], recorded[52:54]):
                reply = bytes(recorded[:30] + request[30:32] + recorded[32:])
                if name == "PORT_DATA_SET":
                    yield from (reply[:64] + bytes([s]) + reply[65:] for s in self.other_ports)
                yield reply
