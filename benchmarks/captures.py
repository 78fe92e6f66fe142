"""Measures `convert` on small and large captures, against `editcap -t`, which shifts their times.

Each figure is the CPU time of a whole command, including its start-up.
"""

import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import HEADINGS, compare, earlier_segments, head, row, verdict
from benchmarks.files import END, SEGMENTS_A_DAY, cost, write_history
from tests.support import histories
from tests.support.harness import COMMAND

PACKETS, ROUNDS = 2_000_000, 5
PAYLOAD_BYTES = 64
ETHERNET, COOKED, ERF = 1, 113, 197
OUR_ADDRESS, PEER_ADDRESS = (bytes([2, 0, 0, 0, 0, last]) for last in (1, 2))
TAI_NS = 37 * 10**9
#: The segment that follows the last one in the history of the PHC, which keeps TAI.
PHC_END = END._replace(first=END.time_ns + TAI_NS, rate=2**48)


class Case(NamedTuple):
    """A kind of capture, and the formats that it is converted from and to."""

    what: str
    source: str = "pcap"
    target: str = "pcap"
    link_type: int = ETHERNET
    #: Half of the packets were sent, at random, in runs of this length. With 0, none was.
    sent_run: int = 0
    has_flags: bool = False
    interfaces: int = 1
    clock: str = "nic.phc"
    #: Whether smaller captures of this kind are measured too, and the peak memory.
    has_sizes: bool = False


CASES = [
    Case("pcap", has_sizes=True),
    Case("pcap of ticks", clock="nic"),
    Case("pcap of ERF records, of ticks", link_type=ERF, clock="nic"),
    Case("pcapng", "pcapng", "pcapng", has_sizes=True),
    Case("IPoIB pcap, half of it sent", link_type=COOKED, sent_run=1),
    Case("the same, to pcapng", target="pcapng", link_type=COOKED, sent_run=1, has_sizes=True),
    Case("Ethernet pcap, half of it sent", sent_run=1),
    Case("the same, in runs of 10,000", sent_run=10_000),
    Case("IPoIB pcap of ticks, half of it sent", link_type=COOKED, sent_run=1, clock="nic"),
    Case("pcapng with flags, half of it sent", "pcapng", "pcapng", sent_run=1, has_flags=True),
    Case("the same, on 4 interfaces", "pcapng", "pcapng", sent_run=1, has_flags=True, interfaces=4),
]


def write_histories(folder):
    """Write a day of history for `nic` and for `nic.phc`, and return `folder`."""
    description = histories.PHC._replace(boot_id="boot", addresses=f"eth0={OUR_ADDRESS.hex(':')}")
    histories.write(folder, description, earlier_segments(PHC_END, SEGMENTS_A_DAY))
    return write_history(folder, 1)


def payloads(case, stamps, are_sent):
    """Return each packet's bytes as a row, with the header that the link type has."""
    rows = np.zeros((len(stamps), PAYLOAD_BYTES), "u1")
    if case.link_type == ETHERNET:
        addresses = np.array([[*OUR_ADDRESS, *PEER_ADDRESS], [*PEER_ADDRESS, *OUR_ADDRESS]])
        rows[:, :12] = addresses[are_sent]
    elif case.link_type == COOKED:
        rows[:, 1], rows[:, 3] = 4 * are_sent, 32  # the packet's type, and the IPoIB device's
    else:
        seconds, ns = np.divmod(stamps, 10**9)
        rows.view("<u4")[:, :2] = np.column_stack([-(-ns * 2**32 // 10**9), seconds])
        rows[:, 8:16] = [*struct.pack(">BBH2xH", 2, 4, PAYLOAD_BYTES, PAYLOAD_BYTES - 18)]
    return rows.view("<u4")


def write_capture(path, case, count):
    """Write a capture of `count` packets, about 15 µs apart, that ends shortly before END."""
    rng = np.random.default_rng(1)
    ago_ns = 10**9 + np.cumsum(rng.integers(1, 30_000, count))[::-1]
    are_sent = np.zeros(count, int)
    if case.sent_run:
        are_sent = rng.integers(2, size=count)[np.arange(count) // case.sent_run]
    received = END.first - ago_ns * 10 // 64 if case.clock == "nic" else PHC_END.first - ago_ns
    stamps = np.where(are_sent, END.time_ns - ago_ns, received)
    packet = [PAYLOAD_BYTES, PAYLOAD_BYTES, *payloads(case, stamps, are_sent).T]
    if case.source == "pcap":
        header = struct.pack("<IHH4I", 0xA1B23C4D, 2, 4, 0, 0, 65535, case.link_type)
        words = [*np.divmod(stamps, 10**9), *packet]
    else:
        header = struct.pack("<3IHHqI", 0x0A0D0D0A, 28, 0x1A2B3C4D, 1, 0, -1, 28)
        interface = struct.pack("<2IHHIHHB7xI", 1, 32, case.link_type, 0, 65535, 9, 1, 9, 32)
        header += interface * case.interfaces
        options = [4 << 16 | 2, 1 + are_sent, 0] if case.has_flags else []
        length, numbers = (
            32 + PAYLOAD_BYTES + 4 * len(options),
            rng.integers(case.interfaces, size=count),
        )
        words = [6, length, numbers, *np.divmod(stamps, 2**32), *packet, *options, length]
    records = np.empty((count, len(words)), "<u4")
    for number, word in enumerate(words):
        records[:, number] = word
    path.write_bytes(header + records.tobytes())


def measure(folder, history, case, count):
    """Return our cost and editcap's, in each round, for a capture of `count` packets."""
    source, out = folder / f"in.{case.source}", folder / f"out.{case.target}"
    write_capture(source, case, count)
    files = "--history", history, "--input", source, "--output", out
    ours = [*COMMAND, "convert", "--clock", case.clock, *files]
    kind = "nsecpcap" if case.source == "pcap" else "pcapng"

    def once(command):
        out.unlink(missing_ok=True)  # deleting an old output must not be timed
        return cost(command)

    editcap = ["editcap", "-F", kind, "-t", "1", source, out]
    return [(once(ours), once(editcap)) for _ in range(ROUNDS)]


def report(folder, history, case):
    """Print the rows for one kind of capture."""

    def compare_cpu(what, baseline, pairs, most=None):
        compare(what, baseline, [(a.cpu_ns, b.cpu_ns) for a, b in pairs], most)

    large = measure(folder, history, case, PACKETS)
    compare_cpu(case.what, "`editcap -t`", large, 0.7 if case.sent_run else 0.6)
    if not case.has_sizes:
        return
    whole = [ours for ours, _ in large]
    tenth = [ours for ours, _ in measure(folder, history, case, PACKETS // 10)]
    compare_cpu("the same", "a tenth of it", zip(whole, tenth, strict=True), 11)
    peak_mb, tenth_mb = (max(each.peak_mb for each in costs) for costs in (whole, tenth))
    cells = f"{peak_mb:.0f} MB", "a tenth of it", f"{tenth_mb:.0f} MB", ""
    row("its peak memory", *cells, verdict(peak_mb, 100, " MB"))
    compare_cpu("only 1,000 packets", "`editcap -t`", measure(folder, history, case, 1000))


def main():
    head(*HEADINGS)
    with tempfile.TemporaryDirectory() as name:
        history = write_histories(Path(name, "history"))
        for case in CASES:
            report(Path(name), history, case)
