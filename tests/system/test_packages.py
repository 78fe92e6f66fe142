"""`make deb`, `make rpm` and `make wheels`, on hosts with no compiler and no network."""

import os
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
from tests.system.conftest import PIP, PYTHONS, TREES, for_python

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def dist(lab):
    """Build the Debian and RPM packages and the wheels, and return their folder."""
    need("dh", "rpmbuild")
    run("make", "-C", ROOT, "-j2", "deb", "rpm", "wheels", f"DIST={lab.source}/dist")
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


def rpm_files(dist):
    """Return the path of every file and link in the RPM packages."""
    query = "--queryformat", "[%{FILEMODES:perms} %{FILENAMES}\n]"
    lines = run("rpm", "--query", *query, "--package", *dist.glob("*.rpm")).stdout.splitlines()
    return [line.split(maxsplit=1)[1] for line in lines if not line.startswith("d")]


def test_the_rpms_hold_what_the_debian_package_does(dist):
    moves = {
        "^/lib/": "/usr/lib/",
        r"/lib/\w+-linux-gnu/": "/lib64/",
        "/lib/python3/dist-packages/": "/lib64/phcsyncd/modules/",
        "/lib/phcsyncd/": "/lib64/phcsyncd/",
        "/vendor-completions/": "/site-functions/",
    }
    listed = run("dpkg-deb", "--contents", next(dist.glob("*deb12*"))).stdout
    paths = re.findall(r"(?m)^[^d].*? \.(/\S+)", listed)
    for old, new in moves.items():
        paths = [re.sub(old, new, path) for path in paths]
    assert len(paths) > 500
    assert set(paths) - set(rpm_files(dist)) == {"/usr/share/doc/phcsyncd/changelog.gz"}


def test_rpmlint_finds_no_error_once_the_rpms_are_signed(dist, tmp_path):
    """rpmlint runs with no config and no filter. It only warns of the missing licence."""
    need("rpmlint", "rpmsign", "gpg2", "gpgconf")
    env = os.environ | {"HOME": str(tmp_path), "GNUPGHOME": str(tmp_path)}
    (tmp_path / ".rpmmacros").write_text(f"%_dbpath {tmp_path}/keys\n")
    packages = [shutil.copy(path, tmp_path) for path in dist.glob("*.rpm")]

    def errors():
        output = run("rpmlint", *packages, env=env, status=None).stdout
        assert "2 packages and 0 specfiles checked" in output
        assert output.count("W: invalid-license NOASSERTION") == 2
        return re.findall(r"(?m): E: (.*)", output)

    assert errors() == ["no-signature"] * 2
    try:
        run(
            "gpg2", "--batch", "--passphrase=", "--quick-generate-key", "tester", "rsa2048", env=env
        )
        run("gpg2", "--armor", "--output", tmp_path / "key", "--export", env=env)
        run("rpmsign", "--addsign", "--key-id", "tester", *packages, env=env)
    finally:
        run("gpgconf", "--kill", "gpg-agent", env=env)
    run("rpmkeys", "--import", tmp_path / "key", env=env)
    assert errors() == []


@pytest.fixture(scope="module")
def staged_for_rpm(lab, dist, staged, tmp_path_factory):
    """Put in /src a later release, Python 3.12, and the stand-ins for RHEL 9's own packages."""
    need("micromamba")  # No release of Debian has Python 3.12.
    work = tmp_path_factory.mktemp("rpm")
    run("tar", "-xf", next(dist.glob("*.tar.gz")), "-C", work)
    tree = next(work.iterdir()).rename(work / "phcsyncd-9.0.0")
    run("sed", "-i", f"s/{phcsyncd.__version__}/9.0.0/", tree / "phcsyncd/__init__.py")
    (tree / "phcsyncd/later").mkdir()
    (tree / "phcsyncd/later/__init__.py").write_text('"""Only this release has it."""\n')
    (lab.source / "next").mkdir()
    run("tar", "-czf", sdist := lab.source / f"next/{tree.name}.tar.gz", "-C", work, tree.name)
    run(ROOT / "packages/build-rpm.sh", sys.executable, sdist)

    places = f"--define=_topdir {work}", f"--define=_rpmdir {lab.source}/el9"
    run("rpmbuild", "-bb", *places, ROOT / "tests/data/el9.spec")
    channel = "--channel", "conda-forge", "--override-channels"
    prefix = "--prefix", lab.source / "python3.12"
    run("micromamba", "create", "--quiet", "--yes", *prefix, *channel, "python=3.12")
    # RHEL's Python looks in this folder by itself.
    own = "import site; site.addsitedir('/usr/lib64/python3.12/site-packages')\n"
    (lab.source / "python3.12/lib/python3.12/site-packages/el9.pth").write_text(own)


def test_the_rpms_install_upgrade_and_are_removed(lab, staged_for_rpm, monkeypatch):
    monkeypatch.setitem(TREES, "rpm", ("bookworm", "rpm,man-db"))
    lab.container("rpm", "test_rpm.py", is_installed=False)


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
    names += [path for path in rpm_files(dist) if "/vendor/" not in path]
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
