"""Tests of the tests: each makes one mistake in a copy of the package, which must be noticed."""

import pytest

from tests.support.copies import Copy
from tests.support.harness import ROOT

pytestmark = pytest.mark.release

#: For each file, a term of a bound: the text that has it, and the same text without it.
TERMS = {
    "model/bound.py": [
        ("+ estimate.half_ns", ""),
        ("abs(estimate.smoothed_ns - estimate.middle_ns)", "0"),
        ("half_ns = a.half_ns + share *", "half_ns = 0 *"),
        ("off_middle_ns = abs(offset_ns", "off_middle_ns = 0 * abs(offset_ns"),
        ("max(before_ppb, after_ppb)", "before_ppb"),
        ("max(before_ppb, after_ppb)", "after_ppb"),
        ("max(before_ppb, a.turn_ppb)", "before_ppb"),
        ("max(before_ppb, a.turn_ppb)", "a.turn_ppb"),
        ("before_ppb + a.turn_ppb if", "before_ppb if"),
        ("before_ppb + a.turn_ppb if", "a.turn_ppb if"),
        (" + max(a.slope_in_jitter_ppb - usual_ppb, 0.0)", ""),
        (" + max(b.slope_out_jitter_ppb - usual_ppb, 0.0)", ""),
        ("drift_ns = DRIFT_LIMIT_PPB_PER_S * unseen_s", "drift_ns = 0 * unseen_s"),
        ("jitter_ppb + change_ppb", "jitter_ppb"),
        ("jitter_ppb + change_ppb", "change_ppb"),
        ("change_ppb + doubt_ppb", "change_ppb"),
        ("+ skew_ns + drift_ns", "+ skew_ns"),
        ("+ skew_ns + drift_ns", "+ drift_ns"),
        ("sample_error_ns(self._from) +", ""),
        ("counter_ns * scale + system_ns", "counter_ns + system_ns"),
        ("counter_ns * scale + system_ns", "counter_ns * scale"),
        ("counter_ns * scale + system_ns", "system_ns"),
        ("half_tick_ns + ROUNDING_NS", "half_tick_ns"),
        ("half_tick_ns + ROUNDING_NS", "ROUNDING_NS"),
        ("counter_ns + allowance_ns", "counter_ns"),
        ("counter_ns + allowance_ns", "allowance_ns"),
        ("max(counter_unseen_s, system_unseen_s)", "system_unseen_s"),
        ("+ self._always_ns + stepped_ns", "+ self._always_ns"),
        ("+ self._always_ns + stepped_ns", "+ stepped_ns"),
        ("bend_ppb + allowance_ppb + drift_ppb", "bend_ppb + allowance_ppb"),
        ("bend_ppb + allowance_ppb + drift_ppb", "bend_ppb + drift_ppb"),
        ("0.0, ratio) + self._always_ns", "0.0, ratio)"),
        ("line.skew_ppb + self._allowance_ppb", "line.skew_ppb"),
        ("line.skew_ppb + self._allowance_ppb", "self._allowance_ppb"),
        ("overlap_ns * 1e-9 + 1", "overlap_ns * 1e-9"),
        ("return error_ns + self._always_ns", "return error_ns"),
        ("return error_ns + self._always_ns", "return self._always_ns"),
        ("self._allowance_ppb * silent_ns", "0 * silent_ns"),
        ("estimate.skew_ppb + doubt_ppb", "estimate.skew_ppb"),
        ("self._allowance_ppb + counter.skew_ppb", "counter.skew_ppb"),
        ("self._allowance_ppb + counter.skew_ppb", "self._allowance_ppb"),
        ("+ system.skew_ppb + doubt_ppb", "+ system.skew_ppb"),
        ("+ system.skew_ppb + doubt_ppb", "+ doubt_ppb"),
        ("self._allowance_ppb + doubt_ppb + system", "doubt_ppb + system"),
        ("+ doubt_ppb + system.skew_ppb", "+ doubt_ppb"),
        ("+ doubt_ppb + system.skew_ppb", "+ system.skew_ppb"),
        ("silent_ns + self._live_ns / 2", "silent_ns"),
        ("silent_ns + self._live_ns / 2", "self._live_ns / 2"),
        ("system), 1.0) ** 2", "system), 1.0)"),
    ],
    "model/chain.py": [
        ("counter_bend_ppb + system_bend_ppb", "counter_bend_ppb"),
        ("counter_bend_ppb + system_bend_ppb", "system_bend_ppb"),
        ("2 * end.error_ns + moved_ns", "2 * end.error_ns"),
        ("2 * end.error_ns + moved_ns", "moved_ns"),
        ("start.error_ns + 2 *", "2 *"),
        ("max(self.start.error_ns, self.end.error_ns)", "self.start.error_ns"),
        ("max(self.start.error_ns, self.end.error_ns)", "self.end.error_ns"),
        (" + self.margin_ns", ""),
    ],
    "model/merge.py": [
        ("error_ns + start_ns, edge.end.error_ns + end_ns", "error_ns, edge.end.error_ns"),
        ("edge.start.error_ns + start_ns", "start_ns"),
        ("edge.end.error_ns + end_ns", "end_ns"),
        (" + edge.margin_ns", ""),
    ],
    "model/measurement.py": [
        ("narrowest_ns / 2", "(high - low) / 2"),
        ("counter.resolution_ns / 2", "0"),
    ],
    "model/stages.py": [
        ("off_chord_ns + new.half_ns + old.half_ns", "off_chord_ns"),
        ("off_chord_ns + new.half_ns", "new.half_ns"),
        ("chord_ppb + drift_ppb", "chord_ppb"),
        (".carried_within(SERVO_LIMIT_PPB)", ""),
        ("pair_ns + PAIR_ROUNDING_NS", "PAIR_ROUNDING_NS"),
        ("high_ns - mean_ns) + PAIR_ROUNDING_NS", "high_ns - mean_ns)"),
        ("max(mean_ns - low_ns, high_ns - mean_ns)", "0"),
    ],
    "model/filter.py": [
        ("*recent_ppb, ", ""),
        ("*habit_ppb, ", ""),
        (", undoing_ppb, ", ", 0.0, "),
        ("new.slope_in_ppb) + jitter_ppb", "new.slope_in_ppb)"),
        ("abs(new.rate_ppb - new.slope_in_ppb) +", ""),
        ("a.restarted or b.restarted", "a.restarted"),
        ("a.restarted or b.restarted", "b.restarted"),
    ],
    "model/acceptance.py": [
        ("abs(chord_ppb - rate_ppb) + error_ppb", "error_ppb"),
        ("halves_ns + counter.resolution_ns", "halves_ns"),
        ("halves_ns + counter.resolution_ns", "counter.resolution_ns"),
        ("off_rate_ppb + skew_ppb", "skew_ppb"),
        ("interval_ns - found.carried_ns", "interval_ns"),
        ("off_rate_ppb + skew_ppb", "off_rate_ppb"),
    ],
    "model/model.py": [
        (" + self._pending.skew_ppb", ""),
        ("self._system.steering.expected_ppb + ", ""),
        ("expected_ppb + self._tracker.steering.expected_ppb", "expected_ppb"),
        (".carried_within(FIT_PPB)", ""),
    ],
    "native/include/phcsync.h": [
        ("bound_ns += age_ms * age_ms", "bound_ns += 0 * age_ms"),
        ("(place->offset, place->growth)", "(place->offset, 0)"),
        ("phcsync_apart_(check.line_ns, pair->realtime_ns) + ", ""),
        (" + pair->error_ns", ""),
        ("bound_ns += check->grown_ns", "bound_ns += 0"),
    ],
}


