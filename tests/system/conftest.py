"""Builds the lab: Debian root trees and kernels, kept in $PHCSYNCD_LAB between runs."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT, compile_c, need, run

RIG = ROOT / "tests/rigs/lab"
PYTHONS = {"bookworm": "3.11", "trixie": "3.13"}


class Lab:
    def __init__(self, work):
        recipe = b"".join(path.read_bytes() for path in sorted(RIG.rglob("*")) if path.is_file())
        cache = Path(os.environ.get("PHCSYNCD_LAB", "/var/tmp/phcsyncd-lab"))
        self.cache = cache / hashlib.sha256(recipe).hexdigest()[:12]
        self.work = work

    def _built(self, name, script, *arguments):
        folder = self.cache / name
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            run(RIG / script, folder, *arguments)
            (folder / "done").touch()
        return folder

    def _source(self, suite):
        """What the guest sees as /src: the output of `make install`, the tests, and pytest."""
        source, pip = self.work / suite, [sys.executable, "-m", "pip", "-q"]
        if not source.exists():
            run("make", "-C", ROOT, "install", f"DESTDIR={source}/root", "PYTHON=/usr/bin/python3")
            shutil.copy(shutil.which("prometheus"), source)
            for name in ("poller", "utc_poller"):
                compile_c(source / name, ROOT / f"tests/c/{name}.c")
            for name in ("tests", "config", "docs"):
                shutil.copytree(ROOT / name, source / name)
            version = PYTHONS[suite]
            options, wanted = ["--python-version", version, "--only-binary", ":all:"], ["pytest"]
            if suite != "bookworm":  # the same wheel, with its dependencies for another Python
                run(*pip, "wheel", "--no-deps", "--wheel-dir", source, ROOT)
                wanted += source.glob("*.whl")
            packages = source / f"root/usr/local/lib/phcsyncd/lib/python{version}/site-packages"
            run(*pip, "install", "--target", packages, *options, *wanted)
        return source

    def _job(self, tests):
        python = "/usr/local/lib/phcsyncd/bin/python"
        paths = " ".join(f"tests/system/inside/{test}" for test in tests)
        options = "-p no:cacheprovider -v -rP --tb=short --durations=20"
        test = f"CI=true {python} -m pytest {options} {paths}"
        return ["sh", "-c", f"cp -a root/etc root/usr / && {test}"]

    def guest(self, flavour, *tests):
        kernel = self._built(f"kernel-{flavour}", "build-kernel.sh", flavour)
        image = self._built("bookworm", "build-rootfs.sh", "bookworm") / "root.img"
        self._run("run-guest.sh", kernel, image, self._source("bookworm"), *self._job(tests))

    def container(self, suite, *tests):
        tree = self._built(suite, "build-rootfs.sh", suite) / "tree"
        self._run("run-nspawn.sh", tree, self._source(suite), *self._job(tests))

    def _run(self, script, *arguments):
        env = os.environ | {"GUEST_TIMEOUT": "1700"}
        done = run(RIG / script, *arguments, env=env, status=None)
        print(done.stdout, done.stderr)
        assert done.returncode == 0, "a test failed inside; its output is below"


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("the lab needs root")
    need("qemu-system-x86_64", "mmdebstrap", "systemd-nspawn", "prometheus")
    return Lab(tmp_path_factory.mktemp("lab"))
