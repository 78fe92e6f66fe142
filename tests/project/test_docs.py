"""Runs the manual's examples, and checks its links and its lists."""

import os
import re
import sys
import time

import pytest

import phcsyncd
from tests.support.harness import ROOT, cli, compile_c, run, wait_for
from tests.support.manual import differences

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(text, id=page.name)
        for page in PAGES
        for text in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
    ]


@pytest.fixture
def stamp(daemon):
    with daemon.connect() as client:
        return client.now("cpu").stamp


@pytest.mark.parametrize("text", blocks("python"))
def test_python(text, daemon):
    run(sys.executable, "-c", text, env=daemon.env)


@pytest.mark.parametrize("text", blocks("c"))
def test_c(text, daemon, stamp, tmp_path):
    (tmp_path / "a.c").write_text(text)
    program = compile_c(tmp_path / "a", "-std=c11", tmp_path / "a.c")
    assert re.match(r"\d{19} ", run(program, stamp, env=daemon.env).stdout)


@pytest.mark.parametrize("text", blocks("toml"))
def test_toml(text, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    cli("check-config", tmp_path / "a.toml")


@pytest.mark.parametrize("text", blocks("console"))
def test_console(text, daemon, stamp, tmp_path):
    (tmp_path / "log.csv").write_text(f"wr_id,post,cqe\n1,{stamp - 9000},{stamp}\n")
    history = ["convert", "--clock", "cpu", "--history", daemon.state_dir, stamp]
    wait_for(lambda: daemon.cli(*history, status=None).returncode == 0, "the history")
    env = daemon.env | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", text):
        command = re.sub(r"\b\d{12,}\b", str(stamp), command)
        printed = run("sh", "-c", command, env=env, cwd=tmp_path).stdout
        assert not shown or differences(printed, shown) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("{date}", "1970-01-01T00:00:00.000000000Z"),
        ("{date}", "2026-12-25T07:22:24.499556880Z"),
        ("{ns}", "0"),
        ("{ns}", "8603910499457"),
        ("±228 ns", "±5.00 ms"),
        ("±228 ns", "±228"),
        ("14.761 s", "14.76 µs"),
        ("8603910499457", "0"),
        ("156.25 MHz", "156.00 MHz"),
        ("live", "stale"),
    ],
)
def test_output_that_is_wrong_does_not_pass_for_the_manuals(right, wrong):
    line = "8603910499457  {date}  {ns}  ±228 ns  live  14.761 s  156.25 MHz"
    shown = line.format(date="2026-12-25T07:22:24.499556880Z", ns=1798183344499556880)
    now = {"date": time.strftime("%FT%T.000000000Z", time.gmtime()), "ns": time.time_ns()}
    assert differences(line.format(**now), shown) == []
    assert differences(line.replace(right, wrong).format(**now), shown) != []


def test_shell_blocks_are_those_that_other_tests_run():
    """test_packaging and .ci/run cover the targets; tests/system runs those that install."""
    for param in blocks("sh"):
        commands = {line.split("#")[0].strip() for line in param.values[0].splitlines()}
        assert param.id == "install.md" or commands <= {"make run", "make test"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / path).read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_readme_leads_to_every_page_and_the_manual_names_this_version():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    text = "".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"phcsyncd[-_: ](\d+\.\d+\.\d+)", text)) == {phcsyncd.__version__}
    assert f"\n## {phcsyncd.__version__}\n" in PAGES[1].read_text()


def test_the_path_of_a_stamp_names_real_code_and_no_step_twice():
    text = (ROOT / "docs/contributing.md").read_text()
    steps = re.findall(r"(?m)^\| \d+ \| \[.*?\]\((.*?)\) \|.*in `(?:\w+\.)?(\w+)`", text)
    assert len(steps) == len(set(steps)) > 10
    for path, function in steps:
        assert re.search(rf"(def |\*|int ){function}\(", (ROOT / "docs" / path).read_text())


def test_every_public_name_and_command_is_described():
    readers, commands = (
        (ROOT / "docs" / name).read_text() for name in ("readers.md", "commands.md")
    )
    assert [
        name
        for name in phcsyncd.__all__
        if f"`{name}" not in readers or not getattr(phcsyncd, name)
    ] == []
    names = re.findall(r"(?m)^  ([a-z-]+)  ", cli("--help").stdout.split("Commands:")[1])
    assert len(names) == 13 and [name for name in names if f"| `{name}" not in commands] == []
