"""The x86-64 wheel, in a new venv of this release's Python."""

import shutil

from tests.support.harness import ROOT, run, settled, simulated


def test_the_wheel_runs_the_daemon_and_converts_a_file_with_no_compiler(new_daemon, tmp_path):
    assert not any(map(shutil.which, ("cc", "gcc", "clang")))
    run("/usr/bin/python3", "-m", "venv", tmp_path)
    [wheel] = (ROOT / "dist").glob("*x86_64.whl")
    run(tmp_path / "bin/pip", "install", "--no-index", "--find-links", ROOT / "wheels", wheel)
    command = tmp_path / "bin/phcsyncd"
    daemon = new_daemon(command=[command]).start("sim")
    truths = [simulated() for _ in range(1000)]
    with daemon.open() as clock:
        answers = [settled(clock, truth) for truth in truths]
    log = tmp_path / "log.csv"
    log.write_text("stamp\n" + "".join(f"{truth.stamp}\n" for truth in truths))
    rows = run(command, "convert", "--clock", "sim", "--input", log, env=daemon.env).stdout.split()
    for truth, answer, row in zip(truths, answers, rows[1:], strict=True):
        assert truth.admits(answer)
        assert row.startswith(f"{truth.stamp},{answer.time_ns},") and f",{answer.bound_ns}," in row
