"""Bounds to UTC from a real chronyd and a real ptp4l.

chronyd follows ionic's PHC, which stands for UTC. So a stamp of that PHC is its own true time.
"""

import contextlib
import json
import subprocess
import threading
import time
from statistics import median
from typing import NamedTuple

import pytest

import phcsyncd
from phcsyncd import Status
from tests.conftest import open_folder
from tests.support.harness import ROOT, Daemon, clock_config, raw_ns, run, settled, wait_for
from tests.system.inside import ptp
from tests.system.inside.chrony import chronyd, chronys_bound_ns, following_the_phc
from tests.system.inside.nics import IONIC, adjtimex, fakephc, step_by

PHC = "ionic_0.phc"
NIC = clock_config("ionic_0", "ionic_0")
CHRONY = '[utc]\nsource = "chrony"\n'
STEP_NS, SLEW_NS, LIMIT_NS = 5_000_000, 2_000_000, 500_000


class Conversion(NamedTuple):
    """A stamp's answer in UTC, with its phase, its true time and its bound to the system clock."""

    phase: str
    utc_ns: int
    answer: phcsyncd.Time
    link_ns: int


def misses(utc_ns, answer):
    """Return whether the answer has a time whose bound does not cover the true UTC."""
    return answer.status.has_time and abs(answer.time_ns - utc_ns) > answer.bound_ns


class ChronyRun:
    """Converts fresh stamps, in Python and in C, through each phase of a run under chronyd."""

    def __init__(self, daemon):
        self.daemon, self.taken, self.begun_ns = daemon, [], {}
        self.chronys_ns, self._phase = [], None

    def begin(self, phase):
        self._phase, self.begun_ns[phase] = phase, time.time_ns()

    def of(self, phase):
        """Return the conversions that were made in a phase."""
        return [taken for taken in self.taken if taken.phase == phase]

    def wait_for_stamps(self, count):
        enough = len(self.taken) + count
        wait_for(lambda: len(self.taken) >= enough, "stamps")

    def wait_until_locked(self, was_disturbed=False):
        """Wait until the daemon's bound to UTC is narrow.

        After a disturbance, chronyd's own bound can stay wide for minutes. It is then enough that
        the daemon's bound is close to chronyd's.
        """

        def is_locked():
            time.sleep(0.2)
            utc = self.daemon.utc()
            if not utc["terms"] or utc["terms"]["unseen_ns"]:
                return False
            if utc["bound_ns"] < 50_000:
                return True
            return was_disturbed and utc["bound_ns"] < min(1.5 * chronys_bound_ns(), LIMIT_NS * 0.8)

        try:
            wait_for(is_locked, "chronyd to lock", timeout_s=180)
        except AssertionError:
            print(self._phase, self.daemon.utc(), run("chronyc", "tracking").stdout)
            raise

    def wait_until_bound_is_wide(self):
        wait_for(lambda: (self.daemon.utc()["bound_ns"] or 2**63) > LIMIT_NS, "a wide bound")

    @contextlib.contextmanager
    def watched(self):
        """Convert stamps in a thread and in a C program during the block."""
        command = [ROOT / "utc_poller", self.daemon.runtime_dir, PHC, IONIC.ptp]
        is_done = threading.Event()
        thread = threading.Thread(target=self._take, args=[is_done])
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as poller:
            assert poller.stdout.readline() == b"polling\n"
            thread.start()
            try:
                yield
            finally:
                is_done.set()
                thread.join()
            self.polled = [int(word) for word in poller.communicate()[0].split()]

    def _take(self, is_done):
        with self.daemon.open(PHC) as clock, open(IONIC.ptp, "rb") as device:
            while not is_done.wait(0.02):
                phase, utc_ns = self._phase, time.clock_gettime_ns(~device.fileno() << 3 | 3)
                [answer] = clock.convert_many([utc_ns], to="utc")
                [plain] = clock.convert_many([utc_ns])
                self.taken.append(Conversion(phase, utc_ns, answer, plain.bound_ns))

    def history(self, *arguments, status=0):
        """Run a `history` subcommand, print its text, and return its JSON report."""
        done = self.daemon.cli("history", *arguments, "--json", status=status)
        print(self.daemon.cli("history", *arguments, status=status).stdout)
        return json.loads(done.stdout)


@pytest.fixture(scope="module")
def nic():
    """Load an emulated ionic NIC."""
    with fakephc(nics="ionic"):
        yield


