"""Checks a running daemon's answers against fresh readings."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

from phcsyncd.answers import Time
from phcsyncd.daemon.config.planner import Planned, published_plan
from phcsyncd.daemon.doctor.findings import Finding, Patience, Witnessed, read_now
from phcsyncd.errors import Error
from phcsyncd.model.burst import Reading
from phcsyncd.reader.client import Client
from phcsyncd.reader.lookup import convert_one
from phcsyncd.reader.protocol import ClockFields, may_change
from phcsyncd.reader.shared import SharedStore
from phcsyncd.sources.base import NoReading, Source
from phcsyncd.sources.card import Card
from phcsyncd.sources.registry import Opener
from phcsyncd.status import ADVICE, STATUS_WORDS
from phcsyncd.system import watch_offset

#: So many of each clock, or as many as its budget allows in a second, but never fewer than these.
READINGS, LEAST_READINGS = 16, 3
_PAUSE_S = 0.01


class ClockReport(NamedTuple):
    """`doctor --json` prints these fields."""

    name: str
    state: str
    checked: int
    wrong: int
    #: The widest of the final answers'.
    bound_ns: int | None


class _Asked(NamedTuple):
    reading: Witnessed
    answer: Time


@dataclass(slots=True)
class _Probe:
    """One clock, with a source of our own."""

    store: SharedStore
    source: Source
    wanted: int
    asked: list[_Asked] = field(default_factory=list)
    patience: Patience = field(default_factory=Patience)
    fault: Error | None = None

    def read(self) -> list[Reading]:
        try:
            try:
                readings, self.patience = read_now(self.source), Patience()
                return readings
            except NoReading as error:
                self.patience.bear(error)
        except Error as error:
            self.fault = error
        return []


def check(
    client: Client, runtime_dir: str, planned: dict[str, Planned], card: Card
) -> tuple[list[ClockReport], list[Finding]]:
    clocks = client.list()
    findings = [finding for clock in clocks for finding in _complaints(clock)]
    probes: dict[str, _Probe] = {}
    errors: dict[str, Error] = {}
    with ExitStack() as stack:
        for name in (clock["name"] for clock in clocks if clock["state"] == "tracking"):
            try:
                probes[name] = _open_probe(name, runtime_dir, planned, card)
                stack.enter_context(closing(probes[name].source))
            except Error as error:
                errors[name] = error
        _ask_memory(list(probes.values()), card)
    errors |= {name: probe.fault for name, probe in probes.items() if probe.fault}
    findings += [Finding(name, f"its answers can't be checked: {e}") for name, e in errors.items()]

    reports = []
    for clock in clocks:  # only now, so that all settle in one wait
        name = clock["name"]
        first = probes[name].asked if name in probes else []
        final = _ask_socket(client, name, [asked.reading for asked in first]) if first else []
        faults = [fault for asked in first + final if (fault := _fault(*asked))]
        bounds_ns = [answer.bound_ns for _, answer in final if answer.status.has_time]
        checked, widest_ns = len(first + final), max(bounds_ns, default=None)
        reports.append(ClockReport(name, clock["state"], checked, len(faults), widest_ns))
        if faults:
            findings.append(Finding(name, f"{len(faults)} of {checked} answers {faults[-1]}"))
    return reports, list(dict.fromkeys(findings))


def _complaints(clock: ClockFields) -> list[Finding]:
    findings = [Finding("history", clock["history_fault"])] if clock["history_fault"] else []
    if clock["state"] != "tracking":
        reason = clock["reason"] or "no fresh burst has come; see the daemon's log"
        text = f"the daemon has it as {clock['state']}: {reason}"
        findings.append(Finding(clock["name"], text, clock["expected"]))
    return findings


def _open_probe(name: str, runtime_dir: str, planned: dict[str, Planned], card: Card) -> _Probe:
    store, plan = SharedStore(name, runtime_dir), published_plan(name, runtime_dir, planned)
    if plan is None:
        raise Error("its timeline names no device; restart the daemon")
    wanted = max(min(READINGS, plan.pace.budget_per_second), LEAST_READINGS)
    return _Probe(store, Opener(plan, card).open_patiently(), wanted)


def _ask_memory(probes: list[_Probe], card: Card) -> None:
    """Take readings, and ask shared memory about each at once. A PHC's names share its reads."""
    for probe in probes:
        probe.patience = Patience()
    while probes := [p for p in probes if len(p.asked) < p.wanted and not p.fault]:
        with card.round:
            taken, offset = watch_offset(lambda: [probe.read() for probe in probes])
        for probe, readings in zip(probes, taken, strict=True):
            if readings and offset:
                seen = Witnessed.of(readings, offset)
                # A check would widen the bound over the very error that we are looking for.
                answer = convert_one(probe.store, seen.stamp, seen.earliest_ns, checked=False)
                probe.asked.append(_Asked(seen, answer))
        time.sleep(_PAUSE_S)


def _ask_socket(client: Client, name: str, readings: list[Witnessed]) -> list[_Asked]:
    stamps = [reading.stamp for reading in readings]
    answers = client.convert(name, stamps, near_ns=readings[0].earliest_ns)
    if any(map(may_change, answers.status)):  # `settle` costs a burst interval for each clock
        answers = client.convert(name, stamps, near_ns=readings[0].earliest_ns, settle=True)
    return list(map(_Asked, readings, answers))


def _fault(reading: Witnessed, answer: Time) -> str:
    if not answer.status.has_time:
        return f"to fresh stamps were {STATUS_WORDS[answer.status]}: {ADVICE[answer.status]}"
    off_ns = max(reading.earliest_ns - answer.time_ns, answer.time_ns - reading.latest_ns)
    if off_ns <= answer.bound_ns:
        return ""
    return (
        f"are wrong: one is off by {off_ns} ns or more, with a bound of {answer.bound_ns} ns; "
        "unless a clock was stepped or slewed just now, do not trust this clock: see that the "
        "daemon reads the real system clock and the right device, restart it, and check again"
    )
