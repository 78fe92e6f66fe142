"""Checks a running daemon's answers against the doctor's own readings.

For each clock that is tracking, the doctor opens the source itself and takes readings whose
CLOCK_REALTIME it knows from their brackets. It converts each counter value twice: at once through
shared memory, which tests the live answer, and afterwards through the socket, which tests the final
answer. An answer is wrong if its bound does not reach the reading's bracket.
"""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

from phcsyncd.answers import Time
from phcsyncd.daemon.config.planner import PlannedClock, published_plan
from phcsyncd.daemon.doctor.findings import Finding, ReferenceReading, RetryTimer, read_burst
from phcsyncd.errors import Error
from phcsyncd.model.burst import Reading
from phcsyncd.reader.client import Client
from phcsyncd.reader.lookup import convert_one
from phcsyncd.reader.protocol import ClockFields, may_change
from phcsyncd.reader.shared import SharedStore
from phcsyncd.sources.base import CounterSource, NoReading
from phcsyncd.sources.card import Card
from phcsyncd.sources.page import PageSource
from phcsyncd.sources.registry import SourceOpener
from phcsyncd.status import ADVICE, STATUS_WORDS
from phcsyncd.system import measure_offset_during

#: How many readings to take of each clock. A small budget reduces the number to one second's worth,
#: but never below the second value.
_READINGS, _LEAST_READINGS = 16, 3
#: The pause between rounds of readings.
_PAUSE_S = 0.01


class ClockCheck(NamedTuple):
    """The result of checking one clock's answers. `doctor --json` prints these fields."""

    name: str
    state: str
    checked: int
    wrong: int
    #: The widest bound among the final answers, or None if none of them has a time.
    bound_ns: int | None


class _Comparison(NamedTuple):
    """A reference reading, and the daemon's answer for its counter value."""

    reading: ReferenceReading
    answer: Time


@dataclass(slots=True)
class _Probe:
    """One clock under test: its shared memory, the doctor's own source, and the results so far."""

    store: SharedStore
    source: CounterSource
    wanted: int
    comparisons: list[_Comparison] = field(default_factory=list)
    retry_timer: RetryTimer = field(default_factory=RetryTimer)
    fault: Error | None = None

    def read(self) -> list[Reading]:
        """Take a burst, or return no readings if that fails. A lasting failure sets `fault`."""
        try:
            try:
                readings, self.retry_timer = read_burst(self.source), RetryTimer()
                return readings
            except NoReading as error:
                self.retry_timer.record_failure(error)
        except Error as error:
            self.fault = error
        return []


def check_answers(
    client: Client, runtime_dir: str, planned: dict[str, PlannedClock], card: Card
) -> tuple[list[ClockCheck], list[Finding]]:
    """Check every clock of the daemon, and return a report for each, with the findings."""
    clocks = client.list()
    findings = [finding for clock in clocks for finding in _reported_faults(clock)]
    probes: dict[str, _Probe] = {}
    errors: dict[str, Error] = {}
    with ExitStack() as stack:
        for name in (clock["name"] for clock in clocks if clock["state"] == "tracking"):
            try:
                probes[name] = _open_probe(name, runtime_dir, planned, card)
                stack.enter_context(closing(probes[name].source))
            except Error as error:
                errors[name] = error
        # All the pages are open by now, so the waits for their refreshes overlap.
        for probe in probes.values():
            if isinstance(probe.source, PageSource):
                probe.source.wait_for_refresh()
        _convert_live(list(probes.values()), card)
    errors |= {name: probe.fault for name, probe in probes.items() if probe.fault}
    findings += [Finding(name, f"its answers can't be checked: {e}") for name, e in errors.items()]

    reports = []
    # The socket is asked only after all the readings are taken, so that the answers of every clock
    # settle during one wait.
    for clock in clocks:
        name = clock["name"]
        live = probes[name].comparisons if name in probes else []
        final = _convert_final(client, name, [each.reading for each in live]) if live else []
        faults = [fault for each in live + final if (fault := _describe_error(*each))]
        bounds_ns = [answer.bound_ns for _, answer in final if answer.status.has_time]
        checked, widest_ns = len(live + final), max(bounds_ns, default=None)
        reports.append(ClockCheck(name, clock["state"], checked, len(faults), widest_ns))
        if faults:
            findings.append(Finding(name, f"{len(faults)} of {checked} answers {faults[-1]}"))
    return reports, list(dict.fromkeys(findings))


