"""`history audit`, on synthetic UTC histories whose events are known."""

import itertools
import json
import sys
import tempfile
import time

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from phcsyncd.reports.audit import audit
from phcsyncd.utc.reading import SyncState, SyncStatus
from tests.support import histories
from tests.support.harness import ROOT, cli, run
from tests.support.utc_histories import utc_of
from tests.support.utc_scenarios import (
    GOOD,
    HOLDOVER,
    LOCAL,
    MS,
    OTHER,
    T0,
    UNKNOWN,
    US,
    S,
    UtcHistoryBuilder,
    history_report,
)

LIMIT = "--limit", "100us"


def run_audit(scenario, folder, status, *arguments):
    """Write the scenario's history, audit it, and return the JSON report.

    The audit ends where the scenario ends, unless the arguments include --until.
    """
    until = () if "--until" in arguments else ("--until", scenario.time_ns)
    return history_report(
        "audit", scenario.write(folder), *LIMIT, *until, *arguments, status=status
    )


def spans_s(entries, *keys):
    """Return each entry's start after T0 and its length, in seconds, and its values of `keys`."""
    return [
        ((int(e["since_ns"]) - T0) / S, e["length_ns"] / S, *(e[key] for key in keys))
        for e in entries
    ]


def faulty_scenario():
    """Return a scenario with a step, a wide bound, unbounded states, an outage and a hole."""
    scenario = UtcHistoryBuilder().run(100).step(5 * MS).run(20, bound_ns=200 * US).run(100, OTHER)
    return scenario.run(30, LOCAL).run(10, UNKNOWN).run(10).down(60).run(10).skip(7 * S).run(10)


def test_a_bound_that_equals_the_limit_passes(tmp_path):
    found = run_audit(UtcHistoryBuilder(ppm=-30).run(500).run(100, HOLDOVER, 100 * US), tmp_path, 0)
    assert (found["verdict"], found["share_within"], found["within_ns"]) == ("within", 1, 600 * S)
    assert found["worst"]["bound_ns"] == 100 * US
    assert int(found["worst"]["time_ns"]) == T0 + 500 * S - 15 * MS


def test_the_report_lists_each_breach_unwatched_span_and_reference(tmp_path):
    found = run_audit(faulty_scenario().reboot(90).run(10), tmp_path, 4)
    assert spans_s(found["breaches"], "unbounded_states") == [
        (100, 20.5, []),
        (220.505, 40, ["local", "unknown"]),
    ]
    assert found["breaches"][0]["worst"] == found["worst"]
    assert (found["worst"]["bound_ns"], found["worst"]["largest_term"]) == (5 * MS, "unseen")
    assert spans_s(found["unwatched"], "reason") == [
        (270.505, 60, "not_running"),
        (340.505, 7, "hole"),
        (357.505, 90, "reboot"),
    ]
    followed = {r["reference"]: r["length_ns"] / S for r in found["references"]}
    assert followed == {"192.0.2.7": 160.5, "192.0.2.8": 100}
    assert (found["within_ns"], found["length_ns"]) == (240 * S, 457.5 * S)


def test_an_export_that_lacks_part_of_its_span_does_not_pass(tmp_path):
    state = UtcHistoryBuilder().run(100).write(tmp_path / "state")

    def exported(source, name, *span):
        cli("history", "export", "--history", source, "--output", tmp_path / name, *span)
        return tmp_path / name

    whole = exported(state, "whole.phch", "--since", T0 + 20 * S, "--until", T0 + 100 * S)
    assert history_report("audit", whole, *LIMIT, status=0)["damage"] == []
    short = exported(state, "short.phch", "--since", T0 - 30 * S, "--until", T0 + 160 * S)
    for path in (short, exported(short, "again.phch")):
        found = history_report("audit", path, *LIMIT, status=5)
        assert spans_s(found["unwatched"], "reason") == [(-30, 30, "before"), (100, 60, "after")]
    # An export with no --until, made long after the daemon stopped.
    found = history_report("audit", exported(state, "late.phch", "--since", T0), *LIMIT, status=5)
    assert found["unwatched"][0]["reason"] == "after"


