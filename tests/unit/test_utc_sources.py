"""The clients of chronyd and ptp4l, and the bounds to UTC that they derive from the replies.

The replies come from a real chronyd that does not control the clock, from stand-ins for both
daemons, and from a fuzzer.
"""

import contextlib
import itertools
import math
import os
import re
import socket
import struct
import time
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd.utc import chrony, ptp4l
from phcsyncd.utc.chrony import Chrony
from phcsyncd.utc.ptp4l import Ptp4l
from phcsyncd.utc.reading import NoReply, SyncState, SyncStatus, UtcTerms
from tests.conftest import open_folder
from tests.support.harness import NOBODY, needs_root, raw_ns, run, wait_for
from tests.support.time_daemons import (
    Chronyd,
    StandInChronyd,
    StandInPtp4l,
    recorded_ptp4l,
    unpacked_chrony,
)

SECOND = 10**9
#: Timeouts: for a daemon that will answer, however busy the machine, and for one that will not.
LONG_S, SHORT_S = 20, 0.05
#: The values that ptp4l's recorded replies contain.
DOMAIN, SEQUENCE, GRANDMASTER = 7, 1, "020000.fffe.000001"
VERSIONS = ["3.1.1", "4.2"]
KINDS = {
    "DEFAULT_DATA_SET": ptp4l.DefaultDataSet,
    "PARENT_DATA_SET": ptp4l.ParentDataSet,
    "PORT_DATA_SET": ptp4l.PortDataSet,
    "CURRENT_DATA_SET": ptp4l.CurrentDataSet,
    "TIME_PROPERTIES_DATA_SET": ptp4l.TimePropertiesDataSet,
    "TIME_STATUS_NP": ptp4l.TimeStatus,
}


def wait_for_state(source, state):
    """Poll the source until it reports this state, and return that reading."""

    def reached():
        reading = source.read(LONG_S)
        return reading.sync_status.state == state and reading

    return wait_for(reached, state.name)


def assert_no_bound(reading, words, state=SyncState.UNKNOWN):
    """Assert that a reading has this state, and a reason that contains `words` and a hint."""
    assert reading.sync_status.state == state and words in reading.reason, reading
    assert "; " in reading.reason, "the reason has no hint"


def assert_no_reply(source):
    """Assert that a read of the source times out with no valid reply."""
    with pytest.raises(NoReply, match="no valid answer"):
        source.read(SHORT_S)


def assert_consistent(reading):
    """Assert that a reading's text is printable, and that its figures are possible."""
    assert reading.sync_status.reference.isascii() and reading.sync_status.reference.isprintable()
    assert reading.reason.isprintable()
    assert bool(reading.reason) == (reading.sync_status.state != SyncState.SYNCHRONISED)
    if reading.sync_status.state.has_bound:
        assert min(reading.terms) >= 0 and abs(reading.correction_ns) <= sum(reading.terms) < 2**60
        assert 0 < reading.growth_ppb < SECOND


def flip(reply, place):
    """Return the reply with the lowest bit of one byte inverted."""
    return reply[:place] + bytes([reply[place] ^ 1]) + reply[place + 1 :]


@st.composite
def corrupted(draw, reply):
    """Draw a copy of the reply with some bytes overwritten, and perhaps truncated."""
    data = bytearray(reply)
    for place, patch in draw(
        st.lists(st.tuples(st.integers(0, len(reply)), st.binary(max_size=4)))
    ):
        data[place : place + len(patch)] = patch
    return bytes(data[: draw(st.none() | st.integers(0, len(reply)))])


# A real chronyd


@pytest.fixture(scope="module")
def server():
    """Run a chronyd that serves this machine's own clock at stratum 1."""
    with Chronyd.local() as running:
        yield running


def source_of(chronyd):
    """Return a client for a chronyd, or a stand-in, that the test has started."""
    return Chrony("127.0.0.1", chronyd.port)


def test_local_stratum_1_gives_no_bound(server):
    reported = server.tracking()
    assert (reported["leap"], reported["stratum"]) == ("Normal", 1) and reported["bound"] < 1e-6
    assert_no_bound(source_of(server).read(LONG_S), "own clock", SyncState.LOCAL)


