"""The page of `history audit --report`, as an HTML parser and a real browser read it."""

import hashlib
import math
import os
import re
import sys

import pytest
from bs4 import BeautifulSoup

import phcsyncd
from phcsyncd.errors import Error
from phcsyncd.history.catalogue import History
from phcsyncd.reports.audit_inputs import InputHasher
from phcsyncd.utc.reading import UtcTerms
from phcsyncd.utc.registry import assumptions
from tests.support import histories
from tests.support.harness import cli, need, run
from tests.support.utc_histories import record
from tests.support.utc_scenarios import (
    GOOD,
    MS,
    T0,
    UNKNOWN,
    US,
    S,
    UtcHistoryBuilder,
    history_report,
)

DAY = 86_400 * S
#: Midnight on Wednesday 15 November 2023.
MIDNIGHT = (T0 // DAY + 1) * DAY
MARKUP = "<img src=x onerror=alert(1)>&amp;\"'<!--"


def report(tmp_path, source, until_ns, *more, status):
    """Write a page, and return it parsed."""
    path = tmp_path / "report.html"
    arguments = "--limit", "100us", "--history", source, "--until", until_ns, "--report", path
    cli("history", "audit", *arguments, *more, status=status)
    return BeautifulSoup(path.read_text(), "html.parser")


def rows_under(page, title):
    heading = next(each for each in page.find_all("h3") if each.text.startswith(title))
    rows = heading.find_next("tbody").find_all("tr")
    return [[cell.text for cell in row.find_all(["th", "td"])] for row in rows]


def three_days():
    """Return a good day, a day with a breach at 23:00, and a day with an outage at 01:00."""
    host = UtcHistoryBuilder(MIDNIGHT).add(47 * 3600 * S).add(30 * S, bound_ns=MS).add(7170 * S)
    return host.down(600).add((23 * 3600 - 600) * S)


def test_the_page_has_each_days_verdict_and_says_what_it_is(tmp_path):
    host = three_days()
    page = report(tmp_path, record(tmp_path / "s", host.periods, "gw1"), host.time_ns, status=4)
    assert [row[:2] + row[-2:] for row in rows_under(page, "Days in UTC")] == [
        ["Wed 2023-11-15", "Within", "-", "-"],
        ["Thu 2023-11-16", "Breach", "30.000 s", "-"],
        ["Fri 2023-11-17", "Unwatched", "-", "10 min 0 s"],
    ]
    assert rows_under(page, "Breaches")[0][0] == "2023-11-16 23:00:00.000 UTC"
    assert rows_under(page, "References")[0][:2] == [GOOD.reference, "chrony"]
    said = "gw1", "±100.00 µs", "not proof of compliance", "can be edited", phcsyncd.__version__
    for words in (*said, *(text.replace("`", "") for text in assumptions("chrony"))):
        assert words in page.body.text
    assert "Extra term" not in page.text
    assert not page.select("script, link, img, [src], [href]") and "url(" not in str(page)


def test_the_days_are_in_the_zone_of_the_hours(tmp_path):
    host, hours = three_days(), "Mon-Fri 07:00-09:00 Asia/Tokyo"
    page = report(tmp_path, host.write(tmp_path / "s"), host.time_ns, "--hours", hours, status=4)
    days = [row[:2] for row in rows_under(page, "Days in Asia/Tokyo")]
    assert days == [["Thu 2023-11-16", "Within"], ["Fri 2023-11-17", "Breach"]]
    assert (
        rows_under(page, "Breaches")[0][0] == "2023-11-17 08:00:00.000 JST" and hours in page.text
    )


def test_a_page_changes_no_figure_and_lists_every_breach(tmp_path):
    host = UtcHistoryBuilder(MIDNIGHT - 1003 * S, ppm=-30)
    for _ in range(70):
        host.run(20).step(-3 * S).run(10, UNKNOWN).down(7).run(10).skip(S)
    state, asked = host.reboot(5).run(10).write(tmp_path / "s"), ("--until", host.time_ns)
    plain = history_report("audit", state, "--limit", "100us", *asked, status=4)
    asked += "--report", tmp_path / "a.html"
    assert history_report("audit", state, "--limit", "100us", *asked, status=4) == plain
    page = BeautifulSoup((tmp_path / "a.html").read_text(), "html.parser")
    assert (len(rows_under(page, "Breaches")), len(rows_under(page, "Unwatched"))) == (70, 140)


def test_a_peak_of_one_second_shows_in_a_year(tmp_path):
    host = UtcHistoryBuilder(MIDNIGHT)
    for day in range(365):
        host.add(DAY - S).add(S, bound_ns=7 * MS if day == 99 else 20 * US)
    page = report(tmp_path, host.write(tmp_path / "s"), host.time_ns, status=4)
    marks = "".join(cell for row in rows_under(page, "Days") for cell in row[1:]).strip("·")
    assert marks == "✓" * 99 + "B" + "✓" * 265

    def numbers(path):
        return [float(text) for text in re.findall(r"[0-9.]+", path["d"])]

    left, _, top, right, _ = numbers(page.select_one("path.breach"))
    start, limit_y, _ = numbers(page.select_one("path.limit"))
    end, usual_y = (
        numbers(page.select_one("path.track"))[3],
        numbers(page.select_one("path.bound"))[2],
    )
    assert right - left >= 2 and (left - start) / (end - start) == pytest.approx(
        100 / 365, abs=0.01
    )
    assert (limit_y - top) / (usual_y - limit_y) == pytest.approx(math.log(70, 5), rel=0.01)


def test_a_start_with_the_clock_at_1970_is_shown_on_its_true_day(tmp_path):
    host = UtcHistoryBuilder(50 * S).run(600, UNKNOWN).add(S, UNKNOWN, moved_ns=MIDNIGHT).run(3600)
    page = report(tmp_path, host.write(tmp_path / "s"), host.time_ns, status=4)
    assert [row[:2] for row in rows_under(page, "Days")] == [["Wed 2023-11-15", "Breach"]]
    assert "00:30" in [label.text for label in page.select("svg text")]


def test_the_operators_extra_term_is_shown_where_it_was_not_zero(tmp_path):
    host = UtcHistoryBuilder().add(10 * S, bound_ns=90 * US).run(50)
    host.add(30 * S, terms=UtcTerms(extra_ns=15 * US)).run(50)
    page = report(tmp_path, state := host.write(tmp_path / "s"), host.time_ns, status=0)
    assert "±15.00 µs for 30.000 s" in page.text and "operator's own statement" in page.text
    found = history_report("audit", state, "--limit", "100us", "--until", host.time_ns)
    assert found["extras"] == [{"extra_ns": 15 * US, "length_ns": 30 * S}]


def test_the_text_names_its_host_version_and_inputs(tmp_path):
    state = record(tmp_path, UtcHistoryBuilder().run(10).periods, "gw1")
    text = cli("history", "audit", "--limit", "1ms", "--history", state, status=5).stdout
    assert (
        re.match(r"Host +gw1\n", text) and f"phcsyncd {phcsyncd.__version__} from {state}" in text
    )


def hashes_in(page):
    lines = (
        (pre.find_previous("h4").text, *line.split(maxsplit=2))
        for pre in page.find_all("pre")
        for line in pre.text.splitlines()
    )
    return {folder + name: (sha256, int(size)) for folder, sha256, size, name in lines}


def true_hashes(paths):
    return {str(p): (hashlib.sha256(p.read_bytes()).hexdigest(), p.stat().st_size) for p in paths}


def test_each_input_has_its_sha_256(tmp_path):
    state = three_days().write(histories.write_nic(tmp_path / "s"))
    cli("history", "export", "--history", state, "--output", export := tmp_path / "a.phch")
    page = report(tmp_path, state, MIDNIGHT + 3 * DAY, "--history", export, status=4)
    assert hashes_in(page) == true_hashes([export, *state.rglob("*.phc?")])


def test_files_that_grow_are_hashed_as_they_were_audited_and_other_changes_are_refused(tmp_path):
    periods, segments = UtcHistoryBuilder().run(100).periods, histories.seconds(20, time_ns=T0)
    state = record(histories.write(tmp_path / "s", histories.NIC, segments), periods[:5])
    before, history = true_hashes(state.rglob("*.phc?")), History(state, pytest.fail)
    utc = history.open_utc(pytest.fail, hasher := InputHasher(history)).of([""])
    assert list(utc.periods()) == periods[:5]

    record(state, periods[5:])
    [clock_file], [utc_file] = state.rglob("*.phch"), state.rglob("*.phcu")
    clock_file.write_bytes(clock_file.read_bytes() * 2)
    utc.drop_cache()
    assert list(utc.periods()) == periods[:5]
    assert {path: (sha256, size) for path, size, sha256 in hasher.finish(None)} == before

    utc_file.unlink()
    record(state, [period._replace(bound_ns=MS) for period in periods])
    utc.drop_cache()
    with pytest.raises(Error, match="changed during the audit"):
        list(utc.periods())


def test_the_page_never_replaces_a_history_and_a_failed_audit_leaves_the_old_page(tmp_path):
    state = UtcHistoryBuilder().run(100).write(tmp_path / "s")
    cli("history", "export", "--history", state, "--output", export := tmp_path / "export.html")
    (link := tmp_path / "link.html").symlink_to(next((state / "utc").iterdir()))
    (old := tmp_path / "old.html").write_text("old")
    (empty := tmp_path / "empty").mkdir()
    before = true_hashes([export, link, old]), sorted(os.listdir(tmp_path))
    for source, page, status, words in (
        (export, export, 1, "would overwrite the input"),
        (state, link, 1, "would overwrite the input"),
        (state, export, 1, "would overwrite the history"),
        (empty, old, 1, "no history yet"),
        (state, tmp_path / "a.pdf", 2, "must end in .html"),
        (state, tmp_path / "no/a.html", 1, "can't write in"),
    ):
        arguments = "--limit", "1ms", "--history", source, "--report", page
        assert words in cli("history", "audit", *arguments, status=status).stderr
    assert before == (true_hashes([export, link, old]), sorted(os.listdir(tmp_path)))


@pytest.mark.parametrize("hours", [(), ("--hours", "Sun 01:00-02:00 UTC")])
def test_the_page_needs_no_extra_package_and_no_counted_time(tmp_path, hours):
    blocked = "sys.modules.update(numpy=None, matplotlib=None, jinja2=None)"
    command = sys.executable, "-c", f"import sys; {blocked}; from phcsyncd.cli import main; main()"
    state, page = UtcHistoryBuilder().run(100).write(tmp_path / "s"), tmp_path / "a.html"
    arguments = "--limit", "1ms", "--history", state, "--until", T0 + 200 * S, "--report", page
    run(*command, "history", "audit", *arguments, *hours, status=5)
    assert ("<svg" in page.read_text()) == (not hours)


def test_markup_in_names_and_paths_stays_text_in_a_browser(tmp_path):
    need("chromium")
    host = UtcHistoryBuilder().run(50, GOOD._replace(reference=f"</td>{MARKUP}", source=MARKUP), MS)
    fleet, name = tmp_path / MARKUP, "<b>&lt;<script>"
    record(fleet / "a", host.periods, name), record(fleet / "b", host.periods, "b")
    report(tmp_path, fleet, host.time_ns, status=4)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    options = *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/profile"
    dom = run("chromium", *options, (tmp_path / "report.html").as_uri()).stdout
    page = BeautifulSoup(dom, "html.parser")
    assert not page.select("img, script, b:not(.badge)")
    assert page.select_one("#host-0 h2").text.startswith(f"Host {name}") and name in page.title.text
    assert rows_under(page, "References")[0][:2] == [f"</td>{MARKUP}", MARKUP]
    assert page.select_one("#inputs h4").text == f"{fleet}/a/utc/"
