"""Builds emulated hosts for tests/rigs/phc, with their sysfs, NIC faults and true clock values.

A `Host` is a folder with a sysfs tree, device nodes, and a `state` file that every process maps.
The ctypes structures here mirror those of host.h, which describes their fields. Setting a field
takes effect at once in every process, so a test can inject a fault while the daemon runs.
"""

import bisect
import contextlib
import ctypes
import enum
import functools
import itertools
import mmap
import os
import shutil
import struct
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.harness import ROOT, bracket, compile_c, raw_ns, wait_for

S = 10**9
#: These must equal the macros of the same names in host.h.
SLOTS, LOG_SIZE, SHIFT = 256, 2**20, 23
#: The mmap offset of each driver's clock page.
MLX5_PAGE_AT, IONIC_PAGE_AT = 0x700 * mmap.PAGESIZE, 5 * mmap.PAGESIZE
#: The overflow period that a clock page advertises. It is long because a test may stop refreshes.
PAGE_REFRESH_NS = 500 * S
#: How often the page of a function that has no counter register is really refreshed.
REFRESH_S = 0.2
#: The asynchronous verbs event IBV_EVENT_DEVICE_FATAL, as the kernel delivers it.
DEVICE_FATAL = struct.pack("=QI4x", 0, 8)

Request = enum.IntEnum(
    "Request",
    "OPEN GETCAPS BASIC EXTENDED PRECISE EXTENDED_CYCLES PRECISE_CYCLES GETTIME ADJTIME UNKNOWN",
    start=0,
)
#: The requests that read the device's clock.
READS = tuple(Request(n) for n in range(Request.BASIC, Request.GETTIME + 1))


class Call(NamedTuple):
    """One logged request to a PHC. `reads` counts its device reads, and `error` is its errno."""

    phc: int
    pid: int
    request: Request
    reads: int
    error: int
    raw_ns: int


def int64_fields(names):
    """Return ctypes fields of 64 bits for these space-separated names."""
    return [(name, ctypes.c_int64) for name in names.split()]


class SharedStructure(ctypes.Structure):
    """A structure in the host's shared `state` file."""

    def set(self, **fields):
        """Set these fields, and return self."""
        for name, value in fields.items():
            getattr(self, name)  # raises for a misspelt name, which would inject no fault
            setattr(self, name, value)
        return self


class Counter(SharedStructure):
    """A card's free-running cycle counter, which is an exact function of CLOCK_MONOTONIC_RAW."""

    _fields_ = int64_fields(
        "start_raw_ns start_cycles khz drift_ppb register_is_stuck register_reads_zeros"
    )

    def at(self, raw_ns):
        """Return the count at a time of CLOCK_MONOTONIC_RAW, as `cycles_at` in host.h does."""
        scaled = (raw_ns - self.start_raw_ns) * self.khz * (S + self.drift_ppb)
        return self.start_cycles + scaled // 10**15

    def truth(self, bits=63):
        """Return a `Truth` for the current count, cut to `bits`."""
        return bracket(raw_ns, lambda ns: self.at(ns) % 2**bits)