def test_a_chronyd_with_no_source_or_only_a_manual_time_gives_no_bound():
    with Chronyd() as alone:
        assert_no_bound(source_of(alone).read(LONG_S), "not synchronised")
    with open_folder() as folder:
        os.chown(folder, os.geteuid() or NOBODY, -1 if os.geteuid() else NOBODY)
        folder.chmod(0o750)
        with Chronyd("manual", f"bindcmdaddress {folder}/sock") as typed:
            now = time.strftime("%b %d, %Y %H:%M:%S")
            run(unpacked_chrony() / "usr/bin/chronyc", "-h", folder / "sock", f"settime {now}")
            assert not source_of(typed).read(LONG_S).sync_status.state.has_bound


@pytest.mark.parametrize("offset_ns", [5_000_000, -5_000_000])
def test_the_correction_is_what_would_make_the_clock_right(server, offset_ns):
    with Chronyd.following(server, offset_ns / SECOND) as client:
        source = source_of(client)

        def narrow():
            reading = wait_for_state(source, SyncState.SYNCHRONISED)
            return sum(reading.terms) < 7_000_000 and reading

        reading = wait_for(narrow)
    assert reading.sync_status == SyncStatus("chrony", SyncState.SYNCHRONISED, "127.0.0.1", 2)
    assert abs(reading.correction_ns - offset_ns) <= sum(reading.terms) - reading.terms.offset_ns
    assert reading.correction_ns * offset_ns > 0


def test_the_status_follows_outages_of_the_ntp_server_and_of_chronyd():
    with Chronyd.local() as server, Chronyd.following(server, 0.001) as client:
        source = source_of(client)
        first = wait_for_state(source, SyncState.SYNCHRONISED)
        wait_for(lambda: source.read(LONG_S).update_id > first.update_id + 3, "updates")
        server.stop()
        assert "have stopped" in wait_for_state(source, SyncState.HOLDOVER).reason

        # With no updates, chronyc's figures before and after must enclose ours.
        before, begun_ns, early = client.tracking(), raw_ns(), source.read(LONG_S)
        after, late, ended_ns = client.tracking(), source.read(LONG_S), raw_ns()
        assert early.update_id == late.update_id
        for ours_ns, name, share in zip(
            early.terms, ("correction", "dispersion", "delay"), (1, 1, 0.5), strict=False
        ):
            low_ns, high_ns = sorted(
                abs(reported[name]) * share * SECOND for reported in (before, after)
            )
            assert low_ns - 1 <= ours_ns <= high_ns + 2, name
        rate_ppm = before["skew"] + abs(before["residual"]) + 1
        assert early.growth_ppb == pytest.approx(rate_ppm * 1000, abs=3)
        grown_ns = late.terms.dispersion_ns - early.terms.dispersion_ns
        assert 0 <= grown_ns <= early.growth_ppb * (ended_ns - begun_ns) / SECOND + 2

        server.start()
        assert wait_for_state(source, SyncState.SYNCHRONISED).update_id != late.update_id
        client.stop()
        assert_no_bound(source.read(LONG_S), "no chronyd listens")
        client.start()
        wait_for_state(source, SyncState.SYNCHRONISED)


# A stand-in for chronyd


@pytest.fixture
def stand_in():
    """Run a stand-in for chronyd, whose replies the test controls."""
    with StandInChronyd() as running:
        yield running


def test_chronyc_and_our_client_read_the_same_figures_from_the_stand_in(stand_in):
    stand_in.set(offset_ns=-7000, delay_ns=20_001, skew_ppm=0.25, residual_ppm=-0.5)
    reported = Chronyd.tracking(stand_in)
    assert [round(reported[name] * SECOND) for name in ("correction", "dispersion", "delay")] == [
        *(-7000, 10_000, 20_001)
    ]
    reading = Chrony("localhost", stand_in.port).read(LONG_S)
    assert reading.terms == UtcTerms(7000, 10_000, 10_001)
    assert (reading.correction_ns, reading.growth_ppb) == (-7000, 1750)
    assert reading.sync_status[2:] == (reported["reference"], reported["stratum"])


