"""Provides a real chronyd, a scriptable stand-in for it, and the base of other stand-ins.

Each has its own ports or socket, and none of them can adjust the system clock.
"""

import contextlib
import fcntl
import functools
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

from tests.support.harness import NOBODY, need, run, wait_for


def free_udp_port():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def utc_config(port, **keys):
    """Return a [utc] table in TOML for a chronyd on this local port, with further `keys`."""
    lines = ['source = "chrony"', f'address = "127.0.0.1:{port}"']
    return "\n".join(["[utc]", *lines, *(f"{key} = {value}" for key, value in keys.items()), ""])


@functools.cache
def unpacked_chrony():
    """Download and unpack Debian's chrony package once, and return the root of its files.

    The package is not installed, because that would start a service that steers the clock.
    """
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
    """A real chronyd that runs unprivileged and with -x, so that it cannot adjust the clock.

    It answers commands on `port` and on any `command_socket`, and serves NTP on `ntp_port`.
    `directives` are lines of its config.
    """

    def __init__(self, *directives, command_socket=None):
        self.command_socket = command_socket
        self.port, self.ntp_port = free_udp_port(), free_udp_port()
        self.directives, self.process = directives, None
        self._folder = tempfile.TemporaryDirectory(prefix="phc-chrony-")
        self._user = {}
        if os.geteuid() == 0:
            os.chown(self._folder.name, NOBODY, NOBODY)
            self._user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}

    @classmethod
    def local(cls):
        """Return a chronyd that has no sources, and serves this machine's clock."""
        return cls("local stratum 1")

    @classmethod
    def following(cls, server, offset_s=0):
        """Return a chronyd that polls `server` 16 times a second, and adds `offset_s`."""
        polling = f"minpoll -4 maxpoll -4 offset {offset_s:.9f}"
        return cls(f"server 127.0.0.1 port {server.ntp_port} {polling}")

    def start(self):
        """Start chronyd, wait until it answers, and return self."""
        own = [
            *(f"port {self.ntp_port}", "bindaddress 127.0.0.1", "allow 127.0.0.1"),
            *(f"cmdport {self.port}", "bindcmdaddress 127.0.0.1"),
            f"bindcmdaddress {self.command_socket or '/'}",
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

    def chronyc(self, command):
        """Return what a chronyc command prints, or "" if chronyd does not answer."""
        by_port = "-h", "127.0.0.1", "-p", self.port
        return chronyc(("-h", self.command_socket) if self.command_socket else by_port, command)

    def tracking(self):
        """Return the fields of `chronyc tracking` by name, or {} if chronyd does not answer."""
        return parse_tracking(line) if (line := self.chronyc("tracking")) else {}

    def sourcestats(self):
        """Return the rows of `chronyc sourcestats`: each source's name, and then its figures."""
        rows = (line.split(",") for line in self.chronyc("sourcestats").splitlines())
        return [(name, *map(float, figures)) for name, *figures in rows]

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error):
        self.stop()
        self._folder.cleanup()


def chronyc(options, command):
    """Return what a chronyc command prints as CSV, or "" if it fails."""
    done = run(unpacked_chrony() / "usr/bin/chronyc", "-c", *options, command, status=None)
    return "" if done.returncode else done.stdout


def parse_tracking(line):
    """Return the fields of a line of `chronyc -c tracking`, and chrony's error bound as "bound".

    Times are in seconds, and rates are in ppm.
    """
    identity, reference, *figures, leap = line.strip().split(",")
    names = "stratum time correction last_offset rms rate residual skew delay dispersion interval"
    found = dict(zip(names.split(), map(float, figures), strict=True))
    found["bound"] = abs(found["correction"]) + found["dispersion"] + found["delay"] / 2
    return found | {"id": identity, "reference": reference, "leap": leap}


def chrony_float(value):
    """Encode a number in chrony's 32-bit floating-point format.

    The value is rounded towards zero. phcsyncd rounds away from zero when it decodes, and so
    recovers a small number of nanoseconds exactly.
    """
    fraction, exponent = math.frexp(value)
    return (exponent + 1) % 2**7 << 25 | int(fraction * 2**24) % 2**25


def _reply_header(command, report, sequence, status=0):
    return struct.pack("!BBxxHHH6xI8x", 6, 2, command, report, status, sequence)


def _identity(ref_id, address):
    """Return a source's reference ID and IP address. A reference clock has no address."""
    family, packed = 0, b""
    if address:
        family, kind = (2, socket.AF_INET6) if ":" in address else (1, socket.AF_INET)
        packed = socket.inet_pton(kind, address)
    return struct.pack("!I16sHxx", ref_id, packed, family)


class StandIn:
    """The base of the stand-ins. It runs `_serve` in a thread, on the socket that `start` binds."""

    _thread = None

    def _begin_serving(self):
        self._socket.settimeout(0.05)
        self._is_running = True
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def stop(self):
        """Stop serving. A Unix socket's file is left behind, as if the daemon had been killed."""
        if self._thread:
            self._is_running = False
            self._thread.join()
            self._socket.close()
            self._thread = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()


