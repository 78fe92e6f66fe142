"""Opens the file that `convert` or `latency` reads, with a progress bar at a terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

import click

from phcsyncd.formats.input_file import GUESSED, Dialect, InputFile

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _read_delimiter(_: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    delimiter = _DELIMITER_NAMES.get(text.lower(), text)
    # The cells that are added hold letters, digits and underscores.
    if (
        len(delimiter) != 1
        or not delimiter.isascii()
        or delimiter.isalnum()
        or delimiter in '_"\r\n'
    ):
        raise click.BadParameter(
            f"{text!r:.64} can't part cells; give one ASCII mark such as ';', or tab, or space"
        )
    return delimiter


delimiter_option = click.option(
    "--delimiter",
    metavar="C",
    callback=_read_delimiter,
    help="What parts a table's cells: a character, tab or space. [told from the file]",
)
header_line_option = click.option(
    "--header-line",
    metavar="N",
    type=click.IntRange(min=0),
    help="The line of a table's header, from 1; 0 if it has none. [told from the file]",
)


@contextlib.contextmanager
def open_input(
    path: str, dialect: Dialect = GUESSED, may_show_progress: bool = True
) -> Iterator[InputFile]:
    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        on_read = None
        if may_show_progress and sys.stderr.isatty():
            on_read = stack.enter_context(_progress(os.fstat(file.fileno()).st_size or None))
        yield InputFile(file, "standard input" if path == "-" else path, on_read, dialect)


@contextlib.contextmanager
def _progress(total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total_bytes)
        yield lambda count: bar.advance(task, count)
