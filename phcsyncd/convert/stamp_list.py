"""Converts a short list of stamps, such as those on a command line, and explains the answers.

Unlike the stamps of a log, these are in no order, so each is converted independently. They are
converted either in a store (a history or an alignment) or by the daemon, through its socket.
`ClockAccess` hides the difference. The socket must be enough by itself, because a container may
have been given the socket but not the shared memory.
"""

import time
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from phcsyncd.answers import Times, no_time, set_answer
from phcsyncd.convert.live import LiveStore
from phcsyncd.convert.window import WindowOptions, options_for_stamp, recent_window, recorded_window
from phcsyncd.errors import Error
from phcsyncd.history.records import implies_mlx4
from phcsyncd.locations import REALTIME, system_clock_named
from phcsyncd.model.segment import RATE_BITS
from phcsyncd.native import TimeWindow
from phcsyncd.reader import lookup
from phcsyncd.reader.causes import ConversionRequest, ConversionResult, Diagnosis, explain_cause
from phcsyncd.reader.client import Client
from phcsyncd.reader.readiness import state_and_reason
from phcsyncd.reader.store import Coverage, RunExtent, Store, StoreLimits, coverage_of, handovers_of
from phcsyncd.status import ADVICE, STATUS_WORDS, Cause, Status


class ClockAccess(NamedTuple):
    """The operations on one clock, whether it is in a store or behind the daemon's socket.

    `through_store` and `through_socket` supply the functions.
    """

    #: Takes stamps, a window or None for the default, and a timescale.
    convert: Callable[[memoryview, TimeWindow | None, str], Times]
    coverage: Callable[[], Coverage]
    #: This is None if only the socket can be reached.
    store: Store | None
    #: Waits for the daemon's next burst of readings, which reveals any jump of the counter before
    #: now.
    wait_for_burst: Callable[[], object] = lambda: None
    #: Returns the clock's state and the reason for it, if the daemon says that it is not tracking.
    fault: Callable[[], str | None] = lambda: None


def through_store(store: Store) -> ClockAccess:
    """Return access to a clock of a history or an alignment."""
    return ClockAccess(
        partial(lookup.convert_in_window, store), cache(partial(coverage_of, store)), store
    )


def through_socket(
    client: Client, name: str, runtime_dir: str, settle: bool = False
) -> ClockAccess:
    """Return access to a live clock. With `settle`, conversions wait for final answers.

    The daemon does the converting. Its shared memory, if that can be opened, is used only to choose
    windows, to allow for earlier boots and to explain refusals.
    """

    def convert(stamps: memoryview, window: TimeWindow | None, to: str) -> Times:
        times = _ask_daemon(partial(client.convert, name, stamps, settle=settle), window, to)
        if store and to == "utc":
            store.allow_for_earlier_boots(times)
        return times

    def fault() -> str | None:
        for clock in client.list():
            if name in (clock["name"], clock.get("identity")) and clock["state"] != "tracking":
                return state_and_reason(clock)
        return None

    try:
        store, coverage = (shared := LiveStore(name, runtime_dir)), partial(coverage_of, shared)
    except Error:
        store, coverage = None, partial(_present_coverage, client, name)
    wait = partial(client.convert, name, [], settle=True)
    return ClockAccess(convert, cache(coverage), store, wait, fault)


def _ask_daemon(ask: Callable[..., Times], window: TimeWindow | None, to: str) -> Times:
    """Ask the daemon, with the window expressed as the socket's `near_ns` and `within_ns`."""
    if window is None:
        return ask(to=to)
    since_ns, until_ns, near_ns = window
    if near_ns is None:
        within_ns = (until_ns - since_ns) // 2
        return ask(to=to, near_ns=until_ns - within_ns, within_ns=within_ns)
    times = ask(to=to, near_ns=near_ns)
    # The socket can't be asked for the nearest candidate between two limits, so the limits are
    # applied here. They are in CLOCK_REALTIME.
    for row, answer in enumerate(times if to == "realtime" else ask(near_ns=near_ns)):
        if answer.status.has_time and not since_ns <= answer.time_ns <= until_ns:
            set_answer(times, row, no_time(Status.OUT_OF_RANGE))
    return times


