"""However a history is exported, its audit neither hides unwatched time nor invents any."""

import gzip
import json
import shutil
import time

import pytest

from tests.support.harness import ROOT, SIM, Daemon, cli, wait_for
from tests.support.time_daemons import StandInChronyd, utc_config
from tests.support.utc_histories import record
from tests.support.utc_scenarios import MS, T0, UNKNOWN, S, UtcHistoryBuilder, history_report

LIMIT = "--limit", "100us"
STORED = ROOT / "tests/compatibility/stored/1.1.0"


def export(output, source, *options):
    cli("history", "export", "--history", source, "--output", output, *options)
    return output


def joined(output, *paths):
    output.write_bytes(b"".join(path.read_bytes() for path in paths))
    return output


def audit(path, *options, status):
    found = history_report("audit", path, *LIMIT, *options, status=status)
    return {key: value for key, value in found.items() if key != "inputs"}


def host(folder, name, seconds, since_ns=T0):
    return record(folder / name, UtcHistoryBuilder(since_ns, name).run(seconds).periods, name)


def unwatched_s(found):
    return {each["host"]: each["unwatched_ns"] / S for each in found["hosts"]}


@pytest.mark.parametrize("span", [(), ("--since", "200s ago"), ("--until", "in 1h")])
def test_an_export_of_a_dead_daemon_ends_when_it_was_made(tmp_path, span):
    state = host(tmp_path, "a", 200, time.time_ns() - 300 * S)
    before_ns = time.time_ns()
    first = export(tmp_path / "1.phch", shutil.copytree(state, tmp_path / "copy"), *span)
    after_ns = time.time_ns()
    found = audit(first, status=5)
    assert before_ns - 3 * S <= int(found["until_ns"]) <= after_ns
    assert [each["reason"] for each in found["unwatched"]] == ["after"]
    for number, again in enumerate([(), ("--until", "in 1h"), ("--clock", "a/")]):
        assert audit(export(tmp_path / f"again{number}", first, *again), status=5) == found


def test_an_export_of_a_running_daemon_passes_however_late_it_is_audited(tmp_path):
    with StandInChronyd() as chronyd:
        daemon = Daemon(tmp_path, SIM + utc_config(chronyd.port)).start("sim")
        try:
            daemon.wait_utc("synchronised")
            since_ns = time.time_ns() + S
            wait_for(lambda: time.time_ns() > since_ns + 4 * S)
            paths = [
                export(tmp_path / f"{len(more)}.phch", daemon.state_dir, "--since", since_ns, *more)
                for more in ((), ("--until", "in 1h"))
            ]
            page = "--since", since_ns, "--report", tmp_path / "live.html"
            history_report("audit", daemon.state_dir, "--limit", "1s", *page)
            assert " open.phcu" in page[-1].read_text()
        finally:
            daemon.stop()
    wait_for(lambda: time.time_ns() > since_ns + 9 * S)
    for path in [*paths, export(tmp_path / "again", paths[0], "--until", "in 1h")]:
        found = history_report("audit", path, "--limit", "1s")
        span = "--since", since_ns, "--until", found["until_ns"]
        theirs = history_report("audit", daemon.state_dir, "--limit", "1s", *span)
        assert (found["notes"], found["within_ns"]) == (
            [],
            pytest.approx(theirs["within_ns"], abs=MS),
        )


def test_a_breach_just_outside_an_exports_span_is_not_audited(tmp_path):
    scenario = UtcHistoryBuilder().run(10, bound_ns=MS).run(100).run(10, UNKNOWN)
    state, span = (
        scenario.write(tmp_path / "state"),
        ("--since", T0 + 10 * S, "--until", T0 + 110 * S),
    )
    assert audit(export(tmp_path / "a", state, *span), status=0) == audit(state, *span, status=0)


def test_an_export_keeps_the_time_in_which_the_clock_was_stepped_out_of_its_span(tmp_path):
    scenario = (
        UtcHistoryBuilder().run(20).step(10**6 * S).run(50, UNKNOWN).step(-(10**6) * S).run(20)
    )
    state, span = scenario.write(tmp_path / "state"), ("--until", scenario.time_ns)
    assert audit(export(tmp_path / "a", state, *span), status=4) == audit(state, *span, status=4)


