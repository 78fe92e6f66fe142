"""Builds UTC histories with chosen events, and runs the `history` commands that read them."""

import json

from phcsyncd.answers import NO_BOUND
from phcsyncd.history.utc_history import UtcWriter
from phcsyncd.utc.period import UtcPeriod
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcTerms
from tests.support.harness import cli

S, MS, US = 10**9, 10**6, 10**3
T0 = 1_700_000_000 * S
GOOD = SyncStatus("chrony", SyncState.SYNCHRONISED, "192.0.2.7", 2)
OTHER = GOOD._replace(reference="192.0.2.8")
HOLDOVER = GOOD._replace(state=SyncState.HOLDOVER)
LOCAL, UNKNOWN = SyncStatus("chrony", SyncState.LOCAL), SyncStatus("chrony", SyncState.UNKNOWN)


class UtcHistoryBuilder:
    """Builds a UTC history in order of time.

    Each method continues from the end of the previous period, and all but `write` return the
    builder. `ppm` is the constant rate of the system clock against CLOCK_MONOTONIC_RAW.
    """

    def __init__(self, time_ns=T0, boot_id="boot-a", ppm=0):
        self.time_ns, self.boot_id, self.raw_ns, self.ppm = time_ns, boot_id, 1000 * S, ppm
        self.periods = []

    def add(self, length_ns, sync_status=GOOD, bound_ns=20 * US, moved_ns=0, **fields):
        """Add one period, during which the system clock gains an extra `moved_ns`."""
        since_ns, raw_ns = self.time_ns, self.raw_ns
        self.skip(length_ns, moved_ns)
        if sync_status.state.has_bound:
            fields = {"bound_ns": bound_ns, "terms": UtcTerms(delay_ns=bound_ns)} | fields
        times = raw_ns, length_ns, since_ns, self.time_ns
        self.periods.append(UtcPeriod(self.boot_id, *times, sync_status, **fields))
        return self

    def run(self, seconds, sync_status=GOOD, bound_ns=20 * US, slew_ppm=0):
        """Add ten-second periods for `seconds`, while the system clock slews by `slew_ppm`."""
        for _ in range(seconds // 10):
            self.add(10 * S, sync_status, bound_ns, slew_ppm * 10 * US)
        return self

    def step(self, size_ns):
        """Add a half-second period in which the system clock is stepped by `size_ns`."""
        return self.add(S // 2, GOOD, abs(size_ns), size_ns, terms=UtcTerms(unseen_ns=abs(size_ns)))

    def down(self, seconds):
        """Add a period in which phcsyncd was not running."""
        return self.add(seconds * S, UNKNOWN, NO_BOUND, is_watched=False)

    def skip(self, length_ns, moved_ns=0):
        """Advance the clocks without recording a period."""
        self.raw_ns += length_ns
        self.time_ns += length_ns + length_ns * self.ppm // 10**6 + moved_ns
        return self

    def reboot(self, seconds):
        """Begin a new boot, after the host has been off for `seconds`."""
        self.time_ns, self.boot_id, self.raw_ns = self.time_ns + seconds * S, self.boot_id + "+", S
        return self

    def write(self, state_dir):
        """Write the periods to `state_dir`, and return `state_dir`."""
        writer = UtcWriter(str(state_dir))
        for period in self.periods:
            writer.append(period)
        writer.close()
        return state_dir


def history_report(command, path, *arguments, status=0):
    """Run `history COMMAND --json` on a history, and return the decoded report."""
    done = cli("history", command, "--history", path, "--json", *arguments, status=status)
    return json.loads(done.stdout)
