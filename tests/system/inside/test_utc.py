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


class Taken(NamedTuple):
    act: str
    utc_ns: int
    answer: phcsyncd.Time
    link_ns: int


def misses(utc_ns, answer):
    return answer.status.has_time and abs(answer.time_ns - utc_ns) > answer.bound_ns


class Night:
    """Converts fresh stamps all through a night's acts, in Python and in C."""

    def __init__(self, daemon):
        self.daemon, self.taken, self.begun_ns = daemon, [], {}
        self.chronys_ns, self._act = [], None

    def begin(self, act):
        self._act, self.begun_ns[act] = act, time.time_ns()

    def of(self, act):
        return [taken for taken in self.taken if taken.act == act]

    def wait_for_stamps(self, count):
        enough = len(self.taken) + count
        wait_for(lambda: len(self.taken) >= enough, "stamps")

    def wait_until_locked(self, was_upset=False):
        """An upset can leave chronyd's own figure wide for minutes. Ours must then be near it."""

        def is_locked():
            time.sleep(0.2)
            utc = self.daemon.utc()
            if not utc["terms"] or utc["terms"]["unseen_ns"]:
                return False
            if utc["bound_ns"] < 50_000:
                return True
            return was_upset and utc["bound_ns"] < min(1.5 * chronys_bound_ns(), LIMIT_NS * 0.8)

        try:
            wait_for(is_locked, "chronyd to lock", timeout_s=180)
        except AssertionError:
            print(self._act, self.daemon.utc(), run("chronyc", "tracking").stdout)
            raise

    def wait_until_upset(self):
        wait_for(lambda: (self.daemon.utc()["bound_ns"] or 2**63) > LIMIT_NS, "a wide bound")

    @contextlib.contextmanager
    def watched(self):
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
                act, utc_ns = self._act, time.clock_gettime_ns(~device.fileno() << 3 | 3)
                [answer] = clock.convert_many([utc_ns], to="utc")
                [plain] = clock.convert_many([utc_ns])
                self.taken.append(Taken(act, utc_ns, answer, plain.bound_ns))

    def history(self, *arguments, status=0):
        done = self.daemon.cli("history", *arguments, "--json", status=status)
        print(self.daemon.cli("history", *arguments, status=status).stdout)
        return json.loads(done.stdout)


@pytest.fixture(scope="module")
def nic():
    with fakephc(nics="ionic"):
        yield