class Phc(SharedStructure):
    """A PTP hardware clock that is derived from a `Counter`, with its capabilities and faults."""

    _fields_ = int64_fields(
        """counter_slot start_ns mult steered_ppb tick_ns read_ns
        has_extended has_clock_choice has_precise has_cycles
        ration rationed_second rationed_reads is_busy is_removed
        precise_lacks_raw precise_error_ns extended_ignores_clock before_error_ns after_error_ns"""
    )

    @property
    def path(self):
        return f"/dev/ptp{self.index}"

    def at(self, raw_ns):
        """Return the PHC's time at a time of CLOCK_MONOTONIC_RAW."""
        cycles = self.counter.at(raw_ns - raw_ns % self.tick_ns) - self.counter.start_cycles
        return self.start_ns + (cycles * self.mult >> SHIFT)

    def truth(self):
        """Return a `Truth` for the PHC's current time."""
        return bracket(raw_ns, self.at)

    def calls(self, *requests, since_ns=0):
        """Return this PHC's logged calls of the given kinds, or of every kind if none is given."""
        return [
            call
            for call in self.host.calls()
            if call.phc == self.slot and call.raw_ns >= since_ns
            if not requests or call.request in requests
        ]

    def reads(self, since_ns=0):
        """Return the number of device reads since a time of CLOCK_MONOTONIC_RAW."""
        return sum(call.reads for call in self.calls(since_ns=since_ns))

    def wait_for_calls(self, count, *requests):
        """Wait for at least `count` further calls of these kinds, and return them."""
        since_ns = raw_ns()
        wait_for(lambda: len(self.calls(*requests, since_ns=since_ns)) >= count, "calls to a PHC")
        return self.calls(*requests, since_ns=since_ns)

    def set_virtual_clocks(self, count):
        """Add virtual clocks or remove the newest, as a write to `n_vclocks` does. Return them.

        Each starts from 0 at a rate of its own, and has this PHC's counter and ioctls.
        """
        while len(self.virtual_clocks) > count:
            self.virtual_clocks.pop().remove()
        while len(self.virtual_clocks) < count:
            steered_ppb = 1000 * (len(self.virtual_clocks) + 1)
            clock = self.host.phc(
                (self.host.sys / f"class/ptp/ptp{self.index}").resolve(),
                self.counter,
                f"ptp{self.index}_virt",
                steered_ppb,
                start_ns=self.counter.start_raw_ns - raw_ns() + S // 1000,
                has_extended=self.has_extended,
                has_precise=self.has_precise,
            )
            self.virtual_clocks.append(clock)
        return list(self.virtual_clocks)

    def remove(self):
        """Unplug the PHC: requests fail, and it leaves ethtool's answers, sysfs and /dev."""
        self.set_virtual_clocks(0)
        self.is_removed = True
        for answer in self.host.root.glob("ethtool/*"):
            if int(answer.read_text()) == self.index:
                self.host.write(answer, -1)
        self.host.unlist("ptp", f"ptp{self.index}")
        (self.host.root / self.path[1:]).unlink()


def busiest_second(calls):
    """Return the most device reads that these calls made within any one second."""
    calls = sorted(calls, key=lambda call: call.raw_ns)
    times = [call.raw_ns for call in calls]
    totals = [0, *itertools.accumulate(call.reads for call in calls)]
    ends = (bisect.bisect_left(times, at_ns + S) for at_ns in times)
    return max((totals[end] - totals[start] for start, end in enumerate(ends)), default=0)


class Function(SharedStructure):
    """An RDMA device: one PCI function or sub-function, with its uverbs node."""

    _fields_ = int64_fields(
        "counter_slot is_ionic page_at has_register tells_rate tells_real_time is_removed"
    )

    @property
    def contexts_opened(self):
        """The number of verbs contexts that have been opened on this function so far."""
        return self.host.state.contexts_opened[self.slot]

    def publish_page(self, page_less_phc_ns=0):
        """Rewrite the clock page from the counter's current value, under the page's sequence lock.

        `page_less_phc_ns` is the page's time minus the PHC's. On a real card the two can differ
        only in real-time mode.
        """
        phc, cycles = self.phc, self.phc.counter.at(raw_ns())
        ns, frac = divmod((cycles - phc.counter.start_cycles) * phc.mult, 2**SHIFT)
        fields = phc.start_ns + ns + page_less_phc_ns, cycles, frac, phc.mult, SHIFT
        body = struct.pack("=4xQQQIIQQ", *fields, 2**self.page_bits - 1, PAGE_REFRESH_NS)
        with self.node.open("r+b", buffering=0) as node:
            (sign,) = struct.unpack("=I", os.pread(node.fileno(), 4, self.page_at))
            os.pwrite(node.fileno(), struct.pack("=I", sign + 1), self.page_at)
            os.pwrite(node.fileno(), body, self.page_at + 4)
            os.pwrite(node.fileno(), struct.pack("=I", sign + 2), self.page_at)

    def start_refreshes(self, page_less_phc_ns=0):
        """Refresh the page from a thread, as the driver's worker does, until the node is gone."""
        stopped = threading.Event()

        def refresh():
            with contextlib.suppress(FileNotFoundError):
                while not stopped.wait(REFRESH_S):
                    self.publish_page(page_less_phc_ns)

        self._refresher = stopped, threading.Thread(target=refresh, daemon=True)
        self._refresher[1].start()

    def stop_refreshes(self):
        """Leave the page as it is from now on."""
        if refresher := getattr(self, "_refresher", None):
            refresher[0].set()
            refresher[1].join()

    def remove(self):
        """Unplug the function: requests fail, a fatal event is sent, and its files are removed."""
        self.stop_refreshes()
        self.is_removed = True
        (self.host.root / f"events/{self.slot}").write_bytes(DEVICE_FATAL)
        self.host.unlist("infiniband", self.name)
        self.host.unlist("infiniband_verbs", self.node.name)
        self.node.unlink()


