"""Adding a kind of source or a file format takes one new file and one line in a registry."""

import json
import os

import pytest

from phcsyncd.sources.registry import identity_of, plan_of
from tests.support.converting import HISTORY
from tests.support.copies import PackageCopy
from tests.support.harness import COMMAND, bracket, raw_ns, run, settled
from tests.support.histories import FIRST, T0

AHEAD = """
from time import CLOCK_MONOTONIC_RAW, clock_gettime_ns

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.kind import ConfigKey, StandaloneSourceKind

AHEAD_NS = ConfigKey("ahead_ns", default=0, least=0, most=10**12)


class Ahead(StandaloneSourceKind):
    name = "ahead"
    keys = (AHEAD_NS,)
    counter = Counter(10**6, 63, 63)

    def open(self, plan):
        self._ahead_ns = AHEAD_NS.value_in(plan)
        return self

    def read(self):
        before_ns, at_ns, after_ns = (clock_gettime_ns(CLOCK_MONOTONIC_RAW) for _ in range(3))
        return [Reading(before_ns, at_ns + self._ahead_ns, after_ns)]

    def close(self):
        pass
"""

ROUTE = """
from phcsyncd.sources.kind import ConfigKey, DeviceSourceKind
from phcsyncd.sources.simulated import Counter, SimulatedSource

WIDTH = ConfigKey("width", default=40, least=32, most=64)


class Toy(DeviceSourceKind):
    name, rank, why, keys = "toy", 0, "it is a toy", (WIDTH,)

    @classmethod
    def suits(cls, device):
        return True

    def open(self, plan, device):
        bits = WIDTH.value_in(plan)
        return SimulatedSource(Counter(10**5, bits, bits), drift_ppb=0)
"""

WORDS = """
from phcsyncd.formats.cells import RowSyntax, RowText
from phcsyncd.formats.codec import TableBatch, TableFormat, TableSchema
from phcsyncd.formats.table import parse_cells


def read(file, wanted, reject):
    words = b"".join(file.lines()).decode().split()
    column = parse_cells(words, lambda row: f"word {row + 1}")
    rows = RowText.new(len(words), RowSyntax(" "))
    yield TableBatch([column], rows, table_schema=TableSchema(("word",), ("word",), "words"))


WORDS = TableFormat("words", lambda file: file.suffix == ".words", read, is_text=True)
"""


@pytest.fixture
def add(tmp_path):
    """Return a function that adds a module to a registry, in a copy of the package.

    The function returns the command that runs that copy.
    """

    def add(package, text, last, name):
        copy = PackageCopy(tmp_path / "copy")
        (copy.folder / f"phcsyncd/{package}/new.py").write_text(text)
        line = f'__import__("phcsyncd.{package}.new", fromlist="*").{name},'
        copy.replace(f"{package}/registry.py", f"    {last},\n", f"    {last},\n    {line}\n")
        return ["env", f"PYTHONPATH={copy.folder}", *COMMAND]

    return add


def test_a_new_standalone_source_works_in_the_daemon_doctor_and_config(add, new_daemon):
    command = add("sources", AHEAD, "simulated.SimulatedKind", "Ahead")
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


def test_a_new_device_source_is_discovered_and_its_keys_have_defaults(add, tmp_path):
    command = add("sources", ROUTE, "simulated.SimulatedKind", "Toy")
    (tmp_path / "sys/class/infiniband/toy_0").mkdir(parents=True)
    env = os.environ | {"SYSFS_PATH": tmp_path / "sys", "PHCSYNCD_RUNTIME_DIR": tmp_path / "run"}
    [device] = json.loads(run(*command, "doctor", "--json", env=env).stdout)["devices"]
    assert (device["source"], device["stamp_bits"]) == ("toy", 40)

    trace, config = tmp_path / "trace.csv", tmp_path / "config.toml"
    config.write_text('[[clock]]\nname = "toy_0"\ndevice = "toy_0"\nsource = "toy"\nwidth = 50\n')
    record = [*command, "record", "--clock", "toy_0", "--seconds", "0.2", "--output", trace]
    for more, bits in (([], 40), (["--config", config], 50)):
        run(*record, *more, env=env)
        assert f"# stamp_bits={bits}\n" in trace.read_text()


def test_a_new_source_cannot_redefine_another_sources_key(add, tmp_path):
    command = add(
        "sources", AHEAD.replace('"ahead_ns"', '"bits"'), "simulated.SimulatedKind", "Ahead"
    )
    (tmp_path / "empty.toml").touch()
    done = run(*command, "check-config", tmp_path / "empty.toml", status=1)
    assert "ahead's key `bits` is another kind's" in done.stderr


@pytest.mark.parametrize(
    ("identity", "is_known"),
    [
        ("cpu", True),
        ("simulated/156250/-5/48", True),
        ("simulated/0/0/48", False),
        ("simulated/156250/0/65", False),
        ("simulated/156250/0", False),
        ("simulated.phc/-5", True),
        ("simulated.phc/" + "9" * 19, False),
        ("cpu/1", False),
    ],
)
def test_an_identity_leads_back_to_its_plan(identity, is_known):
    plan = plan_of("name", identity)
    assert (plan and identity_of(plan)) == (identity if is_known else None)


def test_a_new_file_format_is_selected_by_suffix_or_by_name(add, tmp_path):
    command = add("formats", WORDS, "pcap.PCAP", "WORDS")
    (tmp_path / "a.words").write_text(f"{FIRST} {FIRST + 1}")
    convert = [*command, "convert", "--clock", "nic", "--history", HISTORY, "--input"]
    lines = run(*convert, tmp_path / "a.words").stdout.splitlines()
    assert [int(line.split()[0]) for line in lines] == [T0, T0 + 4]
    done = run(*convert, "-", "--format", "words", input=f"{FIRST} x", status=3)
    assert "word 2: 'x' is not a stamp" in done.stderr and "1 settled, 1 invalid" in done.stderr
    # A text format, wherever it is listed, takes nothing from the binary ones.
    (tmp_path / "a.u64").write_bytes(FIRST.to_bytes(8, "little"))
    assert f"{FIRST},{T0}," in run(*convert, tmp_path / "a.u64").stdout
