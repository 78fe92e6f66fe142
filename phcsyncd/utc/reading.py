"""The answer of a source of UTC, in the form that all sources share.

A `UtcReading` has the synchronisation status, the terms of the bound to UTC, and the rate at which
that bound grows. An update is a new measurement by the time daemon, such as an NTP sample or a PTP
Sync message.
"""

import enum
from typing import NamedTuple

#: A time daemon is in holdover once this many of its update intervals pass with no update.
HOLDOVER_INTERVALS = 8
#: How many updates a time daemon is allowed for noticing that its clock was stepped or slewed.
UPDATES_TO_NOTICE = 8
#: The name of the source when no time daemon is asked.
NO_SOURCE = "none"
#: The frequency error that is assumed where nothing measures it: NTP's tolerance for an oscillator.
WANDER_PPB = 15_000
#: The PTP clock class of a grandmaster that is locked to a primary reference.
LOCKED_CLASS = 6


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
    #: The config's `extra_ns`, plus one second while a leap second may be smeared.
    extra_ns: int = 0


class SyncStatus(NamedTuple):
    """The host's synchronisation status: its time daemon, with its state and reference."""

    #: A name from the registry, such as "chrony", or "none".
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


class LastSync(NamedTuple):
    """ptp4l's last Sync message, and the evidence of which clock stamped it."""

    #: When it arrived, by the steered clock.
    ingress_ns: int
    #: By CLOCK_MONOTONIC_RAW, when ptp4l last did not have it, and when ptp4l first did.
    absent_raw_ns: int
    present_raw_ns: int
    #: How far it showed the steered clock to be ahead of the master.
    offset_ns: int
    #: How long the reported path delay may take to follow a change of the true one.
    delay_lag_ns: int
    #: The Ethernet address of the port that received it, or b"" if that is not known.
    port_address: bytes = b""
    #: Whether it had a hardware stamp, or None if that is not known.
    is_hardware: bool | None = None


class SteeredClock(NamedTuple):
    """The clock that a reading's bound applies to, where that may be a PHC."""

    #: How far that clock's timescale is ahead of UTC: TAI minus UTC for PTP, and otherwise 0.
    utc_offset_s: int = 0
    #: The PCI address of the PHC's device. If it is empty, `sync` and the config show the clock.
    device: str = ""
    #: If this is set, the reading's terms hold at that Sync's arrival, and not at the poll.
    sync: LastSync | None = None


class UtcReading(NamedTuple):
    """One answer from a time daemon.

    In a state with no bound, the terms and the growth bound nothing.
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
    #: None if the terms are a bound on the system clock itself.
    steered: SteeredClock | None = None
    #: TAI minus UTC as a grandmaster announces it, or None if the bound does not rest on that.
    announced_offset_s: int | None = None
    #: Whether the source says that a leap second is due.
    is_leap_announced: bool = False
    #: Whether the time daemon follows a local reference clock, whose error it cannot measure.
    follows_refclock: bool = False
    #: Whether the bound may be missing only because phcsyncd has not watched the source, or its
    #: PHC, for long enough.
    is_starting: bool = False


def no_bound(source: str, reason: str, *, is_starting: bool = False) -> UtcReading:
    """Return a reading from `source` that has no bound, for the given reason."""
    return UtcReading(SyncStatus(source, SyncState.UNKNOWN), reason, is_starting=is_starting)


def drift_ns(rate_ppb: int, age_ns: int) -> int:
    """Return how far a clock drifts in `age_ns` at this rate, rounded up."""
    return -(-rate_ppb * age_ns // 10**9)


def grandmaster_name(identity: str) -> str:
    """Write the 16 hexadecimal digits of a PTP clock's identity as linuxptp does."""
    return f"{identity[:6]}.{identity[6:10]}.{identity[10:]}"
