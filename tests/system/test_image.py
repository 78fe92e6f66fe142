"""The container image: its entry point, its health check and its reach to time daemons."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import phcsyncd
from tests.conftest import open_folder
from tests.support.harness import SIM, Truth, cli, needs_root, run, scrape, simulated, wait_for
from tests.support.ptp4l import StandInPtp4l
from tests.support.time_daemons import Chronyd, utc_config

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800), needs_root]


def descendants(pid):
    """Yield the id of every descendant of a process."""
    for task in Path(f"/proc/{pid}/task").iterdir():
        for child in map(int, (task / "children").read_text().split()):
            yield child
            with contextlib.suppress(FileNotFoundError):
                yield from descendants(child)


class Image:
    """The built image's config, and a container made from it."""

    def __init__(self):
        about = json.loads(run("buildah", "inspect", "--type=image", "app").stdout)
        self.config = about["Docker"]["config"]
        self.container = run("buildah", "from", "--pull-never", "app").stdout.strip()
        self.uid = int(self.config["User"].split(":")[0])
        assert self.uid != 0

    def inside(self, *options):
        """Return the prefix of a command that is to run in the container."""
        return ["buildah", "run", *options, self.container, "--"]

    def _container_pids(self, process):
        for pid in list(descendants(process.pid)):
            with contextlib.suppress(FileNotFoundError):
                if os.stat(f"/proc/{pid}").st_uid == self.uid:
                    yield pid

    @contextlib.contextmanager
    def running(self, inside, *arguments):
        """Run the entry point, and yield a function that lists the container's processes."""
        socket.create_server(("127.0.0.1", 19588)).close()  # check that the port is free
        command = [*self.config["Entrypoint"], *self.config["Cmd"], *arguments]
        process = subprocess.Popen([*inside, *command])
        try:
            yield lambda: list(self._container_pids(process))
        finally:
            for pid in self._container_pids(process):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
            process.wait(60)


@pytest.fixture(scope="module")
def image(image_store):
    """Return the built image."""
    return Image()


def test_the_images_entry_point_serves_a_client_outside_it(image):
    with open_folder() as shared:
        os.chown(shared, image.uid, image.uid)
        inside = image.inside("-v", f"{shared}:/run/phcsyncd")
        run(*inside, "/opt/phcsyncd/bin/python", "-c", "import pyverbs.device")
        health_check = [*inside, *image.config["Healthcheck"]["Test"][1:]]
        run(*health_check, status=1)
        with image.running(inside):
            with phcsyncd.open("cpu", runtime_dir=shared, wait=120) as clock:
                now = json.loads(
                    cli("now", "--clock", "cpu", "--json", "--runtime-dir", shared).stdout
                )
                answer = clock.convert(int(now["stamp"]))
            assert (
                abs(answer.time_ns - int(now["time"]["time_ns"]))
                <= answer.bound_ns + now["time"]["bound_ns"]
            )
            cli("doctor", "--runtime-dir", shared)
            assert (shared / "phcsyncd.sock").stat().st_uid == image.uid
            assert ("drift_ratio", "cpu") in scrape(19588)
            assert listening(19588) == ["127.0.0.1:19588"]
            run(*health_check)


def listening(port):
    """Return the local address of each socket that listens on a TCP port."""
    lines = run("ss", "--no-header", "-ltn", f"sport = :{port}").stdout.splitlines()
    return [line.split()[3] for line in lines]


@pytest.mark.parametrize(
    ("options", "address"),
    [([], "127.0.0.2:19588"), (["--metrics", "[::1]:19588"], "[::1]:19588")],
)
def test_the_image_serves_metrics_where_a_config_or_an_option_says(image, options, address):
    with open_folder() as shared:
        os.chown(shared, image.uid, image.uid)
        (shared / "config").write_text(f'metrics = "127.0.0.2:19588"\n{SIM}[utc]\nsource = "none"')
        inside = image.inside("-v", f"{shared}:{shared}")
        with image.running(inside, "--config", shared / "config", *options):
            assert wait_for(lambda: listening(19588), timeout_s=120) == [address]


@contextlib.contextmanager
def with_no_capability(image, shared, config):
    """Run the image with every capability dropped, until it is synchronised to UTC.

    Yield the daemon's UTC status, a stamp's answer in UTC, and that stamp's truth.
    """
    os.chown(shared, image.uid, image.uid)
    (shared / "config").write_text(SIM + config)
    inside = image.inside("--cap-drop=all", "-v", f"{shared}:{shared}")
    with (
        image.running(inside, "--config", shared / "config", "--runtime-dir", shared) as pids,
        phcsyncd.open("sim", runtime_dir=shared, wait=120) as clock,
        phcsyncd.connect(runtime_dir=shared) as client,
    ):
        utc = wait_for(lambda: (utc := client.utc())["state"] == "synchronised" and utc)
        truth = simulated()
        yield utc, clock.convert(truth.stamp, to="utc"), truth
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids()]
        assert statuses and all(re.search(r"CapEff:\s+0+\n", status) for status in statuses)


def test_the_image_gets_its_bound_from_the_hosts_chronyd(image):
    ahead_ns = 5_000_000
    with (
        Chronyd.local() as server,
        Chronyd.following(server, ahead_ns / 1e9) as chronyd,
        open_folder() as shared,
        with_no_capability(image, shared, utc_config(chronyd.port)) as (utc, answer, truth),
    ):
        assert (utc["source"], utc["reference"]) == ("chrony", "127.0.0.1")
        assert Truth(truth.stamp, *(ns + ahead_ns for ns in truth[1:])).admits(answer)


def test_the_image_gets_its_bound_from_a_ptp4l_outside_it(image):
    with open_folder() as shared, StandInPtp4l(shared / "ptp4lro") as ptp4l:
        os.chmod(ptp4l.path, 0o666)
        ptp4l.set(utc_offset_s=37)
        keys = f'address = "{ptp4l.path}"\ndomain = 7\nclock = "CLOCK_REALTIME"\n'
        config = f'[utc]\nsource = "ptp4l"\n{keys}'
        with with_no_capability(image, shared, config) as (utc, answer, truth):
            assert utc["reference"] == "020000.fffe.000001" and truth.admits(answer)
