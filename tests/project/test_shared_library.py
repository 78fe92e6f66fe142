"""libphcsync.so.1: its ABI, and the answers of the Go and Rust examples that link to it."""

import re
import shutil
from pathlib import Path

import pytest

import phcsyncd
from phcsyncd import NO_BOUND, NO_TIME, Status, Time
from tests.support.harness import ROOT, compile_c, run, settled, simulated
from tests.support.library import build_library, build_program

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """Build the library, and return the environment in which programs find it."""
    return build_library(tmp_path_factory.mktemp("library"))


def test_the_library_exports_the_headers_functions_and_no_more(env):
    library = f"{env['LD_LIBRARY_PATH']}/libphcsync.so.1"
    header = Path(phcsyncd.get_include(), "phcsync.h").read_text()
    public = set(re.findall(r"\b(phcsync_\w*[a-z])\(", header))
    versions = {"phcsync_convert_unchecked": 2, "phcsync_reopen": 2}
    exported = re.findall(r"(?m) [^UwA] (\S+)$", run("nm", "--dynamic", library).stdout)
    assert sorted(exported) == sorted(f"{name}@@PHCSYNC_{versions.get(name, 1)}" for name in public)
    dynamic = run("readelf", "--dynamic", library).stdout
    assert re.findall(r"\[(lib.*)\]", dynamic) == ["libc.so.6", "libphcsync.so.1"]


def test_the_manual_has_the_headers_declarations_and_numbers():
    manual = " ".join((ROOT / "docs/library.md").read_text().split())
    header = Path(phcsyncd.get_include(), "phcsync.h").read_text()
    declared = [
        " ".join(text.split()) for text in re.findall(r"(?m)^PHCSYNC_API_ ([^;{]*;)", header)
    ]
    assert len(declared) == 11 and [text for text in declared if text not in manual] == []
    numbers = re.findall(r"\b(\d+) `([a-z_]+)`", manual)
    assert len(numbers) == 10 and all(Status[name.upper()] == int(n) for n, name in numbers)


def test_a_program_is_built_and_run_with_no_header(env, daemon, tmp_path):
    alone = tmp_path / "lib"
    alone.mkdir()
    library = shutil.copy(f"{env['LD_LIBRARY_PATH']}/libphcsync.so.1", alone)
    run("gcc", "-Wall", "-Werror", ROOT / "tests/c/abi_1.c", library, "-o", tmp_path / "abi_1")
    truth = simulated()
    answer = settled(daemon.open(), truth)
    arguments = daemon.runtime_dir, "sim", truth.stamp, truth.earliest_ns
    lines = run(tmp_path / "abi_1", *arguments, env={"LD_LIBRARY_PATH": alone}).stdout.splitlines()
    printed = dict(line.split(" ", 1) for line in lines)
    assert truth.admits(answer)
    for call in ("plain", "near", "checked", "many"):
        assert printed[call] == f"0 {answer.time_ns} {answer.bound_ns} settled {answer.epoch}"
    assert printed["stamp"].startswith(f"0 {truth.stamp} ")
    assert printed["utc"] == f"10 {NO_TIME} {NO_BOUND} unsynchronised 0"
    assert printed["closed"] == f"9 {NO_TIME} {NO_BOUND} retired 0"


@pytest.mark.parametrize("how", [("gcc", "-std=c11"), ("g++", "-std=c++17")], ids=["C", "C++"])
def test_a_program_gets_the_same_answers_from_the_header_and_from_the_library(
    env, daemon, how, tmp_path
):
    flags = run("pkg-config", "--cflags", "--libs", "libphcsync", env=env).stdout.split()
    (compiler, standard), source = how, ROOT / "tests/c/convert.c"
    linked = compile_c(tmp_path / "linked", standard, source, *flags, compiler=compiler)
    inline = compile_c(tmp_path / "inline", standard, source, compiler=compiler)
    assert "U phcsync_convert_many" in run("nm", linked).stdout
    truths = [simulated() for _ in range(100)]
    settled(daemon.open(), truths[-1])
    stamps = "\n".join(str(truth.stamp) for truth in truths) + "\n0\n"
    ours, theirs = (
        run(program, daemon.runtime_dir, "sim", input=stamps, env=env).stdout
        for program in (linked, inline)
    )
    assert ours == theirs and ours.count("\n") == 101


@pytest.mark.parametrize("language", ["go", "rust"])
def test_the_go_and_rust_examples_print_times_within_their_bounds(language, env, daemon, tmp_path):
    program = build_program(
        language, shutil.copytree(ROOT / "examples" / language, tmp_path / language), env
    )

    def convert(*arguments, status=0):
        return run(program, *arguments, env=daemon.env | env, status=status)

    def parse(line):
        time_ns, bound_ns, status = re.fullmatch(r"(\d+) \+/- (\d+) ns (\w+)", line).groups()
        return Time(int(time_ns), int(bound_ns), Status[status.upper()], 0)

    truths = [simulated() for _ in range(500)]
    settled(daemon.open(), truths[-1])
    *lines, last = convert("sim", *(truth.stamp for truth in truths), 0).stdout.splitlines()
    assert [t for t, line in zip(truths, lines, strict=True) if not t.admits(parse(line))] == []
    assert parse(lines[0]).bound_ns == settled(daemon.open(), truths[0]).bound_ns
    assert convert("sim", truths[0].stamp).stdout == lines[0] + "\n"
    assert convert("sim", 2**64 - 1).stdout == last + "\n" == "no time: out_of_range\n"
    assert "no such file" in convert("absent", 1, status=1).stderr.lower()
    assert "is not a stamp" in convert("sim", -1, status=1).stderr
    assert "usage" in convert("sim", status=1).stderr
