"""The NICs of the drivers' guest, which Linux's own igb and e1000e drivers run.

A `Phc` is read between two readings of the system clock that the kernel takes. A `Wire` sends a
frame from one igb to the other, and brackets each hardware stamp with the kernel's software stamps.
Neither uses phcsyncd's code, so each gives a `Truth` against which an answer can be checked.
"""

import contextlib
import fcntl
import mmap
import os
import socket
import struct
import time
from array import array
from pathlib import Path

from tests.support.harness import Truth, run, wait_for

# Whatever imports this may set clocks. A container would set the host's.
assert "systemd.unit=lab-job.service" in Path("/proc/cmdline").read_text(), "only in the QEMU guest"

PTP_SYS_OFFSET, PTP_SYS_OFFSET_EXTENDED = 0x43403D05, 0xC4C03D09
SIOCSHWTSTAMP, HWTSTAMP_TX_ON, HWTSTAMP_FILTER_PTP_V2_EVENT = 0x89B0, 1, 12
SO_TIMESTAMPING = 37
#: The SOF_TIMESTAMPING flags.
TX_HARDWARE, TX_SOFTWARE, RX_HARDWARE, RX_SOFTWARE, SOFTWARE, RAW_HARDWARE = 1, 2, 4, 8, 16, 64
OPT_TSONLY, OPT_TX_SWHW, BIND_PHC = 1 << 11, 1 << 14, 1 << 15
PTP_ETHERTYPE = 0x88F7
#: A PTP Sync, which is the only frame that QEMU's igb stamps on receipt.
SYNC_FRAME = bytes.fromhex("ffffffffffff 020000000001 88f7 0002002c 63").ljust(61, b"\0")


class Phc:
    """A PTP hardware clock, given by its device's name, such as ptp0."""

    def __init__(self, name):
        self.name, self.index = name, int(name.removeprefix("ptp"))
        self.path, self._folder = f"/dev/{name}", Path("/sys/class/ptp", name)

    def read(self):
        """Return the clock's value, in the tightest bracket that the kernel can give."""
        with open(self.path, "rb", buffering=0) as device:
            try:
                times = _one_sample(device, PTP_SYS_OFFSET_EXTENDED)
            except OSError:
                times = _one_sample(device, PTP_SYS_OFFSET)
        before_ns, stamp, after_ns = times
        return Truth(stamp, before_ns, after_ns)

    def phc_ctl(self, *words):
        run("phc_ctl", "-q", self.path, "--", *words)

    def set_virtual_clocks(self, count):
        """Give this clock `count` virtual clocks, and return them."""
        (self._folder / "n_vclocks").write_text(str(count))
        return [Phc(folder.name) for folder in self._folder.glob("ptp[0-9]*")]


def _one_sample(device, request):
    """Return the three times of one sample, which both of the ioctls lay out in the same way."""
    reply = bytearray(request >> 16 & 0x3FFF)  # An ioctl's number holds the size of its argument.
    struct.pack_into("I", reply, 0, 1)
    fcntl.ioctl(device, request, reply)
    return [s * 10**9 + ns for s, ns in struct.iter_unpack("qI4x", reply[16:64])]


class Netdev:
    """A network device, and the name that phcsyncd gives its PHC."""

    def __init__(self, name):
        self.name, self.clock = name, f"{name}.phc"
        self.device = Path("/sys/class/net", name, "device")

    @property
    def phc(self):
        """The device's PHC, whose number may change when the driver is bound again."""
        [name] = os.listdir(self.device / "ptp")
        return Phc(name)

    def set_link(self, *words):
        run("ip", "link", "set", self.name, *words)

    def wait_for_carrier(self):
        state = Path("/sys/class/net", self.name, "operstate")
        wait_for(lambda: state.read_text() == "up\n", f"{self.name}'s carrier")


#: run-guest.sh wires the two igb NICs to each other, and likewise the two e1000e NICs.
IGB_A, IGB_B, E1000E_A, E1000E_B = (Netdev(f"enp{slot}s0") for slot in range(1, 5))


def bring_up(*netdevs):
    """Wait until udev has named the NICs, and then until these have a link."""
    run("udevadm", "settle")
    for netdev in netdevs:
        netdev.set_link("up")
    for netdev in netdevs:
        netdev.wait_for_carrier()


