"""Measures the size of the UTC history, and how the cost of an audit grows with span and hosts."""

import json
import os
import random
import tempfile
from pathlib import Path

from benchmarks.common import HEADINGS, compare, head, row, verdict
from benchmarks.files import cost
from phcsyncd.history import utc_records
from phcsyncd.history.catalogue import History
from phcsyncd.history.day_log import day_file_name, utc_dir
from phcsyncd.history.utc_history import UtcWriter, file_for_period
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcReading, UtcTerms
from phcsyncd.utc.tracker import UtcPoll, UtcTracker
from tests.support.harness import COMMAND

S, DAY_S = 10**9, 86_400
MIDNIGHT_NS = 18_000 * DAY_S * S
FOLLOWING = SyncStatus("chrony", SyncState.SYNCHRONISED, "192.0.2.7", 2)
BOOT_ID = "5f0c1a52-8c0e-4c57-9d0b-3a7f6e2d9b41"
YEARS_DAYS, MONTHS_DAYS, ROUNDS = 1826, 183, 3
YEAR_DAYS, FLEET_HOSTS, FEW_HOSTS = 365, 100, 10


def write_day(state_dir, is_restless):
    """Record a day of polls with the daemon's own tracker and writer, and return the history.

    There is a poll every second, and the time daemon updates every 16 s. If `is_restless`, the
    dispersion is random at every poll.
    """
    rng, tracker, writer = random.Random(1), UtcTracker(BOOT_ID), UtcWriter(state_dir)
    for second in range(DAY_S):
        dispersion_ns = 10_000 + second % 16 * 1100
        if is_restless:
            dispersion_ns = round(10 ** rng.uniform(4, 7))
        terms = UtcTerms(rng.randrange(2000), dispersion_ns, 20_000)
        reading = UtcReading(FOLLOWING, "", terms, 1100, 0, second // 16)
        changes = tracker.observe(
            UtcPoll(reading, (100 + second) * S, MIDNIGHT_NS + second * S, 0, 30)
        )
        if changes.closed:
            writer.append(changes.closed)
    writer.append(changes.growing)
    writer.close()
    return History(state_dir, print).utc.of([""])


def repeat_day(periods, years, months):
    """Write a day's periods for each day of five years, with one breach of the limit in each day.

    `years` and `months` are state directories. `months` gets hard links to the first six months.
    """
    label = utc_records.label_of(periods[0])
    periods[4000] = periods[4000]._replace(bound_ns=10**6)
    fields = [
        utc_records.PERIOD.unpack_from(utc_records.pack_period(p, label.key)) for p in periods
    ]
    folders = [Path(utc_dir(path)) for path in (years, months)]
    for folder in folders:
        folder.mkdir(parents=True)
    pack, checksummed = utc_records.PERIOD.pack, utc_records.with_utc_checksum
    for day in range(YEARS_DAYS):
        by_ns = day * DAY_S * S
        records = [
            checksummed(pack(length_ns, raw_ns + by_ns, since_ns + by_ns, until_ns + by_ns, *rest))
            for length_ns, raw_ns, since_ns, until_ns, *rest in fields
        ]
        first = periods[0]._replace(since_ns=MIDNIGHT_NS + by_ns, until_ns=MIDNIGHT_NS + by_ns + S)
        path = folders[0] / day_file_name(*file_for_period(first))
        path.write_bytes(utc_records.header() + 2 * label.pack() + b"".join(records))
        if day < MONTHS_DAYS:
            os.link(path, folders[1] / path.name)


def audit(state_dir, days):
    """Run `history audit` over `days`, check that it finds each breach, and return its cost."""
    report, until_ns = Path(state_dir, "report.json"), MIDNIGHT_NS + days * DAY_S * S
    arguments = "--limit", "100us", "--json", "--history", state_dir, "--until", until_ns
    spent = cost(
        ["sh", "-c", '"$@" > "$0"; [ $? = 4 ]', report, *COMMAND, "history", "audit", *arguments]
    )
    found = json.loads(report.read_text())
    assert (len(found["breaches"]), found["unwatched"]) == (days, [])
    return spent


def link_fleet(years, folder):
    """Give each host a state directory with hard links to the first year of `years`."""
    paths = sorted(Path(utc_dir(years)).iterdir())[:YEAR_DAYS]
    for number in range(FLEET_HOSTS):
        own = Path(utc_dir(f"{folder}/node{number}"))
        own.mkdir(parents=True)
        for path in paths:
            os.link(path, own / path.name)


def audit_fleet(folder, hosts):
    """Write the report of a year of some hosts, check it, and return its cost and its size."""
    page, until_ns = Path(folder, f"{hosts}.html"), MIDNIGHT_NS + YEAR_DAYS * DAY_S * S
    arguments = "--limit", "100us", "--until", until_ns, "--report", page
    paths = (f"--history=node{number}={folder}/node{number}" for number in range(hosts))
    command = *COMMAND, "history", "audit", *arguments, *paths
    spent = cost(["sh", "-c", '"$@" > /dev/null; [ $? = 4 ]', "sh", *command])
    assert page.read_text().count('<td class="breach">') == hosts * YEAR_DAYS
    return spent, page.stat().st_size / 1e6


def compare_fleets(folder):
    """Print the costs of a year of many hosts against those of a few, measured before and after."""
    (before, few_mb), (many, many_mb), (after, _) = (
        audit_fleet(folder, hosts) for hosts in (FEW_HOSTS, FLEET_HOSTS, FEW_HOSTS)
    )
    what, baseline = f"`--report` of a year of {FLEET_HOSTS} hosts", f"of {FEW_HOSTS} hosts"
    compare(what, baseline, [(many.cpu_ns, (before.cpu_ns + after.cpu_ns) / 2)], 11)
    for name, ours, theirs in (
        ("its peak memory", many.peak_mb, before.peak_mb),
        ("its page", many_mb, few_mb),
    ):
        ratio = ours / theirs
        row(
            name,
            f"{ours:.1f} MB",
            baseline,
            f"{theirs:.1f} MB",
            f"{ratio:.2f}×",
            verdict(ratio, 11),
        )


def main():
    head(*HEADINGS)
    with tempfile.TemporaryDirectory() as folder:
        steady, restless = write_day(f"{folder}/a", False), write_day(f"{folder}/b", True)
        for what, history in (("a day of UTC history", steady), ("the same, restless", restless)):
            size_mb = history.size_bytes / 1e6
            row(what, f"{size_mb:.2f} MB", "", "", "", verdict(size_mb, 1, " MB"))
        *periods, last = steady.periods()
        # The day's last second ends at the next day's first poll.
        periods.append(last._replace(length_ns=last.length_ns + S, until_ns=last.until_ns + S))
        years, months = f"{folder}/years", f"{folder}/months"
        repeat_day(periods, years, months)
        rounds = [(audit(years, YEARS_DAYS), audit(months, MONTHS_DAYS)) for _ in range(ROUNDS)]
        times_ns = [(ours.cpu_ns, theirs.cpu_ns) for ours, theirs in rounds]
        compare("`history audit` of five years", "of six months", times_ns, 11)
        ours, theirs = (f"{spent.peak_mb:.0f} MB" for spent in rounds[0])
        row("its peak memory", ours, "of six months", theirs, "", "")
        link_fleet(years, f"{folder}/fleet")
        compare_fleets(f"{folder}/fleet")
