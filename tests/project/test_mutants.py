"""Tests of the tests: each makes one mistake in a copy of the package, which must be noticed.

No mistake is described by the name of a local variable, so renaming one changes nothing here.
"""

import pytest

from tests.support.copies import PackageCopy
from tests.support.harness import ROOT
from tests.support.mutation import terms_of, without_term

pytestmark = pytest.mark.release

BOUND_TESTS = "tests/unit/test_bound_terms.py"
HEADERS, PUBLISH = "native/include/phcsync", "native/publish.c"

#: The functions that add up a bound. Every term in them is left out in turn. Where a function
#: also does other work, the text after the colon selects its statements.
SUMS = {
    "model/bound.py": [
        "sample_error_ns",
        "rate_change_ppb",
        "Interpolation.at",
        "Interpolation.margin",
        "Extrapolation",
        "both_stages_ns",
        "ErrorBudget",
    ],
    "model/chain.py": [
        "Edge.bound_ns",
        "Chain.quick_edge",
        "Chain.moved_back",
        "_keep_monotonic:.error_ns",
    ],
    "model/merge.py": ["_merged_bound_ns"],
    "model/stages.py": [
        "SteeringPredictor._predict:HEADROOM",
        "CounterEstimator.measure:.widened",
        "long_chord_skew_ppb",
        "SystemStage._measure:PAIR_ROUNDING_NS",
    ],
    "model/filter.py": ["Filter.add:.slope_in_ppb"],
    "model/acceptance.py": ["most_change_ppb"],
    "model/model.py": ["Model._extra_skew_ppb"],
}

#: The mistakes that are not a missing term of a sum: a file, a regular expression, and its
#: replacement.
SUBSTITUTIONS = [
    ("model/bound.py", r"(rate_ratio\(.*, 1\.0\)) \*\* 2", r"\1"),
    ("model/bound.py", r"(\w+) \* \w+ (\+ \w+\n\n\nclass ErrorBudget)", r"\1 \2"),
    ("model/measurement.py", r"(\) / 2, (\w+ - \w+)), \w+ / 2,", r"\1, (\2) / 2,"),
    ("model/measurement.py", r"\w+\.resolution_ns / 2", "0"),
    ("model/filter.py", r"(\w+\.restarted) or \w+\.restarted", r"\1"),
    ("model/filter.py", r"\w+\.restarted or (\w+\.restarted)", r"\1"),
    ("model/stages.py", r" - \w+\.projected_ns, 1\)", ", 1)"),
    ("model/stages.py", r"\.widened\(SERVO_LIMIT_PPB\)", ""),
    ("model/model.py", r"\.widened\(FIT_PPB\)", ""),
    (f"{HEADERS}/locate.h", r"PHCSYNC_LOAD_\(\S+->drift_limit\)", "0"),
    (f"{HEADERS}/segment.h", r"(phcsync_scale_\(\w+->offset), \w+->growth\)", r"\1, 0)"),
    (f"{HEADERS}/check.h", r"phcsync_distance_\(\w+\.line_ns, \w+->realtime_ns\) \+ ", ""),
    (f"{HEADERS}/check.h", r"(->realtime_ns\)) \+ \w+->error_ns", r"\1"),
    (f"{HEADERS}/check.h", r"bound_ns \+= \w+->grown_ns", "bound_ns += 0"),
    (PUBLISH, r"fabs\(\w+\.deviation_ns - \w+\.shift_ns\) \+ ", ""),
    (PUBLISH, r" \+ \w+->half_width_ns;", ";"),
    (PUBLISH, r"(chord_change_ppb) \+ \w+->chord_jitter_ppb", r"\1"),
    (PUBLISH, r", \w+->chord_change_ppb\);\n}\n\n/\* Returns how", ", 0);\n}\n\n/* Returns how"),
    (PUBLISH, r"fabs\(\w+->chord_ppb\) \+ ", ""),
    (PUBLISH, r"(->chord_ppb\)) \+ \w+->chord_jitter_ppb", r"\1"),
    (PUBLISH, r" \+ self->fixed_ns", ""),
    (PUBLISH, r" \+ self->margin_ppb", ""),
    (PUBLISH, r"\w+->drift_limit \*", "0 *"),
]


def missing_terms():
    """Yield a file, a function, and the number of each of its terms."""
    for path, functions in SUMS.items():
        source = (ROOT / "phcsyncd" / path).read_text()
        for function in functions:
            terms = terms_of(source, *function.split(":"))
            assert terms, f"{function} adds nothing up"
            for number, term in enumerate(terms):
                yield pytest.param(path, function, number, id=f"{function} without {term}")


def failures(copy, *tests):
    """Run tests on a copy, and return their output. Status 1 means that they ran, and failed."""
    return copy.python("-m", "pytest", "-qx", "--tb=short", *tests, status=1).stdout


def check_that_an_assertion_fails(copy):
    """A crash would show only that the mutant is not valid code."""
    assert "E   assert " in failures(copy, BOUND_TESTS).replace("AssertionError: ", "")


@pytest.fixture
def copy(tmp_path):
    return PackageCopy(tmp_path)


def test_a_copy_passes_until_it_is_altered(copy):
    copy.python("-m", "pytest", "-q", BOUND_TESTS)


@pytest.mark.parametrize(("path", "function", "number"), list(missing_terms()))
def test_leaving_a_term_out_of_a_bound(copy, path, function, number):
    file = copy.folder / "phcsyncd" / path
    file.write_text(without_term(file.read_text(), number, *function.split(":")))
    check_that_an_assertion_fails(copy)


@pytest.mark.parametrize(("path", "pattern", "replacement"), SUBSTITUTIONS)
def test_another_mistake_in_a_bound(copy, path, pattern, replacement):
    copy.substitute(path, pattern, replacement)
    if path.endswith((".c", ".h")):
        copy.build()
    check_that_an_assertion_fails(copy)


def test_renaming_an_option(copy):
    copy.replace("cli/convert.py", '"--all-hardware",', '"--only-hardware", "all_hardware",')
    assert "--all-hardware" in failures(copy, "tests/compatibility", "-k", "options and convert")


def test_moving_a_field_of_shared_memory_in_the_writer_and_the_readers_alike(copy):
    swap = r"\2\1"
    copy.replace(
        f"{HEADERS}/layout.h", "newest_stamp, newest_raw_ns;", "newest_raw_ns, newest_stamp;"
    )
    copy.substitute("shm/layout.py", r"(    newest_stamp: int\n)(    newest_raw_ns: int\n)", swap)
    # The writer fills the fields in order, and these two come just before the system line's.
    copy.substitute("shm/writer.py", r"( +\w+,\n)( +\w+,\n)(?= +\*\w+,\n)", swap)
    copy.build()
    assert "state.newest_" in failures(copy, "tests/compatibility", "-k", "timeline_has_each_field")
