"""Made-up hosts for tests/rigs/phc: their sysfs, their devices' faults, and the truth.

The structures are those of host.h. Setting a field takes effect at once, in every process.
"""

import bisect
import ctypes
import enum
import functools
import itertools
import mmap
import os
import shutil
import struct
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.harness import ROOT, bracket, compile_c, raw_ns, wait_for

S = 10**9
SLOTS, LOG_SIZE, SHIFT = 256, 2**20, 23
MLX5_PAGE_AT, IONIC_PAGE_AT = 0x700 * mmap.PAGESIZE, 5 * mmap.PAGESIZE
#: Nothing refreshes a clock page unless a test does, so it claims to need that seldom.
PAGE_REFRESH_NS = 500 * S
DEVICE_FATAL = struct.pack("=QI4x", 0, 8)

Request = enum.IntEnum(
    "Request",
    "OPEN GETCAPS BASIC EXTENDED PRECISE EXTENDED_CYCLES PRECISE_CYCLES GETTIME ADJTIME UNKNOWN",
    start=0,
)
#: Those that reach the device.
READS = tuple(Request(n) for n in range(Request.BASIC, Request.GETTIME + 1))


class Call(NamedTuple):
    """One request to a PHC."""

    phc: int
    pid: int
    request: Request
    reads: int
    error: int
    raw_ns: int


