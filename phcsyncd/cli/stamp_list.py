"""The few stamps of a command line: who converts them, and what is said of their answers."""

import time
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from phcsyncd.answers import Times, no_time, put
from phcsyncd.cli import show
from phcsyncd.convert import window as when
from phcsyncd.convert.window import When
from phcsyncd.errors import Error
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.native import TimeWindow
from phcsyncd.reader import lookup
from phcsyncd.reader import lookup as windows
from phcsyncd.reader.causes import Answers, Diagnosis, Question, explain
from phcsyncd.reader.client import Client
from phcsyncd.reader.readiness import state_and_reason
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Coverage, Extent, Limits, Store, coverage_of
from phcsyncd.status import ADVICE, STATUS_WORDS, Cause, Status


class Route(NamedTuple):
    """To one clock, in a history or an alignment, or through the socket."""

    convert: Callable[[memoryview, TimeWindow | None, str], Times]
    coverage: Callable[[], Coverage]
    #: None in a container that has been given only the socket.
    store: Store | None
    #: Waits until the daemon has seen any jump of the counter that came before the question.
    wait_for_burst: Callable[[], object] = lambda: None
    #: Why the clock is not tracking, if the daemon can say.
    fault: Callable[[], str | None] = lambda: None


def through_store(store: Store) -> Route:
    return Route(partial(lookup.convert_in, store), cache(partial(coverage_of, store)), store)


def through_socket(client: Client, name: str, runtime_dir: str, settle: bool = False) -> Route:
    def convert(stamps: memoryview, window: TimeWindow | None, to: str) -> Times:
        ask = partial(client.convert, name, stamps, settle=settle)
        if window is None:
            return ask(to=to)
        since_ns, until_ns, near_ns = window
        if near_ns is None:
            within_ns = (until_ns - since_ns) // 2
            return ask(to=to, near_ns=until_ns - within_ns, within_ns=within_ns)
        times = ask(to=to, near_ns=near_ns)
        # The socket can't be asked for the nearest moment between two times.
        for row, answer in enumerate(times if to == "realtime" else ask(near_ns=near_ns)):
            if answer.status.has_time and not since_ns <= answer.time_ns <= until_ns:
                put(times, row, no_time(Status.OUT_OF_RANGE))
        return times

    def fault() -> str | None:
        clocks = (c for c in client.list() if c["name"] == name and c["state"] != "tracking")
        return next(map(state_and_reason, clocks), None)

    try:
        store, coverage = (shared := SharedStore(name, runtime_dir)), partial(coverage_of, shared)
    except Error:
        store, coverage = None, partial(_present_coverage, client, name)
    wait = partial(client.convert, name, [], settle=True)
    return Route(convert, cache(coverage), store, wait, fault)


def _present_coverage(client: Client, name: str) -> Coverage:
    """A container may have been given only the socket, which tells of nothing but the present."""
    [clock] = (clock for clock in client.list() if clock["name"] == name)
    extents = []
    if clock["state"] == "tracking" and (now := client.now(name)).time.status.has_time:
        ends = (now.stamp, now.time.time_ns) * 2
        extents = [Extent(*ends, now.time.epoch, is_open=True)]
    rate = (10**6 << RATE_BITS) // clock["khz"] if clock["khz"] else 0
    bits = clock["stamp_bits"] or 64, clock["wrap_bits"] or 64
    # The second keeps the window clear of the time before the boot, which the daemon reckons.
    boot_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) + 10**9
    return Coverage(*bits, rate, extents, True, clock["is_phc"], Limits(boot_ns))


class StampList:
    """Stamps and their answers. Unlike a log's, each is placed by itself."""

    def __init__(
        self, route: Route, values: Sequence[int], asked: When, to: str, times: Times | None = None
    ) -> None:
        self._route, self._values = route, memoryview(array("Q", values))
        self._window: TimeWindow | None = None
        self.times = self._convert(asked, to) if times is None else times

        def convert_plain(stamps: memoryview, window: TimeWindow | None) -> Times:
            return route.convert(stamps, window, "realtime")

        is_plain = to == "realtime" or Status.OUT_OF_RANGE not in self.times.status
        plain = self.times if is_plain else self._convert(asked, "realtime")
        self._diagnosis = Diagnosis(route.coverage, convert_plain)
        question = Question(self._window, to)
        self._causes = self._diagnosis.causes(self._values, Answers(self.times, plain), question)

    def _convert(self, asked: When, to: str) -> Times:
        route, stamps, asked_ns = self._route, self._values, time.time_ns()
        route.wait_for_burst()
        if asked.is_stated:
            self._window = asked.window(route.coverage, route.store)
            return route.convert(stamps, self._window, to)
        coverage = route.coverage()
        if not (coverage.is_live and coverage.extents):
            return route.convert(stamps, None, to)
        times = route.convert(stamps, when.recent(coverage, asked_ns, asked_ns), to)
        if older := [
            row for row, status in enumerate(times.status) if status == Status.OUT_OF_RANGE
        ]:
            self._window = when.all_recorded(coverage, route.store)
            anywhere = route.convert(stamps, self._window, to)
            for row in older:
                put(times, row, anywhere[row])
        return times

    def cause_json(self, row: int) -> dict[str, Any]:
        stamp, status, store = self._values[row], self.times.status[row], self._route.store
        if status == Status.UNALIGNED:
            return {"advice": self._diagnosis.why_unaligned(stamp)}
        if status == Status.AMBIGUOUS and store and self._route.coverage().has_dates:
            choices = when.options_for_stamp(store, stamp, self._window)
            return {"advice": windows.offer(choices), "choices": choices} if choices else {}
        if not self._causes[row]:
            return {}
        cause = Cause(self._causes[row])
        return {"cause": cause.name.lower(), "advice": explain(cause, stamp)}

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