def _reported_faults(clock: ClockFields) -> list[Finding]:
    """Return the faults that the daemon itself reports for a clock."""
    findings = [Finding("history", clock["history_fault"])] if clock["history_fault"] else []
    if clock["state"] != "tracking":
        reason = clock["reason"] or "it has no recent readings; see the daemon's log"
        text = f"the daemon reports it as {clock['state']}: {reason}"
        findings.append(Finding(clock["name"], text, clock["expected"]))
    return findings


def _open_probe(
    name: str, runtime_dir: str, planned: dict[str, PlannedClock], card: Card
) -> _Probe:
    """Open a clock's shared memory, and the counter that the daemon says it is reading."""
    store = SharedStore(name, runtime_dir, as_filed=True)
    plan = published_plan(name, runtime_dir, planned)
    if plan is None:
        raise Error("its shared memory does not say which device it reads; restart the daemon")
    share_per_second = plan.rate_limit.budget_per_second // plan.rate_limit.phcs
    wanted = max(min(_READINGS, share_per_second), _LEAST_READINGS)
    return _Probe(store, SourceOpener(plan, card).open_with_retries(waits_for_page=False), wanted)


def _convert_live(probes: list[_Probe], card: Card) -> None:
    """Take each probe's readings, and convert each at once through shared memory.

    All the probes are read in one round, so that clocks with the same PHC share its reads.
    """
    for probe in probes:
        probe.retry_timer = RetryTimer()
    while probes := [p for p in probes if len(p.comparisons) < p.wanted and not p.fault]:
        with card.round:
            taken, offset = measure_offset_during(lambda: [probe.read() for probe in probes])
        for probe, readings in zip(probes, taken, strict=True):
            if readings and offset:
                reference = ReferenceReading.of(readings, offset)
                # A checked conversion would widen the bound to cover the very error that this test
                # looks for.
                answer = convert_one(
                    probe.store, reference.stamp, reference.earliest_ns, checked=False
                )
                probe.comparisons.append(_Comparison(reference, answer))
        time.sleep(_PAUSE_S)


def _convert_final(
    client: Client, name: str, readings: list[ReferenceReading]
) -> list[_Comparison]:
    """Convert the readings through the socket, and return the final answers."""
    stamps = [reading.stamp for reading in readings]
    answers = client.convert(name, stamps, near_ns=readings[0].earliest_ns)
    # Settling costs a burst interval for each clock, so ask for it only if it is needed.
    if any(map(may_change, answers.status)):
        answers = client.convert(name, stamps, near_ns=readings[0].earliest_ns, settle=True)
    return list(map(_Comparison, readings, answers))


def _describe_error(reading: ReferenceReading, answer: Time) -> str:
    """Return what is wrong with an answer, or "" if it is right.

    The text completes a sentence that begins "N of M answers".
    """
    if not answer.status.has_time:
        return f"to fresh stamps were {STATUS_WORDS[answer.status]}: {ADVICE[answer.status]}"
    off_ns = max(reading.earliest_ns - answer.time_ns, answer.time_ns - reading.latest_ns)
    if off_ns <= answer.bound_ns:
        return ""
    return (
        f"are wrong: one is off by {off_ns} ns or more, with a bound of {answer.bound_ns} ns; "
        "unless a clock was stepped or slewed just now, do not trust this clock: check that the "
        "daemon reads the real system clock and the right device, restart it, and check again"
    )
