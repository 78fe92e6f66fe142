"""Rules of the package's structure that neither ruff nor the import contracts can check."""

import ast
import collections
import functools

from tests.support.harness import ROOT


@functools.cache
def modules():
    """Return the syntax tree of each of the package's modules, by its path."""
    paths = sorted((ROOT / "phcsyncd").rglob("*.py"))
    assert len(paths) > 100
    return {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in paths}


def test_every_module_begins_by_saying_what_it_is_for():
    assert [path for path, tree in modules().items() if not ast.get_docstring(tree)] == []


def test_no_two_classes_have_one_name():
    paths = collections.defaultdict(list)
    for path, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                paths[node.name.lstrip("_")].append(path)
    assert {name: found for name, found in paths.items() if len(found) > 1} == {}
