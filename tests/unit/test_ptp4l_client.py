"""The client of ptp4l, and the bound to UTC that it derives from the replies.

The replies were recorded from a real ptp4l, and are also fuzzed. The real one steers a clock, so it
runs only in the guest.
"""

import contextlib
import itertools
import math
import os
import re
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd.utc import ptp4l, ptp_management
from phcsyncd.utc.ptp4l import Ptp4l
from phcsyncd.utc.ptp_syncs import SyncWatch
from phcsyncd.utc.reading import SyncState, SyncStatus
from phcsyncd.utc.source import NoReply, RequestRefused
from tests.conftest import open_folder
from tests.support.harness import NOBODY, needs_root
from tests.support.ptp4l import StandInPtp4l, recorded_ptp4l
from tests.support.utc_clients import (
    LONG_S,
    SECOND,
    SHORT_S,
    assert_consistent,
    assert_no_bound,
    assert_no_reply,
    corrupted,
    flip,
    wait_for_state,
)

#: The values that ptp4l's recorded replies contain.
DOMAIN, SEQUENCE, GRANDMASTER = 7, 1, "020000.fffe.000001"
VERSIONS = ["3.1.1", "4.2"]
KINDS = {
    "DEFAULT_DATA_SET": ptp_management.DefaultDataSet,
    "PARENT_DATA_SET": ptp_management.ParentDataSet,
    "PORT_DATA_SET": ptp_management.PortDataSet,
    "CURRENT_DATA_SET": ptp_management.CurrentDataSet,
    "TIME_PROPERTIES_DATA_SET": ptp_management.TimePropertiesDataSet,
    "TIME_STATUS_NP": ptp_management.TimeStatus,
    "CLOCK_DESCRIPTION": ptp_management.PortDescription,
    "GRANDMASTER_SETTINGS_NP": ptp_management.OwnSettings,
}


@contextlib.contextmanager
def replayed(*recording, reply="reply", domain=DOMAIN, has_extra=False):
    """Yield a stand-in that replays a recording of ptp4l, and a client of that stand-in.

    `reply` names the client's own socket, which must be gone once the client is closed.
    """
    with open_folder() as folder, StandInPtp4l(folder / "ptp4l", *recording) as stand_in:
        (folder / reply).parent.mkdir(exist_ok=True)
        source = Ptp4l([stand_in.path], domain, str(folder / reply), has_extra=has_extra)
        with contextlib.closing(source):
            yield stand_in, source
        assert not (folder / reply).exists()


def second_reading(source):
    """Read twice and return the second reading. It may take two to see that Syncs arrive."""
    source.read(LONG_S)
    return source.read(LONG_S)


@pytest.mark.parametrize("version", VERSIONS)
def test_ptp4ls_terms_are_what_pmc_printed(version):
    printed = recorded_ptp4l(version)["following"]["pmc"]
    reported = dict(re.findall(r"(?m)^\t\t(\S+) +(\S+)$", printed))
    with replayed("following", version) as (stand_in, source):
        stand_in.has_syncs = False
        assert_no_bound(source.read(LONG_S), "no Sync since")
        stand_in.has_syncs = True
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


def test_a_class_6_that_only_this_hosts_config_states_gives_no_bound():
    with replayed("alone", has_extra=True) as (stand_in, source):
        stand_in.set(clock_class=6, accuracy=0x21, flags=0x3C, utc_offset_s=37, state=6)
        assert_no_bound(second_reading(source), "this host is the grandmaster")


@pytest.mark.parametrize(("flags", "is_announced"), [(0x3C, False), (0x3D, True), (0x3E, True)])
def test_the_reading_has_the_announced_utc_offset_and_leap_second(flags, is_announced):
    with replayed() as (stand_in, source):
        stand_in.set(flags=flags, utc_offset_s=36)
        reading = second_reading(source)
    assert reading.is_leap_announced == is_announced
    assert reading.announced_offset_s == reading.steered.utc_offset_s == 36


@pytest.mark.parametrize("version", VERSIONS)
def test_the_reading_has_the_ports_address_and_its_kind_of_stamps(version):
    address = recorded_ptp4l(version)["following"]["address"]
    with replayed("following", version) as (stand_in, source):
        sync = second_reading(source).steered.sync
        assert (sync.port_address.hex(":"), sync.is_hardware) == (address, False)
        optional = "CLOCK_DESCRIPTION", "GRANDMASTER_SETTINGS_NP"
        stand_in.replies = {k: v for k, v in stand_in.replies.items() if k not in optional}
        sync = source.read(LONG_S).steered.sync
        assert (sync.port_address, sync.is_hardware) == (b"", None)


@pytest.mark.parametrize("transport", [0, 1])
def test_the_transport_specific_that_answers_is_remembered_until_it_stops(transport):
    with replayed() as (stand_in, source):
        stand_in.transport = transport
        assert second_reading(source).sync_status.state == SyncState.SYNCHRONISED
        assert sum(request[0] >> 4 != transport for request in stand_in.requests) == 1
        stand_in.transport = 1 - transport
        assert_no_reply(source)
        assert source.read(LONG_S).sync_status.state == SyncState.SYNCHRONISED


