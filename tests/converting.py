"""Runs the file converters in this process, over the history in tests/data."""

import io

import phcsyncd
from phcsyncd.formats.convert import convert_capture, convert_table
from phcsyncd.formats.converter import Converter, Options, Tally
from phcsyncd.formats.packets import CaptureClocks
from phcsyncd.formats.source import Source
from tests.harness import ROOT

HISTORY = ROOT / "tests/data/history-v1.phch"


def convert(data, *columns, name="file", clock="nic"):
    source, tally = Source(io.BytesIO(data), name), Tally()

    def converter(*_):
        return Converter(phcsyncd.open_history(HISTORY, clock), Options(), tally)

    if source.kind() == "pcap":
        return b"".join(convert_capture(source, CaptureClocks(converter), tally))
    return b"".join(convert_table(source, source.kind(), columns, converter, tally))
