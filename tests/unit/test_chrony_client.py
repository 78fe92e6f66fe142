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

from phcsyncd.utc import chrony, chrony_protocol
from phcsyncd.utc.chrony import Chrony
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcTerms
from phcsyncd.utc.source import ClientSettings, RequestRefused
from tests.conftest import open_folder
from tests.support.harness import NOBODY, raw_ns, wait_for
from tests.support.ntp import NtpServer
from tests.support.time_daemons import (
    Chronyd,
    StandInChronyd,
    chronyc,
    parse_tracking,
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


def source_of(chronyd, has_extra=False):
    """Return a client for a chronyd, or a stand-in, that the test has started."""
    return Chrony(ClientSettings("", f"127.0.0.1:{chronyd.port}", has_extra=has_extra))


@contextlib.contextmanager
def chronyds_folder():
    """Yield a folder that has the owner and the mode that chronyd wants for its sockets."""
    with open_folder() as folder:
        os.chown(folder, os.geteuid() or NOBODY, -1 if os.geteuid() else NOBODY)
        folder.chmod(0o750)
        yield folder


def test_local_stratum_1_gives_no_bound(server):
    reported = server.tracking()
    assert (reported["leap"], reported["stratum"]) == ("Normal", 1) and reported["bound"] < 1e-6
    assert_no_bound(source_of(server).read(LONG_S), "own clock", SyncState.LOCAL)


def test_a_chronyd_with_no_source_or_only_a_manual_time_gives_no_bound():
    with Chronyd() as alone:
        assert_no_bound(source_of(alone).read(LONG_S), "not synchronised")
    with chronyds_folder() as folder, Chronyd("manual", command_socket=folder / "sock") as typed:
        now = time.strftime("%b %d, %Y %H:%M:%S")
        assert typed.chronyc(f"settime {now}")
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
        ours = abs(early.correction_ns), early.terms.delay_ns
        for ours_ns, name, share in zip(ours, ("correction", "delay"), (1, 0.5), strict=True):
            low_ns, high_ns = sorted(
                abs(reported[name]) * share * SECOND for reported in (before, after)
            )
            assert low_ns - 1 <= ours_ns <= high_ns + 2, name
        assert early.terms.dispersion_ns >= before["dispersion"] * SECOND - 1
        [(residual_ppm, skew_ppm)] = [row[4:6] for row in client.sourcestats()]
        rates_ppm = before["skew"] + abs(before["residual"]), abs(residual_ppm) + skew_ppm
        assert early.growth_ppb == pytest.approx((max(rates_ppm) + 1) * 1000, abs=3)
        grown_ns = late.terms.dispersion_ns - early.terms.dispersion_ns
        assert 0 <= grown_ns <= early.growth_ppb * (ended_ns - begun_ns) / SECOND + 2

        server.start()
        assert wait_for_state(source, SyncState.SYNCHRONISED).update_id != late.update_id
        client.stop()
        assert_no_bound(source.read(LONG_S), "no chronyd listens")
        client.start()
        wait_for_state(source, SyncState.SYNCHRONISED)


def test_the_bound_holds_when_chronyd_combines_four_honest_servers_that_disagree():
    """This machine's clock is the truth, and chronyd's correction is its error."""
    errors_ns = [(900_000, 1_000_000), *[(2_700_000, 2_800_000)] * 3]
    with contextlib.ExitStack() as stack:
        lines = []
        for number, (offset_ns, dispersion_ns) in enumerate(errors_ns, 1):
            ntp = NtpServer(f"127.0.1.{number}", offset_ns=offset_ns, dispersion_ns=dispersion_ns)
            stack.enter_context(ntp)
            lines.append(f"server {ntp.host} port {ntp.port} minpoll -4 maxpoll -4")
        client = stack.enter_context(Chronyd(*lines))
        source, times_outside_its_own = source_of(client), []

        def check():
            reading = wait_for_state(source, SyncState.SYNCHRONISED)
            error_ns = abs(reading.correction_ns)
            assert sum(reading.terms) - error_ns >= error_ns, reading
            own = client.tracking()
            if abs(own["correction"]) > own["dispersion"] + own["delay"] / 2:
                times_outside_its_own.append(own)
            return len(times_outside_its_own) >= 20

        wait_for(check, "chronyd's own figure to be exceeded")


@pytest.mark.parametrize("against", [1, 2])
def test_a_trusted_server_gives_no_bound_if_most_servers_contradict_it(against):
    with contextlib.ExitStack() as stack:
        lines = []
        for number, option in enumerate(["trust", *["offset 0.2"] * against], 1):
            ntp = stack.enter_context(NtpServer(f"127.0.1.{number}"))
            lines.append(f"server {ntp.host} port {ntp.port} minpoll -4 maxpoll -4 {option}")
        chronyd = stack.enter_context(Chronyd(*lines))
        wait_for(lambda: chronyd.chronyc("sources").count("^,x,") == against, "falsetickers")
        source = source_of(chronyd)
        if against == 1:
            assert wait_for_state(source, SyncState.SYNCHRONISED).terms.offset_ns < 100_000_000
        else:
            wait_for(lambda: "disagrees with other" in source.read(LONG_S).reason)


@contextlib.contextmanager
def following_a_refclock(options, *directives, is_pulse=False):
    """Run a chronyd whose SOCK refclock only echoes this machine's clock."""
    with chronyds_folder() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as feeder:
        line = f"refclock SOCK {folder}/sock poll -2 filter 1 {options}"
        with Chronyd(line, *directives) as chronyd:

            def is_followed():
                seconds, microseconds = divmod(time.time_ns() // 1000 - 1000, 10**6)
                sample = struct.pack(
                    "qqdiiii", seconds, microseconds, 0, is_pulse, 0, 0, 0x534F434B
                )
                feeder.sendto(sample, f"{folder}/sock")
                return chronyd.tracking()["reference"] == "SOC0" and chronyd.tracking()["interval"]

            wait_for(is_followed, "chronyd to follow the refclock")
            yield chronyd


def test_a_refclock_gives_a_bound_only_once_its_error_is_stated():
    with following_a_refclock("") as chronyd:
        assert_no_bound(source_of(chronyd).read(LONG_S), "refclock SOC0")
        assert source_of(chronyd, has_extra=True).read(LONG_S).sync_status.state.has_bound
    with following_a_refclock("delay 0.0002") as chronyd:
        reading = source_of(chronyd).read(LONG_S)
    assert reading.follows_refclock and reading.terms.delay_ns == pytest.approx(100_000, abs=1)


def test_a_pulse_that_chronyd_numbers_by_its_own_clock_gives_no_bound_whatever_is_stated():
    with following_a_refclock("delay 0.0002", "local", is_pulse=True) as chronyd:
        reading = source_of(chronyd, has_extra=True).read(LONG_S)
    assert_no_bound(reading, "which second it is", SyncState.LOCAL)


def test_the_bound_grows_by_the_operators_maxclockerror():
    with NtpServer("127.0.0.1") as ntp:
        line = f"server 127.0.0.1 port {ntp.port} minpoll -4 maxpoll -4"
        with Chronyd(line, "maxclockerror 5000") as chronyd:
            source = source_of(chronyd)
            wait_for_state(source, SyncState.SYNCHRONISED)
            ntp.is_answering = False
            wait_for(lambda: source.read(LONG_S).growth_ppb > 4_900_000, "the growth")


def test_with_cmdport_0_the_unix_socket_is_used_only_if_it_is_named():
    with chronyds_folder() as folder, open_folder() as runtime_dir, NtpServer("127.0.0.1") as ntp:
        line = f"server 127.0.0.1 port {ntp.port} minpoll -4 maxpoll -4"
        with Chronyd(line, "cmdport 0", command_socket=folder / "sock") as chronyd:
            assert_no_bound(source_of(chronyd).read(LONG_S), "`cmdport 0`")
            source = Chrony(ClientSettings(str(runtime_dir), str(folder / "sock")))
            assert wait_for_state(source, SyncState.SYNCHRONISED).terms.delay_ns > 0
        assert_no_bound(source.read(LONG_S), "start it")
        assert list(runtime_dir.iterdir()) == []


# A stand-in for chronyd


@pytest.fixture
def stand_in():
    """Run a stand-in for chronyd, whose replies the test controls."""
    with StandInChronyd() as running:
        yield running


def test_chronyc_and_our_client_read_the_same_figures_from_the_stand_in(stand_in):
    stand_in.set(offset_ns=-7000, delay_ns=20_001, skew_ppm=0.25, residual_ppm=-0.5)
    reported = parse_tracking(chronyc(f"-h 127.0.0.1 -p {stand_in.port}".split(), "tracking"))
    assert [round(reported[name] * SECOND) for name in ("correction", "dispersion", "delay")] == [
        *(-7000, 10_000, 20_001)
    ]
    reading = Chrony(ClientSettings("", f"localhost:{stand_in.port}")).read(LONG_S)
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
    ("figures", "offset_ns"),
    [
        ({"source_offset_ns": -900_000, "offset_ns": 50}, 900_050),
        ({"sample_offset_ns": 900_000}, 900_000),
        ({"sample_offset_ns": 900_000, "sample_noise_ns": 800_001}, 100_000),
        ({"sample_offset_ns": 900_000, "sample_noise_ns": 950_000, "source_offset_ns": 7}, 7),
    ],
    ids=str,
)
def test_the_offset_from_the_reference_counts_unless_a_slow_sample_explains_it(
    stand_in, figures, offset_ns
):
    stand_in.set(others=[("192.0.2.8", 5), ("192.0.2.9", -5_000_000)], **figures)
    terms = source_of(stand_in).read(LONG_S).terms
    assert terms == pytest.approx(UtcTerms(offset_ns, 10_000, 10_000), abs=1)


def test_the_reference_is_found_again_when_a_pool_adds_or_removes_servers(stand_in):
    source = source_of(stand_in)
    for count in (3, 0, 5, 1):
        stand_in.set(others=[("192.0.2.9", 5)] * count, source_offset_ns=1000 * (count + 1))
        assert source.read(LONG_S).terms.offset_ns == 1000 * (count + 1)


def test_a_reference_whose_samples_were_dropped_keeps_its_offset_until_the_next_update(stand_in):
    stand_in.set(source_offset_ns=900_000, skew_ppm=1, is_updated=False)
    source = source_of(stand_in)
    source.read(LONG_S)
    stand_in.set(samples=0, source_offset_ns=0)
    assert source.read(LONG_S).terms.offset_ns == 900_000
    assert_no_bound(source_of(stand_in).read(LONG_S), "no samples from 192.0.2.1")
    stand_in.set(is_updated=True, interval_s=0)
    assert_no_bound(source.read(LONG_S), "no samples from 192.0.2.1")


def test_a_reference_that_the_other_sources_outvote_gives_no_bound(stand_in):
    stand_in.set(source_state=2)
    assert_no_bound(source_of(stand_in).read(LONG_S), "disagrees")


@pytest.mark.parametrize(
    ("name", "stratum", "others", "has_bound"),
    [
        (b"PHC0", 1, [], True),
        (b"PHC0", 3, [], True),  # as Azure sets it up
        (b"PHC0", 10, [], False),
        (b"PPS0", 1, [], False),
        (b"PPS0", 10, [("192.0.2.9", 3 * SECOND)], False),
        (b"PPS0", 1, [("192.0.2.9", -2_000_000)], True),
    ],
)
def test_a_pulse_needs_another_source_to_confirm_its_second(
    stand_in, name, stratum, others, has_bound
):
    stand_in.set(address="", ref_id=int.from_bytes(name), stratum=stratum, others=others)
    state = source_of(stand_in).read(LONG_S).sync_status.state
    assert state == (SyncState.SYNCHRONISED if has_bound else SyncState.LOCAL)


@pytest.mark.parametrize(("leap", "is_announced"), [(0, False), (1, True), (2, True)])
def test_a_leap_second_that_chronyd_announces_is_passed_on(stand_in, leap, is_announced):
    stand_in.set(leap=leap)
    assert source_of(stand_in).read(LONG_S).is_leap_announced == is_announced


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
    stand_in.manner = lambda reply: [reply[:9] + b"\x12" + reply[10:28]]
    assert_no_bound(source_of(stand_in).read(LONG_S), "status 18")


@pytest.mark.parametrize("command", [33, 14, 34, 15])
def test_a_command_that_is_not_open_is_reported_with_the_directive(stand_in, command):
    """chrony 4.7 added `opencommands`. Its cmdmon.c refuses the others with STT_UNAUTH."""

    def refusing(reply):
        return [reply[:9] + b"\x02" + reply[10:28] if reply[5] == command else reply]

    stand_in.manner = refusing
    assert_no_bound(source_of(stand_in).read(LONG_S), "`opencommands`")


def test_a_host_name_for_chronyd_is_refused_without_a_lookup():
    with pytest.raises(ValueError, match="loopback address"):
        chrony.parse_address("time.example:323")


@pytest.mark.parametrize("manner", ["hang", "nonsense", 0, 1, 5, 7, 19])
def test_invalid_replies_from_chronyd_are_ignored_until_a_valid_one_arrives(stand_in, manner):
    source = source_of(stand_in)
    stand_in.manner = manner if isinstance(manner, str) else lambda reply: [flip(reply, manner)]
    assert_no_reply(source)
    stand_in.manner = lambda reply: [b"", flip(reply, 19), reply, reply]
    assert source.read(LONG_S).sync_status.state == SyncState.SYNCHRONISED


def test_a_stale_reply_from_chronyd_or_one_from_another_sender_is_ignored(stand_in):
    source, seen = source_of(stand_in), []
    stand_in.manner = lambda reply: seen.append(reply) or [reply]
    source.read(LONG_S)
    stand_in.manner = lambda reply: seen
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
STATS_REPLY, SAMPLE_REPLY = (StandInChronyd().reply_about_sources(n, SEQUENCE) for n in (34, 15))
TRACKING = chrony_protocol.TRACKING.parse(REPLY, SEQUENCE)
REFERENCE = chrony.Reference(
    chrony_protocol.SOURCE_STATS.parse(STATS_REPLY, SEQUENCE),
    chrony_protocol.LAST_SAMPLE.parse(SAMPLE_REPLY, SEQUENCE),
)


def interpret(tracking, updates, reference=REFERENCE, age_ns=0):
    now_ns = TRACKING.reference_ns + age_ns
    return chrony.interpret(tracking, reference, now_ns, updates, has_extra=False)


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
    updates = chrony.Updates()
    for count, interval_s in enumerate(intervals_s):
        updates.observe(
            TRACKING._replace(interval_ns=interval_s * SECOND, update_words=(count,)), 0, 0
        )
    states = [
        interpret(TRACKING, updates, age_ns=age_ns).sync_status.state
        for age_ns in (
            -2 * SECOND,
            (holdover_after_s + 1) * SECOND,
            (holdover_after_s + 1) * SECOND + 1,
        )
    ]
    assert states == [SyncState.UNKNOWN, SyncState.SYNCHRONISED, SyncState.HOLDOVER]


def test_a_reference_time_moved_by_a_step_does_not_count_as_an_update():
    updates = chrony.Updates()
    for reply in (REPLY, flip(REPLY, 63), flip(REPLY, 71), flip(REPLY, 99)):
        updates.observe(chrony_protocol.TRACKING.parse(reply, SEQUENCE), 0, 0)
    assert updates.count == 1


@given(st.integers(-64, 63), st.integers(-(2**24), 2**24 - 1))
def test_chronyds_floats_are_rounded_away_from_zero(exponent, coefficient):
    word = struct.pack("!I", exponent % 2**7 << 25 | coefficient % 2**25)
    got_ns = chrony_protocol.TRACKING.parse(REPLY[:68] + word + REPLY[72:], SEQUENCE).correction_ns
    exact_ns = coefficient * Fraction(2) ** (exponent - 25) * SECOND
    assert abs(got_ns) == math.ceil(abs(exact_ns)) and got_ns * exact_ns >= 0


def fuzzed(reply, figures_at):
    """Return a strategy for the reply: whole, corrupted, replaced, or with random figures."""
    size = len(reply) - figures_at
    figures = st.binary(min_size=size, max_size=size).map(reply[:figures_at].__add__)
    return st.just(reply) | corrupted(reply) | st.binary() | figures


@settings(max_examples=600)
@given(fuzzed(REPLY, 68), fuzzed(STATS_REPLY, 64), fuzzed(SAMPLE_REPLY, 64))
def test_fuzzed_replies_from_chronyd_are_rejected_or_give_a_consistent_reading(
    reply, stats, sample
):
    with contextlib.suppress(RequestRefused):
        tracking = chrony_protocol.TRACKING.parse(reply, SEQUENCE)
        reference = chrony.Reference(
            chrony_protocol.SOURCE_STATS.parse(stats, SEQUENCE) or REFERENCE.stats,
            chrony_protocol.LAST_SAMPLE.parse(sample, SEQUENCE) or REFERENCE.sample,
        )
        if tracking:
            assert len(reply) >= len(REPLY) and reply[16:20] == REPLY[16:20]
            updates = chrony.Updates()
            updates.observe(tracking, 0, 0)
            assert_consistent(interpret(tracking, updates, reference))
