"""Builds libphcsync, and programs on it in the way that the manual says."""

import os
import re

from tests.support.harness import ROOT, need, run


def build_library(folder):
    """Return the environment in which compilers and programs find it."""
    need("pkg-config")
    run("make", "-C", ROOT, "library", f"LIBRARY={folder}/libphcsync.so.1")
    return os.environ | {"PKG_CONFIG_PATH": str(folder), "LD_LIBRARY_PATH": str(folder)}


def build_program(language, source_dir, env):
    """`source_dir` is laid out as examples/LANGUAGE is. Return the program."""
    need({"go": "go", "rust": "rustc"}[language])
    manual = (ROOT / "docs/library.md").read_text()
    [command] = re.findall(rf"(?m)^\(cd examples/{language} && (.*)\)$", manual)
    # Go's cache does not notice a change in a C header.
    run("sh", "-c", command, cwd=source_dir, env=env | {"GOCACHE": str(source_dir / "cache")})
    return source_dir / "convert"
