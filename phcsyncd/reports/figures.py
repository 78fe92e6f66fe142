"""What the plots of `latency`, `history` and `align` share: checks, axes, legends and saving.

matplotlib is optional and slow to load, so it is imported only when a plot is drawn.
"""

import datetime
import warnings
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, BinaryIO

from phcsyncd import system
from phcsyncd.errors import Error, OptionError

#: The image formats that a plot can be saved in.
KINDS = ("png", "svg")
#: The most lines that a legend names. A longer legend would hide the lines.
MOST_NAMED = 16


def kind_of(path: str) -> str:
    """Return a path's extension in lower case, without the dot. It may not be one of `KINDS`."""
    return PurePath(path).suffix.lower().removeprefix(".")


def check_plot_path(path: str) -> None:
    """Refuse a --plot that can't be drawn, before the work that it would show is done."""
    if kind_of(path) not in KINDS:
        raise OptionError("--plot must end in .png or .svg")
    check_installed()


def check_installed() -> None:
    """Raise `Error` if matplotlib is not installed, without importing it."""
    if not find_spec("matplotlib"):
        raise Error(
            "plots need matplotlib; `pip install matplotlib`, or with the Debian package "
            "`apt install python3-matplotlib`"
        )


def new_figure() -> Any:
    """Import matplotlib and return an empty figure, which needs no display."""
    check_installed()
    system.check_free_memory()
    from matplotlib.figure import Figure

    return Figure(figsize=(10, 6.5), layout="constrained")


def datetime_of(time_ns: int) -> datetime.datetime:
    """Return a time as a `datetime` in UTC, for a plot's axis."""
    return datetime.datetime.fromtimestamp(time_ns / 1e9, datetime.UTC)


def show_dates(axes: Any) -> None:
    """Label the horizontal axis with dates and times in UTC."""
    from matplotlib import dates

    formatter: Any = dates.ConciseDateFormatter
    axes.xaxis.set_major_formatter(formatter(axes.xaxis.get_major_locator()))
    axes.set_xlabel("UTC")


def show_legend(axes: Any) -> None:
    """Add a legend. Its names are users' data, so a `$` in them is not read as mathematics."""
    for text in axes.legend(loc="best").get_texts():
        text.set_parse_math(False)


def save(figure: Any, out: BinaryIO, kind: str) -> None:
    """Add grids to a figure, and write it in the format `kind`."""
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box is drawn in its place
        figure.savefig(out, format=kind, dpi=110)
