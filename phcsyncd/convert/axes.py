"""Names the axis that a time is on: its timescale, and whose clock or alignment that is."""

from typing import NamedTuple

from phcsyncd.clock.alignment import AlignedStores


class Axes(NamedTuple):
    to: str = "realtime"
    runtime_dir: str = ""
    alignment: AlignedStores | None = None