class State(SharedStructure):
    """The whole of the `state` file, which is `struct host` in host.h."""

    _fields_ = (
        *int64_fields("rtnl_is_held rtnl_waiters ethtool_calls"),
        ("contexts_opened", ctypes.c_int64 * SLOTS),
        ("counters", Counter * SLOTS),
        ("phcs", Phc * SLOTS),
        ("functions", Function * SLOTS),
        *int64_fields("calls"),
        ("log", ctypes.c_int64 * len(Call._fields) * LOG_SIZE),
    )


class Nic(NamedTuple):
    """A NIC's device folder in sysfs, its PHC, and its RDMA function if it has one."""

    folder: Path
    phc: Phc
    function: Function | None = None

    @property
    def counter(self):
        return self.phc.counter


@functools.cache
def _built():
    """Compile the preloaded library once, and return the temporary directory that holds it."""
    folder, sources = tempfile.TemporaryDirectory(), (ROOT / "tests/rigs/phc").glob("*.c")
    compile_c(f"{folder.name}/shim.so", *sources, "-shared", "-fPIC", "-U_FORTIFY_SOURCE")
    return folder


class Host:
    """An emulated host in the folder `root`, which has no devices until a test adds them.

    A program that runs with `env` sees this host's devices instead of the real machine's.
    """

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
        """Return every request that any process has made to this host's PHCs."""
        while (call := Call(*self.state.log[len(self._calls)])).raw_ns:
            self._calls.append(call._replace(request=Request(call.request)))
        return self._calls

    def set_clocksources(self, *names):
        """Set the available kernel clock sources. The first becomes the current one."""
        folder = "sys/devices/system/clocksource/clocksource0"
        self.write(f"{folder}/available_clocksource", " ".join(names))
        self.write(f"{folder}/current_clocksource", names[0])

    def new_address(self):
        """Return the PCI address of another card, for a test that has several."""
        return f"0000:{next(self._buses):02x}:00.0"

    # Whole NICs

    def nic(self, netdev, address, driver, **phc_fields):
        """Add a network port with its own PHC and no RDMA function."""
        folder = self.device(address, driver)
        phc = self.phc(folder, **phc_fields)
        self.netdev(netdev, folder, phc)
        return Nic(folder, phc)

    def rdma_nic(self, name, netdev, address, driver="mlx5_core", phc=None, physfn=None, **fields):
        """Add a network port with an RDMA function, and a new PHC unless `phc` is given."""
        folder = self.device(address, driver, physfn=physfn)
        phc = phc or self.phc(folder, self.counter(156_250))
        self.netdev(netdev, folder, phc)
        return Nic(folder, phc, self.function(name, folder, phc, **fields))

    def sub_function(self, name, netdev, parent, number):
        """Add an mlx5 sub-function of `parent`. Its PHC is under the parent's PCI device."""
        folder = self.device(f"mlx5_core.sf.{number}", "mlx5_core.sf", parent.folder)
        phc = self.phc(parent.folder, parent.counter)
        self.netdev(netdev, folder, phc)
        return Nic(folder, phc, self.function(name, folder, phc))

    def shared_card(self, count, bus=3, first_number=0):
        """Add `count` mlx5 functions in real-time mode that share one PHC, and return them.

        The PHC has no parent device in sysfs. The first function is physical, and the rest are its
        VFs. Their names begin at mlx5_`first_number`.
        """
        phc, nics = self.phc(None, self.counter(10**6), clock_name="mlx5_ptp"), []
        for i in range(count):
            names = (
                f"mlx5_{first_number + i}",
                f"enp{bus}s0v{i}",
                f"0000:{bus:02x}:{i // 8:02x}.{i % 8}",
            )
            physfn = nics[0].folder if nics else None
            nics.append(self.rdma_nic(*names, phc=phc, physfn=physfn, tells_real_time=True))
        return nics

    # The parts of a NIC

    def device(self, name, driver, parent=None, physfn=None):
        """Add a device that is bound to `driver`, and return its sysfs folder.

        It is a PCI function if `name` is a PCI address, an auxiliary device if it has a `parent`,
        and otherwise a platform device. `physfn` is the folder of a VF's physical function.
        """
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
        """Add a cycle counter, and return it."""
        counter = self._take("counters")
        # Each counter starts from a different count, so that a stamp converted with the wrong
        # counter's clock gives a wrong time.
        start_cycles = (counter.slot + 1) * 7_654_321_987
        return counter.set(
            start_raw_ns=raw_ns() - S, start_cycles=start_cycles, khz=khz, drift_ppb=drift_ppb
        )

    def phc(self, parent, counter=None, clock_name="", steered_ppb=0, **fields):
        """Add a PHC under the device folder `parent`, and return it.

        It takes the lowest free index, as in the kernel. The host's first PHC shows roughly TAI,
        and each later PHC is a further 99 s ahead.
        """
        phc = self._take("phcs")
        phc.counter = counter = counter or self.counter()
        phc.index, phc.virtual_clocks = self._free_number("ptp", "ptp"), []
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
        """Add an RDMA function whose clock page follows `phc`, and return it.

        It behaves as ionic if that is the driver of `parent`, and otherwise as mlx5.
        """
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
        if not function.set(**fields).has_register and function.page_at:
            function.start_refreshes(page_less_phc_ns)
        self.write(f"events/{function.slot}", "").write_bytes(b"")
        self._list("infiniband_verbs", node, parent, ibdev=name)
        self._list("infiniband", name, parent, node_guid=f"0200:0000:0000:{function.slot:04x}")
        return function

    def netdev(self, name, parent, phc, is_up=True, **files):
        """Add a network interface for which ethtool reports `phc`, or no PHC if that is None.

        `files` are further sysfs attributes. This returns the interface's sysfs folder.
        """
        self.write(f"ethtool/{name}", phc.index if phc else -1)
        state = {"operstate": "up" if is_up else "down", "carrier_up_count": int(is_up)}
        return self._list("net", name, parent, **state, **files)

    def link_up(self, netdev, phc):
        """Bring an interface's link up, and make ethtool report this PHC for it."""
        folder = self.sys / "class/net" / netdev
        self.write(f"ethtool/{netdev}", phc.index)
        self.write(folder / "carrier_up_count", int((folder / "carrier_up_count").read_text()) + 1)
        self.write(folder / "operstate", "up")

    def vlan(self, lower, number, phc):
        """Add a VLAN interface on top of the interface `lower`."""
        folder = self.netdev(f"{lower}.{number}", None, phc, uevent="DEVTYPE=vlan")
        self._link(folder / f"lower_{lower}", (self.sys / "class/net" / lower).resolve())

    def bond(self, name, *ports, phc=None):
        """Add a bonding interface over the interfaces `ports`."""
        self.netdev(name, None, phc, **{"uevent": "DEVTYPE=bond", "bonding/slaves": ""})
        for port in ports:
            self.enslave(name, port)

    def enslave(self, bond, port):
        """Make the interface `port` a member of a bond."""
        upper, lower = ((self.sys / "class/net" / name).resolve() for name in (bond, port))
        members = (upper / "bonding/slaves").read_text().split()
        self.write(upper / "bonding/slaves", " ".join([*members, port]))
        self._link(upper / f"lower_{port}", lower)
        self._link(lower / "master", upper)

    def unlist(self, kind, name):
        """Remove an entry, and its folder, from the sysfs class `kind`."""
        link = self.sys / "class" / kind / name
        folder = link.resolve()
        # The link is kept elsewhere, because sysfs never gives a new entry an old one's inode.
        link.rename(self.root / f"unlisted-{link.lstat().st_ino}")
        shutil.rmtree(folder)

    def _list(self, kind, name, parent, **files):
        """Add an entry to the sysfs class `kind`, and return its folder.

        The link in the class is made last, so that a running daemon never finds a partial entry.
        """
        # As in the kernel's get_device_parent, a child of a class device lies directly within it.
        is_nested = parent and parent.parent.name == kind
        folder = (parent if is_nested else (parent or self.sys / "devices/virtual") / kind) / name
        for file, text in files.items():
            self.write(folder / file, text)
        if parent:
            self._link(folder / "device", parent)
        self._link(self.sys / "class" / kind / name, folder)
        return folder

    def _take(self, kind):
        """Return the next unused structure in the array `kind` of the shared state."""
        slot = next(self._slots[kind])
        taken = getattr(self.state, kind)[slot]
        taken.host, taken.slot = self, slot
        return taken

    def _free_number(self, kind, prefix):
        folder = self.sys / "class" / kind
        return next(n for n in itertools.count() if not (folder / f"{prefix}{n}").exists())

    def write(self, path, text):
        """Atomically replace a file under the host's root with one line, and return its path."""
        path, draft = self.root / path, self.root / "draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{text}\n")
        return draft.replace(path)

    @staticmethod
    def _link(link, target):
        """Make a link as the kernel does: relative, and ending in the target's name."""
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.join(os.path.relpath(target.parent, link.parent), target.name))