@pytest.mark.parametrize(
    ("transport", "steps", "has_extra", "words"),
    [
        (0, 1, False, "transparent clock"),
        (0, 1, True, None),
        (1, 1, False, None),
        (1, 2, False, "2 steps away"),
        (1, 2, True, None),
    ],
)
def test_a_peer_delay_covers_the_path_only_under_gptp(transport, steps, has_extra, words):
    with replayed(has_extra=has_extra) as (stand_in, source):
        stand_in.transport = transport
        stand_in.set(steps=steps, path_delay=0, peer_delay=500 * 2**16)
        if words:
            assert_no_bound(second_reading(source), words)
        else:
            assert second_reading(source).terms.delay_ns == 500


def test_a_socket_that_was_left_behind_does_not_hide_the_next_path():
    with open_folder() as folder, StandInPtp4l(folder / "live") as live:
        StandInPtp4l(folder / "dead").start().stop()
        paths = [str(folder / "absent"), str(folder / "dead"), live.path]
        source = Ptp4l(paths, DOMAIN, str(folder / "reply"), has_extra=False)
        with contextlib.closing(source):
            assert second_reading(source).sync_status.reference == GRANDMASTER


def test_ptp4l_receives_only_get_requests_that_it_will_not_forward():
    with replayed() as (stand_in, source):
        source.read(LONG_S)
    assert len({request[52:54] for request in stand_in.requests}) == len(KINDS)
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
        ({"offset_ns": SECOND}, "too large"),
        ({"log_delay_interval": 127}, "impossible"),
        ({"has_grandmaster": 0}, "no Announce"),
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


def test_a_dead_grandmaster_gives_holdover():
    with replayed() as (stand_in, source):
        wait_for_state(source, SyncState.SYNCHRONISED)
        stand_in.has_syncs = False
        last = source.read(LONG_S)
        held = wait_for_state(source, SyncState.HOLDOVER)
        assert held.update_id == last.update_id and held.steered == last.steered
        stand_in.has_syncs = True
        assert wait_for_state(source, SyncState.SYNCHRONISED).update_id != last.update_id


def recorded_sets(change=lambda reply: reply):
    """Return the data sets of a locked ptp4l, parsed after `change` is applied to each reply.

    The default data set is left out, because `DataSets` does not hold it.
    """
    replies = recorded_ptp4l()["following"]["replies"]
    return [
        ptp_management.parse(change(bytes.fromhex(replies[name])), kind, DOMAIN, SEQUENCE)
        for name, kind in KINDS.items()
    ][1:]


def watched_syncs(interval_ns):
    """Return a watch that has seen two Syncs in a row."""
    syncs = SyncWatch()
    for ingress_ns, raw_ns in ((SECOND, 0), (SECOND + interval_ns, 1000)):
        syncs.observe(ingress_ns, raw_ns, raw_ns, is_probe=True)
    return syncs


@pytest.mark.parametrize(
    ("accuracy", "accuracy_ns"),
    [(0x17, 1), (0x1E, 3), (0x20, 25), (0x21, 100), (0x23, 1000), (0x2F, SECOND), (0x30, 10**10)],
)
def test_ptp4ls_dispersion_and_growth_match_figures_worked_by_hand(accuracy, accuracy_ns):
    sets = ptp4l.DataSets(*recorded_sets())
    sets = sets._replace(
        parent=sets.parent._replace(accuracy=accuracy), status=sets.status._replace(offset_ns=-250)
    )
    # The recorded port's own setting is four Syncs a second.
    reading = ptp4l.interpret(sets, watched_syncs(SECOND // 16), has_extra=False)
    assert reading.growth_ppb == 15_000 + 16 * 250
    assert reading.terms.dispersion_ns == accuracy_ns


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
    source = Ptp4l([str(tmp_path / "ptp4l")], 0, str(tmp_path / "no/reply"), has_extra=False)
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


def test_the_wrong_domain_times_out_with_an_error_that_names_the_causes():
    with (
        replayed(domain=0) as (_, source),
        pytest.raises(NoReply, match=r"domainNumber is 0.*`spp`"),
    ):
        source.read(SHORT_S)


def test_requests_do_not_accumulate_while_ptp4l_hangs():
    with replayed() as (stand_in, source):
        stand_in.is_reading = False
        for _ in range(5):
            assert_no_reply(source)
        stand_in.is_reading = True
        source.read(LONG_S)
        # The first request of a poll is sent with both values of transportSpecific.
        first = stand_in.requests[0]
        assert sum(request[52:54] == first[52:54] for request in stand_in.requests) == 2 + 2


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
    with contextlib.suppress(RequestRefused):
        sets = recorded_sets(lambda reply: fuzzed if reply == whole else reply)
        if all(sets):
            syncs = watched_syncs(SECOND // 4)
            assert_consistent(ptp4l.interpret(ptp4l.DataSets(*sets), syncs, has_extra=True))
