"""The few stamps of a command line: who converts them, and what is said of their answers."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from phcsyncd.answers import Times
from phcsyncd.cli import show
from phcsyncd.client.blocking import Client
from phcsyncd.clock import lookup
from phcsyncd.clock.causes import Answers, Diagnosis, Question, explain
from phcsyncd.clock.coverage import Coverage, coverage_of
from phcsyncd.clock.shared import SharedStore
from phcsyncd.clock.store import Extent, Store
from phcsyncd.convert import near, wraps
from phcsyncd.convert.follower import timed_ns
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.status import ADVICE, STATUS_WORDS, Cause, Status


class Route(NamedTuple):
    """To one clock, in a history or an alignment, or through the socket."""

    convert: Callable[[memoryview, Question], Times]
    coverage: Callable[[], Coverage]
    #: Why the clock is not tracking, if the daemon can say.
    fault: Callable[[], str | None] = lambda: None


def through_store(store: Store) -> Route:
    def convert(stamps: memoryview, asked: Question) -> Times:
        return lookup.convert(store, stamps, asked.near_ns, asked.to, within_ns=asked.within_ns)

    return Route(convert, cache(partial(coverage_of, store)))


def through_socket(client: Client, name: str, runtime_dir: str, settle: bool = False) -> Route:
    def convert(stamps: memoryview, asked: Question) -> Times:
        return client.convert(name, stamps, settle=settle, **asked._asdict())

    def coverage() -> Coverage:
        try:
            return coverage_of(SharedStore(name, runtime_dir))
        except Error:
            return _present_coverage(client, name)

    def fault() -> str | None:
        clocks = (c for c in client.list() if c["name"] == name and c["state"] != "tracking")
        return next(map(show.state_and_reason, clocks), None)

    return Route(convert, cache(coverage), fault)


def _present_coverage(client: Client, name: str) -> Coverage:
    """A container may have been given only the socket, which tells of nothing but the present."""
    [clock] = (clock for clock in client.list() if clock["name"] == name)
    extents = []
    if clock["state"] == "tracking" and (now := client.now(name)).time.status.has_time:
        extents = [Extent(now.stamp, now.time.time_ns, now.stamp, now.time.time_ns, is_open=True)]
    rate = (10**6 << RATE_BITS) // clock["khz"] if clock["khz"] else 0
    return Coverage(clock["stamp_bits"] or 64, clock["wrap_bits"] or 64, rate, extents, True)


class StampList:
    """Stamps and their answers. Unlike a log's, each is sought near --near itself."""

    def __init__(
        self, route: Route, values: Sequence[int], question: Question, times: Times | None = None
    ) -> None:
        self._route, self._question = route, question
        self._values = stamps = memoryview(array("Q", values))
        self.times = route.convert(stamps, question) if times is None else times

        def convert_plain(stamps: memoryview) -> Times:
            return route.convert(stamps, Question(question.near_ns))

        self._plain = self.times if question.is_plain else convert_plain(stamps)
        self._diagnosis = Diagnosis(question, route.coverage, convert_plain)
        self._causes = self._diagnosis.causes(stamps, Answers(self.times, self._plain))

    def cause_json(self, row: int) -> dict[str, str]:
        if self.times.status[row] == Status.UNALIGNED:
            return {"advice": self._diagnosis.why_unaligned(self._values[row])}
        if not self._causes[row]:
            return {}
        cause = Cause(self._causes[row])
        return {"cause": cause.name.lower(), "advice": explain(cause, self._values[row])}

    def check_wraps(self, labels: Sequence[int]) -> list[str]:
        """Return warnings, or raise an Error if the times can't all be right."""
        rows = wraps.Rows(self._values, self._plain, self._causes, lambda row: str(labels[row]))
        near_ns, within_ns, _ = self._question
        if not timed_ns(self._plain):
            return []
        coverage, tally = self._route.coverage(), Tally()
        if near_ns is not None:
            near.check_list(rows, near_ns, within_ns is not None, coverage, tally)
        elif coverage.is_live and coverage.has_wrapped():
            wraps.LatestWrapCheck(tally).add(rows, coverage, has_times=True)
        elif coverage.can_wrap and not coverage.is_live:
            wraps.TurnsCheck(tally).add(rows, coverage, has_times=True)
        return tally.warnings

    def warn_of_untimed(self, labels: Sequence[int]) -> bool:
        """Name each stamp with advice of its own, and one of each other refusal. Return if any."""
        lines: dict[tuple[int, int], str] = {}
        for row, (label, status) in enumerate(zip(labels, self.times.status, strict=True)):
            if status in ADVICE:
                advice = self.cause_json(row).get("advice")
                line = f"{label} is {STATUS_WORDS[status]}: {advice or ADVICE[status]}"
                lines.setdefault((status, label if advice else 0), line)
        for line in lines.values():
            show.warn(line)
        is_down = any(status in (Status.NOT_READY, Status.STALE) for status, _ in lines)
        if is_down and (fault := self._route.fault()):
            show.warn(fault)
        return bool(lines)
