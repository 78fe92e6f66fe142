"""Copies of the package that a test may alter, rebuild and run other tests on."""

import os
import shutil
import sys
import sysconfig

from tests.harness import ROOT, run


class Copy:
    def __init__(self, folder):
        for name in ("phcsyncd", "tests"):
            shutil.copytree(ROOT / name, folder / name)
        shutil.copy(ROOT / "pyproject.toml", folder)
        self.folder, self.native = folder, folder / "phcsyncd/native"
        self.env = os.environ | {"PYTHONPATH": folder}

    def replace(self, path, old, new):
        file = self.folder / "phcsyncd" / path
        text = file.read_text()
        assert text.count(old) == 1, f"{path} has changed; say anew what is to be altered"
        file.write_text(text.replace(old, new))

    def build(self, *flags):
        includes = [f"-I{sysconfig.get_path('include')}", f"-I{self.native}/include"]
        sources, output = self.native.glob("*.c"), self.native / "_core.abi3.so"
        run("gcc", "-O1", "-shared", "-fPIC", *flags, *includes, *sources, "-o", output)

    def python(self, *arguments, **options):
        return run(sys.executable, *arguments, env=self.env, cwd=self.folder, **options)
