"""Builds earlier releases from git, beside today's code."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.harness import ROOT, need, run

COMMITS = {"1.0.0": "b9c6460", "1.1.0": "ea2cb21"}


class Release(NamedTuple):
    tree: Path
    packages: Path

    @property
    def python(self):
        """It runs elsewhere, or its samplers would import today's code from this directory."""
        return ["env", "--chdir=/", f"PYTHONPATH={self.packages}", sys.executable, "-P"]

    @property
    def command(self):
        return [*self.python, "-m", "phcsyncd"]

    @property
    def include(self):
        return run(*self.python, "-c", "import phcsyncd; print(phcsyncd.get_include())").stdout[:-1]


def unpack_release(folder, version="1.0.0"):
    need("git")
    commit = COMMITS[version]
    archive = run("git", "-C", ROOT, "archive", commit, text=False, status=None)
    if archive.returncode:
        pytest.skip(f"needs a git clone that has {commit}: {os.fsdecode(archive.stderr)}")
    run("tar", "-x", "-C", folder, input=archive.stdout, text=False)
    return folder


def build_release(tmp_path_factory, version):
    tree = unpack_release(tmp_path_factory.mktemp("tree"), version)
    built = Release(tree, tmp_path_factory.mktemp("packages"))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", built.packages, built.tree)
    assert built.include.startswith(str(built.packages))
    return built


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return build_release(tmp_path_factory, "1.0.0")
