"""Chooses the source of UTC, polls it, and completes its answer.

`UtcPoller` asks the source that the config names, or under `auto` those that are on the host. To
the answer it adds the config's allowances, a second near a leap second, and the distance to the
system clock if the source's bound is on a PHC.
"""

from collections.abc import Iterator

from phcsyncd import locations, native
from phcsyncd.daemon.config.schema import UtcConfig
from phcsyncd.daemon.utc_phc import PhcDistance
from phcsyncd.daemon.utc_steered import PhcNotRead
from phcsyncd.errors import Error
from phcsyncd.system import raw_ns
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.leaps import LeapWatch
from phcsyncd.utc.reading import NO_SOURCE, SyncState, UtcReading, drift_ns, no_bound
from phcsyncd.utc.registry import AUTO, DEFAULT_SOURCE, SOURCES
from phcsyncd.utc.source import ClientSettings, NoReply, UtcSource
from phcsyncd.utc.tracker import UtcPoll

#: How long one poll waits for a source's answer.
TIMEOUT_S = 0.5
#: The last bound stays in force, and grows, while its source is silent for up to this long. A busy
#: host may lose a reply.
_MAX_SILENCE_NS = 3 * NS_PER_S

NOT_ASKED = no_bound(
    NO_SOURCE, "no time daemon is asked; for a bound to UTC, run one, or name it as [utc] source"
)


class _SourcePoller:
    """Polls one source, and extends its bound to the system clock."""

    def __init__(
        self, source: UtcSource, config: UtcConfig, runtime_dir: str, leaps: LeapWatch
    ) -> None:
        self._name, self._leaps = source.name, leaps
        settings = ClientSettings(runtime_dir, config.address, config.domain, config.extra_ns > 0)
        self.client = source.open(settings)
        self._phc = PhcDistance(runtime_dir, config.clock)
        #: CLOCK_MONOTONIC_RAW of the source's last answer.
        self._answered_raw_ns: int | None = None

    def poll(self) -> UtcPoll | None:
        """Return the source's reading with the system's clocks.

        Return None if the source is silent, but its last answer is still recent.
        """
        asked_ns = raw_ns()
        try:
            reading = self.client.read(TIMEOUT_S)
        except NoReply as no_reply:
            answered_ns = self._answered_raw_ns
            if answered_ns and raw_ns() - answered_ns < _MAX_SILENCE_NS:
                return None
            return _poll_now(no_bound(self._name, str(no_reply)))
        poll = _poll_now(reading)
        self._answered_raw_ns = poll.raw_ns
        if reading.is_leap_announced:
            self._leaps.announce(poll.realtime_ns)
        if not reading.sync_status.state.has_bound:
            return poll
        # The answer may date from the moment of asking, so add the growth since then.
        aging_ns = drift_ns(reading.growth_ppb, poll.raw_ns - asked_ns)
        poll = poll.with_terms(dispersion_ns=reading.terms.dispersion_ns + aging_ns)
        try:
            if reading.announced_offset_s is not None:
                self._leaps.table.check_offset(reading.announced_offset_s, poll.realtime_ns)
            return self._phc.add_to(poll, reading.steered) if reading.steered else poll
        except Error as error:
            unknown = reading.sync_status._replace(state=SyncState.UNKNOWN)
            is_unread = isinstance(error, PhcNotRead)
            return poll._replace(
                reading=UtcReading(unknown, str(error), poll.reading.terms, is_starting=is_unread)
            )


