"""The fakephc module's NICs, and the truth about their counters."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

from tests.harness import bracket, raw_ns, run

# Whatever imports this may set clocks. A container would set the host's.
assert "systemd.unit=lab-job.service" in Path("/proc/cmdline").read_text(), "only in the QEMU guest"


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

    def cycles(self):
        while True:
            terms = (self.folder / "oscillator").read_text()
            truth = bracket(raw_ns)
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
def fakephc(*parameters):
    run("modprobe", "fakephc", "nics=ionic,mlx5", "drift_ppb=25000", *parameters)
    run("udevadm", "settle")
    try:
        yield
    finally:
        run("rmmod", "fakephc")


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


def adjtimex(**fields):
    """`constant` sets the TAI offset."""
    timex = _Timex(modes=sum(_MODES[name] for name in fields), **fields)
    assert ctypes.CDLL(None).adjtimex(ctypes.byref(timex)) >= 0
