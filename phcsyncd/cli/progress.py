"""Progress bars on standard error, for commands that read large files or work in long stages.

A bar is shown only at a terminal, and is erased when its work ends. The code that does the work
knows nothing of this module: a command passes it `reading` or `stage` as a plain function.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import click

#: click ends a bar with a newline. This moves back up to the bar's line, and clears it.
_ERASE_LINE_ABOVE = "\x1b[A\x1b[2K"
#: The widest bar, and the room that its brackets, percentage and time left take beside it.
_BAR_WIDTH, _FIGURES_WIDTH = 30, 23

_Item = TypeVar("_Item")


def reading(
    total_bytes: int | None,
) -> contextlib.AbstractContextManager[Callable[[int], None] | None]:
    """Return the context of a bar for one input, whose size is None if it is a pipe.

    The context gives a function to call with the size of each read, or None if no bar is shown.
    """
    label = "Bytes read" if total_bytes is None else "Reading"
    return _bar(label, total_bytes) if _is_terminal() else contextlib.nullcontext()


def stage(items: Sequence[_Item], label: str, /) -> Iterable[_Item]:
    """Return the items of one stage of some work, with a bar that advances as they are taken."""
    return _tracked(items, label) if _is_terminal() else items


def _tracked(items: Sequence[_Item], label: str) -> Iterator[_Item]:
    with _bar(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


def _is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def _bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar, and give the function that advances it. With no total, it shows only a count."""
    # A line that wraps can't be redrawn, so the label and the bar are cut to fit the terminal.
    room = max((os.get_terminal_size(sys.stderr.fileno()).columns or 80) - _FIGURES_WIDTH, 2)
    label = label[: room - 1]
    # click needs a length or an iterable. An endless iterable is how to say that there is no total.
    bar = click.progressbar(
        itertools.count(),
        total,
        label,
        show_pos=total is None,
        width=min(room - len(label), _BAR_WIDTH),
        file=sys.stderr,
    )

    def advance(count: int) -> None:
        bar.update(count)
        # A warning then starts at the left margin, over the bar, and not after the bar's end.
        click.echo("\r", nl=False, err=True)

    try:
        with bar:
            advance(0)
            yield advance
    finally:
        click.echo(_ERASE_LINE_ABOVE, nl=False, err=True)
