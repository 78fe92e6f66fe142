"""Times and durations as users type them."""

import pytest

from phcsyncd.cli.times import parse_duration, parse_instant

S = 10**9
#: By `date -u -d 2026-01-31T12:00 +%s`.
NOON_NS = 1_769_860_800 * S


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
def test_a_time_is_read_as_it_was_meant(text, after_noon_ns):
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
        "",
    ],
)
def test_text_that_may_mean_another_time_is_refused(text):
    with pytest.raises(ValueError, match=r"ISO 8601|1970 to 2262"):
        parse_instant(text)


def test_a_duration_is_a_number_and_a_unit():
    texts = ["0ns", "100us", "100 µs", "1.001ms", ".5s", "5m", "2h", "1d"]
    expected_ns = [0, 10**5, 10**5, 1_001_000, S // 2, 300 * S, 7200 * S, 86_400 * S]
    assert list(map(parse_duration, texts)) == expected_ns


@pytest.mark.parametrize("text", ["5", "-5s", "5M", "1,500ms", "1e3s", "nans", "1h30m", "999999d"])
def test_any_other_duration_is_refused(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)
