import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import phcsyncd
from tests.conftest import open_folder
from tests.harness import ROOT, cli, need, needs_root, run, scrape

pytestmark = [pytest.mark.timeout(1800), needs_root]


def mirror_mounts(tmp_path):
    """Let the build reach packages as this host does, if that takes a private CA."""
    bundle = os.environ.get("PIP_CERT")
    if not bundle:
        return []
    (tmp_path / "pip.conf").write_text("[global]\ncert = /run/ca.pem\n")
    return ["-v", f"{bundle}:/run/ca.pem:ro", "-v", f"{tmp_path}/pip.conf:/etc/pip.conf:ro"]


def descendants(pid):
    for task in Path(f"/proc/{pid}/task").iterdir():
        for child in map(int, (task / "children").read_text().split()):
            yield child
            with contextlib.suppress(FileNotFoundError):
                yield from descendants(child)


def test_the_images_entry_point_serves_a_client_outside_it(tmp_path, monkeypatch):
    need("buildah", "mmdebstrap")
    storage = tmp_path / "storage.conf"
    storage.write_text(
        f'[storage]\ndriver="vfs"\ngraphroot="{tmp_path}/g"\nrunroot="{tmp_path}/r"\n'
    )
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(storage))
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    run(ROOT / "tests/rigs/lab/build-base-image.sh")
    run(
        "buildah",
        "bud",
        "--pull-never",
        "--format=docker",
        *mirror_mounts(tmp_path),
        "-t",
        "app",
        ROOT,
    )
    config = json.loads(run("buildah", "inspect", "--type=image", "app").stdout)["Docker"]["config"]
    container = run("buildah", "from", "--pull-never", "app").stdout.strip()
    uid = int(config["User"].split(":")[0])
    assert uid != 0

    with open_folder() as shared:
        os.chown(shared, uid, uid)
        inside = ["buildah", "run", "-v", f"{shared}:/run/phcsyncd", container, "--"]
        run(*inside, "/opt/phcsyncd/bin/python", "-c", "import pyverbs.device")
        health_check = [*inside, *config["Healthcheck"]["Test"][1:]]
        run(*health_check, status=1)
        socket.create_server(("127.0.0.1", 19588)).close()  # it is free, so what answers is ours
        process = subprocess.Popen([*inside, *config["Entrypoint"], *config["Cmd"]])
        try:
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
            assert (shared / "phcsyncd.sock").stat().st_uid == uid
            assert ("drift_ratio", "cpu") in scrape(19588)
            assert "00000000:4C84" in Path("/proc/net/tcp").read_text()  # on every address
            run(*health_check)
        finally:
            for pid in list(descendants(process.pid)):
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    if os.stat(f"/proc/{pid}").st_uid == uid:
                        os.kill(pid, signal.SIGTERM)
            process.wait(60)
    run("buildah", "rm", "--all")
    run("buildah", "rmi", "--all", "--force")