class StandInChronyd(StandIn):
    """Answers chrony's monitoring requests on `port`, from attributes that a test may set.

    The error bound that its replies imply is abs(offset_ns) + dispersion_ns + delay_ns / 2.
    """

    #: The correction that chronyd has yet to add to the system clock.
    offset_ns = 0
    dispersion_ns = 10_000
    delay_ns = 20_000
    skew_ppm = residual_ppm = 0.0
    #: The leap status, where 3 means "not synchronised".
    leap = 0
    stratum = 2
    #: The reference ID. 0x7F7F0101 means chrony's `local` mode. If `address` is empty, the ID's
    #: four bytes are the name of a reference clock.
    ref_id = 0xC0000201
    address = "192.0.2.1"
    #: How far the clock is ahead of the reference: by the fitted line, and by the last sample.
    source_offset_ns = sample_offset_ns = 0
    #: How much larger the last sample's error is than the reference's root distance.
    sample_noise_ns = 0
    #: The reference's state in `sources`, where 2 is a falseticker, and its number of samples.
    source_state, samples = 0, 16
    #: The sources that are listed before the reference, as (IPv4 address, offset_ns).
    others = ()
    #: A request counts as a new clock update if `is_updated` is true and this long has passed since
    #: the previous update.
    interval_s = 0.5
    is_updated = True
    #: How to respond: "answer" correctly, "hang" without replying, send malformed "nonsense", or
    #: "flood" the client. It may also be a function from the correct reply to the datagrams to
    #: send.
    manner = "answer"

    def __init__(self, **attributes):
        self.port, self.polls, self.updates, self.client = 0, 0, 0, None
        self._updated_ns = 0
        self.set(**attributes)

    def set(self, **attributes):
        """Set these attributes, which must already exist."""
        assert all(hasattr(self, name) for name in attributes), attributes
        vars(self).update(attributes)

    def start(self):
        """Start serving, and return self.

        After `stop` the port refuses requests, and a further `start` binds the same port again.
        """
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", self.port))
        self.port = self._socket.getsockname()[1]
        return self._begin_serving()

    def reply(self, sequence):
        """Return the correct reply to the `tracking` request with this sequence number."""
        now_ns = time.time_ns() + self.offset_ns
        is_due = abs(now_ns - self._updated_ns) >= self.interval_s * 1e9
        if not self.updates or (self.is_updated and is_due):
            self.updates, self._updated_ns = self.updates + 1, now_ns
        figures = [self.offset_ns / 1e9, self.updates / 1e9, 0, 0, self.residual_ppm, self.skew_ppm]
        figures += [self.delay_ns / 1e9, self.dispersion_ns / 1e9, self.interval_s]
        return (
            _reply_header(33, 5, sequence)
            + _identity(self.ref_id, self.address)
            + struct.pack("!HH", self.stratum, self.leap)
            + struct.pack("!QI9I", *divmod(self._updated_ns, 10**9), *map(chrony_float, figures))
        )

    def reply_about_sources(self, command, sequence, index=0):
        """Return the correct reply to a request for the count, `sourcestats` or `sources`."""
        if command == 14:
            return _reply_header(14, 2, sequence) + struct.pack("!I", len(self.others) + 1)
        if index > len(self.others):
            return _reply_header(command, 1, sequence, status=4)
        address, offset_ns = [*self.others, (self.address, self.source_offset_ns)][index]
        identity = _identity(self.ref_id, address)
        # chronyd's own figure for the source lacks `maxclockerror`, and so is a little smaller.
        error_ns = max(self.dispersion_ns + self.delay_ns // 2 - 1, 0)
        if command == 34:
            figures = 0, self.residual_ppm, self.skew_ppm, offset_ns / 1e9, error_ns / 1e9
            counts = self.samples, 8, 16
            body = identity + struct.pack("!8I", *counts, *map(chrony_float, figures))
            return _reply_header(34, 6, sequence) + body
        figures = 0, self.sample_offset_ns / 1e9, (error_ns + self.sample_noise_ns) / 1e9
        status = 0, 1, self.source_state, 0, 0, 255, 0
        body = identity[4:] + struct.pack("!6H4I", *status, *map(chrony_float, figures))
        return _reply_header(15, 3, sequence) + body

    def _serve(self):
        while self._is_running:
            with contextlib.suppress(TimeoutError):
                request, client = self._socket.recvfrom(1500)
                # The requests of one poll all come from one new port.
                self.polls, self.client = self.polls + (client != self.client), client
                command, *asked = struct.unpack_from("!4xH2xI8xI", request)
                if command == 33:
                    correct = self.reply(asked[0])
                else:
                    correct = self.reply_about_sources(command, *asked)
                for reply in self._replies(correct):
                    self._socket.sendto(reply, self.client)

    def _replies(self, reply):
        """Yield the datagrams to send in place of the correct `reply`, as `manner` directs."""
        manner = self.manner
        if callable(manner):
            yield from manner(reply)
        elif manner == "answer":
            yield reply
        elif manner == "nonsense":
            yield from (b"", reply[:-1], random.Random(self.polls).randbytes(len(reply)))
        elif manner == "flood":
            until_s = time.monotonic() + 2
            while self._is_running and self.manner == manner and time.monotonic() < until_s:
                yield bytes(len(reply))
        else:
            assert manner == "hang", manner
