"""Checks and strategies that the tests of every source of UTC share."""

import pytest
from hypothesis import strategies as st

from phcsyncd.utc.reading import SyncState
from phcsyncd.utc.source import NoReply
from tests.support.harness import simulated, wait_for

SECOND = 10**9
#: Timeouts: for a daemon that will answer, however busy the machine, and for one that will not.
LONG_S, SHORT_S = 20, 0.05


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


def to_utc(clock, truth=None):
    """Convert a stamp to UTC. By default the stamp is taken now."""
    truth = truth or simulated()
    return clock.convert_many([truth.stamp], near_ns=truth.earliest_ns, to="utc")[0]


def bounded(clock):
    """Wait until a fresh stamp has a bound to UTC, and return that stamp with its true time."""

    def attempt():
        truth = simulated()
        return to_utc(clock, truth).status.has_time and truth

    return wait_for(attempt, "a bound to UTC")
