"""libphcsync from C, and through the Go and Rust examples, against a daemon with a full ring."""

import shutil
import subprocess
from pathlib import Path

from benchmarks.common import HEADINGS, compare, full_daemon, head
from tests.harness import ROOT, compile_c, run, simulated
from tests.library import build_library, build_program

HERE = Path(__file__).parent
ROUNDS = 301
CLOCK_READS = {"go": "`time.Now`", "rust": "`SystemTime::now`"}


def main():
    head(*HEADINGS)
    with full_daemon() as daemon:
        env = build_library(daemon.folder) | {"PHCSYNCD_RUNTIME_DIR": str(daemon.runtime_dir)}
        in_c(daemon, env)
        for language in CLOCK_READS:
            through_an_example(language, daemon.folder / language, env)


def in_c(daemon, env):
    flags = run("pkg-config", "--cflags", "--libs", "libphcsync", env=env).stdout.split()
    program = compile_c(daemon.folder / "readers", HERE / "readers.c", *flags)
    lines = run(program, daemon.runtime_dir, "polls", env=env).stdout.splitlines()
    compare("C, a call", "`clock_gettime`", [tuple(map(float, line.split())) for line in lines])


def through_an_example(language, folder, env):
    for source in (ROOT / "examples", HERE):
        shutil.copytree(source / language, folder, dirs_exist_ok=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([build_program(language, folder, env)], env=env, **pipes) as program:
        rounds = []
        for _ in range(ROUNDS):
            print(simulated().stamp, file=program.stdin, flush=True)
            rounds.append(list(map(float, program.stdout.readline().split())))
    name, baseline = language.capitalize(), CLOCK_READS[language]
    compare(f"{name}, a call", baseline, [(call, now) for call, _, now in rounds])
    compare(f"{name}, a stamp in a batch", baseline, [(batch, now) for _, batch, now in rounds])
