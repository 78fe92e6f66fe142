"""Fixtures that build the lab and the container image.

The lab is a set of Debian root trees and kernels, which are kept in $PHCSYNCD_LAB between runs.
"""

import functools
import hashlib
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.harness import ROOT, compile_c, need, run

RIG = ROOT / "tests/rigs/lab"
PYTHONS = {"bookworm": "3.11", "trixie": "3.13"}
#: Each kernel's flavour, and any module that is built for it. build-kernel.sh explains both.
KERNELS = {
    "amd64": ("amd64", "fakephc"),
    "6.12-amd64": ("6.12-amd64", "fakephc"),
    "6.12-netdevsim": ("6.12-amd64", "netdevsim"),
    "6.12-arm64": ("6.12-arm64",),
    "newest": ("amd64/trixie-backports",),
}
#: Each root tree's Debian suite, its packages beyond the rig's own list, and its architecture if
#: that is not x86-64. None has a compiler.
TREES = {
    "bookworm": ("bookworm", "lintian,python3-venv"),
    "trixie": ("trixie", "lintian,python3-venv"),
    "kubernetes": ("bookworm", "containerd,runc,iptables,openssl,mount"),
    "arm64": ("bookworm", "", "arm64"),
}
PIP = [sys.executable, "-m", "pip", "-q"]
#: The pip options that select wheels for 64-bit Arm.
FOR_ARM = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_17", "2014")]
VENV = "usr/local/lib/phcsyncd"


def for_python(version):
    """Return the pip options that select wheels for a version of Python."""
    return ["--python-version", version, "--only-binary", ":all:"]


def make_install(tree, root, *more):
    """Stage `make install` in `root`, with a venv that also works under Debian 13's Python."""
    run("make", "-C", tree, "install", f"DESTDIR={root}", "PYTHON=/usr/bin/python3")
    own, other = (root / VENV / f"lib/python{v}/site-packages" for v in PYTHONS.values())
    [about] = own.glob("phcsyncd-*.dist-info")
    needs = tomllib.loads((tree / "pyproject.toml").read_text())["project"]["dependencies"]
    run(*PIP, "install", "--target", other, *for_python(PYTHONS["trixie"]), *needs, *more)
    for folder in (own / "phcsyncd", about):  # the extensions use the stable ABI
        shutil.copytree(folder, other / folder.name)
    if more:
        run(*PIP, "install", "--target", own, *more)


def recipe(name):
    """Return the contents of one of the rig's scripts or folders, and of all that a script uses."""
    if (RIG / name).is_dir():
        return "".join(path.read_text() for path in sorted((RIG / name).iterdir()))
    text = (RIG / name).read_text()
    return text + "".join(map(recipe, re.findall(r"\$here/([\w.-]+)", text)))


