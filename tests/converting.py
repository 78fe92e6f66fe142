"""Runs the file converters in this process, over the history in tests/data."""

import io

from phcsyncd.convert.captures import CaptureClocks, convert_capture
from phcsyncd.convert.clocks import store_opener
from phcsyncd.convert.converter import Conversion
from phcsyncd.convert.tables import convert_table
from phcsyncd.convert.tally import Tally
from phcsyncd.formats.codec import CaptureFormat
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.registry import recognise
from tests.harness import ROOT

HISTORY = ROOT / "tests/data/history-v1.phch"


def convert(data, *columns, name="file", clock="nic"):
    file, store = InputFile(io.BytesIO(data), name), store_opener(HISTORY, "", print)(clock)
    codec, rest = recognise(file), (Conversion(), Tally())
    if isinstance(codec, CaptureFormat):
        return b"".join(convert_capture(file, codec, CaptureClocks({"": store}), *rest))
    return b"".join(convert_table(file, codec, columns, store, *rest))
