"""Parsing of the times and durations that users type: ISO 8601, Unix times and English phrases."""

import json
import os
import re
import time
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.cli.times import parse_instant
from phcsyncd.units import parse_duration
from tests.support.converting import HISTORY
from tests.support.harness import cli
from tests.support.histories import NIC, seconds, write

S = 10**9
#: By `date -u -d 2026-01-31T12:00 +%s`.
NOON_NS = 1_769_860_800 * S
MINUTE, HOUR, DAY = 60 * S, 3600 * S, 86_400 * S


@pytest.mark.parametrize(
    ("text", "after_noon_ns"),
    [
        ("2026-01-31T12:00Z", 0),
        ("2026-01-31,12:00", 0),
        ("2026-01-31, 12:00:05", 5 * S),
        ("2026-01-31,12:00:05,25", 5 * S + S // 4),
        ("2026-01-31 12", 0),
        ("2026-01-31_12:00 UTC", 0),
        ("2026-01-31t12:00:00.000000001z", 1),
        ("20260131T120000.5", S // 2),
        ("20260131", -12 * 3600 * S),
        ("2026-W05-6T12:00", 0),
        ("2026-01-31T17:30+05:30", 0),
        ("2026-01-31 07:00:00.123456789 -0500", 123_456_789),
        ("1769860800", 0),
        ("@1769860800,5", S // 2),
        ("1769860800000000007", 7),
        ("@2026013112", 2_026_013_112 * S - NOON_NS),
        ("0", -NOON_NS),
    ],
)
def test_iso_8601_and_unix_times_are_parsed(text, after_noon_ns):
    assert parse_instant(text) == NOON_NS + after_noon_ns


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-31+02:00",  # a zone, or a time of day?
        "2026-01-31-05:00",
        "2026-01-31.12:00",
        "2026-01-31.5",
        "2026-01-31,12",
        "20260131.1200",
        "2026-01-31T12.30",
        "2026-01-31T12:30.5",
        "2026-01-31T12.30.15",
        "2026-01-31T12:00-13:00",  # a span
        "2026-01-31T12:00+02:75",
        "2026-01-31T12:00:00+02.5",
        "2026-01-31T12:00:00:500",
        "2026-01-31T12:00 CET",
        "2026-01-31112:00",
        "2026-02-30",
        "2026013112",  # 2034, as seconds
        "20260131120000123",  # 1970, as nanoseconds
        "1769860800000",
        "1769860,800000",
        "1969-12-31",
        "9999-01-01",
        *["01/02/2026", "1.2.2026", "5", "2h", "22:00", "monday", "last week", "ago", "in"],
        *["2M ago", "1h 2 M ago", "2 months ago", "1y ago", "2 ago", "-2h ago", "in 2h ago"],
        *["1 hour 2 hours ago", "1,5 hours ago", "1 30 minutes ago", "2h and ago", "in 2 hours,"],
        *["today 25:00", "today 9:60", "today 13pm", "today 0:30 am", "today 9", "today 9.30"],
        *["yesterday midnight", "yesterday today", "today 09:30 CET", "today 09:30-13:00"],
        *["today +02:00", "2 hours ago 09:30", "2 hours ago or so", "hace 2 horas", "am ago"],
        *["9999 weeks ago", "9999999999 weeks ago", "in 9999999999 days", "99999 days ago 9:00"],
        "",
    ],
)
def test_an_ambiguous_or_invalid_time_is_refused(text):
    with pytest.raises(ValueError, match=r"ISO 8601|1970 to 2262"):
        parse_instant(text)


@pytest.mark.parametrize(
    ("text", "after_noon_ns"),
    [
        ("NOW", 7),
        ("2h ago", 7 - 2 * HOUR),
        ("2m ago", 7 - 2 * MINUTE),
        ("in 2s", 7 + 2 * S),
        ("in 1.5 us", 1507),
        ("  90   Minutes\tAGO ", 7 - 90 * MINUTE),
        ("1h30m ago", 7 - 90 * MINUTE),
        ("1 day, 2 hrs and 3 secs ago", 7 - 26 * HOUR - 3 * S),
        ("1.5 hours ago", 7 - 90 * MINUTE),
        ("an hour ago", 7 - HOUR),
        ("2 days ago", 7 - 2 * DAY),
        ("in a week", 7 + 7 * DAY),
        ("yesterday", -36 * HOUR),
        ("Yesterday 22:00", -14 * HOUR),
        ("10 PM yesterday", -14 * HOUR),
        ("today 09:30", -150 * MINUTE),
        ("today, 12am", -12 * HOUR),
        ("today at noon UTC", 0),
        ("tomorrow 12:00:01.25", DAY + S + S // 4),
        ("3 days ago 8:00", -76 * HOUR),
        ("today 07:00 -0500", 0),
        ("today 12:30 am", -11 * HOUR - 30 * MINUTE),
        ("today 12:30:15pm", 30 * MINUTE + 15 * S),
        ("today 23:59:59.999999", 12 * HOUR - 1000),
        ("0 days ago at 1am", -11 * HOUR),
        ("tomorrow 00:00 -03:30", 15 * HOUR + 30 * MINUTE),
        ("1.5 weeks ago", 7 - 252 * HOUR),
        ("in 0.000001 weeks", 7 + 604_800_000),
        ("in a day and an hour", 7 + 25 * HOUR),
        ("1w 1d 1h 1m 1.25s ago", 7 - 193 * HOUR - 61 * S - S // 4),
        ("today 01:00+13:00", 0),  # it is February there
    ],
)
def test_phrases_are_parsed_relative_to_the_present(text, after_noon_ns):
    assert parse_instant(text, NOON_NS + 7) == NOON_NS + after_noon_ns


NOWS = st.integers(NOON_NS, NOON_NS + 4000 * DAY)
UNITS = {"weeks": 7 * DAY, "d": DAY, "Hours": HOUR, "min": MINUTE, "SECONDS": S}


@given(NOWS, st.dictionaries(st.sampled_from(list(UNITS)), st.integers(0, 2100), min_size=1))
def test_a_relative_time_is_the_sum_of_its_parts(now_ns, counts):
    text = " ".join(f"{counts[unit]} {unit}" for unit in UNITS if unit in counts)
    length_ns = sum(count * UNITS[unit] for unit, count in counts.items())
    assert parse_instant(f"{text} ago", now_ns) == now_ns - length_ns
    assert parse_instant(f"in {text}", now_ns) == now_ns + length_ns


@given(NOWS, st.integers(0, 24 * 60 - 1), st.integers(-12, 14), st.booleans())
def test_any_time_of_day_is_parsed_in_any_zone(now_ns, minutes, zone_hours, is_am_pm):
    hour, minute = divmod(minutes, 60)
    of_day = f"{hour}:{minute:02}"
    if is_am_pm:
        of_day = f"{hour % 12 or 12}:{minute:02} {'ap'[hour // 12]}m"
    midnight_ns = now_ns - (now_ns + zone_hours * HOUR) % DAY
    found_ns = parse_instant(f"yesterday {of_day} {zone_hours:+03}:00", now_ns)
    assert found_ns == midnight_ns - DAY + minutes * MINUTE


WORDS = st.sampled_from(["2", "1.5", "h", "days", "ago", "in", "today", "9:30", "pm", "at", "and"])


@given(st.lists(WORDS | st.text(max_size=3), max_size=5), st.integers(0, 5))
def test_an_unknown_word_in_a_phrase_is_never_ignored(words, place):
    with pytest.raises(ValueError, match="ISO 8601"):
        parse_instant(" ".join([*words[:place], "xq", *words[place:]]))


BERLIN, LONDON = "CET-1CEST,M3.5.0,M10.5.0/3", "GMT0BST,M3.5.0/1,M10.5.0"


@pytest.mark.parametrize(
    ("zone", "text", "interpretations"),
    [
        (BERLIN, "2026-01-31 12:00", "2026-01-31T12:00:00+01:00 2026-01-31T12:00:00Z"),
        (BERLIN, "20260701T120000.25", "2026-07-01T12:00:00.25+02:00 2026-07-01T12:00:00.25Z"),
        ("NST3:30", "2026-01-31", "2026-01-31T00:00:00-03:30 2026-01-31T00:00:00Z"),
        (BERLIN, "yesterday 22:00", "2026-01-30T22:00:00+01:00 2026-01-30T22:00:00Z"),
        (BERLIN, "10pm yesterday", "2026-01-30T22:00:00+01:00 2026-01-30T22:00:00Z"),
        ("NZDT-13", "today", "2026-02-01T00:00:00+13:00 2026-01-31T00:00:00Z"),
        (LONDON, "200 days ago 8:00", "2025-07-15T08:00:00+01:00 2025-07-15T08:00:00Z"),
        (LONDON, "2026-10-25 01:30", "2026-10-25T01:30:00+01:00 2026-10-25T01:30:00Z"),
        (
            BERLIN,
            "2026-10-25 02:30",
            "2026-10-25T02:30:00+02:00 2026-10-25T02:30:00+01:00 2026-10-25T02:30:00Z",
        ),
    ],
)
def test_a_time_with_no_zone_is_refused_with_each_interpretation(
    set_zone, zone, text, interpretations
):
    set_zone(zone)
    with pytest.raises(ValueError, match="has no zone") as refusal:
        parse_instant(text, NOON_NS)
    assert re.findall(r"\d{4}-\S+", str(refusal.value)) == interpretations.split()
    for interpretation in interpretations.split():
        assert (
            parse_instant(interpretation) // 10**6
            == datetime.fromisoformat(interpretation).timestamp() * 1000
        )


@pytest.mark.parametrize(
    ("zone", "text", "after_noon_ns"),
    [
        (LONDON, "2026-01-31 12:00", 0),
        (LONDON, "yesterday 22:00", -14 * HOUR),
        (BERLIN, "2026-01-31 12:00 UTC", 0),
        (BERLIN, "yesterday 22:00Z", -14 * HOUR),
        (BERLIN, "today 13:00+01:00", 0),
        (BERLIN, "2 days ago", -2 * DAY),
        (BERLIN, "in 2 hours", 2 * HOUR),
        (BERLIN, "1769860800", 0),
    ],
)
def test_a_time_with_one_interpretation_is_accepted_in_any_zone(
    set_zone, zone, text, after_noon_ns
):
    set_zone(zone)
    assert parse_instant(text, NOON_NS) == NOON_NS + after_noon_ns


@pytest.mark.parametrize(
    ("now", "text", "expected"),
    [
        # London's summer time begins at 01:00Z on 29 March, and ends at 01:00Z on 25 October.
        ("2026-03-29T12:00Z", "1 day ago", "2026-03-28T12:00Z"),
        ("2026-03-29T12:00Z", "yesterday 12:00", "2026-03-28T12:00Z"),
        ("2026-03-29T12:00Z", "today", "2026-03-29T00:00Z"),
        ("2026-03-29T00:30Z", "in 1 hour 30 minutes", "2026-03-29T02:00Z"),
        ("2026-10-24T12:00Z", "in a week", "2026-10-31T12:00Z"),
        ("2026-10-24T12:00Z", "tomorrow noon", "2026-10-25T12:00Z"),
        ("2026-10-24T23:30Z", "today 01:30+01:00", "2026-10-25T00:30Z"),
        ("2026-10-24T23:30Z", "today 01:30Z", "2026-10-24T01:30Z"),
        ("2028-03-01T00:00Z", "yesterday 11pm", "2028-02-29T23:00Z"),
    ],
)
def test_phrases_are_correct_across_summer_time_and_a_leap_day(set_zone, now, text, expected):
    set_zone(LONDON)
    assert parse_instant(text, parse_instant(now)) == parse_instant(expected)


@pytest.mark.parametrize("command", ["convert 5 --near", "stamp", "history events --since"])
def test_commands_refuse_a_time_with_no_zone(command):
    words = *command.split(), "2026-01-31 12:00", "--clock", "nic", "--history", HISTORY
    done = cli(*words, env=os.environ | {"TZ": BERLIN}, status=2)
    assert "2026-01-31T12:00:00+01:00" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "history export --output out",
        "history plot",
        "history events",
        "history audit --limit 1ms",
        "align messages.csv --sent wire",
    ],
)
def test_since_and_until_are_refused_in_the_wrong_order(command, tmp_path):
    span = "--since", "1h ago", "--until", "2h ago"
    done = cli(*command.split(), "--history", HISTORY, *span, cwd=tmp_path, status=2)
    assert "--until must be later than --since" in done.stderr


def test_an_export_accepts_phrases_for_since_and_until(tmp_path):
    for epoch, hours in enumerate((3, 1), 1):
        write(tmp_path, NIC, seconds(hours, time_ns=time.time_ns() - hours * HOUR, epoch=epoch))
    export = ["history", "export", "--state-dir", tmp_path, "--output", tmp_path / "out"]
    assert "exported 3 " in cli(*export, "--since", "4h ago", "--until", "90 minutes ago").stderr
    assert "is not a time" in cli(*export, "--since", "today 25:00", status=2).stderr


def test_a_duration_is_a_number_and_a_unit():
    texts = ["0ns", "100us", "100 µs", "1.001ms", ".5s", "5m", "2h", "1d"]
    expected_ns = [0, 10**5, 10**5, 1_001_000, S // 2, 300 * S, 7200 * S, 86_400 * S]
    assert list(map(parse_duration, texts)) == expected_ns


@pytest.mark.parametrize("text", ["5", "-5s", "5M", "1,500ms", "1e3s", "nans", "1h30m", "999999d"])
def test_any_other_duration_is_refused(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


def test_all_relative_times_in_one_command_use_the_same_present():
    words = "stamp", "--clock", "nic", "--history", HISTORY, "--json", "now", "2 hours ago"
    now, earlier = json.loads(cli(*words, status=3).stdout)["stamps"]
    assert int(now["time_ns"]) - int(earlier["time_ns"]) == 7200 * S
