"""Checks a running daemon's answers against fresh readings."""

import time
from contextlib import closing
from typing import Any

from phcsyncd import clock
from phcsyncd.answers import Time
from phcsyncd.client.blocking import Client
from phcsyncd.client.protocol import Fields
from phcsyncd.doctor.readings import Finding, Witnessed, witness
from phcsyncd.errors import Error
from phcsyncd.sampler.record import plan_of_served
from phcsyncd.sources.choice import open_source
from phcsyncd.sources.page import Trail
from phcsyncd.status import ADVICE, STATUS_WORDS

READINGS = 16
_PAUSE_S = 0.01


def check(client: Client, runtime_dir: str) -> tuple[list[dict[str, Any]], list[Finding]]:
    findings: list[Finding] = []
    seen: dict[str, tuple[list[Witnessed], list[Time]]] = {}
    clocks = client.list()
    for served in clocks:
        name = served["name"]
        findings += _complaints(served)
        if served["state"] == "tracking":
            try:
                seen[name] = _take_readings(name, runtime_dir)
            except Error as error:
                findings.append(Finding(name, f"its answers can't be checked: {error}"))

    results = []
    for served in clocks:
        name = served["name"]
        readings, at_once = seen.get(name, ([], []))
        stamps = [reading.stamp for reading in readings]
        near_ns = readings[0].earliest_ns if readings else None
        final = list(client.convert(name, stamps, near_ns=near_ns, settle=True)) if stamps else []
        faults = [
            f for pair in zip(readings * 2, at_once + final, strict=True) if (f := _fault(*pair))
        ]
        results.append(
            {
                "name": name,
                "state": served["state"],
                "checked": 2 * len(readings),
                "wrong": len(faults),
            }
            | {"bound_ns": max((t.bound_ns for t in final if t.status.has_time), default=None)}
        )
        if faults:
            findings.append(
                Finding(name, f"{len(faults)} of {2 * len(readings)} answers {faults[-1]}")
            )
    return results, list(dict.fromkeys(findings))


def _complaints(served: Fields) -> list[Finding]:
    findings = [Finding("history", served["history_fault"])] if served["history_fault"] else []
    if served["state"] != "tracking":
        reason = served["reason"] or "no fresh burst has come; see the daemon's log"
        text = f"the daemon has it as {served['state']}: {reason}"
        findings.append(Finding(served["name"], text, served["expected"]))
    return findings


def _take_readings(name: str, runtime_dir: str) -> tuple[list[Witnessed], list[Time]]:
    """Return readings, and what shared memory said of each at once."""
    readings, times = [], []
    with clock.open(name, runtime_dir=runtime_dir) as reader:
        plan = plan_of_served(name, runtime_dir)
        if plan is None:
            raise Error("its timeline names no device; restart the daemon")
        with closing(open_source(plan, Trail())) as source:
            for _ in range(READINGS):
                readings.append(reading := witness(source))
                times.append(reader._find(reading.stamp, reading.earliest_ns))
                time.sleep(_PAUSE_S)
    return readings, times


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
