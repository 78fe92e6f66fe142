"""Installing phcsyncd from a copy of the source tree, and using it outside that tree."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

import phcsyncd
from tests.conftest import open_folder
from tests.support.harness import NOBODY, ROOT, SIM, need, run, settled, simulated, wait_for

pytestmark = pytest.mark.slow

IGNORED = shutil.ignore_patterns(
    ".git", ".venv", "build", "dist", "*.so", "*.egg-info", "__pycache__", ".*_cache"
)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Return a copy of the source tree that is a git repository and has a built sdist."""
    folder = shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "tree", ignore=IGNORED)
    for command in (
        "init -q",
        "add -A",
        "-c user.name=test -c user.email=test@example.org commit -qm test",
    ):
        run("git", "-C", folder, *command.split())
    run(sys.executable, "-m", "build", "--sdist", cwd=folder)
    return folder


@pytest.mark.parametrize("route", ["*.tar.gz", "git"])
def test_a_pip_install_runs_the_daemon_and_converts(tree, route, new_daemon, tmp_path):
    """The wheels and the Debian packages are tested in tests/system."""
    run(sys.executable, "-m", "venv", tmp_path)
    run(
        tmp_path / "bin/pip",
        "install",
        f"git+file://{tree}" if route == "git" else next((tree / "dist").glob(route)),
    )
    daemon = new_daemon(command=[tmp_path / "bin/phcsyncd"]).start("sim")
    truth = simulated()
    answer = settled(daemon.open(), truth)
    code = "import phcsyncd as p\n"
    code += f"print(p.get_include(), p.open('sim').convert({truth.stamp}).time_ns)"
    include, time_ns = run(
        tmp_path / "bin/python", "-c", code, env=daemon.env, cwd="/"
    ).stdout.split()
    assert int(time_ns) == answer.time_ns and truth.admits(answer)
    assert include.startswith(str(tmp_path)) and os.path.exists(f"{include}/phcsync.h")
    run("gcc", "-fsyntax-only", "-xc", f"{include}/phcsync.h")
    with daemon.socket() as connection:
        connection.sendall(
            b'{"method":"org.varlink.service.GetInterfaceDescription","parameters":{"interface":"io.phcsyncd.Clocks"}}\0'
        )
        assert b"method Convert" in connection.recv(65536)


def test_make_install_gives_a_working_prefix_and_uninstall_empties_it(tree, new_daemon, tmp_path):
    need("pkg-config")
    prefix = tmp_path / "prefix"
    run("make", "-C", tree, "install", f"PREFIX={prefix}")
    new_daemon(SIM, command=[prefix / "bin/phcsyncd"]).start("sim")
    for name, folder in (("phcsync", "share"), ("libphcsync", "lib")):
        env = os.environ | {"PKG_CONFIG_PATH": prefix / folder / "pkgconfig"}
        flags = run("pkg-config", "--cflags", "--libs", name, env=env).stdout
        run("gcc", tree / "tests/c/convert.c", *flags.split(), "-o", tmp_path / name)
        assert ("libphcsync.so.1" in run("ldd", tmp_path / name).stdout) == (name == "libphcsync")
    assert (prefix / "share/man/man5/phcsyncd.toml.5").exists()
    unit = (prefix / "lib/systemd/system/phcsyncd.service").read_text()
    assert f"ExecStart={prefix}/bin/phcsyncd run --config {prefix}/etc/phcsyncd.toml" in unit
    script = f"""
        . {prefix}/share/bash-completion/completions/phcsyncd
        COMP_WORDS=(phcsyncd st) COMP_CWORD=1
        _phcsyncd_completion {prefix}/bin/phcsyncd && echo "$COMPREPLY"
    """
    assert run("bash", "-c", script).stdout == "status\n"
    run("make", "-C", tree, "uninstall", f"PREFIX={prefix}")
    assert [path for path in prefix.rglob("*") if not path.is_dir()] == []


def test_make_run_as_an_ordinary_user_prints_a_command_that_works(tree):
    with open_folder() as home:
        run("git", "clone", "-q", tree, home / "clone")
        user = {}
        if os.geteuid() == 0:
            if run("/usr/bin/python3", "-c", "import ensurepip", status=None).returncode:
                pytest.skip("another user needs the system's python3-venv; `make deps` installs it")
            run("chown", "-R", NOBODY, home)
            user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PHCSYNCD", "MAKE"))} | {
            "HOME": str(home)
        }
        command = ["make", "run", "ARGS=--metrics off"]
        with (home / "log").open("w") as log:
            make = subprocess.Popen(
                command, cwd=home / "clone", env=env, stderr=log, start_new_session=True, **user
            )
        try:
            suggestion = wait_for(
                lambda: re.search("try: (.*)\n", (home / "log").read_text()) or make.poll(),
                timeout_s=240,
            )
            assert make.poll() is None and "cpu: tracking" in (home / "log").read_text()
            assert "Z" in run("sh", "-c", suggestion[1], cwd="/", **user).stdout
        finally:
            print((home / "log").read_text())
            with contextlib.suppress(ProcessLookupError):
                os.killpg(make.pid, signal.SIGINT)
            make.wait(60)


@pytest.mark.parametrize("name", ["daemonset.yaml", "reader-pod.yaml"])
def test_a_manifest_fits_the_kubernetes_schema_and_names_this_version(name):
    text = (ROOT / "config" / name).read_text()
    assert set(re.findall(r"image: (\S+)", text)) == {f"phcsyncd:{phcsyncd.__version__}"}
    manifest = yaml.safe_load(text)
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(manifest, version, strict=True)
    manifest["spec"]["hostNetwrok"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, version, strict=True)
