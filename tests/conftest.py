import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.harness import CPU, SIM, Daemon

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


@pytest.fixture(scope="module")
def daemon():
    """One that tests share, and so leave as it is."""
    with open_folder() as folder, Daemon(folder, SIM + CPU) as shared:
        yield shared.start("sim", "cpu")
