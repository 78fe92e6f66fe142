"""The fakephc module's NICs, and the truth about their counters."""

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
    """Of one PHC, by anyone, as the driver counted them."""

    asked: int
    refused: int
    precise: int
    most_in_a_second: int


class Nic:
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
        return self._cycles_at(lambda: bracket(raw_ns))

    def exact_cycles(self):
        """With no bracket for an error to hide in. It needs an honest `precise=1`."""
        return self._cycles_at(lambda: self._cross_timestamp()[1])

    def exact_phc(self):
        return self._cross_timestamp()[0]

    def _cross_timestamp(self):
        """The PHC and CLOCK_MONOTONIC_RAW, at one instant."""
        with open(self.ptp, "rb", buffering=0) as device:
            reply = fcntl.ioctl(device, PTP_SYS_OFFSET_PRECISE, bytes(64))
        phc, real, raw = (s * 10**9 + ns for s, ns in struct.iter_unpack("=qI4x", reply[:48]))
        return [Truth(stamp, real - TICK_NS, real + TICK_NS) for stamp in (phc, raw)]

    def _cycles_at(self, read_raw):
        while True:
            terms = (self.folder / "oscillator").read_text()
            truth = read_raw()
            if terms == (self.folder / "oscillator").read_text():
                origin_ns, origin, nanohertz, mask = map(int, terms.split())
                count = origin + (truth.stamp - origin_ns) * nanohertz // 10**18
                return truth._replace(stamp=count & mask)

    def phc(self):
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
    run("modprobe", "fakephc", f"nics={nics}", "drift_ppb=25000", *parameters)
    run("udevadm", "settle")
    try:
        yield
    finally:
        run("rmmod", "fakephc")


def set_parameter(name, value):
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
    """`constant` sets the TAI offset. `offset` slews by that many µs, at 500 ppm."""
    timex = _Timex(modes=sum(_MODES[name] for name in fields), **fields)
    assert ctypes.CDLL(None).adjtimex(ctypes.byref(timex)) >= 0


def step_by(by_ns):
    """Exactly, to a microsecond. Between a reading and a setting, the guest may be held up."""
    seconds, microseconds = divmod(by_ns // 1000, 10**6)
    timex = _Timex(modes=ADJ_SETOFFSET, s=seconds, us=microseconds)
    assert ctypes.CDLL(None).adjtimex(ctypes.byref(timex)) >= 0
