"""Measures libphcsync from C, and through the Go and Rust examples, on a full timeline."""

import shutil
from pathlib import Path

from benchmarks.common import HEADINGS, compare, full_daemon, head
from tests.support.harness import ROOT, compile_c, run
from tests.support.library import build_library, build_program

HERE = Path(__file__).parent
#: The costs that the Go and Rust programs print on each round's line, in order. The baseline's cost
#: comes last on the line.
CASES = (
    "a call, in polls of 16",
    "a call, alone",
    "a call, unchecked",
    "a stamp in a batch of 16",
    "a stamp in a batch of 1,000",
)
CLOCK_READS = {"go": "`time.Now`", "rust": "`SystemTime::now`"}


def main():
    head(*HEADINGS)
    with full_daemon() as daemon:
        env = build_library(daemon.folder) | {"PHCSYNCD_RUNTIME_DIR": str(daemon.runtime_dir)}
        in_c(daemon, env)
        for language in CLOCK_READS:
            through_an_example(language, daemon.folder / language, env)


def rounds_of(done):
    """Return the costs that a finished program printed, as a tuple for each round."""
    return [tuple(map(float, line.split())) for line in done.stdout.splitlines()]


def in_c(daemon, env):
    """Print the rows for readers.c, linked against the shared library."""
    flags = run("pkg-config", "--cflags", "--libs", "libphcsync", env=env).stdout.split()
    program = compile_c(daemon.folder / "readers", HERE / "readers.c", *flags)
    for case, what, most in zip(
        ("polls", "alone", "unchecked"), CASES, (0.6, 4, 0.5), strict=False
    ):
        rounds = rounds_of(run(program, daemon.runtime_dir, case, env=env))
        compare(f"C, {what}", "`clock_gettime`", rounds, most)


def through_an_example(language, folder, env):
    """Print the rows for a language, by building its benchmark on the example's binding."""
    for source in (ROOT / "examples", HERE):
        shutil.copytree(source / language, folder, dirs_exist_ok=True)
    rounds = rounds_of(run(build_program(language, folder, env), env=env))
    for i, what in enumerate(CASES):
        pairs = [(costs[i], costs[-1]) for costs in rounds]
        compare(f"{language.capitalize()}, {what}", CLOCK_READS[language], pairs)
