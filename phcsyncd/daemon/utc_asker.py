"""Asks the time daemon that the config names, and adds what the config and our own clocks know."""

import os

from phcsyncd import native
from phcsyncd.clock import inverse, lookup
from phcsyncd.clock.shared import SharedStore
from phcsyncd.clock.store import Store
from phcsyncd.config.utc import SYSTEM_CLOCK, UtcConfig
from phcsyncd.errors import Error
from phcsyncd.linux.system import raw_ns
from phcsyncd.model.burst import NS_PER_S
from phcsyncd.status import STATUS_WORDS
from phcsyncd.utc.chrony import Chrony
from phcsyncd.utc.moves import Poll
from phcsyncd.utc.ptp4l import Ptp4l
from phcsyncd.utc.reading import NO_SOURCE, Reading, Silence, Source, Standing, State

TIMEOUT_S = 0.5
#: A bound is left to grow through this much silence, as a busy host may lose a reply.
PATIENCE_NS = 3 * NS_PER_S
#: The farthest that any kind of leap smear is from UTC.
SMEAR_NS = NS_PER_S
CHRONY_DIR = "/run/chrony"
PHCS_DIR = "/sys/class/ptp"
REPLY_SOCKET = "ptp4l.sock"

_NOT_ASKED = Reading(
    Standing(NO_SOURCE, State.UNKNOWN),
    'no time daemon is asked; for a bound to UTC, set [utc] source to "chrony" or "ptp4l"',
)


class UtcAsker:
    def __init__(self, config: UtcConfig, runtime_dir: str) -> None:
        self.config, self._runtime_dir = config, runtime_dir
        self._source: Source | None = None
        self._phc: Store | None = None
        self._heard_ns: int | None = None

    @property
    def name(self) -> str:
        """Under `auto` chrony stays the source once seen, as its directory may end with it."""
        if self.config.source != "auto":
            return self.config.source
        is_chrony = self._source or self.config.address or os.path.isdir(CHRONY_DIR)
        return "chrony" if is_chrony else NO_SOURCE

    def poll(self) -> Poll | None:
        """Return None if the last poll should stand for now."""
        if (name := self.name) == NO_SOURCE:
            return _poll_now(_NOT_ASKED)
        self._source = self._source or self._open(name)
        asked_ns = raw_ns()
        try:
            reading = self._source.read(TIMEOUT_S)
        except Silence as silence:
            if self._heard_ns is not None and raw_ns() - self._heard_ns < PATIENCE_NS:
                return None
            return _poll_now(Reading(Standing(name, State.UNKNOWN), str(silence)))
        poll = _poll_now(reading)
        self._heard_ns = poll.raw_ns
        if not reading.standing.state.has_bound:
            return poll
        aged_ns = -(-reading.growth_ppb * (poll.raw_ns - asked_ns) // NS_PER_S)
        terms = reading.terms._replace(
            dispersion_ns=reading.terms.dispersion_ns + aged_ns,
            extra_ns=self.config.extra_ns + SMEAR_NS * self.config.smeared,
        )
        poll = poll._replace(reading=reading._replace(terms=terms))
        try:
            return self._via_phc(poll, self._source) if isinstance(self._source, Ptp4l) else poll
        except Error as error:
            self._phc = None
            unknown = reading.standing._replace(state=State.UNKNOWN)
            return poll._replace(reading=Reading(unknown, str(error)))

    def close(self) -> None:
        if self._source:
            self._source.close()

    def _open(self, name: str) -> Source:
        config = self.config
        if name == "chrony":
            return Chrony(*config.chrony_address)
        reply_path = os.path.join(self._runtime_dir, REPLY_SOCKET)
        return Ptp4l(config.ptp4l_path, config.domain, reply_path, has_extra=config.extra_ns > 0)

    def _via_phc(self, poll: Poll, ptp4l: Ptp4l) -> Poll:
        """With hardware stamps ptp4l vouches for a PHC. We measure the rest ourselves."""
        name = self.config.clock
        if name == SYSTEM_CLOCK or (name is None and not _has_phc()):
            return poll
        if name is None:
            raise Error(
                "ptp4l does not tell which clock it steers; set [utc] clock to that PHC's name "
                f'in `phcsyncd status`, or to "{SYSTEM_CLOCK}" if it takes software stamps'
            )
        try:
            self._phc = self._phc or lookup.phc_of(SharedStore(name, self._runtime_dir))
        except Error:
            raise Error(
                f"[utc] clock is {name}, which is not a PHC that is being read; "
                "see `phcsyncd status` for the names"
            ) from None
        found = inverse.to_stamp(self._phc, poll.realtime_ns)
        if not found.status.has_time:
            status = STATUS_WORDS[found.status]
            raise Error(f"{name}, which ptp4l steers, is {status}; see `phcsyncd status`")
        lead_ns = found.stamp - ptp4l.utc_offset_s * NS_PER_S - poll.realtime_ns
        terms = poll.reading.terms._replace(phc_ns=abs(lead_ns) + found.bound_ns)
        return poll._replace(
            reading=poll.reading._replace(terms=terms),
            lead_ns=lead_ns,
            error_ns=poll.error_ns + found.bound_ns,
        )


def _poll_now(reading: Reading) -> Poll:
    clocks = native.read_system()
    [(at_ns, realtime_ns)] = clocks.pairs
    return Poll(reading, at_ns, realtime_ns, clocks.step_ns, clocks.pair_ns)


def _has_phc() -> bool:
    """With no sysfs to ask, there may be one."""
    try:
        return bool(os.listdir(PHCS_DIR))
    except OSError:
        return not os.path.isdir(os.path.dirname(PHCS_DIR))