class Lab:
    """Builds kernels and root trees on demand, and runs tests from `inside` in them."""

    def __init__(self, work):
        self.cache = Path(os.environ.get("PHCSYNCD_LAB", "/var/tmp/phcsyncd-lab"))
        self.work = work

    def built(self, name, script, *arguments):
        """Return a cached folder, first building it with one of the rig's scripts if necessary."""
        key = hashlib.sha256(repr((recipe(script), arguments)).encode()).hexdigest()[:12]
        folder = self.cache / f"{name}-{key}"
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            run(RIG / script, folder, *arguments)
            (folder / "done").touch()
        return folder

    @functools.cached_property
    def source(self):
        """The folder that the guest sees as /src: `make install`'s output, tests and pytest."""
        source = self.work / "src"
        make_install(ROOT, source / "root", "pytest")
        shutil.copy(shutil.which("prometheus"), source)
        for name in ("poller", "utc_poller"):
            compile_c(source / name, ROOT / f"tests/c/{name}.c")
        for name in ("tests", "config", "docs"):
            shutil.copytree(ROOT / name, source / name)
        return source

    def add_timesyncd(self):
        """Unpack systemd-timesyncd into the source folder, for the guest to copy into its root.

        It can't be in a root tree, because its package conflicts with chrony's. It needs exactly
        the version of systemd's library that it was built with, so that comes along.
        """
        folder = self.work / "timesyncd-packages"
        folder.mkdir()
        run("apt-get", "download", "systemd-timesyncd", "libsystemd-shared", cwd=folder)
        for package in folder.iterdir():
            run("dpkg-deb", "--extract", package, self.source / "timesyncd")

    @functools.cached_property
    def arm_source(self):
        """The same folder for a guest on 64-bit Arm, with the wheel for Arm in its venv."""
        source, dist = self.work / "arm-src", self.work / "arm-dist"
        for name in ("root", "tests", "docs"):
            shutil.copytree(self.source / name, source / name, symlinks=True)
        shutil.rmtree(source / "root" / VENV / "lib")
        run("make", "-C", ROOT, "wheels", f"DIST={dist}")
        version = PYTHONS["bookworm"]
        site = source / "root" / VENV / f"lib/python{version}/site-packages"
        [wheel] = dist.glob("*aarch64.whl")
        run(*PIP, "install", "--target", site, *for_python(version), *FOR_ARM, wheel, "pytest")
        return source

    def guest(self, kernel, *tests, tree="bookworm", **settings):
        """Boot a QEMU guest with one of KERNELS and one of TREES, and run the test files in it."""
        folder = self.built(f"kernel-{kernel}", "build-kernel.sh", *KERNELS[kernel])
        image = self.built(tree, "build-rootfs.sh", *TREES[tree]) / "root.img"
        source = self.arm_source if tree == "arm64" else self.source
        self._run("run-guest.sh", folder, image, source, *_job(tests, True), **settings)

    def drivers_guest(self, kernel, *tests, tree="trixie"):
        """Run the test files like `guest`, but with NICs that Linux's igb and e1000e can drive."""
        arch = "arm64" if tree == "arm64" else "amd64"
        qemu = self.built(f"qemu-{arch}", "build-qemu.sh", arch) / "qemu"
        self.guest(kernel, *tests, tree=tree, GUEST_QEMU=str(qemu), GUEST_ARCH=arch)

    def container(self, suite, *tests, is_installed=True):
        """Boot a systemd-nspawn container of this Debian suite, and run the test files in it."""
        tree = self.built(suite, "build-rootfs.sh", *TREES[suite]) / "tree"
        self._run("run-nspawn.sh", tree, self.source, *_job(tests, is_installed))

    def _run(self, script, *arguments, **settings):
        env = os.environ | {"GUEST_TIMEOUT": "1700"} | settings
        done = run(RIG / script, *arguments, env=env, status=None)
        print(done.stdout, done.stderr)
        assert done.returncode == 0, "a test failed inside; its output is below"


def _job(tests, is_installed):
    """Return the command that runs the test files inside, after installing phcsyncd if asked."""
    paths = " ".join(f"tests/system/inside/{test}" for test in tests)
    test = f"{VENV}/bin/python -m pytest -p no:cacheprovider -v -rP --tb=short --durations=20"
    start = "cp -a root/etc root/usr / && CI=true /" if is_installed else "CI=true root/"
    return ["sh", "-c", f"{start}{test} {paths}"]


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Return the lab, or skip the test if it is not run as root."""
    if os.geteuid() != 0:
        pytest.skip("the lab needs root")
    need("qemu-system-x86_64", "mmdebstrap", "systemd-nspawn", "prometheus")
    return Lab(tmp_path_factory.mktemp("lab"))


def mirror_mounts(tmp_path):
    """Return the buildah options that give a build this host's private CA for pip, if any."""
    bundle = os.environ.get("PIP_CERT")
    if not bundle:
        return []
    (tmp_path / "pip.conf").write_text("[global]\ncert = /run/ca.pem\n")
    return ["-v", f"{bundle}:/run/ca.pem:ro", "-v", f"{tmp_path}/pip.conf:/etc/pip.conf:ro"]


@pytest.fixture(scope="module")
def image_store(tmp_path_factory):
    """Point buildah at a temporary store, and build the Dockerfile there as `app`."""
    need("buildah", "mmdebstrap")
    work = tmp_path_factory.mktemp("image")
    storage = work / "storage.conf"
    storage.write_text(f'[storage]\ndriver="vfs"\ngraphroot="{work}/g"\nrunroot="{work}/r"\n')
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(storage))
        monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
        run(RIG / "build-base-image.sh")
        options = ["--pull-never", "--format=docker", *mirror_mounts(work)]
        run("buildah", "bud", *options, "-t", "app", ROOT)
        yield
        run("buildah", "rm", "--all")
        run("buildah", "rmi", "--all", "--force")