def test_truncating_an_export_never_turns_a_breach_into_a_pass(tmp_path):
    state = UtcHistoryBuilder().run(200).run(10, bound_ns=MS).write(tmp_path / "state")
    path = tmp_path / "night.phch"
    cli("history", "export", "--history", state, "--output", path)
    data = path.read_bytes()
    for size in (100, 10 * 56, 20 * 56 + 9, len(data) - 8 * 56):
        path.write_bytes(data[:size])
        done = cli("history", "audit", *LIMIT, "--history", path, status=None)
        assert done.returncode in (1, 4, 5) and "--state-dir" not in done.stderr


def test_the_text_report_shows_evidence_claims_no_compliance_and_escapes_references(tmp_path):
    scenario = faulty_scenario().run(10, GOOD._replace(reference="\x1b[2J"))
    text = cli("history", "audit", *LIMIT, "--history", scenario.write(tmp_path), status=4).stdout
    for words in ("±5000.00 µs (largest term: unseen)", "no bound: local and unknown", "evidence"):
        assert words in text
    assert "A stamp adds its own" in text and "complian" not in text and "\x1b" not in text


def test_a_nanosecond_unwatched_is_not_rounded_away(tmp_path):
    scenario = UtcHistoryBuilder().add(86_400 * S).skip(1).run(10)
    assert run_audit(scenario, tmp_path, 5)["share_within"] == 0.999999
    until = "--until", scenario.time_ns
    done = cli("history", "audit", *LIMIT, "--history", tmp_path, *until, status=5)
    assert "99.9999%" in done.stdout


def test_time_around_the_history_is_unwatched(tmp_path):
    span = "--since", T0 - 5 * S, "--until", T0 + 107 * S
    found = run_audit(UtcHistoryBuilder().run(100), tmp_path, 5, *span)
    assert spans_s(found["unwatched"], "reason") == [(-5, 5, "before"), (100, 7, "after")]
    found = history_report(
        "audit", tmp_path, *LIMIT, "--since", T0 - 9 * S, "--until", T0, status=5
    )
    assert (found["within_ns"], found["unwatched_ns"]) == (0, 9 * S)


@pytest.mark.parametrize("size_s", [-40 * 86_400, -50, 40 * 86_400])
def test_a_clock_that_was_stepped_out_of_the_span_hides_no_time(tmp_path, size_s):
    scenario = (
        UtcHistoryBuilder()
        .run(20)
        .step(size_s * S)
        .run(20, UNKNOWN)
        .step(-3600 * S)
        .run(10, UNKNOWN)
    )
    found = run_audit(scenario.step((3600 - size_s) * S).run(20), tmp_path, 4, "--since", T0)
    assert spans_s(found["breaches"]) == [(20, 31.5)]
    assert (found["within_ns"], found["unwatched"]) == (40 * S, [])


def test_a_step_near_an_end_of_the_span_adds_no_time(tmp_path):
    scenario = UtcHistoryBuilder().run(20, UNKNOWN).add(S, UNKNOWN, moved_ns=3600 * S).run(20)
    span = "--since", T0 + 10 * S, "--until", scenario.time_ns + 50 * S
    scenario.add(S, UNKNOWN, moved_ns=-86_400 * S).run(100, UNKNOWN)
    assert run_audit(scenario, tmp_path, 4, *span)["length_ns"] == 81 * S


def test_the_days_before_an_upgrade_are_unwatched(tmp_path):
    histories.write(tmp_path, histories.NIC, histories.seconds(200, time_ns=T0 - 100 * S))
    found = run_audit(UtcHistoryBuilder().run(100), tmp_path, 5)
    assert spans_s(found["unwatched"], "reason") == [(-100, 100, "before")]


