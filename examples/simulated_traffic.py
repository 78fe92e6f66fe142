"""Writes a log or a packet capture with stamps from the simulated NIC of simulated.toml.

    python simulated_traffic.py FILE.csv     a log of sends, with their stamps
    python simulated_traffic.py FILE.pcap    a capture of received packets, stamped by the PHC

A daemon must be running with that config at the time, or the stamps cannot be converted later.
"""

import random
import struct
import sys
import time
import tomllib
from pathlib import Path

SECOND = 1_000_000_000
[NIC] = tomllib.loads(Path(__file__).with_name("simulated.toml").read_text())["clock"]
SENDS, PACKETS = 2_000, 3
NANOSECOND_PCAP, ETHERNET, LOCAL_EXPERIMENT = 0xA1B23C4D, 1, 0x88B5


def stamp(raw_ns: int) -> int:
    """Return the simulated counter's value, which is an exact function of CLOCK_MONOTONIC_RAW."""
    return raw_ns * NIC["khz"] * (SECOND + NIC["drift_ppb"]) // 10**15 % 2**48


def log() -> bytes:
    """Return a CSV log of sends on two queue pairs, of which "orders" occasionally stalls."""
    rng, lines = random.Random(1), ["qp,post,cqe,true_ns"]
    for _ in range(SENDS):
        qp, delay_ns = rng.choice(("quotes", "orders")), 2_100 + round(rng.expovariate(1 / 300))
        if qp == "orders" and rng.random() < 0.03:
            delay_ns += rng.randrange(4_000, 5_000)
        post_ns = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
        lines.append(f"{qp},{stamp(post_ns)},{stamp(post_ns + delay_ns)},{delay_ns}")
        time.sleep(0.001)
    return "".join(f"{line}\n" for line in lines).encode()


def capture() -> bytes:
    """Return a pcap file with stamps from the PHC. Each packet ends with its true arrival time."""
    parts = [struct.pack("<IHHiIII", NANOSECOND_PCAP, 2, 4, 0, 0, 65535, ETHERNET)]
    for _ in range(PACKETS):
        true_ns = time.time_ns()
        frame = struct.pack(">12xH38xQ", LOCAL_EXPERIMENT, true_ns)
        seconds, nanoseconds = divmod(true_ns + NIC["phc_offset_ns"], SECOND)
        parts += [struct.pack("<4I", seconds, nanoseconds, len(frame), len(frame)), frame]
        time.sleep(0.25)
    return b"".join(parts)


if __name__ == "__main__":
    path = Path(sys.argv[-1])
    if len(sys.argv) != 2 or path.suffix not in (".csv", ".pcap"):
        sys.exit("usage: simulated_traffic.py FILE.csv|FILE.pcap")
    try:
        path.write_bytes(log() if path.suffix == ".csv" else capture())
    except OSError as failure:
        sys.exit(str(failure))