def failures(copy, *tests):
    """Status 1 is a test that failed, and not one that could not be run."""
    return copy.python("-m", "pytest", "-qx", "--tb=short", *tests, status=1).stdout


def test_a_copy_passes_until_it_is_altered(tmp_path):
    Copy(tmp_path).python("-m", "pytest", "-q", "tests/unit/test_bound_terms.py")


@pytest.mark.parametrize(
    ("path", "old", "new"), [(path, *change) for path in TERMS for change in TERMS[path]]
)
def test_taking_a_term_out_of_a_bound(tmp_path, path, old, new):
    copy = Copy(tmp_path)
    copy.replace(path, old, new)
    if path.endswith(".h"):
        copy.build()
    assert "E   assert " in failures(copy, "tests/unit/test_bound_terms.py").replace(
        "AssertionError: ", ""
    )


@pytest.fixture
def clone(tmp_path):
    copy = Copy(tmp_path)
    (tmp_path / ".git").symlink_to(ROOT / ".git")
    return copy


def test_renaming_a_flag(clone):
    clone.replace("cli/convert.py", '"--all-hardware",', '"--only-hardware", "all_hardware",')
    assert "--all-hardware takes nothing" in failures(clone, "tests/release", "-k", "flags")


def test_moving_a_field_of_shared_memory_in_the_writer_and_the_readers_alike(clone):
    header = "native/include/phcsync.h"
    clone.replace(header, "newest_stamp, newest_raw_ns,", "newest_raw_ns, newest_stamp,")
    for path, first, second in (
        ("shm/layout.py", "    newest_stamp: int\n", "    newest_raw_ns: int\n"),
        ("shm/writer.py", "            newest_stamp,\n", "            newest_raw_ns,\n"),
    ):
        clone.replace(path, first + second, second + first)
    clone.build()
    assert "'state.newest_stamp': '94'" in failures(clone, "tests/release", "-k", "shared_memory")