@pytest.mark.parametrize(
    ("address", "letters", "name"),
    [
        ("2001:db8::1", b"hash", "2001:db8::1"),
        ("", b"PPS\0", "PPS"),
        ("", b"\x1b[J\xff", r"\x1b[J\xff"),
    ],
)
def test_the_reference_is_named_in_plain_text(stand_in, address, letters, name):
    stand_in.set(address=address, ref_id=int.from_bytes(letters))
    assert source_of(stand_in).read(LONG_S).sync_status.reference == name


@pytest.mark.parametrize(
    "fault",
    [
        {"dispersion_ns": -1},
        {"delay_ns": -1},
        {"skew_ppm": -1},
        {"skew_ppm": 1e6},
        {"interval_s": -1},
        {"dispersion_ns": 10**20},
        {"offset_ns": 10**17},
        {"stratum": 0},
        {"stratum": 16},
        {"leap": 3},
        {"leap": 4},
    ],
    ids=str,
)
def test_impossible_figures_from_chronyd_give_no_bound(stand_in, fault):
    stand_in.set(**fault)
    assert_no_bound(source_of(stand_in).read(LONG_S), "chronyd")


def test_a_refusal_by_chronyd_is_reported_with_its_status_code(stand_in):
    stand_in.manner = lambda reply: [reply[:9] + b"\x02" + reply[10:28]]
    assert_no_bound(source_of(stand_in).read(LONG_S), "status 2")


def test_a_host_name_for_chronyd_is_refused_without_a_lookup():
    assert_no_bound(Chrony("not an address", 1).read(LONG_S), "check `address`")


@pytest.mark.parametrize("manner", ["hang", "nonsense", 0, 1, 5, 7, 19])
def test_invalid_replies_from_chronyd_are_ignored_until_a_valid_one_arrives(stand_in, manner):
    source = source_of(stand_in)
    stand_in.manner = manner if isinstance(manner, str) else lambda reply: [flip(reply, manner)]
    assert_no_reply(source)
    stand_in.manner = lambda reply: [b"", flip(reply, 19), reply, reply]
    assert source.read(LONG_S).sync_status.state == SyncState.SYNCHRONISED


def test_a_stale_reply_from_chronyd_or_one_from_another_sender_is_ignored(stand_in):
    source, seen = source_of(stand_in), []
    stand_in.manner = lambda reply: seen.append(reply) or seen[:1]
    source.read(LONG_S)
    assert_no_reply(source)
    with socket.socket(type=socket.SOCK_DGRAM) as other_sender:
        stand_in.manner = lambda reply: other_sender.sendto(reply, stand_in.client) and []
        assert_no_reply(source)


def test_a_read_of_chronyd_times_out_under_a_flood_of_invalid_replies(stand_in):
    stand_in.manner = lambda reply: itertools.takewhile(
        lambda _: stand_in.manner != "hang", itertools.repeat(flip(reply, 19))
    )
    try:
        assert_no_reply(source_of(stand_in))  # the flood lasts until this call returns
    finally:
        stand_in.manner = "hang"


REPLY = StandInChronyd().reply(SEQUENCE)
TRACKING = chrony.parse(REPLY, SEQUENCE)


@pytest.mark.parametrize(
    ("intervals_s", "holdover_after_s"),
    [
        ([0], 8 * 64),  # the first update
        ([0, 1], 8),
        ([64, 128, 256], 8 * 256),
        ([64, 64, 36_000], 8 * 128),  # an outage
        ([36_000], 8 * 1024),
        ([36_000, 64], 8 * 64),
    ],
)
def test_holdover_begins_after_eight_usual_update_intervals_and_one_second(
    intervals_s, holdover_after_s
):
    """The extra second allows for chronyd's random backdating of its reference time."""
    updates = chrony.UpdateCounter()
    for count, interval_s in enumerate(intervals_s):
        updates.observe(TRACKING._replace(interval_ns=interval_s * SECOND, update_words=(count,)))
    states = [
        chrony.interpret(TRACKING, TRACKING.reference_ns + age_ns, updates).sync_status.state
        for age_ns in (
            -2 * SECOND,
            (holdover_after_s + 1) * SECOND,
            (holdover_after_s + 1) * SECOND + 1,
        )
    ]
    assert states == [SyncState.UNKNOWN, SyncState.SYNCHRONISED, SyncState.HOLDOVER]


