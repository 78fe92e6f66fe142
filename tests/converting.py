"""Runs the file converters in this process, over the history in tests/data."""

import io

from phcsyncd.convert.captures import CaptureClocks, convert_capture
from phcsyncd.convert.clocks import store_opener
from phcsyncd.convert.converter import Conversion
from phcsyncd.convert.tables import convert_table
from phcsyncd.convert.tally import Tally
from phcsyncd.formats.codec import CaptureFormat
from phcsyncd.formats.input_file import Dialect, InputFile
from phcsyncd.formats.registry import recognise
from tests.harness import ROOT
from tests.histories import FIRST

HISTORY = ROOT / "tests/data/history-v1.phch"
CONVERT = ["convert", "--clock", "nic", "--history", HISTORY]


def filled(text):
    """@ is a stamp, OK its answer, and NEW the headings that the column `ts` gains."""
    return (
        text.replace("@", str(FIRST))
        .replace("OK", "1700000000123456789,100,settled")
        .replace("NEW", "ts_time_ns,ts_bound_ns,ts_status")
    )


def convert(data, *columns, name="file", clock="nic", **dialect):
    file = InputFile(io.BytesIO(data), name, dialect=Dialect(**dialect))
    store = store_opener(HISTORY, "", print)(clock)
    codec, rest = recognise(file), (Conversion(), Tally())
    if isinstance(codec, CaptureFormat):
        return b"".join(convert_capture(file, codec, CaptureClocks({"": store}), *rest))
    return b"".join(convert_table(file, codec, columns, store, *rest))
