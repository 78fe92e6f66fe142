"""The client of chronyd, and the bound to UTC that it derives from the replies.

The replies come from a real chronyd that does not control the clock, from a stand-in, and from a
fuzzer.
"""

import contextlib
import itertools
import math
import os
import socket
import struct
import time
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd.utc import chrony
from phcsyncd.utc.chrony import Chrony
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcTerms
from tests.conftest import open_folder
from tests.support.harness import NOBODY, raw_ns, run, wait_for
from tests.support.time_daemons import (
    Chronyd,
    StandInChronyd,
    unpacked_chrony,
)
from tests.support.utc_clients import (
    LONG_S,
    SECOND,
    assert_consistent,
    assert_no_bound,
    assert_no_reply,
    corrupted,
    flip,
    wait_for_state,
)

SEQUENCE = 1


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