def test_a_reference_time_moved_by_a_step_does_not_count_as_an_update():
    updates = chrony.UpdateCounter()
    for reply in (REPLY, flip(REPLY, 63), flip(REPLY, 71), flip(REPLY, 99)):
        updates.observe(chrony.parse(reply, SEQUENCE))
    assert updates.count == 1


@given(st.integers(-64, 63), st.integers(-(2**24), 2**24 - 1))
def test_chronyds_floats_are_rounded_away_from_zero(exponent, coefficient):
    word = struct.pack("!I", exponent % 2**7 << 25 | coefficient % 2**25)
    got_ns = chrony.parse(REPLY[:68] + word + REPLY[72:], SEQUENCE).correction_ns
    exact_ns = coefficient * Fraction(2) ** (exponent - 25) * SECOND
    assert abs(got_ns) == math.ceil(abs(exact_ns)) and got_ns * exact_ns >= 0


@settings(max_examples=400)
@given(corrupted(REPLY) | st.binary() | st.binary(min_size=36, max_size=36).map(REPLY[:68].__add__))
def test_fuzzed_replies_from_chronyd_are_rejected_or_give_a_consistent_reading(reply):
    with contextlib.suppress(chrony.RequestRefused):
        if tracking := chrony.parse(reply, SEQUENCE):
            assert len(reply) >= len(REPLY) and reply[16:20] == REPLY[16:20]
            updates = chrony.UpdateCounter()
            updates.observe(tracking)
            assert_consistent(chrony.interpret(tracking, TRACKING.reference_ns, updates))


# ptp4l's recorded replies. The real one steers a clock, so it runs only in the guest.


@contextlib.contextmanager
def replayed(*recording, reply="reply", domain=DOMAIN, has_extra=False):
    """Yield a stand-in that replays a recording of ptp4l, and a client of that stand-in.

    `reply` names the client's own socket, which must be gone once the client is closed.
    """
    with open_folder() as folder, StandInPtp4l(folder / "ptp4l", *recording) as stand_in:
        (folder / reply).parent.mkdir(exist_ok=True)
        source = Ptp4l(stand_in.path, domain, str(folder / reply), has_extra=has_extra)
        with contextlib.closing(source):
            yield stand_in, source
        assert not (folder / reply).exists()


def second_reading(source):
    """Read twice and return the second reading. It takes two polls to see that Syncs arrive."""
    source.read(LONG_S)
    return source.read(LONG_S)


@pytest.mark.parametrize("version", VERSIONS)
def test_ptp4ls_terms_are_what_pmc_printed(version):
    printed = recorded_ptp4l(version)["following"]["pmc"]
    reported = dict(re.findall(r"(?m)^\t\t(\S+) +(\S+)$", printed))
    with replayed("following", version) as (_, source):
        assert_no_bound(source.read(LONG_S), "no Sync since")
        reading = source.read(LONG_S)
    name, clock_class = reported["grandmasterIdentity"], int(reported["gm.ClockClass"])
    assert reading.sync_status == SyncStatus("ptp4l", SyncState.SYNCHRONISED, name, clock_class)
    assert reading.terms.offset_ns == abs(int(reported["master_offset"]))
    assert reading.terms.delay_ns == math.ceil(float(reported["meanPathDelay"]))
    assert reading.correction_ns == 0


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("recording_name", "words", "state"),
    [("alone", "own grandmaster", SyncState.LOCAL), ("bereft", "not locked", SyncState.UNKNOWN)],
)
def test_a_ptp4l_with_no_grandmaster_gives_no_bound(version, recording_name, words, state):
    with replayed(recording_name, version) as (_, source):
        assert_no_bound(second_reading(source), words, state)


