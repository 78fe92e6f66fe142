"""The interface to a time daemon, and the form of its answer, common to chronyd and ptp4l.

In this package a source is a time daemon. Its client implements `TimeDaemonClient` and returns a
`UtcReading`: the synchronisation status, the terms of the bound to UTC, and the rate at which that
bound grows. An update is a new measurement by the time daemon, such as an NTP sample or a PTP Sync
message.
"""

import enum
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

#: A time daemon is in holdover once this many of its update intervals pass with no update.
HOLDOVER_INTERVALS = 8
#: How many updates a time daemon is allowed for noticing that its clock was stepped or slewed.
UPDATES_TO_NOTICE = 8
#: The name of the source when no time daemon is asked.
NO_SOURCE = "none"
#: The size of the receive buffer, which is larger than any reply that is expected.
_MAX_REPLY_BYTES = 1500


class SyncState(enum.IntEnum):
    """Whether the time daemon is synchronised, from best to worst.

    The numbers are stored in the history and in shared memory. Commands print the names in lower
    case.
    """

    SYNCHRONISED = 1
    #: The time daemon has lost its reference, and the bound grows.
    HOLDOVER = 2
    #: The time daemon follows only the host's own clock.
    LOCAL = 3
    #: The time daemon does not answer, is not synchronised, or is not asked.
    UNKNOWN = 4

    @property
    def has_bound(self) -> bool:
        """Whether there is a bound to UTC in this state."""
        return self <= SyncState.HOLDOVER


class UtcTerms(NamedTuple):
    """The terms whose sum is the bound to UTC. None of them is negative."""

    #: The clock's offset from its reference, as the time daemon has measured it.
    offset_ns: int = 0
    #: The reference's own error, and what the oscillator may have added since the last update.
    dispersion_ns: int = 0
    #: The error that an asymmetric network path could hide.
    delay_ns: int = 0
    #: The distance from CLOCK_REALTIME to the PHC, if the time daemon steers a PHC.
    phc_ns: int = 0
    #: Steps and slews of the clock that the time daemon may not have noticed yet.
    unseen_ns: int = 0
    #: The config's `extra_ns`, plus one second if the reference smears leap seconds.
    extra_ns: int = 0


class SyncStatus(NamedTuple):
    """The host's synchronisation status: its time daemon, with its state and reference."""

    #: "chrony", "ptp4l" or "none".
    source: str
    state: SyncState
    #: A server's address, a refclock's name or a grandmaster's identity, in printable ASCII.
    reference: str = ""
    #: The host's own NTP stratum, or the grandmaster's clock class. 0 if there is none.
    stratum: int = 0

    def __str__(self) -> str:
        if self.source == NO_SOURCE:
            return "not watched"
        reference = f", following {self.reference}" if self.reference else ""
        return f"{self.state.name.lower()}, by {self.source}{reference}"


class UtcReading(NamedTuple):
    """One answer from a time daemon.

    In a state with no bound, only `sync_status` and `reason` have meaning.
    """

    sync_status: SyncStatus
    #: Why there is no bound, or why it is growing, with a hint for the operator.
    reason: str = ""
    terms: UtcTerms = UtcTerms()
    #: How fast the bound grows until the next update.
    growth_ppb: int = 0
    #: What the time daemon would add to CLOCK_REALTIME to make it UTC.
    correction_ns: int = 0
    #: A value that differs from the last reading's exactly when there has been an update since.
    update_id: int = 0


class NoReply(Exception):
    """A time daemon gave no valid answer in time. The text names the daemon and gives a hint."""


class RequestRefused(Exception):
    """A time daemon answered a request with an error. The argument is the error's number."""


class TimeDaemonClient(Protocol):
    """Queries one time daemon, and never changes anything in it."""

    def read(self, timeout_s: float) -> UtcReading:
        """Ask the time daemon for its status, and wait up to `timeout_s` for the answer.

        This raises only NoReply, since a lost reply may be a passing fault. A definite failure,
        such as a daemon that is not running, is returned as a reading in the state UNKNOWN.
        """

    def close(self) -> None:
        """Release any socket that is kept between readings."""


def replies(link: socket.socket, deadline_s: float) -> Iterator[bytes]:
    """Yield each datagram that arrives until CLOCK_MONOTONIC reaches `deadline_s`.

    The deadline holds however many datagrams arrive.
    """
    while (left_s := deadline_s - time.monotonic()) > 0:
        link.settimeout(left_s)
        try:
            yield link.recv(_MAX_REPLY_BYTES)
        except TimeoutError:
            return