def upset_chronyd(night):
    for act, by_ns in (("forward", STEP_NS), ("back", -STEP_NS)):
        night.begin(act)
        step_by(by_ns)
        night.wait_until_upset()
        night.wait_until_locked(was_upset=True)
        night.wait_for_stamps(100)
    night.begin("slew")
    adjtimex(offset=SLEW_NS // 1000)
    night.wait_until_upset()
    night.wait_until_locked(was_upset=True)
    night.wait_for_stamps(100)


@pytest.fixture(scope="module")
def night(nic):
    IONIC.phc_ctl("set")
    IONIC.phc_ctl("adj", 0.1)
    with open_folder() as folder, Daemon(folder, NIC + CHRONY) as daemon:
        night = Night(daemon.start(PHC))
        night.begin("before")
        with night.watched():
            night.wait_for_stamps(100)
            night.begin("locking")
            with following_the_phc():
                night.wait_until_locked()
                night.begin("locked")
                while len(night.of("locked")) < 300:
                    night.chronys_ns.append(chronys_bound_ns())
                upset_chronyd(night)
                night.begin("killed")
            daemon.wait_utc("unknown")
            night.begin("after")
            night.wait_for_stamps(100)
        with daemon.open(PHC) as clock:
            settled(clock, IONIC.phc())
        daemon.stop()
        with phcsyncd.open_history(daemon.state_dir, PHC) as clock:
            night.later = list(clock.convert_many([t.utc_ns for t in night.taken], to="utc"))
        yield night


def test_every_answer_in_c_holds(night):
    refused, timed, outside, plain_outside, worst_percent = night.polled
    print(f"{refused=} {timed=} {outside=} {plain_outside=} {worst_percent=}")
    assert outside == 0 < min(refused, plain_outside) and timed > 10_000


@pytest.mark.parametrize("is_live", [True, False], ids=["live", "history"])
def test_every_answer_in_python_holds(night, is_live):
    answers = [taken.answer for taken in night.taken] if is_live else night.later
    pairs = list(zip(night.taken, answers, strict=True))
    errors_ns = {}
    for act in night.begun_ns:
        timed = [(t, a) for t, a in pairs if t.act == act and a.status.has_time]
        if timed:
            errors_ns[act] = max(abs(a.time_ns - t.utc_ns) for t, a in timed)
            share = max(abs(a.time_ns - t.utc_ns) / a.bound_ns for t, a in timed)
            print(f"{act}: {len(timed)} times, off by {errors_ns[act]} ns, {share:.3f} of a bound")
    assert [(t, a) for t, a in pairs if misses(t.utc_ns, a)] == []
    assert {a.status for t, a in pairs if t.act in ("before", "after")} == {Status.UNSYNCHRONISED}
    # Or nothing was put to the test.
    assert min(errors_ns["forward"], errors_ns["back"]) > STEP_NS / 2
    assert errors_ns["slew"] > SLEW_NS / 10


def test_the_locked_bound_is_little_more_than_chronys_own(night):
    locked = night.of("locked")
    ours_ns = median(taken.answer.bound_ns for taken in locked)
    link_ns, chronys_ns = median(taken.link_ns for taken in locked), median(night.chronys_ns)
    kept = zip(night.taken, night.later, strict=True)
    kept_ns = median(answer.bound_ns for taken, answer in kept if taken.act == "locked")
    print(f"{ours_ns=} {kept_ns=} {chronys_ns=:.0f} {link_ns=}")
    assert max(ours_ns, kept_ns) <= 1.5 * (chronys_ns + link_ns)


def test_events_names_each_happening(night):
    events = night.history("events")["events"]

    def during(act, kind):
        acts = list(night.begun_ns)
        since_ns, until_ns = night.begun_ns[act], night.begun_ns[acts[acts.index(act) + 1]]
        # A change is dated by the poll before it.
        span_ns = range(since_ns - 3 * 10**9 // 2, until_ns)
        return [e for e in events if e["kind"] == kind and int(e["until_ns"]) in span_ns]

    lock = during("locking", "state")[0]
    assert (lock["from"]["state"], lock["to"]["state"]) == ("unknown", "synchronised")
    assert lock["to"]["reference"] == "PHC0"
    for act, by_ns in (("locking", 10**8), ("forward", STEP_NS), ("back", -STEP_NS)):
        assert [e["size_ns"] for e in during(act, "step")] == [pytest.approx(by_ns, rel=0.05)]
    # chronyd begins to undo it before it is all made.
    sizes_ns = [event["size_ns"] for event in during("slew", "slew")]
    assert min(max(sizes_ns), -min(sizes_ns)) > SLEW_NS / 10
    assert during("killed", "state")[-1]["to"]["state"] == "unknown"


def test_the_audit_names_each_happening(night):
    audit = night.history("audit", f"--limit={LIMIT_NS}ns", status=4)

    def breach_at(time_ns):
        found = [b for b in audit["breaches"] if int(b["since_ns"]) <= time_ns < int(b["until_ns"])]
        return found[0] if found else None

    begun_ns = night.begun_ns
    for act in ("locking", "after"):
        assert breach_at(begun_ns[act])["unbounded_states"] == ["unknown"]
    for act in ("forward", "back"):
        assert breach_at(begun_ns[act] + 10**9)["worst"]["bound_ns"] >= STEP_NS * 0.8
    assert breach_at(begun_ns["slew"] + 3 * 10**9)
    assert not breach_at((begun_ns["locked"] + begun_ns["forward"]) // 2)
    assert [followed["reference"] for followed in audit["references"]] == ["PHC0"]
    for taken, answer in zip(night.taken, night.later, strict=True):
        if answer.status.has_time and abs(answer.time_ns - taken.utc_ns) > LIMIT_NS:
            assert breach_at(answer.time_ns), taken


def utc_answer(daemon):
    with daemon.open(PHC) as clock:
        return clock.convert_many([IONIC.phc().stamp], to="utc")[0]


def test_local_stratum_1_gives_no_bound(nic, new_daemon):
    with chronyd("local stratum 1"):
        daemon = new_daemon(NIC + CHRONY).start(PHC)
        assert daemon.wait_utc("local")["bound_ns"] is None
        assert chronys_bound_ns() < 1000
        assert utc_answer(daemon).status == Status.UNSYNCHRONISED


def test_ptp4l_is_believed_only_while_it_has_a_sound_grandmaster(nic, new_daemon):
    IONIC.phc_ctl("set")
    IONIC.phc_ctl("adj", 0.01)
    daemon = new_daemon(NIC + ptp.config(PHC)).start(PHC)
    assert "no ptp4l listens" in wait_for(lambda: daemon.utc()["reason"])
    with ptp.wire(), ptp.follower(), ptp.grandmaster() as grandmaster:
        # Told that ptp4l steers this PHC, we add the system clock's distance from it.
        terms, truth = daemon.wait_utc("synchronised")["terms"], IONIC.phc()
        assert terms["phc_ns"] == pytest.approx(truth.stamp - truth.earliest_ns, rel=0.05)
        stamp = IONIC.phc().stamp
        with daemon.open(PHC) as clock:
            assert not misses(stamp, clock.convert(stamp, to="utc"))

        daemon.reload(NIC + ptp.config("CLOCK_REALTIME"))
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
        # What would have fooled a simpler reader.
        assert "true" in ptp.pmc(ptp.SOCKET, "GET TIME_STATUS_NP").split()
