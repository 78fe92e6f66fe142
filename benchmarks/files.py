"""`phcsyncd convert` on files and histories. Each figure is a whole command, start-up included."""

import struct
import sys
import tempfile
from pathlib import Path

import phcsyncd
from benchmarks.common import HEADINGS, compare, earlier_segments, head, row, timed
from phcsyncd.history.records import Description
from phcsyncd.history.writer import NS_PER_DAY
from phcsyncd.model.segment import Segment
from tests import histories
from tests.harness import COMMAND, run

ROWS = 2_000_000
SEGMENTS_A_DAY = 150_000
END = Segment(2**47 + 2**46, 20_000 * NS_PER_DAY, int(6.4 * 2**48), 640, 1, 1, 1, True, 37, 25_000)
CSV_COPY = """
import csv, sys
with open(sys.argv[1], newline="") as source, open(sys.argv[2], "w", newline="") as copy:
    csv.writer(copy).writerows(csv.reader(source))
"""
# A fresh, small parent, since a child's peak starts at its parent's.
PEAK = """
import os, sys
print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)
"""


def write_history(folder, days):
    description = Description("nic", "0000:03:00.0/cycles", "page", "boot", 156_250, 48, 48)
    return histories.write(folder, description, earlier_segments(END, days * SEGMENTS_A_DAY))


def stamps(count):
    return range(END.first - count * 50_000, END.first, 50_000)


def write_csv(path, count):
    rows = (f"{i},{stamp},{i % 64},4096\n" for i, stamp in enumerate(stamps(count)))
    path.write_text("".join(["wr_id,stamp,qp,bytes\n", *rows]))
    return path


def write_pcap(path, count):
    packets = (
        struct.pack("<4I", *divmod(stamp, 10**9), 128, 128) + bytes(128) for stamp in stamps(count)
    )
    path.write_bytes(struct.pack("<IHH4I", 0xA1B23C4D, 2, 4, 0, 0, 65535, 1) + b"".join(packets))
    return path


def main():
    head(*HEADINGS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        day, fortnight, out = (
            write_history(folder / "1", 1),
            write_history(folder / "14", 14),
            folder / "out",
        )

        def convert(path):
            return [
                *COMMAND,
                "convert",
                "--clock",
                "nic",
                "--history",
                day,
                "--input",
                path,
                "--output",
                out,
            ]

        def rounds(ours, theirs, count=5):
            return [(timed(lambda: run(*ours)), timed(lambda: run(*theirs))) for _ in range(count)]

        def peak_mb(path):
            return (
                f"{int(run(sys.executable, '-S', '-c', PEAK, *convert(path)).stdout) / 1000:.0f} MB"
            )

        for kind, write, baseline, command, most in (
            ("CSV", write_csv, "a copy through `csv`", [sys.executable, "-c", CSV_COPY], 2),
            ("pcap", write_pcap, "`editcap -t`", ["editcap", "-F", "nsecpcap", "-t", "1"], 3),
        ):
            large, small = write(folder / "large", ROWS), write(folder / "small", ROWS // 10)
            compare(
                f"{kind}, 2 million stamps",
                baseline,
                rounds(convert(large), [*command, large, out]),
                most,
            )
            compare("the same", "a tenth of it", rounds(convert(large), convert(small), 3), 11)
            row("its peak memory", peak_mb(large), "a tenth of it", peak_mb(small), "", "the same")

        stamp = END.first - 10**9
        one = [*COMMAND, "convert", "--clock", "nic", stamp, "--history"]
        compare(
            "one stamp from 14 days of history",
            "from one day",
            rounds([*one, fortnight], [*one, day], 15),
            2,
        )

        def in_process(path):
            return timed(lambda: phcsyncd.open_history(path, "nic").convert(stamp))

        pairs = [(in_process(fortnight), in_process(day)) for _ in range(51)]
        compare("the same, `open_history` and `convert` alone", "from one day", pairs)
