"""The client of systemd-timesyncd, on a private bus. tests/simulation checks its bound."""

import contextlib
import signal
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jeepney import DBusAddress, Parser, new_method_call

from phcsyncd.system import Timex
from phcsyncd.utc.reading import SyncState, SyncStatus
from phcsyncd.utc.timesyncd import MAX_REPLY_BYTES, Clocks, Estimator, Timesyncd, decode, parse
from tests.conftest import open_folder
from tests.support.harness import SIM, run, wait_for
from tests.support.timesyncd import NAME, StandInTimesyncd, private_bus, recorded
from tests.support.utc_clients import (
    LONG_S,
    SECOND,
    assert_consistent,
    assert_no_bound,
    assert_no_reply,
    corrupted,
    wait_for_state,
)

#: The recorded exchange's offset and half of its round trip, worked out from its four stamps.
OFFSET_NS, DELAY_NS = 3_213_500, 2_308_500
STEERED = Timex(0.0, 0, synchronised=True, tai_offset_s=0, tick_ppb=0, is_nano=True)


@pytest.fixture
def folder():
    with open_folder() as path:
        yield path


@pytest.fixture
def client(folder):
    with contextlib.closing(Timesyncd(f"{folder}/bus")) as source:
        yield source


@pytest.fixture
def timesyncd(folder):
    with private_bus(folder), StandInTimesyncd(folder / "bus") as stand_in:
        yield stand_in


def read_exchange(client, timesyncd, **changes):
    """Return the reading of an exchange that takes place between two polls."""

    def attempt():
        client.read(LONG_S)
        timesyncd.exchange(**changes)
        return (reading := client.read(LONG_S)).sync_status.state.has_bound and reading

    return wait_for(attempt)


def test_an_exchange_gives_a_bound_that_covers_all_that_it_allows(client, timesyncd):
    assert_no_bound(client.read(LONG_S), "no answer from a server")
    reading = read_exchange(client, timesyncd)
    assert reading.sync_status == SyncStatus("timesyncd", SyncState.SYNCHRONISED, "127.0.0.1", 2)
    assert reading.terms.delay_ns == DELAY_NS and not reading.is_leap_announced
    assert OFFSET_NS + DELAY_NS <= sum(reading.terms) < SECOND / 10
    assert reading.growth_ppb >= 500_000, "one exchange says nothing of the oscillator"


@pytest.mark.parametrize("leap", [1, 2])
def test_a_leap_second_is_passed_on(client, timesyncd, leap):
    assert read_exchange(client, timesyncd, leap=leap).is_leap_announced


def test_a_step_that_timesyncd_failed_to_make_is_in_the_bound(client, timesyncd):
    assert sum(read_exchange(client, timesyncd, later_ns=3 * SECOND).terms) > 3 * SECOND


def test_the_stamps_of_a_recorded_step_are_from_before_it():
    """The real timesyncd stepped the clock by 2.008 s, and this is asked a second later."""
    report = parse(recorded("stepped"))
    realtime_ns = report.exchange.transmit_ns + SECOND
    now = Clocks(50 * SECOND, 50 * SECOND, realtime_ns - 50 * SECOND)
    terms = Estimator().observe(report, now, now, STEERED).terms
    assert terms.offset_ns < 100_000 and 15_981_500 < sum(terms) < 17_000_000


def test_asking_does_not_start_timesyncd_and_it_is_found_when_it_starts(client, folder):
    with private_bus(folder):
        for _ in range(2):
            assert_no_bound(client.read(LONG_S), "is not running")
            with StandInTimesyncd(folder / "bus") as timesyncd:
                read_exchange(client, timesyncd)
            wait_for_state(client, SyncState.UNKNOWN)
    assert not (folder / "started").exists()


def test_a_bus_that_is_missing_or_restarts(client, folder):
    assert_no_bound(client.read(LONG_S), "No such file")
    for _ in range(2):
        with private_bus(folder):
            assert_no_bound(client.read(LONG_S), "is not running")
        assert_no_bound(client.read(LONG_S), "start dbus.service")
        (folder / "bus").unlink()


