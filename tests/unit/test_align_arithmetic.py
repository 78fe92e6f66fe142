"""The ceiling and the maps that alignment rests on, against plain sums."""

from fractions import Fraction
from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.align.clock_map import ClockMap
from phcsyncd.align.clocks import AxisEpoch
from phcsyncd.align.link import ApparentDelays, UpperEnvelope, fastest

lag_lists = st.dictionaries(st.integers(-500, 500), st.integers(-(10**6), 10**6), min_size=2)


def lags_of(pairs):
    at_s, lag_ns = np.array(pairs, float).T
    return ApparentDelays(at_s / 10, lag_ns)


@given(lag_lists, st.sampled_from([0, 400, 20_000]))
def test_a_ceiling_is_the_least_that_any_two_lags_allow(lags, drift):
    lags, at_s = lags_of(sorted(lags.items())), np.linspace(-51, 51, 100)
    least_ns = np.full(len(at_s), np.inf)
    for (a_s, a_ns), (b_s, b_ns) in combinations(zip(*lags, strict=True), 2):
        bulge_ns = drift / 2 * (at_s - a_s) * (b_s - at_s)
        chord_ns = np.interp(at_s, [a_s, b_s], [a_ns, b_ns], left=np.inf, right=np.inf)
        least_ns = np.minimum(least_ns, chord_ns + bulge_ns)
    np.testing.assert_allclose(UpperEnvelope(lags, drift).at(at_s), least_ns, atol=0.01)


@given(lag_lists)
def test_the_fastest_of_each_bin_is_kept_in_any_order(pairs):
    lags = lags_of(list(pairs.items()))
    kept, since_s = lags.take(fastest(lags, 4.0)), lags.at_s.min()
    assert (np.diff(kept.at_s) > 0).all() and np.ptp(kept.at_s) == np.ptp(lags.at_s)
    for at_s, lag_ns in zip(*lags, strict=True):
        assert kept.delay_ns[(kept.at_s - since_s) // 4 == (at_s - since_s) // 4].min() <= lag_ns


@st.composite
def maps(draw, start_ns, first_ns):
    """Pieces with gaps between them, whose values may jump either way."""
    rows = []
    for _ in range(draw(st.integers(1, 6))):
        start_ns += draw(st.sampled_from([0, 0, 300]))
        first_ns += draw(st.sampled_from([0, 0, 500, -700]))
        length_ns = draw(st.integers(100, 1000))
        rise_ns = length_ns + draw(st.integers(-9, 9))
        rows.append((start_ns, start_ns + length_ns, first_ns, first_ns + rise_ns, 10))
        start_ns, first_ns = start_ns + length_ns, first_ns + rise_ns
    return ClockMap(*np.array(rows).T, np.ones(len(rows), np.uint8))


def solutions(rows, ns):
    return [c + Fraction(ns - a) * (d - c) / (b - a) for a, b, c, d in rows if a <= ns < b]


def rows_of(*columns):
    return list(zip(*(column.tolist() for column in columns), strict=True))


@given(maps(2**62, 10**18), maps(10**18, 5))
def test_one_map_after_another(ours, theirs):
    ns = np.arange(2**62 - 50, 2**62 + 8000, 61)
    for at_ns, value_ns, bound_ns, is_known in rows_of(ns, *ours.then(theirs).at(ns)):
        between_ns = solutions(rows_of(*ours[:4]), at_ns)
        near = [
            [end for middle in between_ns for end in solutions(rows_of(*theirs[:4]), middle + by)]
            for by in (-2, 0, 2)
        ]
        assert is_known or not all(near)
        if is_known:
            assert bound_ns >= 20 and any(abs(value_ns - e) < 4 for ends in near for e in ends)


@given(maps(0, 10**18))
def test_an_inverse_has_each_value_that_came_once(pieces):
    ns, mirrored = np.arange(10**18 - 4000, 10**18 + 9000, 67), rows_of(*pieces[2:4], *pieces[:2])
    for at_ns, value_ns, _, is_known in rows_of(ns, *pieces.inverse().at(ns)):
        found = solutions(mirrored, at_ns)
        assert is_known == (len(found) == 1) and (not is_known or abs(value_ns - found[0]) < 2)


@given(st.integers(1000, 10**6), st.integers(0, 10**17))
def test_counts_go_onto_the_axis_and_back_exactly(khz, ns):
    epoch, counts = AxisEpoch(1, khz, 0, 12345, 2**62), ns * khz // 10**6
    on_axis = epoch.ns_of(np.array([counts]))
    assert on_axis.tolist() == [12345 + counts * 10**6 // khz]
    assert epoch.counts_of(on_axis).tolist() == [counts]
