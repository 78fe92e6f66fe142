"""Runs the file converters in this process, on the history in tests/data."""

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
from tests.support.harness import ROOT, cli
from tests.support.histories import FIRST

HISTORY = ROOT / "tests/data/history-v1.phch"
#: The arguments that begin a `convert` command on that history.
CONVERT = ["convert", "--clock", "nic", "--history", HISTORY]
#: The axis of the converted times. The history names no host, so a checksum of its boot ID
#: identifies the host.
AXIS = f"realtime::{zlib.crc32(b'boot-a'):08x}"


def expand_placeholders(text):
    """Expand the placeholders in the text of a CSV input or of its expected output.

    "@" becomes a stamp, "OK" the cells of that stamp's answer, and "NEW" the headings that are
    added for the column `ts`. An answer that has no time gains an empty cell for its axis.
    """
    return (
        re.sub(r",,,(blank|invalid|out_of_range)", r"\g<0>,", text)
        .replace("@", str(FIRST))
        .replace("OK", f"1700000000123456789,100,settled,{AXIS}")
        .replace("NEW", "ts_time_ns,ts_bound_ns,ts_status,ts_axis")
    )


def convert_in_process(*arguments, status=0):
    """Run the `convert` command in this process, and check its exit status.

    This process has already imported pyarrow, which would slow the start of a new one.
    """
    with pytest.raises(SystemExit) as end:
        command.main(["--history", str(HISTORY), *map(str, arguments)], standalone_mode=False)
    assert end.value.code == status


def piped(data, *options, status=0):
    """Run `convert` with a capture's bytes on standard input."""
    start = "convert", "--history", HISTORY, "--input", "-"
    return cli(*start, *options, input=data, text=False, status=status)


def convert(data, *columns, name="file", clock="nic", writer="", all_hardware=False, **dialect):
    """Convert the bytes of a table or a capture, and return the bytes of the output.

    This calls the converters directly, without the command line. `columns` names a table's stamp
    columns, `writer` names an output format other than the input's own, and the remaining keywords
    are the fields of `Dialect`.
    """
    file = InputFile(io.BytesIO(data), name, dialect=Dialect(**dialect))
    store = store_opener([HISTORY], "", print)(clock)
    codec, settings, findings = recognise(file), InputSettings(), Findings()
    if isinstance(codec, CaptureFormat):
        clocks = CaptureClocks({"": store}, all_hardware=all_hardware)
        return b"".join(CaptureConverter(file, clocks, settings, findings).convert(codec))
    clocks = TableClocks(columns, [store] * (len(columns) or 1))
    return b"".join(
        convert_tables(
            [InputTable(file, codec, settings)],
            clocks,
            writer or codec.written_as,
            findings,
            TableOptions(StampFormat(), Axes()),
        )
    )
