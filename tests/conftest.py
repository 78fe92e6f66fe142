import contextlib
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

with contextlib.suppress(ImportError):  # the guest has no Hypothesis, and needs none
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may skip in CI: {report.longrepr}"
    return report


@contextlib.contextmanager
def open_folder():
    """Unlike tmp_path, it is short enough for a socket, and other users may enter it."""
    path = Path(tempfile.mkdtemp(prefix="phc-"))
    path.chmod(0o755)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def new_daemon():
    """Makes daemons, each with its own directories, and stops them afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(
            Daemon(stack.enter_context(open_folder()), *a, **k)
        )


@pytest.fixture
def host():
    with open_folder() as folder:
        yield Host(folder)


@pytest.fixture
def on_host(host, new_daemon):
    """Makes a daemon that sees the made-up host's devices."""
    return lambda config="", **options: new_daemon(config, env=host.env, **options)


@pytest.fixture(scope="module")
def daemon():
    """One that tests share, and so leave as it is."""
    with open_folder() as folder, Daemon(folder, SIM + CPU) as shared:
        yield shared.start("sim", "cpu")


@pytest.fixture(scope="session")
def convert_in_c(tmp_path_factory):
    program = compile_c(tmp_path_factory.mktemp("c") / "convert", ROOT / "tests/c/convert.c")

    def convert(daemon, name, stamps):
        lines = run(program, daemon.runtime_dir, name, input="\n".join(map(str, stamps))).stdout
        return [Time(*map(int, line.split())) for line in lines.splitlines()]

    return convert


@pytest.fixture
def check_every_route(convert_in_c):
    """Holds the socket and both readers to the truth and to each other. Returns the bounds."""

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
    pytest.importorskip(
        "pyverbs.device", reason="needs python3-pyverbs; `make deps`, then `make clean`"
    )
    return hcas.build(tmp_path_factory.mktemp("verbs"))


@pytest.fixture
def rig(binaries, tmp_path):
    with hcas.running(binaries, tmp_path / "hca") as env:
        yield env
