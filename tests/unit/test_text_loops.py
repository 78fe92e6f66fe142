"""The C loops for padded tables, dates and units, checked against Python and by fuzzing."""

import calendar
import csv
import datetime
import os
import random
import struct
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.columns import BLANK, DATED, INVALID, read_column
from phcsyncd.formats.table import parse_cells
from phcsyncd.native import bulk
from phcsyncd.stamps import parse_stamp_or_time
from tests.support.fuzzing import exact_buffer

ROUNDS = int(os.environ.get("PHCSYNCD_FUZZ_ROUNDS", 5000))
S = 10**9
NOON_NS = calendar.timegm((2026, 1, 31, 12, 0, 37)) * S


def read_in_c(text):
    """Return a cell's value and mask. Its buffer has no spare byte, so ASan sees any overrun."""
    data = exact_buffer(text.encode())
    values, mask = bulk.read_stamps(data, struct.pack("2I", 0, len(data)))
    return struct.unpack("Q", values)[0], mask[0] if mask else 0


@given(
    st.integers(0, 2**63 - 1),
    st.integers(0, 12),
    st.integers(-12 * 60, 14 * 60),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S", "%Y%m%dt%H%M%S", "%Y%m%d-%H:%M:%S"]),
    st.sampled_from(".,"),
    st.booleans(),
)
def test_any_date_is_read_to_the_nanosecond(time_ns, places, offset_min, form, point, has_colon):
    zone = datetime.timezone(datetime.timedelta(minutes=offset_min))
    date = datetime.datetime.fromtimestamp(time_ns // S, zone)
    fraction = (point + f"{time_ns % S:09}999"[:places]) * (places > 0)
    text = date.strftime(form) + fraction + date.isoformat()[-6:].replace(":", ":" * has_colon)
    expected_ns = time_ns - time_ns % 10 ** max(9 - places, 0)
    assert read_in_c(text) == (expected_ns, DATED + min(places, 9))
    assert parse_stamp_or_time(text) == expected_ns


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-31t12:00:37.000000250z",
        "2026-01-31 12:00:37.000000250 UTC",
        "2026-01-31 13:00:37.000000250 +01",
        "20260131-12:00:37.000000250",
    ],
)
def test_a_time_with_a_zone_or_from_fix_is_the_same_on_any_host(text, set_zone):
    set_zone("EST5")
    assert read_in_c(text) == (NOON_NS + 250, DATED + 9)
    assert parse_stamp_or_time(text) == NOON_NS + 250


LONDON = "GMT0BST,M3.5.0/1,M10.5.0"


@pytest.mark.parametrize(
    ("zone", "text", "expected"),
    [
        ("UTC0", "2026-01-31 12:00:37", NOON_NS),
        (LONDON, "2026-01-31 12:00:37", NOON_NS),
        (LONDON, "2026-10-25 02:00:00", calendar.timegm((2026, 10, 25, 2, 0, 0)) * S),
        (LONDON, "2026-10-25 01:30:00", "2026-10-25T01:30:00+01:00 for its local time"),
        (
            "EST5",
            "2026-01-31 12:00:37",
            "12:00:37-05:00 for its local time, or 2026-01-31T12:00:37Z",
        ),
        ("UTC0", "2016-12-31T23:59:60Z", "second 60"),
        ("UTC0", "2100-02-29T00:00:00Z", "not a real date"),
        ("UTC0", "2026-01-31T24:00:00Z", "not a real date"),
        ("UTC0", "1969-12-31T23:59:59Z", "from 1970 to 2262"),
        ("UTC0", "2262-04-11T23:47:16.854775808Z", "from 1970 to 2262"),
        ("UTC0", "0001-01-01T00:00:00+14", "from 1970 to 2262"),
        ("UTC0", "9999-12-31 23:59:59", "from 1970 to 2262"),
        ("UTC0", "2026-01-31T12:00Z", "with its seconds"),
        ("UTC0", "01/02/2026 12:00:37", "ISO 8601"),
    ],
)
def test_a_time_has_one_reading_or_is_refused_with_the_reason(zone, text, expected, set_zone):
    set_zone(zone)
    column = parse_cells([text], str)
    if isinstance(expected, int):
        assert (list(column.values), column.reasons) == ([expected], [])
    else:
        assert column.mask == bytes([INVALID]) and expected in column.reasons[0]


def mutated(rng, samples, alphabet):
    """Return one of the samples with up to three random edits, and perhaps truncated."""
    text = rng.choice(samples)
    for _ in range(rng.randrange(4)):
        at, new = rng.randrange(len(text) + 1), rng.choices(alphabet, k=rng.randrange(3))
        text = text[:at] + "".join(new) + text[at + rng.choice([len(new), len(new), 0, 1]) :]
    return text[: rng.choice([None, None, rng.randrange(len(text) + 1)])]


def test_c_and_python_agree_on_any_damaged_date(set_zone):
    set_zone("UTC0")
    samples = [
        "2024-02-29T23:59:59.123456789+05:30",
        "20260131-12:00:37.250",
        "19700101T000000,5 UTC",
        "2262-04-11 23:47:16Z",
    ]
    rng, accepted = random.Random(1), 0
    for _ in range(ROUNDS):
        text = mutated(rng, samples, "0123456789" * 3 + "-+:.,TtZzU /\r\x0e\x1aé").strip(" ")
        column = read_column([text], parse_stamp_or_time, str)
        assert read_in_c(text) == (column.values[0], column.mask[0] if text else BLANK), text
        accepted += not column.reasons
    assert ROUNDS // 10 < accepted < ROUNDS


def test_padded_rows_are_split_as_pythons_csv_splits_them_or_not_at_all():
    samples = ['  a   "b ""c"" d" 1  ', '"" x"y 2', "a" + " " * 70 + "b c", "#1 2 3"]
    rng, accepted = random.Random(1), 0
    for _ in range(ROUNDS):
        newline = rng.choice(["\n", "\r\n"])
        lines = [mutated(rng, samples, '  "a#\t\r\n') for _ in range(rng.randint(1, 2))]
        text = newline.join([*lines, ""])
        data, columns = exact_buffer(text.encode()), array("I", range(3))
        if found := bulk.split_rows(data, b" ", newline.encode(), 3, columns):
            cells = [bulk.read_texts(data, found[1][i], "strict") for i in columns]
            bodies = [line.rstrip(" ") for line in text.splitlines()]
            rows = csv.reader(bodies, delimiter=" ", skipinitialspace=True, strict=True)
            assert list(map(list, zip(*cells, strict=True))) == list(rows)
            accepted += 1
    assert ROUNDS // 10 < accepted < ROUNDS


@given(
    st.lists(st.integers(0, 2**64 - 1) | st.integers(S - 2, S + 2), max_size=8),
    st.binary(max_size=8),
    st.sampled_from([(1, True), (1000, False), (S, False)]),
)
def test_stamps_are_unpacked_or_scaled_as_in_python(values, skipped, how):
    def expected(value, is_skipped):
        if is_skipped:
            return value, 0
        if how[1]:
            return (value // 2**32 * S + value % 2**32, 0) if value % 2**32 < S else (0, INVALID)
        return (value * how[0], 0) if value * how[0] < 2**64 else (0, INVALID)

    got, mask = bulk.stamps_as_ns(array("Q", values), exact_buffer(skipped), *how)
    rows = list(map(expected, values, skipped.ljust(8, b"\0")))
    assert list(zip(bulk.view(got, "Q"), mask, strict=True)) == rows
