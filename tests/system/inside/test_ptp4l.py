"""The installed service, with no [utc] table, under a real ptp4l with igb's hardware stamps.

ptp4l steers a virtual clock of IGB_B, because QEMU's igb leaps when its rate is changed. The
grandmaster's clock is a virtual clock of IGB_A, which is just as close to the Syncs' arrival times.
So only the port's address shows which of the two ptp4l steers.
"""

import contextlib
import itertools
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

import phcsyncd
from tests.support.harness import run, wait_for
from tests.system.inside.drivers import IGB_A, IGB_B, IgbRegisters, bring_up
from tests.system.inside.igb_ptp import (
    DELAY_REQ,
    PDELAY_REQ,
    PDELAY_RESP,
    SYNC,
    UTC_OFFSET_S,
    configure_follower,
    read_against,
    start_grandmaster,
    start_unit,
)
from tests.system.inside.ledger import Ledger
from tests.system.inside.nics import step_by
from tests.system.inside.units import CONFIG, journal, set_up

FOLLOWER = f"ptp4l@{IGB_B.name}"
#: The settings of IEEE 802.1AS. QEMU's igb stamps one type of message at a time, so the follower
#: takes turns and loses some of each. The last two lines let both ends put up with that.
GPTP = """transportSpecific 1
delay_mechanism P2P
ptp_dst_mac 01:80:C2:00:00:0E
follow_up_info 1
path_trace_enabled 1
assume_two_step 1
logSyncInterval -3
logMinPdelayReqInterval -2
asCapable true
syncReceiptTimeout 0
"""


class Profile(NamedTuple):
    """The settings of the two ptp4l processes, and the types of message that each NIC stamps."""

    master: str
    follower: str
    transport: int = 0
    master_stamps: int = DELAY_REQ
    follower_stamps: tuple[int, ...] = (SYNC,)


PROFILES = {
    "gptp": Profile(
        f"{GPTP}inhibit_delay_req 1\n", GPTP, 1, PDELAY_REQ, (*[SYNC] * 6, PDELAY_RESP)
    ),
    "slower_master": Profile("logSyncInterval 1\n", "logSyncInterval -3\n"),
    "faster_master": Profile("logSyncInterval -4\n", "logSyncInterval 0\n"),
}


class UtcLedger(Ledger):
    """A ledger of answers in UTC, which also notes the daemon's state in each phase."""

    def __init__(self, phc, master, client):
        self._name, self._phc, self._master, self._client = f"{phc.name}.phc", phc, master, client
        super().__init__({self._name: phc.read})
        self.states, self._bound_ns = defaultdict(Counter), None

    def take(self):
        self.add("utc", self._name, read_against(self._phc, self._master)[1], "utc")
        utc = self._client.utc()
        self.states[self.phase][utc["state"], utc["reason"]] += 1
        self._bound_ns = utc["bound_ns"]

    @contextlib.contextmanager
    def until_within(self, phase, bound_ns):
        """Begin a phase with the block, and run it until the bound to UTC is below `bound_ns`."""
        with self.during(phase, 0):
            yield
            wait_for(lambda: (self._bound_ns or bound_ns) < bound_ns, phase, timeout_s=120)

    def check_all(self):
        """Assert that neither fresh nor final answers are wrong, and that a lock is seen as one."""
        fresh = [(entry, entry.fresh) for entry in self._entries]
        self.check("utc")
        _report_shares("fresh", fresh)
        _report_shares("final", [(entry, self._final(entry)) for entry in self._entries])
        wrong = [(e, a) for e, a in fresh if a.status.has_time and not e.truth.admits(a)]
        # A reader can't know that its own counter has jumped until the daemon has seen it.
        assert not [(e, a) for e, a in wrong if e.phase not in PHC_JUMPS], wrong
        assert set(self.states["locked"]) == {("synchronised", None)}


