"""Settings and fixtures that all the tests share. Other shared code is in tests/support."""

import contextlib
import gc
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from phcsyncd import Status, Time
from tests.support import hcas
from tests.support.harness import CPU, ROOT, SIM, Daemon, compile_c, run, settled
from tests.support.nics import Host

# A time with no zone is refused on a host that is not on UTC, and tests must pass on any host.
os.environ["TZ"] = "UTC"
time.tzset()

with contextlib.suppress(ImportError):  # the QEMU guest lacks Hypothesis, and needs none
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_finish():
    """Keep the garbage collector from walking the imported libraries throughout the run."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn a skip into a failure in CI, where every tool that a test needs must be installed."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may skip in CI: {report.longrepr}"
    return report


@contextlib.contextmanager
def open_folder():
    """Yield a temporary folder that other users may enter.

    Unlike `tmp_path`, its path is also short enough for a Unix socket's address.
    """
    path = Path(tempfile.mkdtemp(prefix="phc-"))
    path.chmod(0o755)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def new_daemon():
    """A function that returns a new, unstarted `Daemon`, which is stopped after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(
            Daemon(stack.enter_context(open_folder()), *a, **k)
        )


@pytest.fixture
def host():
    """An emulated host, to which the test adds NICs."""
    with open_folder() as folder:
        yield Host(folder)


@pytest.fixture
def on_host(host, new_daemon):
    """A function like `new_daemon`, whose daemons see the devices of the emulated `host`."""
    return lambda config="", **options: new_daemon(config, env=host.env, **options)


@pytest.fixture(scope="module")
def daemon():
    """A running daemon with the clocks `sim` and `cpu`.

    The tests of a module share it, so they must not stop or reconfigure it.
    """
    with open_folder() as folder, Daemon(folder, SIM + CPU) as shared:
        yield shared.start("sim", "cpu")


@pytest.fixture(scope="session")
def convert_in_c(tmp_path_factory):
    """A function that converts stamps of a daemon's clock with the C reader."""
    program = compile_c(tmp_path_factory.mktemp("c") / "convert", ROOT / "tests/c/convert.c")

    def convert(daemon, name, stamps):
        lines = run(program, daemon.runtime_dir, name, input="\n".join(map(str, stamps))).stdout
        return [Time(*map(int, line.split())) for line in lines.splitlines()]

    return convert


@pytest.fixture
def check_every_route(convert_in_c):
    """A function that checks the answers for some stamps, and returns their bounds.

    The Python reader, its batches, the socket and the C reader must all give the same settled
    answers, and each answer must contain its true time.
    """

    def check(daemon, name, truths):
        stamps = [truth.stamp for truth in truths]
        with daemon.open(name) as clock, daemon.connect() as client:
            settled(clock, truths[-1])
            answers = [clock.convert(stamp) for stamp in stamps]
            assert answers == list(clock.convert_many(stamps)) == list(client.convert(name, stamps))
        assert answers == convert_in_c(daemon, name, stamps)
        assert {answer.status for answer in answers} == {Status.SETTLED}
        assert [(t, a) for t, a in zip(truths, answers, strict=True) if not t.admits(a)] == []
        return [answer.bound_ns for answer in answers]

    return check


@pytest.fixture(scope="session")
def binaries(tmp_path_factory):
    """The folder of the compiled verbs rig. The test is skipped if pyverbs is missing."""
    pytest.importorskip(
        "pyverbs.device", reason="needs python3-pyverbs; `make deps`, then `make clean`"
    )
    return hcas.build(tmp_path_factory.mktemp("verbs"))


@pytest.fixture
def rig(binaries, tmp_path):
    """The environment variables with which a program sees the emulated RDMA adapters."""
    with hcas.running(binaries, tmp_path / "hca") as env:
        yield env
