"""Checks a running daemon's answers against fresh readings."""

import time
from contextlib import closing
from typing import NamedTuple

from phcsyncd.answers import Time
from phcsyncd.client.blocking import Client
from phcsyncd.client.protocol import ClockFields
from phcsyncd.clock.lookup import convert_one
from phcsyncd.clock.shared import SharedStore
from phcsyncd.config.published import published_plan
from phcsyncd.doctor.readings import Finding, Witnessed, witness
from phcsyncd.errors import Error
from phcsyncd.sources.opener import Opener
from phcsyncd.status import ADVICE, STATUS_WORDS

READINGS = 16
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


def check(client: Client, runtime_dir: str) -> tuple[list[ClockReport], list[Finding]]:
    findings: list[Finding] = []
    at_once: dict[str, list[_Asked]] = {}
    clocks = client.list()
    for clock in clocks:
        name = clock["name"]
        findings += _complaints(clock)
        try:
            at_once[name] = _ask_memory(name, runtime_dir) if clock["state"] == "tracking" else []
        except Error as error:
            findings.append(Finding(name, f"its answers can't be checked: {error}"))

    reports = []
    for clock in clocks:  # only now, so that all settle in one wait
        name = clock["name"]
        first = at_once.get(name, [])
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


def _ask_memory(name: str, runtime_dir: str) -> list[_Asked]:
    """Take readings, and ask shared memory about each at once."""
    store, plan = SharedStore(name, runtime_dir), published_plan(name, runtime_dir)
    if plan is None:
        raise Error("its timeline names no device; restart the daemon")
    asked = []
    with closing(Opener(plan).open()) as source:
        for _ in range(READINGS):
            reading = witness(source)
            asked.append(_Asked(reading, convert_one(store, reading.stamp, reading.earliest_ns)))
            time.sleep(_PAUSE_S)
    return asked


def _ask_socket(client: Client, name: str, readings: list[Witnessed]) -> list[_Asked]:
    stamps = [reading.stamp for reading in readings]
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
