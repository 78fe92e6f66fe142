"""The man pages, as `man` shows them."""

import os
import re
import sys

import pytest

from tests.support.harness import ROOT, cli, need, run


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Build the man pages, and return each page's text, without line breaks, by its name."""
    need("man", "lexgrog")
    folder, texts = tmp_path_factory.mktemp("man"), {}
    run(sys.executable, ROOT / "packages/man_pages.py", folder)
    for path in folder.glob("man?/*"):
        shown = run("man", "--warnings", "-l", path, env=os.environ | {"LC_ALL": "C.UTF-8"})
        assert shown.stderr == "" and f'"{path.stem} - ' in run("lexgrog", path).stdout
        texts[path.stem] = " ".join(shown.stdout.split())
    return texts


def helps(*words):
    """Yield the page name and the --help text of a command and of each of its subcommands."""
    text = cli(*words, "--help").stdout
    own, _, commands = text.partition("\nCommands:\n")
    yield "-".join(["phcsyncd", *words]), own
    for name in re.findall(r"(?m)^  ([a-z-]+)  ", commands):
        yield from helps(*words, name)


def test_each_command_has_a_page_with_all_of_its_help(pages):
    found = dict(helps())
    assert {*found, "phcsyncd.toml"} == set(pages) and "phcsyncd-history-audit" in found
    for name, text in found.items():
        for option in re.split(r"\n  (?=-)", text.partition("\nOptions:")[2])[1:]:
            _flags, meaning = re.split(r"\s{2,}", option, maxsplit=1)
            assert not meaning.startswith("["), f"{name} does not say what {option} is for"
            assert "".join(option.split()) in pages[name].replace(" ", "")


def test_the_configs_page_has_every_key_of_the_example_and_its_default(pages):
    example, page = (ROOT / "config/phcsyncd.toml").read_text(), pages["phcsyncd.toml"]
    keys = set(re.findall(r"(?m)^(?:# +)?(\w+) = ", example))
    assert len(keys) > 20 and [key for key in keys if not re.search(f" {key} [A-Za-z]", page)] == []
    for table, section in zip(example.split("\n[utc]\n"), page.split(" [utc] "), strict=True):
        for key, value in re.findall(r"(?m)^(\w+) = (\S+)", table):
            assert re.search(rf" {key} [A-Z].*?The default is (\S+)\. ", section)[1] == value
    assert "At least 1. At most 128." in page
