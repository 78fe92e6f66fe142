"""The fakephc module's NICs, their true counter values, and control of the guest's clock."""

import contextlib
import ctypes
import fcntl
import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.harness import Truth, bracket, raw_ns, run

# Whatever imports this may set clocks. A container would set the host's.
assert "systemd.unit=lab-job.service" in Path("/proc/cmdline").read_text(), "only in the QEMU guest"

PTP_SYS_OFFSET_PRECISE = 0xC0403D08
ADJ_SETOFFSET = 0x100
#: How long the counter shows one count, at the default 156.25 MHz.
TICK_NS = 7


class Reads(NamedTuple):
    """The driver's counts of the reads of one PHC, by all processes."""

    asked: int
    refused: int
    precise: int
    most_in_a_second: int


class Nic:
    """One of fakephc's NICs, controlled through sysfs."""

    def __init__(self, function):
        self.folder = Path("/sys/devices/platform", function)
        self.driver = Path("/sys/bus/platform/drivers", function.split(".")[0])

    @property
    def ptp(self):
        return f"/dev/{next((self.folder / 'ptp').iterdir()).name}"

    def set(self, attribute, value):
        (self.folder / attribute).write_text(str(value))

    def phc_ctl(self, *words):
        run("phc_ctl", "-q", self.ptp, "--", *words)

    def unbind(self):
        (self.driver / "unbind").write_text(self.folder.name)

    def bind(self):
        (self.driver / "bind").write_text(self.folder.name)

    def reads(self):
        return Reads(*map(int, (self.folder / "reads").read_text().split()))

    def cycles(self):
        """Return the counter's value, between two readings of the system clock."""
        return self._cycles_at(lambda: bracket(raw_ns))

    def exact_cycles(self):
        """Return the counter's value, with its true time to within a tick.

        A wider bracket could hide an error. The module needs `precise=1`, with no fault injected.
        """
        return self._cycles_at(lambda: self._cross_timestamp()[1])

    def exact_phc(self):
        """Return the PHC's value, with its true time to within a tick."""
        return self._cross_timestamp()[0]

    def _cross_timestamp(self):
        """Return readings of the PHC and of CLOCK_MONOTONIC_RAW, taken at the same instant."""
        with open(self.ptp, "rb", buffering=0) as device:
            reply = fcntl.ioctl(device, PTP_SYS_OFFSET_PRECISE, bytes(64))
        phc, real, raw = (s * 10**9 + ns for s, ns in struct.iter_unpack("=qI4x", reply[:48]))
        return [Truth(stamp, real - TICK_NS, real + TICK_NS) for stamp in (phc, raw)]

    def _cycles_at(self, read_raw):
        """Compute the counter at a raw time, and retry if the oscillator changed meanwhile."""
        while True:
            terms = (self.folder / "oscillator").read_text()
            truth = read_raw()
            if terms == (self.folder / "oscillator").read_text():
                origin_ns, origin, nanohertz, mask = map(int, terms.split())
                count = origin + (truth.stamp - origin_ns) * nanohertz // 10**18
                return truth._replace(stamp=count & mask)

    def phc(self):
        """Return the PHC's value, between two readings of the system clock."""
        fd = os.open(self.ptp, os.O_RDONLY)
        try:
            return bracket(lambda: time.clock_gettime_ns(~fd << 3 | 3))
        finally:
            os.close(fd)


IONIC, MLX5 = Nic("ionic.0"), Nic("mlx5_core.1")
READERS = {
    "ionic_0": IONIC.cycles,
    "ionic_0.phc": IONIC.phc,
    "mlx5_0": MLX5.cycles,
    "mlx5_0.phc": MLX5.phc,
}


@contextlib.contextmanager
def fakephc(*parameters, nics="ionic,mlx5"):
    """Load the fakephc module with these parameters, and unload it afterwards.

    mlx5 has its counter register unless a parameter turns it off.
    """
    run("modprobe", "fakephc", f"nics={nics}", "drift_ppb=25000", "counter_register=1", *parameters)
    run("udevadm", "settle")
    try:
        yield
    finally:
        run("rmmod", "fakephc")


def set_parameter(name, value):
    """Change a parameter of the loaded fakephc module."""
    Path("/sys/module/fakephc/parameters", name).write_text(str(value))


class _Timex(ctypes.Structure):
    _fields_ = (
        ("modes", ctypes.c_uint),
        *((name, ctypes.c_long) for name in ("offset", "freq", "maxerror", "esterror")),
        ("status", ctypes.c_int),
        *(
            (name, ctypes.c_long)
            for name in ("constant", "precision", "tolerance", "s", "us", "tick")
        ),
        ("rest", ctypes.c_char * 112),
    )


_MODES = {"freq": 0x2, "maxerror": 0x4, "status": 0x10, "constant": 0x80, "tick": 0x4000}
_MODES["offset"] = 0x8001


def adjtimex(**fields):
    """Set fields of the kernel's clock discipline.

    `constant` sets the TAI offset. `offset` slews the clock by that many µs, at 500 ppm.
    """
    timex = _Timex(modes=sum(_MODES[name] for name in fields), **fields)
    assert ctypes.CDLL(None).adjtimex(ctypes.byref(timex)) >= 0


def step_by(by_ns):
    """Step the system clock by an exact amount, to a microsecond.

    Reading the clock and then setting it would be inexact, as the guest may be paused in between.
    """
    seconds, microseconds = divmod(by_ns // 1000, 10**6)
    timex = _Timex(modes=ADJ_SETOFFSET, s=seconds, us=microseconds)
    assert ctypes.CDLL(None).adjtimex(ctypes.byref(timex)) >= 0
