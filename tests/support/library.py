"""Builds libphcsync, and builds Go and Rust programs on it with the commands in the manual."""

import os
import re

from tests.support.harness import ROOT, need, run


def build_library(folder):
    """Build the library in `folder`. Return an environment for compiling and running with it."""
    need("pkg-config")
    run("make", "-C", ROOT, "library", f"LIBRARY={folder}/libphcsync.so.1")
    return os.environ | {"PKG_CONFIG_PATH": str(folder), "LD_LIBRARY_PATH": str(folder)}


def build_program(language, source_dir, env):
    """Build a program with the command in docs/library.md, and return the program's path.

    `source_dir` must have the same layout as examples/LANGUAGE.
    """
    need({"go": "go", "rust": "rustc"}[language])
    manual = (ROOT / "docs/library.md").read_text()
    [command] = re.findall(rf"(?m)^\(cd examples/{language} && (.*)\)$", manual)
    # Go's cache does not notice a change in a C header.
    run("sh", "-c", command, cwd=source_dir, env=env | {"GOCACHE": str(source_dir / "cache")})
    return source_dir / "convert"
