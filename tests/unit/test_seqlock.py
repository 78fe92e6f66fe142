"""The C reader under racing writers, corrupt timelines, sanitizers and several compilers."""

import errno
import os
import random
import shutil
import signal
import struct
import subprocess
import time

import pytest

import phcsyncd
from phcsyncd.reader.lookup import to_stamp
from phcsyncd.reader.shared import SharedStore
from phcsyncd.shm.layout import STATE_BYTES, STATE_OFFSET
from tests.support.copies import SANITIZE, PackageCopy
from tests.support.counter_scenarios import repeatable
from tests.support.harness import ROOT, compile_c, need, run
from tests.support.timelines import new_writer, segment, update

C = ROOT / "tests/c"
SPAN = 1024


def publish_next(writer):
    """Publish one more update. Each segment's bound is its number, so a torn read is detectable."""

    def line(number, status):
        return segment(number * SPAN, 2 * number * SPAN, 2 << 48, SPAN, number, status=status)

    number = writer.count + 100
    published = update([line(number, 1)], SPAN, SPAN, provisional=[line(number + 1, 2)])
    writer.publish(published._replace(live=published.live._replace(start=line(number + 2, 2))))


def race(program, folder, reads):
    """Run two readers against a busy writer, and return the number of torn answers.

    Each reader is pinned to a core. The writer is killed at random moments and started again.
    """
    publish_next(new_writer(folder, capacity=128))
    cores = sorted(os.sched_getaffinity(0))
    readers = [
        subprocess.Popen([program, folder, str(reads // 2)], stdout=subprocess.PIPE)
        for _ in range(2)
    ]
    for i, reader in enumerate(readers):
        os.sched_setaffinity(reader.pid, [cores[i % len(cores)]])
    rng, kills = random.Random(1), 0
    while any(reader.poll() is None for reader in readers):
        if (pid := os.fork()) == 0:
            try:
                writer = new_writer(folder, capacity=128)
                while True:
                    publish_next(writer)
            finally:
                os._exit(1)
        time.sleep(rng.uniform(0.01, 0.05))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        kills += 1
    counts = [map(int, reader.communicate()[0].split()) for reader in readers]
    assert [reader.returncode for reader in readers] == [0, 0]
    timed, torn = map(sum, zip(*counts, strict=True))
    updates = new_writer(folder, capacity=128).count
    print(f"{reads} reads, {timed} with a time, {torn} torn; {updates} updates, {kills} kills")
    assert timed > reads // 2 and updates > 2 * 128
    return torn


@pytest.mark.alone
def test_no_torn_answer_in_a_hundred_million_reads(tmp_path):
    assert race(compile_c(tmp_path / "torn", C / "torn.c"), tmp_path, 10**8) == 0


@pytest.mark.alone
@pytest.mark.slow
def test_the_race_finds_torn_answers_without_the_sequence_check(tmp_path):
    shutil.copytree(phcsyncd.get_include(), tmp_path, dirs_exist_ok=True)
    header = (tmp_path / "phcsync/segment.h").read_text()
    check = "return PHCSYNC_LOAD_(clock->header_->sequence) == sequence;"
    assert header.count(check) == 1
    (tmp_path / "phcsync/segment.h").write_text(header.replace(check, "return clock || sequence;"))
    program = compile_c(tmp_path / "torn", C / "torn.c", f"-I{tmp_path}")
    assert any(race(program, tmp_path, 10**8) for _ in range(20))


@pytest.mark.alone
@pytest.mark.slow
def test_the_race_is_clean_under_sanitizers(tmp_path):
    assert race(compile_c(tmp_path / "torn", C / "torn.c", *SANITIZE), tmp_path, 2 * 10**7) == 0


def test_a_half_written_update_harms_neither_readers_nor_the_next_writer(tmp_path):
    publish_next(new_writer(tmp_path))
    with (
        phcsyncd.open("t", runtime_dir=tmp_path) as clock,
        open(tmp_path / "clocks/v1/t", "r+b") as file,
    ):
        before = clock.convert(100 * SPAN)
        (sequence,) = struct.unpack_from("<Q", file.read(72), 64)
        os.pwrite(
            file.fileno(), os.urandom(STATE_BYTES), STATE_OFFSET + (sequence + 1) % 2 * STATE_BYTES
        )
        assert clock.convert(100 * SPAN) == before
        publish_next(new_writer(tmp_path))
        assert (
            clock.convert(100 * SPAN) == before and clock.convert(103 * SPAN).time_ns == 206 * SPAN
        )


def publish_three_epochs(folder):
    """Publish three overlapping epochs of an 18-bit counter, which overfill the ring."""
    lines = [
        segment(
            i % 120 * 1000 + i // 120 * 90_000, i * 6400, int(6.4 * 2**48), 1000, epoch=i // 120
        )
        for i in range(300)
    ]
    provisional = [lines[-1]._replace(first=lines[-1].end, status=2)]
    new_writer(folder, 48, 18, capacity=256).publish(update(lines, 5000, 9000, 2**30, provisional))


@pytest.mark.slow
def test_damaged_timelines_are_clean_under_sanitizers(tmp_path):
    publish_three_epochs(tmp_path)
    program = compile_c(tmp_path / "damaged", C / "damaged.c", *SANITIZE)
    assert int(run(program, tmp_path / "clocks/v1/t", 100_000).stdout) > 100_000


@pytest.mark.slow
def test_the_extension_is_clean_under_sanitizers(tmp_path):
    """Build a copy of the package with sanitizers, and run the tests that use its C code most."""
    copy = PackageCopy(tmp_path)
    copy.sanitize()
    chosen = (
        "damage or near or live_line or two_epochs or any_integers or tai or closing or wrap[41]"
    )
    files = [
        "tests/unit/test_conversion_arithmetic.py",
        "tests/daemon/test_history_recording.py",
        "tests/daemon/test_readers.py",
    ]
    copy.python("-m", "pytest", "-q", "-k", chosen, *files)
    scenario_files = "tests/unit/test_batch_conversion.py", "tests/unit/test_to_stamp.py"
    copy.python(
        "-m",
        "pytest",
        "-q",
        "-k",
        "unknown_widths or lost_with or overlap or long_ring",
        *scenario_files,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "flags", "runner"),
    [
        ("gcc", ["-std=c11", "-Wpedantic", "-Wconversion", "-Wshadow", *SANITIZE], []),
        ("gcc", ["-DPHCSYNC_NO_SIMD"], []),
        ("g++", ["-std=c++17", "-Wpedantic", "-xc++"], []),
        ("aarch64-linux-gnu-gcc", ["-static"], ["qemu-aarch64"]),
    ],
    ids=["c11", "scalar", "c++17", "arm64"],
)
def test_every_build_gives_the_extensions_answers(tmp_path, compiler, flags, runner):
    need(compiler, *runner)
    program = [*runner, compile_c(tmp_path / "convert", *flags, C / "convert.c", compiler=compiler)]
    publish_three_epochs(tmp_path)
    stamps = range(0, 300_000, 7)
    with phcsyncd.open("t", runtime_dir=tmp_path) as clock:
        expected = repeatable(clock.convert_many(stamps))
    printed = run(*program, tmp_path, "t", input=" ".join(map(str, stamps))).stdout
    assert repeatable(tuple(map(int, row.split())) for row in printed.splitlines()) == expected
    inverse = compile_c(tmp_path / "to_stamp", *flags, C / "to_stamp.c", compiler=compiler)
    times_ns = range(0, 2_100_000, 997)
    found = [to_stamp(SharedStore("t", str(tmp_path)), time_ns) for time_ns in times_ns]
    printed = run(*runner, inverse, tmp_path, "t", input=" ".join(map(str, times_ns))).stdout
    rows = [tuple(map(int, row.split())) for row in printed.splitlines()]
    assert repeatable(rows) == repeatable(found)
    (tmp_path / "clocks/v1/text").write_text("no timeline" * 100)
    for name, error in (("other", errno.ENOENT), ("../v1/t", errno.EINVAL), ("text", errno.EPROTO)):
        run(*program, tmp_path, name, status=error)