def words(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class Shared(ctypes.Structure):
    def set(self, **fields):
        for name, value in fields.items():
            getattr(self, name)  # a misspelt fault would else be no fault
            setattr(self, name, value)
        return self


class Counter(Shared):
    """A card's oscillator."""

    _fields_ = words(
        "start_raw_ns start_cycles khz drift_ppb register_is_stuck register_reads_zeros"
    )

    def at(self, raw_ns):
        scaled = (raw_ns - self.start_raw_ns) * self.khz * (S + self.drift_ppb)
        return self.start_cycles + scaled // 10**15

    def truth(self, bits=63):
        return bracket(raw_ns, lambda ns: self.at(ns) % 2**bits)


class Phc(Shared):
    _fields_ = words(
        """counter_slot start_ns mult steered_ppb tick_ns read_ns
        has_extended has_clock_choice has_precise has_cycles
        ration rationed_second rationed_reads is_busy is_removed
        precise_lacks_raw precise_error_ns extended_ignores_clock before_error_ns after_error_ns"""
    )

    @property
    def path(self):
        return f"/dev/ptp{self.index}"

    def at(self, raw_ns):
        cycles = self.counter.at(raw_ns - raw_ns % self.tick_ns) - self.counter.start_cycles
        return self.start_ns + (cycles * self.mult >> SHIFT)

    def truth(self):
        return bracket(raw_ns, self.at)

    def calls(self, *requests, since_ns=0):
        """Those of these kinds, or of any."""
        return [
            call
            for call in self.host.calls()
            if call.phc == self.slot and call.raw_ns >= since_ns
            if not requests or call.request in requests
        ]

    def reads(self, since_ns=0):
        return sum(call.reads for call in self.calls(since_ns=since_ns))

    def wait_for_calls(self, count, *requests):
        """Return at least so many more."""
        since_ns = raw_ns()
        wait_for(lambda: len(self.calls(*requests, since_ns=since_ns)) >= count, "calls to a PHC")
        return self.calls(*requests, since_ns=since_ns)

    def remove(self):
        self.is_removed = True
        for answer in self.host.root.glob("ethtool/*"):
            if int(answer.read_text()) == self.index:
                self.host.write(answer, -1)
        self.host.unlist("ptp", f"ptp{self.index}")
        (self.host.root / self.path[1:]).unlink()


def busiest_second(calls):
    """The most reads that these calls made within any one second."""
    calls = sorted(calls, key=lambda call: call.raw_ns)
    times = [call.raw_ns for call in calls]
    totals = [0, *itertools.accumulate(call.reads for call in calls)]
    ends = (bisect.bisect_left(times, at_ns + S) for at_ns in times)
    return max((totals[end] - totals[start] for start, end in enumerate(ends)), default=0)


class Function(Shared):
    """An RDMA function."""

    _fields_ = words(
        "counter_slot is_ionic page_at has_register tells_rate tells_real_time is_removed"
    )

    @property
    def contexts_opened(self):
        return self.host.state.contexts_opened[self.slot]

    def publish_page(self, page_less_phc_ns=0):
        """Anchor the page at this moment. Only in real-time mode can it differ from the PHC."""
        phc, cycles = self.phc, self.phc.counter.at(raw_ns())
        ns, frac = divmod((cycles - phc.counter.start_cycles) * phc.mult, 2**SHIFT)
        fields = phc.start_ns + ns + page_less_phc_ns, cycles, frac, phc.mult, SHIFT
        body = struct.pack("=4xQQQIIQQ", *fields, 2**self.page_bits - 1, PAGE_REFRESH_NS)
        with self.node.open("r+b", buffering=0) as node:
            (sign,) = struct.unpack("=I", os.pread(node.fileno(), 4, self.page_at))
            os.pwrite(node.fileno(), struct.pack("=I", sign + 1), self.page_at)
            os.pwrite(node.fileno(), body, self.page_at + 4)
            os.pwrite(node.fileno(), struct.pack("=I", sign + 2), self.page_at)

    def remove(self):
        self.is_removed = True
        (self.host.root / f"events/{self.slot}").write_bytes(DEVICE_FATAL)
        self.host.unlist("infiniband", self.name)
        self.host.unlist("infiniband_verbs", self.node.name)
        self.node.unlink()


class State(Shared):
    _fields_ = (
        *words("rtnl_is_held rtnl_waiters ethtool_calls"),
        ("contexts_opened", ctypes.c_int64 * SLOTS),
        ("counters", Counter * SLOTS),
        ("phcs", Phc * SLOTS),
        ("functions", Function * SLOTS),
        *words("calls"),
        ("log", ctypes.c_int64 * len(Call._fields) * LOG_SIZE),
    )


class Nic(NamedTuple):
    folder: Path
    phc: Phc
    function: Function | None = None

    @property
    def counter(self):
        return self.phc.counter


@functools.cache
def _built():
    folder, sources = tempfile.TemporaryDirectory(), (ROOT / "tests/rigs/phc").glob("*.c")
    compile_c(f"{folder.name}/shim.so", *sources, "-shared", "-fPIC", "-U_FORTIFY_SOURCE")
    return folder


class Host:
    """A program that has `env` sees this host's devices, and none of the real one's."""

    def __init__(self, root):
        self.root, self.sys = Path(root), Path(root, "sys")
        self.env = {
            "FAKENIC_ROOT": self.root,
            "SYSFS_PATH": self.sys,
            "LD_PRELOAD": f"{_built().name}/shim.so",
        }
        self.root.mkdir(exist_ok=True)
        with (self.root / "state").open("w+b") as file:
            file.truncate(ctypes.sizeof(State))
            self.state = State.from_buffer(mmap.mmap(file.fileno(), 0))
        self._slots = {kind: itertools.count() for kind in ("counters", "phcs", "functions")}
        self._calls, self._buses = [], itertools.count(0x10)
        self.set_clocksources("tsc", "hpet")

    def calls(self):
        while (call := Call(*self.state.log[len(self._calls)])).raw_ns:
            self._calls.append(call._replace(request=Request(call.request)))
        return self._calls

    def set_clocksources(self, *names):
        """The first is in use."""
        folder = "sys/devices/system/clocksource/clocksource0"
        self.write(f"{folder}/available_clocksource", " ".join(names))
        self.write(f"{folder}/current_clocksource", names[0])

    def new_address(self):
        """Return the PCI address of another card, for a test that has several."""
        return f"0000:{next(self._buses):02x}:00.0"

    # Whole NICs

    def nic(self, netdev, address, driver, **phc_fields):
        """A port with a PHC of its own, and no RDMA function."""
        folder = self.device(address, driver)
        phc = self.phc(folder, **phc_fields)
        self.netdev(netdev, folder, phc)
        return Nic(folder, phc)

    def rdma_nic(self, name, netdev, address, driver="mlx5_core", phc=None, physfn=None, **fields):
        """Unless it is given one to share, it has a PHC of its own."""
        folder = self.device(address, driver, physfn=physfn)
        phc = phc or self.phc(folder, self.counter(156_250))
        self.netdev(netdev, folder, phc)
        return Nic(folder, phc, self.function(name, folder, phc, **fields))

    def sub_function(self, name, netdev, parent, number):
        """Its PHC is listed under the parent's PCI device."""
        folder = self.device(f"mlx5_core.sf.{number}", "mlx5_core.sf", parent.folder)
        phc = self.phc(parent.folder, parent.counter)
        self.netdev(netdev, folder, phc)
        return Nic(folder, phc, self.function(name, folder, phc))

    def shared_card(self, count, bus=3):
        """mlx5 functions in real-time mode, whose one PHC has no parent. All but one are VFs."""
        phc, nics = self.phc(None, self.counter(10**6), clock_name="mlx5_ptp"), []
        for i in range(count):
            names = f"mlx5_{i}", f"enp{bus}s0v{i}", f"0000:{bus:02x}:{i // 8:02x}.{i % 8}"
            physfn = nics[0].folder if nics else None
            nics.append(self.rdma_nic(*names, phc=phc, physfn=physfn, tells_real_time=True))
        return nics

    # Their parts

    def device(self, name, driver, parent=None, physfn=None):
        """A PCI function if its name is an address, else a platform's or a parent's device."""
        is_pci = name.startswith("0000:")
        bus = "pci" if is_pci else "auxiliary" if parent else "platform"
        folder = (parent or self.sys / "devices" / (f"pci{name[:7]}" if is_pci else bus)) / name
        folder.mkdir(parents=True)
        (self.sys / "bus" / bus / "drivers" / driver).mkdir(parents=True, exist_ok=True)
        self._link(folder / "driver", self.sys / "bus" / bus / "drivers" / driver)
        self._link(folder / "subsystem", self.sys / "bus" / bus)
        if physfn:
            self._link(folder / "physfn", physfn)
        return folder

    def counter(self, khz=10**6, drift_ppb=12_345):
        counter = self._take("counters")
        # Each has another count, so that a stamp can't pass for another counter's.
        start_cycles = (counter.slot + 1) * 7_654_321_987
        return counter.set(
            start_raw_ns=raw_ns() - S, start_cycles=start_cycles, khz=khz, drift_ppb=drift_ppb
        )

    def phc(self, parent, counter=None, clock_name="", steered_ppb=0, **fields):
        """It takes the lowest free number, as in the kernel. The first tells about TAI."""
        phc = self._take("phcs")
        phc.counter = counter = counter or self.counter()
        phc.index = self._free_number("ptp", "ptp")
        phc.set(
            counter_slot=counter.slot,
            start_ns=time.time_ns() - (raw_ns() - counter.start_raw_ns) + (37 + phc.slot * 99) * S,
            mult=round((10**6 << SHIFT) / counter.khz * (1 + steered_ppb / S)),
            steered_ppb=steered_ppb,
            tick_ns=1,
            has_extended=True,
            has_clock_choice=True,
        ).set(**fields)
        self.write(phc.path[1:], phc.slot)
        self._list("ptp", f"ptp{phc.index}", parent, clock_name=clock_name or f"clock {phc.slot}")
        return phc

    def function(self, name, parent, phc, page_bits=None, page_less_phc_ns=0, **fields):
        is_ionic = (parent / "driver").resolve().name == "ionic"
        function = self._take("functions").set(
            counter_slot=phc.counter.slot,
            is_ionic=is_ionic,
            page_at=IONIC_PAGE_AT if is_ionic else MLX5_PAGE_AT,
            has_register=not is_ionic,
            tells_rate=not is_ionic,
        )
        function.name, function.phc = name, phc
        function.page_bits = page_bits or (48 if is_ionic else 41)
        node = f"uverbs{self._free_number('infiniband_verbs', 'uverbs')}"
        function.node = self.write(f"dev/infiniband/{node}", function.slot)
        os.truncate(function.node, function.page_at + mmap.PAGESIZE)
        function.publish_page(page_less_phc_ns)
        function.set(**fields)
        self.write(f"events/{function.slot}", "").write_bytes(b"")
        self._list("infiniband_verbs", node, parent, ibdev=name)
        self._list("infiniband", name, parent, node_guid=f"0200:0000:0000:{function.slot:04x}")
        return function

    def netdev(self, name, parent, phc, is_up=True, **files):
        """ethtool names `phc`, which may be None."""
        self.write(f"ethtool/{name}", phc.index if phc else -1)
        state = {"operstate": "up" if is_up else "down", "carrier_up_count": int(is_up)}
        return self._list("net", name, parent, **state, **files)

    def link_up(self, netdev, phc):
        """The link comes up, and from now on ethtool names this PHC."""
        folder = self.sys / "class/net" / netdev
        self.write(f"ethtool/{netdev}", phc.index)
        self.write(folder / "carrier_up_count", int((folder / "carrier_up_count").read_text()) + 1)
        self.write(folder / "operstate", "up")

    def vlan(self, lower, number, phc):
        folder = self.netdev(f"{lower}.{number}", None, phc, uevent="DEVTYPE=vlan")
        self._link(folder / f"lower_{lower}", (self.sys / "class/net" / lower).resolve())

    def bond(self, name, *ports, phc=None):
        files = {"uevent": "DEVTYPE=bond", "bonding/slaves": " ".join(ports)}
        folder = self.netdev(name, None, phc, **files)
        for port in ((self.sys / "class/net" / port).resolve() for port in ports):
            self._link(folder / f"lower_{port.name}", port)
            self._link(port / "master", folder)

    def unlist(self, kind, name):
        link = self.sys / "class" / kind / name
        folder = link.resolve()
        link.unlink()
        shutil.rmtree(folder)

    def _list(self, kind, name, parent, **files):
        """Add an entry to a class of sysfs. It is whole by the time that the class has it."""
        folder = (parent or self.sys / "devices/virtual") / kind / name
        for file, text in files.items():
            self.write(folder / file, text)
        if parent:
            self._link(folder / "device", parent)
        self._link(self.sys / "class" / kind / name, folder)
        return folder

    def _take(self, kind):
        slot = next(self._slots[kind])
        taken = getattr(self.state, kind)[slot]
        taken.host, taken.slot = self, slot
        return taken

    def _free_number(self, kind, prefix):
        folder = self.sys / "class" / kind
        return next(n for n in itertools.count() if not (folder / f"{prefix}{n}").exists())

    def write(self, path, text):
        path, draft = self.root / path, self.root / "draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{text}\n")
        return draft.replace(path)

    @staticmethod
    def _link(link, target):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))