def test_each_host_keeps_its_own_end_when_exports_are_joined_or_exported_again(tmp_path):
    (folder := tmp_path / "exports").mkdir()
    parts = [
        export(folder / f"{name}.phch", host(tmp_path, name, ran_s), "--until", T0 + until_s * S)
        for name, ran_s, until_s in (("a", 100, 100), ("b", 90_000, 90_000), ("dead", 50, 70))
    ]
    one = export(tmp_path / "one", folder)
    for path in (folder, joined(tmp_path / "cat", *parts), one, export(tmp_path / "two", one)):
        found = audit(path, status=5)
        assert unwatched_s(found) == {"a": 0, "b": 0, "dead": 20}
        assert "other hosts are audited until" in found["hosts"][0]["notes"][0]


def test_a_host_with_nothing_in_the_span_stays_in_a_fleets_export(tmp_path):
    host(tmp_path / "fleet", "alive", 500), host(tmp_path / "fleet", "dead", 100)
    span = "--since", T0 + 200 * S, "--until", T0 + 500 * S
    one = export(tmp_path / "one", tmp_path / "fleet", *span)
    for path in (one, export(tmp_path / "two", one), export(one, tmp_path / "fleet", *span)):
        assert audit(path, status=5) == audit(tmp_path / "fleet", *span, status=5)
    assert unwatched_s(audit(one, status=5)) == {"alive": 0, "dead": 300}
    assert audit(one, "--clock", "dead/", status=5)["unwatched_ns"] == 300 * S
    for command in (["info"], ["events"], ["plot", "--output", tmp_path / "a.svg"]):
        assert "damage" not in cli("history", *command, "--history", one).stderr


@pytest.mark.parametrize("missing", [0, 1, 2])
def test_a_missing_daily_export_is_unwatched(tmp_path, missing):
    state = host(tmp_path, "a", 900)
    (folder := tmp_path / "daily").mkdir()
    for day in range(3):
        span = "--since", T0 + day * 300 * S, "--until", T0 + (day + 1) * 300 * S
        export(folder / f"{day}.phch", state, *span)
    whole = "--since", T0, "--until", T0 + 900 * S
    assert audit(folder, status=0) == audit(state, *whole, status=0)
    (folder / f"{missing}.phch").unlink()
    # The missing day's neighbours carry one period each that touches their spans.
    lost_ns = (280 if missing == 1 else 290) * S
    assert audit(folder, *whole, status=5)["unwatched_ns"] == lost_ns
    assert audit(export(tmp_path / "all", folder, *whole), status=5)["unwatched_ns"] == lost_ns


def test_an_export_does_not_hide_that_its_source_lost_its_first_records(tmp_path):
    state, until = (
        UtcHistoryBuilder().run(1000).write(tmp_path / "state"),
        ("--until", T0 + 1000 * S),
    )
    [path] = (state / "utc").iterdir()
    path.write_bytes(bytes(1440) + path.read_bytes()[1440:])
    audit(state, *until, status=5)
    audit(export(tmp_path / "a", state, *until), status=5)


def test_an_export_of_1_1_0_with_no_span_is_audited_with_what_can_not_be_known(tmp_path):
    for path in (STORED / "export.phch", export(tmp_path / "again", STORED / "export.phch")):
        done = cli("history", "audit", *LIMIT, "--history", path, "--json", status=None)
        assert "does not say when it was exported" in json.loads(done.stdout)["notes"][0]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [("b.phch.gz", gzip.compress), ("b.phch", gzip.compress), ("b.phch", lambda data: b"")],
    ids=["compressed", "compressed under its own name", "empty"],
)
def test_a_host_whose_export_cannot_be_read_does_not_drop_out_of_a_fleet(tmp_path, name, spoil):
    span = "--since", T0, "--until", T0 + 100 * S
    (fleet := tmp_path / "fleet").mkdir()
    whole = export(fleet / "a.phch", host(tmp_path, "a", 100), *span).read_bytes()
    (fleet / "a.phch.gz").write_bytes(gzip.compress(whole))  # a spare copy does no harm
    assert audit(fleet, *span, status=0)["verdict"] == "within"
    (fleet / name).write_bytes(spoil(whole))
    done = cli("history", "audit", "--history", fleet, *LIMIT, *span, status=1)
    assert f"{name}, so a host may be missing" in done.stderr