def test_a_stopped_daemons_state_directory_fails_and_so_does_its_export(tmp_path):
    state = UtcHistoryBuilder(time.time_ns() - 700 * S).run(600).write(tmp_path / "state")
    [stretch] = history_report("audit", state, *LIMIT, status=5)["unwatched"]
    assert stretch["reason"] == "after" and stretch["length_ns"] > 90 * S
    cli("history", "export", "--history", state, "--output", tmp_path / "a.phch")
    assert history_report("audit", tmp_path / "a.phch", *LIMIT, status=5)["within_ns"] == 600 * S


def test_an_end_in_the_future_is_cut_to_now(tmp_path):
    state = UtcHistoryBuilder(time.time_ns() - 100 * S).run(1000).write(tmp_path)
    found = history_report("audit", state, *LIMIT, "--until", "in 1h")
    assert int(found["until_ns"]) < time.time_ns() and "cut to" in found["notes"][0]


def test_periods_with_no_source_and_corrupt_records_are_unwatched(tmp_path):
    idle = SyncStatus("none", SyncState.UNKNOWN)
    scenario = (
        UtcHistoryBuilder().add(S, idle, is_watched=False).add(S, idle, is_watched=False).run(100)
    )
    [path] = (scenario.write(tmp_path) / "utc").iterdir()
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    found = history_report("audit", tmp_path, *LIMIT, "--until", scenario.time_ns, status=5)
    assert spans_s(found["unwatched"], "reason") == [(0, 2, "no_source"), (82, 10, "hole")]
    assert len(found["damage"]) == 1


def test_a_history_from_1_0_0_is_wholly_unwatched():
    found = history_report("audit", ROOT / "tests/data/history-v1.phch", *LIMIT, status=5)
    assert found["unwatched_ns"] == found["length_ns"] > 0 and "no UTC part" in found["notes"][0]


def test_overlapping_histories_of_unnamed_hosts_are_refused(tmp_path):
    UtcHistoryBuilder().run(100).write(tmp_path / "a")
    UtcHistoryBuilder(boot_id="boot-b").run(1000).write(tmp_path / "b")
    both = "--history", tmp_path / "a", "--history", tmp_path / "b"
    for span in ((), ("--since", T0 + 500 * S, "--until", T0 + 600 * S)):
        assert (
            "one host's at a time" in cli("history", "audit", *LIMIT, *both, *span, status=1).stderr
        )


@pytest.mark.parametrize("wrong_s", [-86_400, 3600])
def test_a_host_that_starts_with_its_clock_wrong_is_one_host(tmp_path, wrong_s):
    scenario = UtcHistoryBuilder().run(100).reboot(60 + wrong_s).run(20, UNKNOWN)
    scenario.add(S, UNKNOWN, moved_ns=-wrong_s * S).run(100).write(tmp_path / "state")
    cli("history", "export", "--history", tmp_path / "state", "--output", tmp_path / "a.phch")
    found = history_report("audit", tmp_path / "a.phch", *LIMIT, status=4)
    *unwatched, until_the_export = spans_s(found["unwatched"], "reason")
    assert (unwatched, until_the_export[::2]) == ([(100, 60, "reboot")], (281, "after"))


def test_json_has_every_breach_and_needs_no_numpy(tmp_path):
    scenario = UtcHistoryBuilder()
    for _ in range(300):
        scenario.run(10).run(10, bound_ns=MS)
    plain = "import sys; sys.modules['numpy'] = None; from phcsyncd.cli import main; main()"
    command, where = (
        (sys.executable, "-c", plain, "history"),
        ("--history", scenario.write(tmp_path)),
    )
    done = run(*command, "audit", *LIMIT, *where, "--json", status=4)
    assert len(json.loads(done.stdout)["breaches"]) == 300
    assert "and 250 more" in run(*command, "audit", *LIMIT, *where, status=4).stdout
    assert "No events" in run(*command, "events", *where).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ((), 2, "--limit 100us"),
        (("--limit", "100"), 2, "not a duration"),
        ((*LIMIT, "--since", "1h ago", "--until", "2h ago"), 2, "later than --since"),
        (LIMIT, 1, "no history yet"),
    ],
)
def test_bad_input_gets_a_clear_message(tmp_path, arguments, status, words):
    assert words in cli("history", "audit", "--history", tmp_path, *arguments, status=status).stderr


