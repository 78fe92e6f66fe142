"""A new kind of source, and a new file format, are each one file and one line."""

import json

import pytest

from tests.converting import HISTORY
from tests.copies import Copy
from tests.harness import COMMAND, bracket, raw_ns, run, settled
from tests.histories import FIRST, T0

AHEAD = """
from time import CLOCK_MONOTONIC_RAW, clock_gettime_ns

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.kind import ClockPlan, Key, Standalone


class Ahead(Standalone):
    name = "ahead"
    keys = (Key("ahead_ns", default=0, least=0, most=10**12),)
    counter = Counter(10**6, 63, 63)

    def open(self, plan):
        self._ahead_ns = plan.options["ahead_ns"]
        return self

    def read(self):
        before_ns, at_ns, after_ns = (clock_gettime_ns(CLOCK_MONOTONIC_RAW) for _ in range(3))
        return [Reading(before_ns, at_ns + self._ahead_ns, after_ns)]

    def close(self):
        pass

    @classmethod
    def identity(cls, plan):
        return f"ahead/{plan.options['ahead_ns']}"

    @classmethod
    def plan_of(cls, name, identity):
        kind, _, ahead_ns = identity.partition("/")
        if kind == cls.name:
            return ClockPlan(name, kind, options={"ahead_ns": int(ahead_ns)})
"""

WORDS = """
from phcsyncd.formats.codec import Batch, TableFormat
from phcsyncd.formats.table import parse_cells


def read(file, wanted, reject):
    for text in file.texts():
        column = parse_cells(text.split(), lambda row: f"word {row + 1}")
        yield Batch([column], lambda answers: file.encode(" ".join(map(str, answers[0].time_ns))))


WORDS = TableFormat("words", lambda file: file.suffix == ".words", read, is_text=True)
"""


@pytest.fixture
def add(tmp_path):
    """Adds a module to a package's registry, and returns the command that then has it."""

    def add(package, text, last, name):
        copy = Copy(tmp_path / "copy")
        (copy.folder / f"phcsyncd/{package}/new.py").write_text(text)
        line = f'__import__("phcsyncd.{package}.new", fromlist="*").{name},'
        copy.replace(f"{package}/registry.py", f"    {last},\n", f"    {last},\n    {line}\n")
        return ["env", f"PYTHONPATH={copy.folder}", *COMMAND]

    return add


def test_a_new_kind_of_source(add, new_daemon):
    command = add("sources", AHEAD, "simulated.Simulated", "Ahead")
    config = '[[clock]]\nname = "new"\nsource = "ahead"\nahead_ns = 7000000000\n'
    daemon = new_daemon(config, command=command).start("new")
    truth = bracket(raw_ns, lambda ns: ns + 7 * 10**9)
    assert truth.admits(settled(daemon.open("new"), truth))
    assert daemon.clocks()["new"]["source"] == "ahead"
    [checked] = json.loads(run(*command, "doctor", "--json", env=daemon.env).stdout)["clocks"]
    assert (checked["checked"], checked["wrong"]) == (32, 0)
    daemon.config.write_text(config.replace('"ahead"', '"cpu"'))
    refusal = run(*command, "check-config", daemon.config, status=1).stderr
    assert "`ahead_ns` has no meaning" in refusal


def test_a_new_file_format(add, tmp_path):
    command = add("formats", WORDS, "pcap.PCAP", "WORDS")
    (tmp_path / "a.words").write_text(f"{FIRST} {FIRST + 1}")
    convert = [*command, "convert", "--clock", "nic", "--history", HISTORY, "--input"]
    assert run(*convert, tmp_path / "a.words").stdout == f"{T0} {T0 + 4}"
    done = run(*convert, "-", "--format", "words", input=f"{FIRST} x", status=3)
    assert "word 2: 'x' is not a stamp" in done.stderr and "1 settled, 1 invalid" in done.stderr
