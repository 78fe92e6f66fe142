"""Copies of the package that a test may alter, rebuild and run other tests on."""

import os
import re
import shutil
import sys
import sysconfig

from tests.support.harness import ROOT, run

SANITIZE = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class PackageCopy:
    """A copy of the package and its tests in a folder, with an environment that imports it."""

    def __init__(self, folder):
        for name in ("phcsyncd", "tests"):
            shutil.copytree(ROOT / name, folder / name)
        shutil.copy(ROOT / "pyproject.toml", folder)
        self.folder, self.native = folder, folder / "phcsyncd/native"
        self.env = os.environ | {"PYTHONPATH": folder}

    def replace(self, path, old, new):
        """Replace text that occurs exactly once in one of the package's files."""
        self.substitute(path, re.escape(old), lambda _: new)

    def substitute(self, path, pattern, replacement):
        """Replace the one match of a regular expression in one of the package's files."""
        file = self.folder / "phcsyncd" / path
        text, count = re.subn(pattern, replacement, file.read_text())
        assert count == 1, f"{path} has {count} matches of {pattern}; update the test"
        file.write_text(text)

    def build(self, *flags, extension="_core"):
        """Rebuild the copy's C extension with these additional compiler flags."""
        includes = [f"-I{sysconfig.get_path('include')}", f"-I{self.native}/include"]
        output = self.native / f"{extension}.abi3.so"
        sources = output.parent.glob("*.c")
        run("gcc", "-O1", "-shared", "-fPIC", *flags, *includes, *sources, "-o", output)

    def sanitize(self, extension="_core"):
        """Rebuild the extension with ASan and UBSan, and make `python` run with them.

        Python's own allocator is turned off, so that ASan sees an overrun at either end of any
        buffer.
        """
        self.build(*SANITIZE, extension=extension)
        runtime = run("gcc", "-print-file-name=libasan.so").stdout.strip()
        self.env |= {
            "LD_PRELOAD": runtime,
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONMALLOC": "malloc",
        }
        assert str(self.folder) in self.python("-c", "import phcsyncd; print(phcsyncd)").stdout

    def python(self, *arguments, **options):
        """Run the Python interpreter on the copy, with the options of `harness.run`."""
        return run(sys.executable, *arguments, env=self.env, cwd=self.folder, **options)