def disturb_clock(chrony_run):
    """Step the system clock forward and back, and slew it, and let chronyd recover each time."""
    for phase, by_ns in (("forward", STEP_NS), ("back", -STEP_NS)):
        chrony_run.begin(phase)
        step_by(by_ns)
        chrony_run.wait_until_bound_is_wide()
        chrony_run.wait_until_locked(was_disturbed=True)
        chrony_run.wait_for_stamps(100)
    chrony_run.begin("slew")
    adjtimex(offset=SLEW_NS // 1000)
    chrony_run.wait_until_bound_is_wide()
    chrony_run.wait_until_locked(was_disturbed=True)
    chrony_run.wait_for_stamps(100)


@pytest.fixture(scope="module")
def chrony_run(nic):
    """Yield a finished run in which chronyd locks, is disturbed three times, and is killed."""
    IONIC.phc_ctl("set")
    IONIC.phc_ctl("adj", 0.1)
    with open_folder() as folder, Daemon(folder, NIC + CHRONY) as daemon:
        chrony_run = ChronyRun(daemon.start(PHC))
        chrony_run.begin("before")
        with chrony_run.watched():
            chrony_run.wait_for_stamps(100)
            chrony_run.begin("locking")
            with following_the_phc():
                chrony_run.wait_until_locked()
                chrony_run.begin("locked")
                while len(chrony_run.of("locked")) < 300:
                    chrony_run.chronys_ns.append(chronys_bound_ns())
                disturb_clock(chrony_run)
                chrony_run.begin("killed")
            daemon.wait_utc("unknown")
            chrony_run.begin("after")
            chrony_run.wait_for_stamps(100)
        with daemon.open(PHC) as clock:
            settled(clock, IONIC.phc())
        daemon.stop()
        with phcsyncd.open_history(daemon.state_dir, PHC) as clock:
            chrony_run.later = list(
                clock.convert_many([t.utc_ns for t in chrony_run.taken], to="utc")
            )
        yield chrony_run


def test_every_answer_in_c_holds(chrony_run):
    refused, timed, outside, plain_outside, worst_percent = chrony_run.polled
    print(f"{refused=} {timed=} {outside=} {plain_outside=} {worst_percent=}")
    assert outside == 0 < min(refused, plain_outside) and timed > 10_000


@pytest.mark.parametrize("is_live", [True, False], ids=["live", "history"])
def test_every_answer_in_python_holds(chrony_run, is_live):
    answers = [taken.answer for taken in chrony_run.taken] if is_live else chrony_run.later
    pairs = list(zip(chrony_run.taken, answers, strict=True))
    errors_ns = {}
    for phase in chrony_run.begun_ns:
        timed = [(t, a) for t, a in pairs if t.phase == phase and a.status.has_time]
        if timed:
            errors_ns[phase] = max(abs(a.time_ns - t.utc_ns) for t, a in timed)
            share = max(abs(a.time_ns - t.utc_ns) / a.bound_ns for t, a in timed)
            print(
                f"{phase}: {len(timed)} times, off by {errors_ns[phase]} ns, {share:.3f} of a bound"
            )
    assert [(t, a) for t, a in pairs if misses(t.utc_ns, a)] == []
    assert {a.status for t, a in pairs if t.phase in ("before", "after")} == {Status.UNSYNCHRONISED}
    # The disturbances must have caused real errors, or the bounds were not tested.
    assert min(errors_ns["forward"], errors_ns["back"]) > STEP_NS / 2
    assert errors_ns["slew"] > SLEW_NS / 10


def test_the_locked_bound_is_little_more_than_chronys_own(chrony_run):
    locked = chrony_run.of("locked")
    ours_ns = median(taken.answer.bound_ns for taken in locked)
    link_ns, chronys_ns = median(taken.link_ns for taken in locked), median(chrony_run.chronys_ns)
    kept = zip(chrony_run.taken, chrony_run.later, strict=True)
    kept_ns = median(answer.bound_ns for taken, answer in kept if taken.phase == "locked")
    print(f"{ours_ns=} {kept_ns=} {chronys_ns=:.0f} {link_ns=}")
    assert max(ours_ns, kept_ns) <= 1.5 * (chronys_ns + link_ns)


def test_history_events_lists_each_disturbance(chrony_run):
    events = chrony_run.history("events")["events"]

    def during(phase, kind):
        phases = list(chrony_run.begun_ns)
        since_ns, until_ns = (
            chrony_run.begun_ns[phase],
            chrony_run.begun_ns[phases[phases.index(phase) + 1]],
        )
        # A change is dated by the poll before it.
        span_ns = range(since_ns - 3 * 10**9 // 2, until_ns)
        return [e for e in events if e["kind"] == kind and int(e["until_ns"]) in span_ns]

    lock = during("locking", "state")[0]
    assert (lock["from"]["state"], lock["to"]["state"]) == ("unknown", "synchronised")
    assert lock["to"]["reference"] == "PHC0"
    for phase, by_ns in (("locking", 10**8), ("forward", STEP_NS), ("back", -STEP_NS)):
        assert [e["size_ns"] for e in during(phase, "step")] == [pytest.approx(by_ns, rel=0.05)]
    # chronyd begins to undo the slew before it is complete.
    sizes_ns = [event["size_ns"] for event in during("slew", "slew")]
    assert min(max(sizes_ns), -min(sizes_ns)) > SLEW_NS / 10
    assert during("killed", "state")[-1]["to"]["state"] == "unknown"


def test_the_audit_lists_a_breach_for_each_disturbance(chrony_run):
    audit = chrony_run.history("audit", f"--limit={LIMIT_NS}ns", status=4)

    def breach_at(time_ns):
        found = [b for b in audit["breaches"] if int(b["since_ns"]) <= time_ns < int(b["until_ns"])]
        return found[0] if found else None

    begun_ns = chrony_run.begun_ns
    for phase in ("locking", "after"):
        assert breach_at(begun_ns[phase])["unbounded_states"] == ["unknown"]
    for phase in ("forward", "back"):
        assert breach_at(begun_ns[phase] + 10**9)["worst"]["bound_ns"] >= STEP_NS * 0.8
    assert breach_at(begun_ns["slew"] + 3 * 10**9)
    assert not breach_at((begun_ns["locked"] + begun_ns["forward"]) // 2)
    assert [followed["reference"] for followed in audit["references"]] == ["PHC0"]
    for taken, answer in zip(chrony_run.taken, chrony_run.later, strict=True):
        if answer.status.has_time and abs(answer.time_ns - taken.utc_ns) > LIMIT_NS:
            assert breach_at(answer.time_ns), taken


def utc_answer(daemon):
    """Return the answer in UTC for a fresh stamp of the PHC."""
    with daemon.open(PHC) as clock:
        return clock.convert_many([IONIC.phc().stamp], to="utc")[0]


def test_local_stratum_1_gives_no_bound(nic, new_daemon):
    with chronyd("local stratum 1"):
        daemon = new_daemon(NIC + CHRONY).start(PHC)
        assert daemon.wait_utc("local")["bound_ns"] is None
        assert chronys_bound_ns() < 1000
        assert utc_answer(daemon).status == Status.UNSYNCHRONISED


def test_ptp4l_gives_a_bound_only_while_it_has_a_valid_grandmaster(nic, new_daemon):
    IONIC.phc_ctl("set")
    IONIC.phc_ctl("adj", 0.01)
    daemon = new_daemon(NIC + ptp.config(PHC)).start(PHC)
    assert "no ptp4l listens" in wait_for(lambda: daemon.utc()["reason"])
    with ptp.wire(), ptp.follower(), ptp.grandmaster() as grandmaster:
        # The PHC is too close to the system clock for a Sync's arrival time to rule it out.
        wait_for(lambda: "set it to CLOCK_REALTIME" in (daemon.utc()["reason"] or ""))
        daemon.reload(NIC + ptp.config())
        assert daemon.wait_utc("synchronised")["terms"]["phc_ns"] == 0
        # The grandmaster's time is the system clock's.
        truth = IONIC.phc()
        with daemon.open(PHC) as clock:
            assert truth.admits(clock.convert(truth.stamp, to="utc"))

        ptp.announce(clock_class=7)
        wait_for(lambda: "class 7" in (daemon.utc()["reason"] or ""))
        ptp.announce()
        following = daemon.wait_utc("synchronised")
        assert (following["reference"], following["stratum"]) == (ptp.GRANDMASTER, 6)
        assert ptp.port_state() == "SLAVE" and utc_answer(daemon).status.has_time

        grandmaster.kill()
        killed_ns = raw_ns()
        held = daemon.wait_utc("holdover")
        held_ns = raw_ns() - killed_ns
        assert held["terms"]["dispersion_ns"] >= 15e-6 * 2e9  # eight Syncs, four a second
        daemon.wait_utc("unknown")
        print(following, f"holdover after {held_ns} ns, no bound after {raw_ns() - killed_ns} ns")
        assert utc_answer(daemon).status == Status.UNSYNCHRONISED
        # ptp4l still reports gmPresent, so that flag alone would have been misleading.
        assert "true" in ptp.pmc(ptp.SOCKET, "GET TIME_STATUS_NP").split()
