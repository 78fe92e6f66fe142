"""The parser of `--hours`, and its schedule against what clocks in each zone show."""

import datetime
import zoneinfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phcsyncd.reports.hours import Schedule, parse_hours

S = 10**9
QUARTER_S = 900


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Mon-Fri 08:00-16:30 Europe/London", None),
        (
            "  MONDAY \u2013 friday  8:00\u201316:30 europe/LONDON ",
            "Mon-Fri 08:00-16:30 Europe/London",
        ),
        ("Mon to Fri, 08:00 to 16:30, Europe/London", "Mon-Fri 08:00-16:30 Europe/London"),
        (
            "weekdays 09:00-11:30, 12:30-15:30 Asia/Tokyo",
            "Mon-Fri 09:00-11:30,12:30-15:30 Asia/Tokyo",
        ),
        ("Mon, Tues Thurs-Sat 00:00-24:00 utc", "Mon-Tue,Thu-Sat 00:00-24:00 UTC"),
        ("Sun-Thu 17:00-16:00 America/Chicago", "Mon-Thu,Sun 17:00-16:00 America/Chicago"),
        ("22:00-00:00 America/Port-au-Prince", "Mon-Sun 22:00-24:00 America/Port-au-Prince"),
        ("Sat 07:59:30-08:00 America/Port-au-Prince", None),
    ],
)
def test_each_spelling_is_read_as_it_was_meant(typed, meant):
    assert str(parse_hours(typed)) == (meant or typed)
    assert parse_hours(meant or typed) == parse_hours(typed)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("", "time zone"),
        ("Mon-Fri 08:00-16:30", "and then a time zone"),
        ("Mon-Fri 08:00-16:30 +01:00", "and then a time zone"),
        ("Mon-Fri 08:00-16:30 London", "end the hours with Europe/London"),
        ("Mon-Fri 08:00-16:30 BST", "'BST' is not a known time zone"),
        ("Mon-Fri 08:00-16:30 Europe", "not a known time zone"),
        ("Mon-Fri 09:30-16:00 EST", "no summer time"),
        ("Mon-Fri 09:30-16:00 GMT-5", "sign may be read either way"),
        ("Mon-Fri 09:30-16:00 Etc/GMT+8", "sign may be read either way"),
        ("Mon-Fri 9:30-4:00 UTC", "may end in the afternoon"),
        ("Mon-Fri UTC", "times of day"),
        ("Mon-Fry 08:00-16:30 UTC", "not a day"),
        ("Mon-Wed-Fri 08:00-16:30 UTC", "not a day"),
        ("Mon 8am-4pm UTC", "24-hour clock"),
        ("Mon 8:00-4:30 pm UTC", "24-hour clock"),
        ("Mon 08:60-09:00 UTC", "24-hour clock"),
        ("Mon 08:00-09:00 Tue 10:00-11:00 UTC", "repeat --hours"),
        ("Mon 08:00-24:01 UTC", "beyond the day"),
        ("Mon 24:00-02:00 UTC", "beyond the day"),
        ("Mon 08:00-08:00 UTC", "00:00-24:00"),
    ],
)
def test_bad_hours_name_the_cause(typed, words):
    with pytest.raises(ValueError, match=words):
        parse_hours(typed)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["Mon", "fri", "-", ",", " ", "08:00", "24:00", "9", "²", "to"])))
def test_any_text_is_refused_or_read_back_the_same(words):
    try:
        hours = parse_hours("".join(words) + " UTC")
    except ValueError as error:
        assert any(hint in str(error) for hint in ("as in", "write", "repeat"))
    else:
        assert parse_hours(str(hours)) == hours


#: Each is a zone and a date on which its clocks changed: by an hour, at midnight, by half an hour,
#: and by a whole day.
CHANGES = [
    ("Europe/London", "2024-03-31"),
    ("Europe/London", "2024-10-27"),
    ("America/New_York", "2024-03-10"),
    ("America/New_York", "2024-11-03"),
    ("America/Sao_Paulo", "2018-02-18"),
    ("America/Sao_Paulo", "2018-11-04"),
    ("Australia/Lord_Howe", "2024-04-07"),
    ("Pacific/Apia", "2011-12-30"),
]
NAMES = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"
_QUARTERS = st.one_of(st.integers(0, 12), st.integers(0, 95))


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    st.sampled_from(CHANGES),
    st.sets(st.integers(0, 6), min_size=1),
    st.lists(
        st.tuples(_QUARTERS, _QUARTERS).filter(lambda q: q[0] != q[1]), min_size=1, max_size=3
    ),
)
def test_a_time_counts_if_a_clock_in_the_zone_shows_a_time_in_a_session(change, days, sessions):
    name, date = change
    times = ",".join("-".join(f"{q // 4:02}:{q % 4 * 15:02}" for q in each) for each in sessions)
    schedule = Schedule([parse_hours(f"{','.join(NAMES[day] for day in days)} {times} {name}")])
    middle_s = int(datetime.datetime.fromisoformat(f"{date}T00:00Z").timestamp())
    span_s = range(middle_s - 2 * 86_400, middle_s + 2 * 86_400, QUARTER_S)

    expected = []
    for time_s in span_s:
        shown = datetime.datetime.fromtimestamp(time_s, zoneinfo.ZoneInfo(name))
        quarter, today = shown.hour * 4 + shown.minute // 15, shown.weekday()
        if any(
            today in days and start <= quarter < end
            if start < end
            else (today in days and quarter >= start) or ((today - 1) % 7 in days and quarter < end)
            for start, end in sessions
        ):
            expected.append((time_s, (shown.date() - datetime.date(1970, 1, 1)).days))
    assert expected == [
        (time_s, slot.day)
        for slot in schedule.slots(span_s.start * S, span_s.stop * S)
        for time_s in range(slot.since_ns // S, slot.until_ns // S, QUARTER_S)
    ]
