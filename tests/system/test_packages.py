"""`make deb` and `make wheels`, on hosts with no compiler and no network."""

import re
import shutil
import sys
import tarfile
import zipfile

import pytest

import phcsyncd
from tests.support import hcas
from tests.support.harness import ROOT, compile_c, need, run
from tests.support.histories import FIRST, time_of, write_nic
from tests.system.conftest import PIP, PYTHONS, for_python

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def dist(lab):
    """Build the Debian packages and the wheels, and return their folder."""
    need("dh")
    run("make", "-C", ROOT, "-j2", "deb", "wheels", f"DIST={lab.source}/dist")
    return lab.source / "dist"


@pytest.fixture(scope="module")
def staged(lab, dist, tmp_path_factory):
    """Put in /src the programs and wheels that the tests inside cannot build or fetch."""
    hcas.build(lab.source)
    compile_c(lab.source / "inline_reader", ROOT / "tests/compatibility/reader.c")
    run("dpkg-deb", "--extract", next(dist.glob("*deb12*")), tree := tmp_path_factory.mktemp("deb"))
    [library] = tree.rglob("libphcsync.so.1")
    flags = "-DPHCSYNC_SHARED", f"-I{tree}/usr/include", library
    compile_c(lab.source / "linked_reader", ROOT / "tests/compatibility/reader.c", *flags)
    [wheel] = dist.glob("*x86_64.whl")
    for version in PYTHONS.values():
        run(*PIP, "download", "--dest", lab.source / "wheels", *for_python(version), wheel)


@pytest.mark.parametrize("suite", PYTHONS)
def test_the_debian_package_and_the_wheel_install_and_run(lab, staged, suite):
    lab.container(suite, "test_wheel.py", "test_deb.py", is_installed=False)


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_a_wheel_is_manylinux_and_for_every_python(dist, arch):
    platform = f"manylinux_2_17_{arch}"
    wheel = dist / f"phcsyncd-{phcsyncd.__version__}-cp311-abi3-{platform}.whl"
    report = run(sys.executable, "-m", "auditwheel", "show", wheel).stdout
    assert f'consistent with the following platform tag: "{platform}"' in " ".join(report.split())


def test_no_step_makes_up_a_licence(dist):
    names, metadata = [], []
    for path in dist.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            names += wheel.namelist()
            metadata += [wheel.read(n).decode() for n in wheel.namelist() if "METADATA" in n]
    with tarfile.open(dist / f"phcsyncd-{phcsyncd.__version__}.tar.gz") as sdist:
        names += sdist.getnames()
    for path in dist.glob("*.deb"):  # its dependencies keep their own
        listed = run("dpkg-deb", "--contents", path).stdout.splitlines()
        names += [line for line in listed if "/vendor/" not in line]
    assert [name for name in names if re.search("(?i)licen[cs]e|copying|copyright", name)] == []
    assert len(metadata) == 2 and not re.search(r"(?m)^(Classifier: )?License", "".join(metadata))


def test_the_arm_wheel_converts_from_a_history(lab, dist, tmp_path):
    need("qemu-aarch64")
    tree = lab.built("arm", "build-arm-python.sh") / "tree"
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_17", "2014")]
    options = "--target", tmp_path / "site", *for_python(PYTHONS["bookworm"]), *platforms
    run(*PIP, "install", *options, next(dist.glob("*aarch64.whl")))
    python = shutil.which("qemu-aarch64"), "-L", tree, tree / "usr/bin/python3", "-P"
    env = {"PYTHONPATH": tmp_path / "site"}
    assert run(*python, "-c", "import os; print(os.uname().machine)").stdout == "aarch64\n"

    stamps = range(FIRST, FIRST + 99 * 250_000_000, 2_499_999)
    table = "".join(f"{line}\n" for line in ("stamp", *stamps))
    arguments = "convert", "--clock", "nic", "--history", write_nic(tmp_path / "state"), "--input=-"
    rows = run(*python, "-m", "phcsyncd", *arguments, input=table, env=env).stdout.splitlines()
    assert [row.split(",")[:2] for row in rows[1:]] == [[f"{s}", f"{time_of(s)}"] for s in stamps]
