"""Opens what `convert` and `latency` read: files, and the clocks to convert them with."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from phcsyncd import clock
from phcsyncd.cli.show import warn
from phcsyncd.errors import Error, NoSuchClock
from phcsyncd.formats.source import Source
from phcsyncd.history.reader import HistoryClock
from phcsyncd.history.runs import History
from phcsyncd.places import PHC_SUFFIX


def clock_opener(history_path: str | None, runtime_dir: str) -> Callable[[str], clock.Clock]:
    if history_path is None:
        return lambda name: clock.open(name, runtime_dir=runtime_dir)
    history = History(history_path, warn)
    return lambda name: HistoryClock(history, name, warn)


def phc_name(name: str, is_phc: Callable[[str], bool]) -> str:
    """A packed stamp is PHC time, so it belongs to the NIC's other clock."""
    if is_phc(name):
        return name
    with contextlib.suppress(NoSuchClock):
        if is_phc(name + PHC_SUFFIX):
            return name + PHC_SUFFIX
    raise Error(
        f"a packed stamp is PHC time, but {name} counts cycles and has no {PHC_SUFFIX} clock"
    )


@contextlib.contextmanager
def open_input(path: str, may_show_progress: bool = True) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        on_read = None
        if may_show_progress and sys.stderr.isatty():
            on_read = stack.enter_context(_progress(os.fstat(file.fileno()).st_size or None))
        yield Source(file, "standard input" if path == "-" else path, on_read)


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