class IgbRegisters:
    """Makes up for two gaps in QEMU's model of the 82576. Neither method touches the clock."""

    RXSATRH, TSYNCRXCFG = 0xB630, 0x5F50

    def __init__(self, netdev):
        with open(netdev.device / "resource0", "r+b") as bar:
            self._words = memoryview(mmap.mmap(bar.fileno(), 0x10000)).cast("I")

    def rearm(self):
        """Let it stamp another received frame. It waits for a read that Linux never makes."""
        return self._words[self.RXSATRH // 4]

    def stamp_only(self, first_byte):
        """Have it stamp the PTP messages that begin with this transportSpecific and type.

        It stamps only one kind, which Linux leaves as plain PTP's Sync.
        """
        self._words[self.TSYNCRXCFG // 4] = first_byte << 8


class Wire:
    """Sends frames from IGB_A to IGB_B. With `virtual_phc`, IGB_B's stamps are on that clock."""

    def __init__(self, virtual_phc=None):
        self._virtual_phc = virtual_phc
        self._resources = contextlib.ExitStack()
        self._is_stamping = False

    def close(self):
        self._resources.close()

    def send(self):
        """Send a frame, and return a `Truth` for its sending and one for its receipt.

        Each is None if the NIC gave no stamp. A reset turns stamping off, so after a failure the
        next call turns it on again. Raises OSError if a NIC is away.
        """
        was_stamping, self._is_stamping = self._is_stamping, False
        if not was_stamping:
            self._start_stamping()
        self._last_stamps()
        self._registers.rearm()
        self._sender.send(SYNC_FRAME)
        returned_ns = time.time_ns()
        time.sleep(0.03)  # The driver collects a send's stamp from a work queue.
        (sent_ns, sent_stamp), (received_ns, received_stamp) = self._last_stamps()
        # QEMU stamps a send within the doorbell write, which may be after the peer has the frame.
        sent = Truth(sent_stamp, sent_ns, returned_ns)
        received = Truth(received_stamp, sent_ns, received_ns)
        self._is_stamping = all(received)
        return [truth if all(truth) else None for truth in (sent, received)]

    def _start_stamping(self):
        self.close()
        self._sender = self._open(IGB_A, TX_HARDWARE | TX_SOFTWARE | OPT_TSONLY | OPT_TX_SWHW)
        self._receiver = self._open(IGB_B, RX_HARDWARE | RX_SOFTWARE, self._virtual_phc)
        self._registers = IgbRegisters(IGB_B)
        time.sleep(0.05)  # The kernel turns software stamps on from a work queue.

    def _open(self, netdev, flags, phc=None):
        """Turn a NIC's stamping on, and return a socket that receives the stamps in `flags`."""
        link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(PTP_ETHERTYPE))
        self._resources.enter_context(link)
        config = array("i", [0, HWTSTAMP_TX_ON, HWTSTAMP_FILTER_PTP_V2_EVENT])
        request = struct.pack("16sQ16x", netdev.name.encode(), config.buffer_info()[0])
        fcntl.ioctl(link, SIOCSHWTSTAMP, request)
        link.bind((netdev.name, PTP_ETHERTYPE))
        link.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, netdev.name.encode())
        flags |= SOFTWARE | RAW_HARDWARE | (BIND_PHC if phc else 0)
        setting = struct.pack("ii", flags, phc.index if phc else 0)
        link.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, setting)
        link.setblocking(False)
        return link

    def _last_stamps(self):
        return _drain(self._sender, socket.MSG_ERRQUEUE), _drain(self._receiver)


def _drain(link, flags=0):
    """Empty a socket's queue, and return its last software and hardware stamps, or 0 for none."""
    software_ns = hardware_ns = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            for level, kind, data in link.recvmsg(256, 512, flags)[1]:
                if (level, kind) == (socket.SOL_SOCKET, SO_TIMESTAMPING):
                    times = [s * 10**9 + ns for s, ns in struct.iter_unpack("qq", data)]
                    software_ns, hardware_ns = times[0] or software_ns, times[2] or hardware_ns
    return software_ns, hardware_ns
