"""What plots share. matplotlib is loaded only when one is drawn."""

import datetime
import warnings
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, BinaryIO

from phcsyncd import system
from phcsyncd.errors import Error, OptionError

KINDS = ("png", "svg")
#: The legend of more lines would hide them.
MOST_NAMED = 16


def kind_of(path: str) -> str:
    """By its extension, which may be none of KINDS."""
    return PurePath(path).suffix.lower().removeprefix(".")


def check_plot_path(path: str) -> None:
    """Refuse a --plot that can't be drawn, before the work that it would show is done."""
    if kind_of(path) not in KINDS:
        raise OptionError("--plot must end in .png or .svg")
    check_installed()


def check_installed() -> None:
    if not find_spec("matplotlib"):
        raise Error(
            "plots need matplotlib; `pip install matplotlib`, or with the Debian package "
            "`apt install python3-matplotlib`"
        )


def new_figure() -> Any:
    check_installed()
    system.check_free_memory()
    from matplotlib.figure import Figure

    return Figure(figsize=(10, 6.5), layout="constrained")


def moment_of(time_ns: int) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(time_ns / 1e9, datetime.UTC)


def show_dates(axes: Any) -> None:
    from matplotlib import dates

    formatter: Any = dates.ConciseDateFormatter
    axes.xaxis.set_major_formatter(formatter(axes.xaxis.get_major_locator()))
    axes.set_xlabel("UTC")


def show_legend(axes: Any) -> None:
    for text in axes.legend(loc="best").get_texts():
        text.set_parse_math(False)


def save(figure: Any, out: BinaryIO, kind: str) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box is drawn for it
        figure.savefig(out, format=kind, dpi=110)
