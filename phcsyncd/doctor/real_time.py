"""Measures how far mlx5's clock page is from its PHC. They part only in real-time mode."""

from contextlib import closing
from typing import NamedTuple

from phcsyncd.doctor.readings import patiently, read_now
from phcsyncd.model.burst import narrowest
from phcsyncd.sources.agreement import when_shown
from phcsyncd.sources.base import NoReading, Source
from phcsyncd.sources.device import Device
from phcsyncd.sources.mapped_page import MappedPage


class PageFinding(NamedTuple):
    page_less_phc_ns: int | None
    #: By more than the brackets can explain.
    differs: bool
    note: str


def examine_page(device: Device, direct: Source | None, phc: Source) -> PageFinding:
    """`direct` reads the counter by any route but the page."""
    if direct is None:
        note = (
            "its counter can't be read, so nothing shows whether it is in real-time mode, where "
            "cycles by `page` are wrong; see that REAL_TIME_CLOCK_ENABLE is off in its firmware"
        )
        return PageFinding(None, False, note)
    with closing(MappedPage(device)) as page:
        offset_ns, error_ns = patiently(lambda: _measure(page, direct, phc))
        differs = abs(offset_ns) > error_ns
        if not (differs or page.is_real_time):
            return PageFinding(offset_ns, False, "")
    note = (
        f"its clock page is {offset_ns:+} ns from its PHC, and they can part in real-time mode; "
        f"values from mlx5dv_ts_to_ns are not {device.label}.phc stamps, so convert raw cycles"
    )
    return PageFinding(offset_ns, differs, note)


def _measure(page: MappedPage, direct: Source, phc: Source) -> tuple[int, int]:
    """Return the offset, and how far out that may be."""
    info = page.read()
    time, cycles = narrowest(read_now(phc)), narrowest(read_now(direct))
    if info is None or info != page.read():
        raise NoReading("its clock page is busy or not valid; try again")
    # Carry the count back to the PHC's reading, so that the PHC's steering does not come in.
    counter = direct.counter
    apart_ns = (cycles.before_ns + cycles.after_ns - time.before_ns - time.after_ns) // 2
    then = when_shown(cycles.value - apart_ns * counter.khz // 10**6, cycles, counter)
    error_ns = (then.after_ns - then.before_ns + time.after_ns - time.before_ns) // 2
    return info.time_at(then.value) - time.value, error_ns + int(counter.resolution_ns) + 2