_SCENARIO_STEPS = st.tuples(
    st.sampled_from([GOOD, GOOD, GOOD, OTHER, HOLDOVER, LOCAL, UNKNOWN, "down", "hole", "reboot"]),
    st.integers(1, 4),
    st.integers(98, 102),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(_SCENARIO_STEPS, max_size=25), st.integers(-3, 40), st.integers(1, 60))
# A hole reaches exactly to the end of the span, or from its start.
@example([(GOOD, 4, 98), ("hole", 1, 98)], 0, 6)
@example([(GOOD, 4, 98), ("hole", 1, 98)], 5, 2)
def test_the_audit_agrees_with_a_second_by_second_count(steps, since_s, length_s):
    midnight_ns = 19_700 * 86_400 * S
    scenario, truth = UtcHistoryBuilder(midnight_ns - 20 * S), []
    for what, count, bound_ns in [(GOOD, 1, 1), *steps, (GOOD, 1, 1)]:
        if isinstance(what, SyncStatus):
            scenario.add(count * S, what, bound_ns)
            truth += count * [(bound_ns, what.reference) if what.state.has_bound else (None, "")]
        else:
            {"down": scenario.down, "reboot": scenario.reboot}.get(
                what, lambda n: scenario.skip(n * S)
            )(count)
            truth += count * [None]
    asked = [truth[i] if 0 <= i < len(truth) else None for i in range(since_s, since_s + length_s)]
    since_ns = midnight_ns + (since_s - 20) * S
    with tempfile.TemporaryDirectory() as folder:
        history = utc_of(scenario.write(folder), pytest.fail)
        found = audit(history, 100, since_ns, since_ns + length_s * S, is_one_host=True)

    def is_breach(second):
        return bool(second) and (second[0] or 101) > 100

    breaches, time_ns = [], since_ns
    for is_over, group in itertools.groupby(asked, is_breach):
        own = list(group)
        if is_over:
            breaches.append((time_ns, len(own) * S, max(bound or 0 for bound, _ in own)))
        time_ns += len(own) * S
    assert breaches == [
        (b.since_ns, b.length_ns, b.worst.bound_ns if b.worst else 0) for b in found.breaches
    ]
    assert (found.length_ns, found.unwatched_ns) == (length_s * S, asked.count(None) * S)
    bounded = [second for second in asked if second and second[0]]
    assert (found.worst and found.worst.bound_ns) == max((b for b, _ in bounded), default=None)
    for (_, reference), length_ns in found.references.items():
        assert length_ns == S * sum(name == reference for _, name in bounded)
    assert (found.verdict == "within") == all(s and not is_breach(s) for s in asked)


def test_the_plot_shows_the_bound_to_utc_only_if_the_history_has_it(tmp_path):
    def drawn(path):
        cli("history", "plot", "--history", path, "--output", tmp_path / "a.svg")
        text = (tmp_path / "a.svg").read_text()
        return [words for words in ("drift", "to UTC", "no bound", "not watched") if words in text]

    assert drawn(histories.write_nic(tmp_path / "both")) == ["drift"]
    assert drawn(UtcHistoryBuilder().run(100).write(tmp_path / "both")) == ["drift", "to UTC"]
    assert drawn(faulty_scenario().write(tmp_path / "utc")) == ["to UTC", "no bound", "not watched"]
