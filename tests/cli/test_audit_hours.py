"""`history audit --hours`, and the totals by day, on histories whose true times are known."""

import collections
import datetime
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd.reports.audit import audit
from phcsyncd.reports.audit_time import TimeCounter
from phcsyncd.reports.hours import Schedule, parse_hours
from tests.support.harness import cli
from tests.support.utc_histories import utc_of
from tests.support.utc_scenarios import GOOD, MS, UNKNOWN, US, S, UtcHistoryBuilder, history_report

HOUR, DAY = 3600 * S, 86_400 * S
LONDON = "Mon-Fri 08:00-16:30 Europe/London"


def at(text):
    return int(datetime.datetime.fromisoformat(f"{text}Z").timestamp()) * S


MONDAY = at("2024-01-08T00:00")


def run_audit(host, folder, status, *hours, since=()):
    arguments = "--limit", "100us", "--until", host.time_ns, *since
    options = (f"--hours={each}" for each in hours)
    return history_report("audit", host.write(folder), *arguments, *options, status=status)


def hours_of(host, count, *status):
    """Add periods of ten minutes."""
    for _ in range(round(count * 6)):
        host.add(600 * S, *status)
    return host


def test_only_time_within_the_hours_counts(tmp_path):
    host = hours_of(hours_of(UtcHistoryBuilder(MONDAY), 7), 1, GOOD._replace(reference="x"), MS)
    hours_of(hours_of(host, 8.5), 1, UNKNOWN).down(3600).reboot(3600)
    found = run_audit(hours_of(host, 2), tmp_path, 0, LONDON.lower())
    assert (found["length_ns"], found["share_within"]) == (8.5 * HOUR, 1)
    assert (found["worst"]["bound_ns"], found["hours"]) == (20 * US, [LONDON])
    assert [each["reference"] for each in found["references"]] == [GOOD.reference]
    arguments = "--limit", "100us", "--history", tmp_path, "--until", host.time_ns
    assert LONDON in cli("history", "audit", *arguments, "--hours", LONDON).stdout


def test_the_hours_follow_summer_time(tmp_path):
    host = UtcHistoryBuilder(at("2024-03-29T00:00"))
    found = run_audit(hours_of(host, 4 * 24, GOOD, MS), tmp_path, 4, LONDON)
    assert [(int(b["since_ns"]), int(b["until_ns"])) for b in found["breaches"]] == [
        (at("2024-03-29T08:00"), at("2024-03-29T16:30")),
        (at("2024-04-01T07:00"), at("2024-04-01T15:30")),
    ]


def test_hours_in_several_zones_count_once_where_they_overlap(tmp_path):
    host = hours_of(UtcHistoryBuilder(MONDAY), 24)
    found = run_audit(host, tmp_path, 0, LONDON, "Mon-Fri 09:30-16:00 America/New_York")
    assert found["length_ns"] == 13 * HOUR


def test_hours_that_select_no_time_do_not_pass(tmp_path):
    host = hours_of(UtcHistoryBuilder(at("2024-03-31T00:00")), 5)
    found = run_audit(host, tmp_path, 5, "Sun 01:00-02:00 Europe/London")  # the skipped hour
    assert (found["length_ns"], found["notes"]) == (0, ["none of that span is within the hours"])


def test_hours_with_no_zone_are_a_usage_error(tmp_path):
    done = cli("history", "audit", "--limit", "1ms", "--hours", "Mon-Fri 08:00-16:30", status=2)
    assert "time zone" in done.stderr


@pytest.mark.parametrize("status", [(UNKNOWN,), (GOOD, MS)])
@pytest.mark.parametrize("step_ns", [12 * HOUR, -12 * HOUR, 5 * DAY, -2 * DAY])
def test_a_clock_that_is_stepped_out_of_the_hours_hides_nothing(tmp_path, step_ns, status):
    """The clock is wrong from before the hours until after them."""
    host = hours_of(UtcHistoryBuilder(MONDAY), 7).add(S, *status, moved_ns=step_ns)
    hours_of(host, 10, *status).add(S, *status, moved_ns=-step_ns)
    found = run_audit(hours_of(host, 1), tmp_path, 4, LONDON)
    assert found["within_ns"] == 0 and found["breach_ns"] == pytest.approx(8.5 * HOUR, abs=2 * S)