def test_a_silent_timesyncd_holds_nobody_up(client, timesyncd):
    timesyncd.is_answering = False
    assert_no_reply(client)
    timesyncd.is_answering = True
    read_exchange(client, timesyncd)


def test_a_stopped_bus_holds_nobody_up(client, folder):
    with private_bus(folder) as bus:
        client.read(LONG_S)
        bus.send_signal(signal.SIGSTOP)
        for _ in range(3):
            assert_no_reply(client)


def test_a_policy_that_forbids_asking_is_named(client, folder):
    rule = f'<deny send_destination="{NAME}"/>'
    with private_bus(folder, rule), StandInTimesyncd(folder / "bus"):
        assert_no_bound(client.read(LONG_S), "AccessDenied")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"NTPMessage": ("s", "noon")}, "has no NTPMessage of type"),
        ({"ServerName": ("s", "x" * MAX_REPLY_BYTES)}, f"over {MAX_REPLY_BYTES} bytes"),
    ],
    ids=["type", "size"],
)
def test_an_answer_of_another_form_gives_no_bound(client, timesyncd, change, words):
    timesyncd.properties |= change
    assert_no_bound(client.read(LONG_S), words)


@pytest.mark.parametrize("address", ["tcp:host=localhost,port=1", "nonsense"])
def test_an_address_in_the_environment_that_is_no_socket(monkeypatch, address):
    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", address)
    assert_no_bound(Timesyncd(None).read(LONG_S), address)


@pytest.mark.parametrize("is_in_config", [True, False], ids=["address", "environment"])
def test_the_daemon_publishes_the_bound(new_daemon, folder, timesyncd, is_in_config):
    address = f'address = "{folder}/bus"\n' * is_in_config
    env = {"DBUS_SYSTEM_BUS_ADDRESS": f"unix:path={folder}/{'none' if is_in_config else 'bus'}"}
    daemon = new_daemon(f'{SIM}[utc]\nsource = "systemd-timesyncd"\n{address}', env=env).start()
    utc = wait_for(lambda: timesyncd.exchange() or ((utc := daemon.utc())["bound_ns"] and utc))
    assert utc["source"] == "timesyncd" and utc["bound_ns"] >= OFFSET_NS + DELAY_NS


def test_the_registry_does_not_import_the_library():
    code = "import sys, phcsyncd.utc.registry; assert 'jeepney' not in sys.modules"
    run(sys.executable, "-c", code)


_CALL = new_method_call(DBusAddress("/", NAME), "Any", "a{sv}", (recorded("slewed"),))


@settings(max_examples=1000)
@given(corrupted(_CALL.serialise(serial=1)))
def test_any_bytes_are_decoded_or_refused(data):
    with contextlib.suppress(ValueError):
        assert len(decode(Parser(), data)) <= 1


@st.composite
def altered(draw):
    """Draw the recorded properties, with any values in some of their numbers."""
    properties = recorded("slewed")
    signature, fields = properties["NTPMessage"]
    fields, numbers = list(fields), st.integers(0, 2**64 - 1)
    for place in draw(st.sets(st.sampled_from([0, 3, 5, 6, 8, 9, 10, 11, 13, 14]), max_size=3)):
        near = st.integers(max(fields[place] - 10**7, 0), fields[place] + 10**7)
        fields[place] = draw(numbers | near)
    fields[4], fields[12] = draw(st.just(-20) | st.integers(-(2**31), 2**31)), draw(st.booleans())
    return properties | {
        "NTPMessage": (signature, fields),
        "ServerAddress": ("(iay)", (draw(st.sampled_from([0, 2, 10])), draw(st.binary()))),
        "PollIntervalUSec": ("t", draw(st.just(32 * 10**6) | numbers)),
    }


@settings(max_examples=300)
@given(st.lists(altered(), min_size=1, max_size=4))
def test_any_figures_give_a_consistent_reading(answers):
    estimator, step_ns = Estimator(), parse(recorded("slewed")).exchange.origin_ns - 100 * SECOND
    for raw_ns, properties in zip(range(99 * SECOND, 2**63, 2 * SECOND), answers, strict=False):
        now = Clocks(raw_ns, raw_ns, step_ns)
        assert_consistent(estimator.observe(parse(properties), now, now, STEERED))