def _present_coverage(client: Client, name: str) -> Coverage:
    """Return what can be learnt of a clock's coverage from the socket alone.

    The socket tells only of the present, so the result has at most one extent, of a single reading.
    """
    clock = next((c for c in client.list() if name in (c["name"], c.get("identity"))), None)
    extents = []
    if (not clock or clock["state"] == "tracking") and (
        now := client.now(name)
    ).time.status.has_time:
        ends = (now.stamp, now.time.time_ns) * 2
        extents = [RunExtent(*ends, now.time.epoch, is_open=True)]
    # The extra second keeps the window clear of the time before the boot, as the daemon calculates
    # that.
    boot_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) + 10**9
    if clock is None:  # the system's own clocks are not listed
        system_clock = system_clock_named(name)
        limits = StoreLimits() if system_clock == REALTIME else StoreLimits(since_ns=boot_ns)
        return Coverage(
            64,
            64,
            1 << RATE_BITS,
            extents,
            is_live=True,
            is_phc=False,
            limits=limits,
            system_clock=system_clock,
        )
    rate = (10**6 << RATE_BITS) // clock["khz"] if clock["khz"] else 0
    bits = clock["stamp_bits"] or 64, clock["wrap_bits"] or 64
    return Coverage(
        *bits,
        rate,
        extents,
        is_live=True,
        is_phc=clock["is_phc"],
        limits=StoreLimits(since_ns=boot_ns),
        may_lack_carry=implies_mlx4(clock["source"], bits[0]),
    )


class StampList:
    """Some stamps on one clock, their answers in `times`, and the reasons for any refusals."""

    def __init__(
        self,
        access: ClockAccess,
        values: Sequence[int],
        stated: WindowOptions,
        to: str,
        times: Times | None = None,
    ) -> None:
        """Convert the stamps to the timescale `to`, unless their answers are given as `times`."""
        self._access, self._values = access, memoryview(array("Q", values))
        self._window: TimeWindow | None = None
        self.times = self._convert(stated, to) if times is None else times

        def convert_to_realtime(stamps: memoryview, window: TimeWindow | None) -> Times:
            return access.convert(stamps, window, "realtime")

        # Finding why a stamp is out of range needs its CLOCK_REALTIME answer too.
        # So does checking whose the name was. Answers that are given are of a new reading.
        handovers = handovers_of(access.store) if times is None else ()
        needs_realtime = to != "realtime" and (
            handovers or Status.OUT_OF_RANGE in self.times.status
        )
        realtime = self._convert(stated, "realtime") if needs_realtime else self.times
        lookup.check_name(handovers, self.times, realtime)
        self._diagnosis = Diagnosis(access.coverage, convert_to_realtime)
        request = ConversionRequest(self._window, to)
        self._causes = self._diagnosis.causes(
            self._values, ConversionResult(self.times, realtime), request
        )

    def _convert(self, stated: WindowOptions, to: str) -> Times:
        """Convert the stamps in the stated window, or else in the default one.

        For a live clock, the default is to try the last few seconds first. Only the stamps that
        don't fall there are sought in all that the host has recorded.
        """
        access, stamps, asked_ns = self._access, self._values, time.time_ns()
        access.wait_for_burst()
        if stated.is_stated:
            self._window = stated.window(access.coverage, access.store)
            return access.convert(stamps, self._window, to)
        coverage = access.coverage()
        if not (coverage.is_live and coverage.extents):
            return access.convert(stamps, None, to)
        times = access.convert(stamps, recent_window(coverage, asked_ns, asked_ns), to)
        if older := [
            row for row, status in enumerate(times.status) if status == Status.OUT_OF_RANGE
        ]:
            self._window = recorded_window(coverage, access.store)
            anywhere = access.convert(stamps, self._window, to)
            for row in older:
                set_answer(times, row, anywhere[row])
        return times

    def cause_json(self, row: int) -> dict[str, Any]:
        """Return the JSON fields that explain why a stamp got no time, or none if none is known."""
        stamp, status, store = self._values[row], self.times.status[row], self._access.store
        if status == Status.UNALIGNED:
            return {"advice": self._diagnosis.why_unaligned(stamp)}
        if status == Status.AMBIGUOUS and store and self._access.coverage().has_dates:
            choices = options_for_stamp(store, stamp, self._window)
            return (
                {"advice": lookup.explain_ambiguous(choices), "choices": choices} if choices else {}
            )
        if not self._causes[row]:
            return {}
        cause = Cause(self._causes[row])
        return {"cause": cause.name.lower(), "advice": explain_cause(cause, stamp)}

    def untimed_warnings(self, labels: Sequence[int]) -> list[str]:
        """Return the lines that explain the stamps with no time. There are none if all have one.

        Each stamp that has specific advice gets a line. Of the others, only the first with each
        status does. `labels` has the stamps as the user typed them.
        """
        lines: dict[tuple[int, int], str] = {}
        for row, (label, status) in enumerate(zip(labels, self.times.status, strict=True)):
            if status in ADVICE:
                advice = self.cause_json(row).get("advice")
                line = f"{label} is {STATUS_WORDS[status]}: {advice or ADVICE[status]}"
                lines.setdefault((status, label if advice else 0), line)
        is_down = any(status in (Status.NOT_READY, Status.STALE) for status, _ in lines)
        if is_down and (fault := self._access.fault()):
            return [*lines.values(), fault]
        return list(lines.values())
