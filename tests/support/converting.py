"""Runs the file converters in this process, over the history in tests/data."""

import io
import re
import zlib

import pytest

from phcsyncd.cli.convert import command
from phcsyncd.convert.captures import CaptureClocks, CaptureConverter
from phcsyncd.convert.clocks import Axes, store_opener
from phcsyncd.convert.converter import Findings, InputSettings
from phcsyncd.convert.resolution import StampFormat
from phcsyncd.convert.tables import InputTable, TableClocks, TableOptions, convert_tables
from phcsyncd.formats.codec import CaptureFormat
from phcsyncd.formats.input_file import Dialect, InputFile
from phcsyncd.formats.registry import recognise
from tests.support.harness import ROOT
from tests.support.histories import FIRST

HISTORY = ROOT / "tests/data/history-v1.phch"
CONVERT = ["convert", "--clock", "nic", "--history", HISTORY]
#: That history names no host, so its boot stands for one.
AXIS = f"realtime::{zlib.crc32(b'boot-a'):08x}"


def filled(text):
    """@ is a stamp, OK its answer, and NEW the headings that the column `ts` gains.

    An answer with no time gets its blank axis.
    """
    return (
        re.sub(r",,,(blank|invalid|out_of_range)", r"\g<0>,", text)
        .replace("@", str(FIRST))
        .replace("OK", f"1700000000123456789,100,settled,{AXIS}")
        .replace("NEW", "ts_time_ns,ts_bound_ns,ts_status,ts_axis")
    )


def here(*arguments, status=0):
    """Runs `convert` on files in this process, which has pyarrow loaded already."""
    with pytest.raises(SystemExit) as end:
        command.main(["--history", str(HISTORY), *map(str, arguments)], standalone_mode=False)
    assert end.value.code == status


def convert(data, *columns, name="file", clock="nic", writer="", all_hardware=False, **dialect):
    file = InputFile(io.BytesIO(data), name, dialect=Dialect(**dialect))
    store = store_opener([HISTORY], "", print)(clock)
    codec, how, tally = recognise(file), InputSettings(), Findings()
    if isinstance(codec, CaptureFormat):
        clocks = CaptureClocks({"": store}, all_hardware=all_hardware)
        return b"".join(CaptureConverter(file, clocks, how, tally).convert(codec))
    clocks = TableClocks(columns, [store] * (len(columns) or 1))
    return b"".join(
        convert_tables(
            [InputTable(file, codec, how)],
            clocks,
            writer or codec.written_as,
            tally,
            TableOptions(StampFormat(), Axes()),
        )
    )
