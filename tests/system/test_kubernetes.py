"""The DaemonSet and the reader pod, on a real one-node cluster in the guest."""

import shutil

import pytest

import phcsyncd
from tests.support.harness import need, run

pytestmark = [pytest.mark.release, pytest.mark.timeout(3000)]


def test_the_manifests_work_on_a_real_cluster(lab, image_store):
    need("micromamba")
    programs = lab.built("kubernetes-programs", "fetch-kubernetes.sh")
    shutil.copytree(programs / "bin", lab.source / "bin")
    pause = run("buildah", "from", "scratch").stdout.strip()
    run("buildah", "add", pause, shutil.which("busybox"), "/sleep")
    run("buildah", "config", '--entrypoint=["/sleep", "2147483647"]', pause)
    run("buildah", "commit", "--rm", pause, "pause")
    for image, name in (("pause", "pause:lab"), ("app", f"phcsyncd:{phcsyncd.__version__}")):
        archive = f"docker-archive:{lab.source}/{image}.tar:docker.io/library/{name}"
        run("buildah", "push", image, archive)
    settings = {"GUEST_MEMORY_MB": "4096", "GUEST_CPU": "max"}
    lab.guest("6.12-amd64", "test_cluster.py", tree="kubernetes", **settings)