def test_a_host_that_starts_in_the_hours_with_its_clock_outside_them_fails(tmp_path):
    host = hours_of(UtcHistoryBuilder(MONDAY + 2 * HOUR), 1, UNKNOWN)
    found = run_audit(hours_of(host.add(S, UNKNOWN, moved_ns=7 * HOUR), 1), tmp_path, 4, LONDON)
    assert found["breach_ns"] == HOUR + S


def test_a_host_that_sleeps_through_the_hours_fails_and_so_do_the_days_that_it_missed(tmp_path):
    host = hours_of(UtcHistoryBuilder(MONDAY), 7).step(2 * DAY + 10 * HOUR)
    run_audit(hours_of(host, 1), tmp_path, 4, LONDON)
    counter = TimeCounter(Schedule([parse_hours(LONDON)]), DAY)
    audit(utc_of(tmp_path, pytest.fail), 100 * US, None, None, True, counter)
    assert [day.verdict != "within" for day in counter.days.values()] == [True] * 3


def test_a_step_outside_the_hours_does_not_count(tmp_path):
    host = hours_of(UtcHistoryBuilder(MONDAY, ppm=40), 3).step(-2 * S).run(100, GOOD, 2 * S)
    run_audit(hours_of(host, 20), tmp_path, 0, LONDON)


_STEPS = st.tuples(
    st.sampled_from([GOOD, GOOD, GOOD, UNKNOWN, "down", "hole", "reboot"]),
    st.integers(1, 5),
    st.integers(97, 102),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(_STEPS, max_size=30), st.integers(1, 30), st.integers(1, 30), st.integers(1, 9))
def test_the_audit_and_its_days_agree_with_a_count_by_the_second(steps, before_s, after_s, gap_s):
    """One session runs over midnight, and another begins `gap_s` after it."""
    host, truth = UtcHistoryBuilder(MONDAY - 35 * S), {}
    for what, count, bound_ns in [(GOOD, 1, 1), *steps, (GOOD, 1, 1)]:
        kind = "unwatched" if isinstance(what, str) else "breach"
        second = "within" if what is GOOD and bound_ns <= 100 else kind, bound_ns * (what is GOOD)
        truth |= dict.fromkeys(range(host.time_ns, host.time_ns + count * S, S), second)
        if what in (GOOD, UNKNOWN):
            host.add(count * S, what, bound_ns)
        else:
            host.skip(count * S) if what == "hole" else getattr(host, what)(count)
    hours = f"23:59:{60 - before_s}-00:00:{after_s:02},00:00:{after_s + gap_s:02}-00:00:50 UTC"
    counted = {
        time_ns: second
        for time_ns, second in truth.items()
        if -before_s <= (at_s := (time_ns - MONDAY) // S) < after_s or after_s + gap_s <= at_s < 50
    }
    counter = TimeCounter(Schedule([parse_hours(hours)]), 0)
    with tempfile.TemporaryDirectory() as folder:
        found = audit(utc_of(host.write(folder), pytest.fail), 100, None, None, True, counter)

    for verdict, listed in (("breach", found.breaches), ("unwatched", found.unwatched)):
        seconds = [ns for each in listed for ns in range(each.since_ns, each.until_ns, S)]
        assert seconds == [ns for ns, second in counted.items() if second[0] == verdict]
    assert found.length_ns == len(counted) * S
    assert (found.worst.bound_ns if found.worst else 0) == max(
        [0, *(b for _, b in counted.values())]
    )
    assert set(counter.days) == {time_ns // DAY for time_ns in counted}
    for day, totals in counter.days.items():
        own = [second for time_ns, second in counted.items() if time_ns // DAY == day]
        counts = collections.Counter(verdict for verdict, _ in own)
        assert (totals.within_ns, totals.breach_ns, totals.unwatched_ns, totals.bound_ns or 0) == (
            *(counts[verdict] * S for verdict in ("within", "breach", "unwatched")),
            max(bound_ns for _, bound_ns in own),
        )
    width_ns = counter.column_ns
    for column, totals in counter.columns.items():
        start_ns = column * width_ns
        own = [b for ns, (_, b) in counted.items() if start_ns - S < ns < start_ns + width_ns]
        assert (totals.bound_ns or 0) == max(own)