def test_ptp4l_receives_only_get_requests_that_it_will_not_forward():
    with replayed() as (stand_in, source):
        stand_in.set(utc_offset_s=37)
        source.read(LONG_S)
    assert source.utc_offset_s == 37 and len(stand_in.requests) == len(KINDS)
    # Both counts of boundary hops, and the action, which is GET.
    assert {request[44:47] for request in stand_in.requests} == {bytes(3)}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"state": 8}, "not locked"),
        ({"clock_class": 7}, "class 7"),
        ({"accuracy": 0xFE}, "no accuracy"),
        ({"accuracy": 0x31}, "no accuracy"),
        ({"flags": 0x38}, "currentUtcOffsetValid"),
        ({"flags": 0x34}, "ptpTimescale"),
        ({"flags": 0x2C}, "timeTraceable"),
        ({"steps": 2}, "extra_ns"),
        ({"steps": 0}, "changing"),
        ({"grandmaster": b"another!"}, "changing"),
        ({"path_delay": -1}, "path delay"),
        ({"path_delay": 0}, "path delay"),
        ({"path_delay": 2**62}, "impossible"),
        ({"offset_ns": -(2**63)}, "impossible"),
        ({"offset_ns": SECOND // 2}, "too large"),
        ({"log_sync_interval": 127}, "impossible"),
    ],
    ids=str,
)
def test_ptp4l_gives_no_bound_unless_every_condition_is_met(fault, words):
    with replayed() as (stand_in, source):
        stand_in.set(**fault)
        assert_no_bound(second_reading(source), words)


def test_a_boundary_clock_with_peer_delay_has_a_bound_while_a_port_is_locked():
    with replayed(has_extra=True) as (stand_in, source):
        stand_in.other_ports = [6] * 40
        stand_in.set(ports=41, steps=3, path_delay=0, peer_delay=500 * 2**16 + 1)
        assert second_reading(source).terms.delay_ns == 501
        stand_in.set(state=6)
        assert_no_bound(source.read(LONG_S), "not locked")


def test_a_dead_grandmasters_bound_grows_at_once():
    with replayed() as (stand_in, source):
        stand_in.set(offset_ns=0, log_sync_interval=-6)
        source.read(LONG_S)
        stand_in.has_syncs = False
        stand_in.set(ingress_ns=raw_ns())
        last, since_ns = source.read(LONG_S), raw_ns()
        wait_for_state(source, SyncState.HOLDOVER)
        passed_ns, held = raw_ns() - since_ns, source.read(LONG_S)
        assert held.terms.dispersion_ns - last.terms.dispersion_ns >= passed_ns * 15 // 10**6 > 0
        assert held.update_id == last.update_id
        stand_in.has_syncs = True
        assert wait_for_state(source, SyncState.SYNCHRONISED).update_id != last.update_id


def recorded_sets(change=lambda reply: reply):
    """Return the data sets of a locked ptp4l, parsed after `change` is applied to each reply.

    The default data set is left out, because `DataSets` does not hold it.
    """
    replies = recorded_ptp4l()["following"]["replies"]
    return [
        ptp4l.parse(change(bytes.fromhex(replies[name])), kind, DOMAIN, SEQUENCE)
        for name, kind in KINDS.items()
    ][1:]