#: The phases in which the follower's clock is stepped.
PHC_JUMPS = "ptp4l starts", "the PHC is stepped"


def _report_shares(title, answers):
    """Print, for each phase, the largest share of its bound that an answer's error took up."""
    rows = defaultdict(list)
    for entry, answer in answers:
        if answer.status.has_time:
            error_ns = answer.time_ns - (entry.truth.earliest_ns + entry.truth.latest_ns) // 2
            rows[entry.phase].append((abs(error_ns) / answer.bound_ns, answer.bound_ns))
    for phase, row in rows.items():
        shares, bounds_ns = zip(*row, strict=True)
        median_ns = statistics.median_low(bounds_ns)
        print(f"{title} | {phase} | {len(row)} | worst share {max(shares):.4f} | {median_ns} ns")


@pytest.fixture(scope="module")
def clocks():
    """Start the service, and return the follower's clock and the grandmaster's."""
    bring_up(IGB_A, IGB_B)
    [master], [phc] = IGB_A.phc.set_virtual_clocks(1), IGB_B.phc.set_virtual_clocks(1)
    CONFIG.write_text('exclude = ["enp[34]s0"]\n')
    set_up()
    yield phc, master
    print(journal())
    assert "Traceback" not in journal()


@contextlib.contextmanager
def following(clocks, profile):
    """Yield a ledger once ptp4l follows a grandmaster that is 3 ms from the system clock."""
    phc, master = clocks
    # A step of years would spoil ptp4l's peer delay for many of its samples.
    phc.phc_ctl("set", "adj", UTC_OFFSET_S + 0.002)
    master.phc_ctl("freq", 20_000, "set", "adj", UTC_OFFSET_S + 0.003)
    configure_follower(phc, f"{profile.follower}step_threshold 0.1\n")
    start_grandmaster(master, profile.master, profile.transport)
    types = [itertools.repeat(profile.master_stamps), itertools.cycle(profile.follower_stamps)]
    registers = IgbRegisters(IGB_A), IgbRegisters(IGB_B)

    def rearm():
        if ledger.phase != "stamps stop":
            for each, kinds in zip(registers, types, strict=True):
                each.stamp_only(profile.transport << 4 | next(kinds))
                each.rearm()

    with phcsyncd.connect() as client:
        ledger = UtcLedger(phc, master, client)
        try:
            with ledger.taking(rearm, 0.02), ledger.taking(ledger.take, 0.1):
                with ledger.until_within("ptp4l starts", 10**8):
                    run("systemctl", "start", FOLLOWER)
                yield ledger
        finally:
            print(run("journalctl", "-o", "short-monotonic", "-n", 10, "-u", FOLLOWER).stdout)
            print(*(f"{phase}: {dict(each)}" for phase, each in ledger.states.items()), sep="\n")
            run("systemctl", "stop", FOLLOWER, "grandmaster", "phc2sys", status=None)
    ledger.check_all()


def test_gptp_briefly(clocks):
    with following(clocks, PROFILES["gptp"]) as ledger:
        ledger.wait("locked", 13)


@pytest.mark.parametrize("name", PROFILES)
def test_through_disturbances(clocks, name):
    phc, master = clocks
    with following(clocks, PROFILES[name]) as ledger:
        ledger.wait("the system clock is 3 ms off", 4)
        with ledger.until_within("phc2sys starts", 100_000):
            start_unit("phc2sys", "phc2sys", "-s", phc.path, "-O", -UTC_OFFSET_S)
        ledger.wait("locked", 20)
        with ledger.during("the grandmaster's rate changes", 8):
            master.phc_ctl("freq", 10_000)
        with ledger.during("the PHC is stepped", 12):
            phc.phc_ctl("adj", 0.0002)
        with ledger.during("the system clock is stepped", 8):
            step_by(5 * 10**6)
        ledger.wait("stamps stop", 6)
        ledger.wait("stamps resume", 4)
