"""The arithmetic of alignment, checked against brute force and exact fractions.

This covers the upper envelope of a link's apparent delays, the piecewise linear maps between
clocks, and the scaling of a counter's values to nanoseconds.
"""

from fractions import Fraction
from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from phcsyncd.align.clock_map import ClockMap
from phcsyncd.align.clocks import AxisEpoch
from phcsyncd.align.link import ApparentDelays, UpperEnvelope, fastest_per_bin

DELAY_SERIES = st.dictionaries(st.integers(-500, 500), st.integers(-(10**6), 10**6), min_size=2)


def apparent_delays(pairs):
    """Return apparent delays from pairs of a time, in tenths of a second, and a delay in ns."""
    at_s, lag_ns = np.array(pairs, float).T
    return ApparentDelays(at_s / 10, lag_ns)


@given(DELAY_SERIES, st.sampled_from([0, 400, 20_000]))
def test_the_upper_envelope_is_the_least_that_any_two_apparent_delays_allow(lags, drift):
    lags, at_s = apparent_delays(sorted(lags.items())), np.linspace(-51, 51, 100)
    least_ns = np.full(len(at_s), np.inf)
    for (a_s, a_ns), (b_s, b_ns) in combinations(zip(*lags, strict=True), 2):
        drift_term_ns = drift / 2 * (at_s - a_s) * (b_s - at_s)
        chord_ns = np.interp(at_s, [a_s, b_s], [a_ns, b_ns], left=np.inf, right=np.inf)
        least_ns = np.minimum(least_ns, chord_ns + drift_term_ns)
    np.testing.assert_allclose(UpperEnvelope(lags, drift).at(at_s), least_ns, atol=0.01)


@given(DELAY_SERIES)
def test_the_fastest_message_of_each_bin_is_kept_whatever_the_input_order(pairs):
    lags = apparent_delays(list(pairs.items()))
    kept, since_s = lags.take(fastest_per_bin(lags, 4.0)), lags.at_s.min()
    assert (np.diff(kept.at_s) > 0).all() and np.ptp(kept.at_s) == np.ptp(lags.at_s)
    for at_s, lag_ns in zip(*lags, strict=True):
        assert kept.delay_ns[(kept.at_s - since_s) // 4 == (at_s - since_s) // 4].min() <= lag_ns


@st.composite
def maps(draw, start_ns, first_ns):
    """Draw a piecewise linear map that may have gaps, and whose values may jump either way."""
    rows = []
    for _ in range(draw(st.integers(1, 6))):
        start_ns += draw(st.sampled_from([0, 0, 300]))
        first_ns += draw(st.sampled_from([0, 0, 500, -700]))
        length_ns = draw(st.integers(100, 1000))
        rise_ns = length_ns + draw(st.integers(-9, 9))
        rows.append((start_ns, start_ns + length_ns, first_ns, first_ns + rise_ns, 10))
        start_ns, first_ns = start_ns + length_ns, first_ns + rise_ns
    return ClockMap(*np.array(rows).T, np.ones(len(rows), np.uint8))


def exact_values(rows, ns):
    """Return the exact value at `ns` of each piece that covers it.

    A row holds a piece's start and end, and then its values at those two points.
    """
    return [c + Fraction(ns - a) * (d - c) / (b - a) for a, b, c, d in rows if a <= ns < b]


def rows_of(*columns):
    """Return NumPy columns as a list of rows of Python numbers."""
    return list(zip(*(column.tolist() for column in columns), strict=True))


@given(maps(2**62, 10**18), maps(10**18, 5))
def test_composing_two_maps_equals_applying_them_in_turn(first_map, second_map):
    ns = np.arange(2**62 - 50, 2**62 + 8000, 61)
    for at_ns, value_ns, bound_ns, is_known in rows_of(ns, *first_map.then(second_map).at(ns)):
        between_ns = exact_values(rows_of(*first_map[:4]), at_ns)
        near = [
            [
                end
                for middle in between_ns
                for end in exact_values(rows_of(*second_map[:4]), middle + by)
            ]
            for by in (-2, 0, 2)
        ]
        assert is_known or not all(near)
        if is_known:
            assert bound_ns >= 20 and any(abs(value_ns - e) < 4 for ends in near for e in ends)


@given(maps(0, 10**18))
def test_an_inverse_map_is_defined_exactly_for_values_that_occur_once(pieces):
    ns, mirrored = np.arange(10**18 - 4000, 10**18 + 9000, 67), rows_of(*pieces[2:4], *pieces[:2])
    for at_ns, value_ns, _, is_known in rows_of(ns, *pieces.inverse().at(ns)):
        found = exact_values(mirrored, at_ns)
        assert is_known == (len(found) == 1) and (not is_known or abs(value_ns - found[0]) < 2)


@given(st.integers(1000, 10**6), st.integers(0, 10**17))
def test_counts_convert_to_nanoseconds_and_back_exactly(khz, ns):
    epoch, counts = AxisEpoch(1, khz, 0, 12345, 2**62), ns * khz // 10**6
    on_axis = epoch.ns_of(np.array([counts]))
    assert on_axis.tolist() == [12345 + counts * 10**6 // khz]
    assert epoch.counts_of(on_axis).tolist() == [counts]
