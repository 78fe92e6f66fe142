"""Opens the file that `convert` or `latency` reads, with a progress bar at a terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from phcsyncd.formats.input_file import InputFile


@contextlib.contextmanager
def open_input(path: str, may_show_progress: bool = True) -> Iterator[InputFile]:
    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        on_read = None
        if may_show_progress and sys.stderr.isatty():
            on_read = stack.enter_context(_progress(os.fstat(file.fileno()).st_size or None))
        yield InputFile(file, "standard input" if path == "-" else path, on_read)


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
