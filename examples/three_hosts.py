"""Simulates messages among three hosts, so that `phcsyncd align` can find a congested direction.

    python three_hosts.py FOLDER

It needs no NIC and no root. The daemons are real, but their NICs and the network are simulated.
It leaves the messages and each host's history and log in FOLDER, and prints the command to run.
"""

import contextlib
import csv
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

SECOND = 1_000_000_000
PHCSYNCD = sys.executable, "-P", "-m", "phcsyncd"
CONFIG = """
host = "{name}"
metrics = "off"
utc.source = "none"

[[clock]]
name = "nic"
source = "simulated"
khz = {khz}
drift_ppb = {drift_ppb}
bits = {bits}
"""


class Host(NamedTuple):
    """A host's name, and the nominal rate, rate error and width of its NIC's counter."""

    name: str
    khz: int
    drift_ppb: int
    bits: int

    def stamp(self, raw_ns: int) -> int:
        """Return the simulated counter's value, an exact function of CLOCK_MONOTONIC_RAW."""
        return raw_ns * self.khz * (SECOND + self.drift_ppb) // 10**15 % 2**self.bits


HOSTS = (
    Host("ash", khz=156_250, drift_ppb=25_000, bits=48),
    Host("beech", khz=1_000_000, drift_ppb=-40_000, bits=64),
    Host("cedar", khz=322_266, drift_ppb=7_000, bits=41),
)

#: Each direction's delay when nothing is queued. Ash and cedar exchange nothing.
BASE_NS = {
    ("ash", "beech"): 3_000,
    ("beech", "ash"): 3_000,
    ("beech", "cedar"): 5_000,
    ("cedar", "beech"): 5_000,
}
#: The direction that is congested, and the part of the run in which it is.
CONGESTED, CONGESTED_NS = ("beech", "cedar"), range(5 * SECOND, 11 * SECOND)
RUN_NS, GAP_NS = 15 * SECOND, 1_000_000


def messages(hosts: Sequence[Host], start_ns: int) -> Iterator[tuple[str, str, int, int, int]]:
    """Yield each message's sender, receiver, send stamp, receive stamp and true delay."""
    rng, named = random.Random(1), {host.name: host for host in hosts}
    for since_ns in range(0, RUN_NS, GAP_NS):
        sender, receiver = direction = rng.choice(list(BASE_NS))
        delay_ns = BASE_NS[direction] + round(rng.expovariate(1 / 200))
        if direction == CONGESTED and since_ns in CONGESTED_NS:
            delay_ns += rng.randrange(40_000, 60_000)
        sent_ns = start_ns + since_ns
        stamps = named[sender].stamp(sent_ns), named[receiver].stamp(sent_ns + delay_ns)
        yield sender, receiver, *stamps, delay_ns


def phcsyncd(*arguments: str, log: TextIO) -> None:
    """Run a phcsyncd command with its output in `log`, and exit if it fails."""
    if subprocess.run([*PHCSYNCD, *arguments], stdout=log, stderr=log, check=False).returncode:
        sys.exit(f"phcsyncd {arguments[0]} failed; see {log.name}")


@contextlib.contextmanager
def daemon(host: Host, folder: Path) -> Iterator[None]:
    """Run a host's daemon during the block, and afterwards export its history to `folder`."""
    with tempfile.TemporaryDirectory() as home, (folder / f"{host.name}.log").open("w") as log:
        config = Path(home, "phcsyncd.toml")
        config.write_text(CONFIG.format(**host._asdict()))
        runtime, state = f"--runtime-dir={home}/run", f"--state-dir={home}/state"
        command = *PHCSYNCD, "run", f"--config={config}", runtime, state
        with subprocess.Popen(command, stderr=log) as process:
            try:
                phcsyncd("wait", runtime, log=log)
                yield
            finally:
                process.terminate()  # the daemon writes its history up to now, and then exits
        phcsyncd("history", "export", state, f"--output={folder / host.name}.phch", log=log)


def main(folder: Path, hosts: Sequence[Host] = HOSTS) -> None:
    """Record the hosts' clocks for the length of the run, and write the messages of that time."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as daemons:
        for host in hosts:
            daemons.enter_context(daemon(host, folder))
        print(f"Simulating {RUN_NS // SECOND} s of messages...", flush=True)
        start_ns = time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
        time.sleep(RUN_NS / SECOND)
    table = folder / "messages.csv"
    with table.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["from", "to", "sent", "received", "true_delay_ns"])
        writer.writerows(messages(hosts, start_ns))
    print("The NICs and the network were simulated. To find the congested direction:")
    print(shlex.join(["phcsyncd", "align", str(table), "--sent", "wire", "--history", str(folder)]))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: three_hosts.py FOLDER")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("interrupted"))  # exiting stops the daemons
    try:
        main(Path(sys.argv[1]))
    except OSError as failure:
        sys.exit(str(failure))