@pytest.mark.parametrize(
    ("accuracy", "accuracy_ns"),
    [(0x17, 1), (0x1E, 3), (0x20, 25), (0x21, 100), (0x23, 1000), (0x2F, SECOND), (0x30, 10**10)],
)
def test_ptp4ls_dispersion_matches_figures_worked_by_hand(accuracy, accuracy_ns):
    sets, syncs = ptp4l.DataSets(*recorded_sets()), ptp4l.SyncAge()
    sets = sets._replace(
        parent=sets.parent._replace(accuracy=accuracy), status=sets.status._replace(offset_ns=-250)
    )
    # Polls a second apart. Syncs, four a second, stop half a second after the first.
    for poll, ingress_ns in enumerate((10 * SECOND, 21 * SECOND // 2, 21 * SECOND // 2)):
        syncs.observe(ingress_ns, poll * SECOND)
    reading = ptp4l.interpret(sets, syncs, has_extra=False)
    assert reading.growth_ppb == 15_000 + 4 * 250
    assert reading.terms.dispersion_ns == accuracy_ns + 16_000 * (0.25 + 0.5 + 1)


def test_the_client_recovers_from_ptp4l_restarts_and_the_loss_of_its_own_socket():
    with replayed() as (stand_in, source):
        wait_for_state(source, SyncState.SYNCHRONISED)
        stand_in.stop()
        assert_no_bound(source.read(LONG_S), "no ptp4l listens")
        os.unlink(stand_in.path)
        assert_no_bound(source.read(LONG_S), "no ptp4l listens")
        stand_in.start()
        assert source.read(LONG_S).sync_status.state == SyncState.SYNCHRONISED
        stand_in.stop()
        stand_in.start()
        assert source.read(LONG_S).sync_status.state == SyncState.SYNCHRONISED
        os.unlink(stand_in.path.replace("ptp4l", "reply"))
        assert source.read(LONG_S).sync_status.state == SyncState.SYNCHRONISED


def test_the_reply_path_may_be_too_long_for_an_address():
    with replayed(reply="deep" * 40 + "/reply") as (_, source):
        assert second_reading(source).sync_status.reference == GRANDMASTER


def test_a_reply_socket_that_cannot_be_created_is_reported(tmp_path):
    source = Ptp4l(str(tmp_path / "ptp4l"), 0, str(tmp_path / "no/reply"), has_extra=False)
    assert_no_bound(source.read(LONG_S), "let phcsyncd write")


@needs_root
def test_a_ptp4l_socket_that_denies_permission_is_reported():
    with replayed() as (stand_in, source):
        os.chmod(stand_in.path, 0o660)
        os.chmod(os.path.dirname(stand_in.path), 0o777)
        os.setegid(NOBODY)
        os.seteuid(NOBODY)
        try:
            reading = source.read(LONG_S)
        finally:
            os.seteuid(0)
            os.setegid(0)
        assert_no_bound(reading, "read-only socket")
        wait_for_state(source, SyncState.SYNCHRONISED)


def test_the_wrong_domain_times_out_with_an_error_that_names_the_domain():
    with replayed(domain=0) as (_, source), pytest.raises(NoReply, match="domainNumber is 0"):
        source.read(SHORT_S)


def test_requests_do_not_accumulate_while_ptp4l_hangs():
    with replayed() as (stand_in, source):
        stand_in.is_reading = False
        for _ in range(5):
            assert_no_reply(source)
        stand_in.is_reading = True
        source.read(LONG_S)
        assert len(stand_in.requests) == 1 + len(KINDS)


@pytest.mark.parametrize("place", [None, 0, 1, 4, 30, 46, 49, 51, 52])
def test_invalid_replies_from_ptp4l_are_ignored_until_a_valid_one_arrives(place):
    with replayed() as (stand_in, source):
        stand_in.manner = lambda reply: [reply[:-1] if place is None else flip(reply, place)]
        assert_no_reply(source)
        stand_in.manner = lambda reply: [b"", reply, reply]
        assert second_reading(source).sync_status.state == SyncState.SYNCHRONISED


def test_a_refusal_by_ptp4l_is_reported_with_its_error_code():
    with replayed() as (stand_in, source):
        stand_in.manner = lambda reply: [reply[:48] + struct.pack("!HHH6x", 2, 8, 6)]
        assert_no_bound(source.read(LONG_S), "error 6")


def test_only_ptp4l_can_send_to_our_socket():
    with (
        replayed() as (stand_in, source),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other,
    ):
        source.read(LONG_S)
        with pytest.raises(PermissionError):
            other.sendto(b"", stand_in.path.replace("ptp4l", "reply"))


def test_a_read_of_ptp4l_times_out_under_a_flood_of_invalid_replies():
    with replayed() as (stand_in, source):
        stand_in.manner = lambda reply: itertools.repeat(flip(reply, 30))
        assert_no_reply(source)


@settings(max_examples=300)
@given(st.data(), st.sampled_from(sorted(KINDS)))
def test_fuzzed_replies_from_ptp4l_are_rejected_or_give_a_consistent_reading(data, name):
    whole = bytes.fromhex(recorded_ptp4l()["following"]["replies"][name])
    body = st.binary(min_size=len(whole) - 54, max_size=len(whole) - 54)
    fuzzed = data.draw(corrupted(whole) | st.binary() | body.map(whole[:54].__add__))
    with contextlib.suppress(ptp4l.RequestRefused):
        sets = recorded_sets(lambda reply: fuzzed if reply == whole else reply)
        if all(sets):
            syncs = ptp4l.SyncAge()
            syncs.observe(1, 0)
            syncs.observe(sets[-1].ingress_ns, SECOND)
            assert_consistent(ptp4l.interpret(ptp4l.DataSets(*sets), syncs, has_extra=True))
