"""Waits for a time daemon's replies, up to a deadline.

What a time daemon says, in terms that fit any of them.
"""

import enum
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

#: A source that has gone this many of its intervals with no update is in holdover. It is also how
#: many updates a source is given to notice that the clock has moved.
PATIENCE_UPDATES = 8
#: In place of a source's name, while none is asked.
NO_SOURCE = "none"


class State(enum.IntEnum):
    """The numbers are stored. Commands spell it in lower case."""

    SYNCHRONISED = 1
    #: Its reference is lost, and its bound grows.
    HOLDOVER = 2
    #: It follows nothing but the host's own clock.
    LOCAL = 3
    #: It does not answer, is not synchronised, or is not asked.
    UNKNOWN = 4

    @property
    def has_bound(self) -> bool:
        return self <= State.HOLDOVER


class Terms(NamedTuple):
    """The parts of a bound. None is negative."""

    #: How far the source finds the clock from its reference.
    offset_ns: int = 0
    #: The reference's own error, and what the oscillator may have added since the last update.
    dispersion_ns: int = 0
    #: What an asymmetric path could hide.
    delay_ns: int = 0
    #: From CLOCK_REALTIME to the PHC, where that is the clock which the source steers.
    phc_ns: int = 0
    #: Steps and slews that the source may have yet to notice.
    unseen_ns: int = 0
    #: The config's `extra_ns`, and a second for a smear.
    extra_ns: int = 0


class Standing(NamedTuple):
    """Whom the host follows, and how well."""

    #: "chrony", "ptp4l" or "none".
    source: str
    state: State
    #: A server's address, a refclock's name or a grandmaster's identity, in printable ASCII.
    reference: str = ""
    #: The host's own NTP stratum, or the grandmaster's clock class. 0 if there is none.
    stratum: int = 0

    def __str__(self) -> str:
        if self.source == NO_SOURCE:
            return "not watched"
        reference = f", following {self.reference}" if self.reference else ""
        return f"{self.state.name.lower()}, by {self.source}{reference}"


class Reading(NamedTuple):
    """One answer of a source. Only `standing` and `reason` count in a state with no bound."""

    standing: Standing
    #: Why there is no bound, or why it grows, and the cure.
    reason: str = ""
    terms: Terms = Terms()
    #: How fast the bound grows until the next update.
    growth_ppb: int = 0
    #: What the source would add to CLOCK_REALTIME to make it UTC.
    correction_ns: int = 0
    #: It differs from the last reading's if, and only if, the source has been updated since.
    update_id: int = 0


class Silence(Exception):
    """A source gave no sound answer in time. The text says whom we asked, and the cure."""


class Source(Protocol):
    """Asks one time daemon, and never tells it anything."""

    def read(self, timeout_s: float) -> Reading:
        """Raises only Silence. A daemon that is surely not there is a reading, in UNKNOWN."""

    def close(self) -> None: ...


_LARGEST_BYTES = 1500


def replies(link: socket.socket, deadline_s: float) -> Iterator[bytes]:
    """Yield what arrives until CLOCK_MONOTONIC reaches the deadline, however much that is."""
    while (left_s := deadline_s - time.monotonic()) > 0:
        link.settimeout(left_s)
        try:
            yield link.recv(_LARGEST_BYTES)
        except TimeoutError:
            return
