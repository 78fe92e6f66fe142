"""The checks that the Debian package and the RPM packages share."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import phcsyncd
from phcsyncd import Status, Time
from tests.support.harness import ROOT, SIM, run, wait_for
from tests.system.inside.units import CONFIG, journal, show

STATE = Path("/var/lib/phcsyncd")
OWN_CONFIG = SIM + "# edited\n"


def installed_paths():
    """Return every path of phcsyncd's that is left on the system."""
    places = "/etc", "/usr", "/var/lib", "/run/phcsyncd"
    found = run("find", *places, "-name", "*phcsync*", "-prune", status=None).stdout.split()
    return sorted(found)


@contextlib.contextmanager
def readers(*commands):
    """Start reader programs, and yield a function that asks each for a stamp's final answer."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    def final_answer(process, truth):
        print(truth.stamp, file=process.stdin)
        time_ns, bound_ns, status, epoch = map(int, process.stdout.readline().split())
        return status == Status.SETTLED and Time(time_ns, bound_ns, Status(status), epoch)

    def ask(truth):
        first, *others = (wait_for(lambda p=p: final_answer(p, truth)) for p in processes)
        assert truth.admits(first) and others == [first] * len(others)
        return first

    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen([*command, "/run/phcsyncd", "sim"], **pipes))
            for command in commands
        ]
        yield ask


def python_reader(python="/usr/bin/python3"):
    return [python, ROOT / "tests/compatibility/reader.py"]


def running_version():
    """Return the version that the daemon logged when it last started."""
    return re.findall(r"(?m)^phcsyncd (\S+), in /run", journal())[-1]


def check_history(truth, answer):
    """Assert that the installed command gets the same answer from the history."""
    arguments = "convert", "--clock", "sim", "--history", STATE, "--json", truth.stamp
    found = json.loads(run("/usr/bin/phcsyncd", *arguments).stdout)["times"][0]
    assert (found["time_ns"], found["status"]) == (str(answer.time_ns), "settled")


def check_every_part(tmp_path):
    """Use each part of a new install, whose service is running."""
    run("phcsyncd", "wait", "--clock", "cpu")
    assert (show("User"), running_version()) == ("phcsyncd", phcsyncd.__version__)
    assert CONFIG.read_text() == (ROOT / "config/phcsyncd.toml").read_text()
    assert "--allow-no-nic" in run("man", "phcsyncd", "wait").stdout
    assert "holdover_seconds" in run("man", "5", "phcsyncd.toml").stdout
    completes = ". /usr/share/bash-completion/completions/phcsyncd; complete -p phcsyncd"
    assert "_phcsyncd_completion" in run("bash", "-c", completes).stdout
    for path in ("/lib/udev/rules.d/70-phcsyncd.rules", "/usr/include/phcsync.h"):
        assert os.path.exists(path)
    for path in (
        "config/alerts.yml",
        "phcsyncd/native/include/phcsync.h",
    ):  # the manual links there
        assert os.path.exists(f"/usr/share/doc/phcsyncd/{path}")
    assert run("systemd-analyze", "verify", "phcsyncd.service").stderr == ""

    # Exercise each dependency that the package bundles, including the compressors.
    stamp = json.loads(run("phcsyncd", "now", "--clock", "cpu", "--json").stdout)["stamp"]
    (source := tmp_path / "log.csv").write_text(f"a,b\n{stamp},{stamp}\n")
    for suffix in ("gz", "zst", "xz", "bz2"):
        target = tmp_path / f"out.csv.{suffix}"
        run(
            "phcsyncd",
            "convert",
            "--clock=a=cpu",
            "--clock=b=cpu",
            "--input",
            source,
            "--output",
            target,
        )
        ends = "--start", "a", "--end", "b"
        assert json.loads(run("phcsyncd", "latency", target, *ends, "--json").stdout)["rows"] == 1
    run("phcsyncd", "history", "events", "--since", "yesterday 22:00")
    assert "tracking" in run("phcsyncd", "status").stdout