class UtcPoller:
    """Polls the sources for one [utc] config. A changed config needs a new instance."""

    def __init__(self, config: UtcConfig, runtime_dir: str, last_source: str) -> None:
        """`last_source` is the source that was in use before this restart or reload."""
        self.config, self._runtime_dir, self._last_source = config, runtime_dir, last_source
        self._pollers: dict[str, _SourcePoller] = {}
        self._leaps = LeapWatch(locations.leap_note_path(runtime_dir))
        #: The name of the source that is asked first.
        self.name = next((source.name for source in self._candidates()), NO_SOURCE)

    def poll(self) -> UtcPoll | None:
        """Ask each candidate until one is synchronised, and return the poll in the best state.

        Return None if there was no answer but the previous poll is recent enough to stay in force.
        """
        asked: dict[str, UtcPoll] = {}
        usable: list[UtcPoll] = []
        for source in self._candidates():
            poll = self._poll_source(source, asked)
            if poll and poll.reading.follows_refclock:
                poll = self._with_refclocks_own_error(poll, asked)
            if poll is None:
                return None
            usable.append(poll)
            if poll.reading.sync_status.state == SyncState.SYNCHRONISED:
                break
        if not usable:
            return _poll_now(NOT_ASKED)
        poll = min(usable, key=lambda each: each.reading.sync_status.state)
        reading = poll.reading
        if reading.sync_status.state.has_bound:
            reading = poll.with_terms(extra_ns=self._extra_ns(poll)).reading
        else:
            # Any of the sources may be the one that the operator expects to give the bound.
            reasons = dict.fromkeys(each.reading.reason for each in (poll, *usable))
            expected = [asked[self._last_source]] if self._last_source in asked else usable
            is_starting = any(each.reading.is_starting for each in expected)
            reading = reading._replace(reason=". Also, ".join(reasons), is_starting=is_starting)
        del asked[reading.sync_status.source]
        return poll._replace(reading=reading, passed_over=tuple(asked.values()))

    def close(self) -> None:
        for poller in self._pollers.values():
            poller.client.close()

    def _candidates(self) -> Iterator[UtcSource]:
        """Yield the sources that the config allows, in the order in which they are asked."""
        if self.config.source in SOURCES:
            yield SOURCES[self.config.source]
        elif self.config.source == AUTO and self.config.address:
            yield DEFAULT_SOURCE
        elif self.config.source == AUTO:
            # A time daemon's files may be removed when it stops, and that must show as a fault.
            known = {self._last_source, *self._pollers}
            yield from (s for s in SOURCES.values() if s.name in known or s.is_present())

    def _poll_source(self, source: UtcSource, asked: dict[str, UtcPoll]) -> UtcPoll | None:
        """Poll one source and enter the result in `asked`, unless it is there already."""
        name = source.name
        if name not in self._pollers:
            self._pollers[name] = _SourcePoller(source, self.config, self._runtime_dir, self._leaps)
        if name not in asked and (poll := self._pollers[name].poll()):
            asked[name] = poll
        return asked.get(name)

    def _with_refclocks_own_error(self, poll: UtcPoll, asked: dict[str, UtcPoll]) -> UtcPoll | None:
        """Return the poll to use for a time daemon that follows a reference clock.

        The daemon only repeats what it was told of that clock's error, and the usual settings
        understate it. So if the host has a reference clock that knows its own error, that clock's
        bound is used. While its PHC is not being read, its error is added to the daemon's bound.
        """
        refclock = next((s for s in SOURCES.values() if s.is_refclock and s.is_present()), None)
        if refclock is None:
            return poll
        own, reading = self._poll_source(refclock, asked), poll.reading
        error_ns = own.reading.terms.dispersion_ns if own and own.reading.is_starting else 0
        if not (error_ns and reading.sync_status.state.has_bound):
            return own
        return poll.with_terms(dispersion_ns=reading.terms.dispersion_ns + error_ns)

    def _extra_ns(self, poll: UtcPoll) -> int:
        """Return the config's `extra_ns`, plus a second if a leap may be smeared or ignored now."""
        is_smeared = self.config.smeared
        if is_smeared is None:
            is_smeared = self._leaps.is_near(poll.realtime_ns)
        return self.config.extra_ns + NS_PER_S * is_smeared


def _poll_now(reading: UtcReading) -> UtcPoll:
    """Pair a reading with the system's clocks as they are now."""
    clocks = native.read_system()
    [(at_ns, realtime_ns)] = clocks.pairs
    return UtcPoll(reading, at_ns, realtime_ns, clocks.step_ns, clocks.pair_ns)
