"""Opens the files that a command reads, with a progress bar at a terminal."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import click

from phcsyncd.cli import show
from phcsyncd.cli.held import created_ns, written_ns
from phcsyncd.convert.converter import Conversion
from phcsyncd.convert.log import Log, Plan, ReadAgain
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Format
from phcsyncd.formats.input_file import GUESSED, Dialect, InputFile
from phcsyncd.formats.registry import recognise
from phcsyncd.history.catalogue import History
from phcsyncd.history.records import SUFFIXES as HISTORY_SUFFIXES
from phcsyncd.native import bulk
from phcsyncd.reports.figures import KINDS, check_installed, kind_of

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}

_Result = TypeVar("_Result")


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
layout_option = click.option(
    "--layout",
    metavar="FIELDS",
    help="Read binary records, by NumPy's types: rx:u8,tsc:u8,symbol:S8.",
)
clock_column_option = click.option(
    "--clock-column", metavar="COLUMN", help="A column that names each row's clock."
)
allow_blank_option = click.option(
    "--allow-blank", is_flag=True, help="A blank cell or a null is no fault."
)


def part_histories(words: Sequence[str], histories: Sequence[str]) -> tuple[list[str], list[str]]:
    """Of `--history *.phch`, the option takes only the first. Move the others over to it."""
    more = [word for word in words if histories and word.endswith(HISTORY_SUFFIXES)]
    return [word for word in words if word not in more], [*histories, *more]


def history_files(histories: Sequence[str]) -> list[str]:
    """Those that no output may take the place of."""
    return History(histories, show.warn).files() if histories else []


def check_paths(paths: Sequence[str]) -> None:
    """Before any is read, so that a slip in the last does not cost the work on the others."""
    seen = set()
    for path in paths:
        if path != "-" and stat.S_ISDIR(os.stat(path).st_mode):
            raise Error(f"{path} is a folder; name its files, as with {os.path.join(path, '*')}")
        if (real := os.path.realpath(path)) in seen:
            if path == "-":
                raise click.UsageError("standard input can be read only once; give - once")
            show.warn(f"the input {path} is given twice")
        seen.add(real)


def check_plot_path(path: str) -> None:
    if kind_of(path) not in KINDS:
        raise click.UsageError("--plot must end in .png or .svg")
    check_installed()


@contextlib.contextmanager
def naming_the_file(tally: Tally) -> Iterator[None]:
    """Among several inputs, an error must say which it is about."""
    try:
        yield
    except Error as error:
        if isinstance(error, _ReadAllAgain) or tally.prefix.removesuffix(": ") in str(error):
            raise
        raise Error(f"{tally.prefix}{error}") from None


class _ReadAllAgain(Error):
    """Some inputs must be read by new plans."""

    def __init__(self, plans: Mapping[str, Plan]) -> None:
        self.plans = plans


class Inputs(NamedTuple):
    """The files of one command, and how they are read."""

    paths: Sequence[str]
    dialect: Dialect
    how: Conversion
    format_name: str | None = None
    may_show_progress: bool = True
    #: By path, for those that an earlier reading could not place.
    plans: Mapping[str, Plan] = {}

    def read(self, work: Callable[["Inputs"], _Result]) -> _Result:
        """Do some work on the inputs, from the start again if a log's end shows how to read it."""
        try:
            return work(self)
        except _ReadAllAgain as again:
            return self._replace(plans={**self.plans, **again.plans}).read(work)

    def each(self, tally: Tally) -> Generator[tuple[InputFile, Format, Conversion], None, None]:
        """A file is closed, and its log is judged, when the next is asked for."""
        bulk.keep_heap()
        plans: dict[str, Plan] = {}
        can_reread = all(path != "-" and written_ns(path) is not None for path in self.paths)
        for path in self.paths:
            tally.prefix = f"{name_of(path)}: " * (len(self.paths) > 1)
            logs: list[Log] = []
            how = self.how._replace(
                written_ns=partial(written_ns, path),
                created_ns=partial(created_ns, path),
                plan=self.plans.get(path, Plan()),
                on_log=logs.append,
            )
            with open_input(path, self.dialect, self.may_show_progress) as file:
                yield file, recognise(file, self.format_name), how
            try:
                for log in logs:
                    log.finish()
            except ReadAgain as again:
                if tally.has_released or not can_reread:
                    raise
                plans[path] = again.plan
        if plans:
            raise _ReadAllAgain(plans)


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


@contextlib.contextmanager
def open_input(
    path: str, dialect: Dialect = GUESSED, may_show_progress: bool = True
) -> Iterator[InputFile]:
    with open_bytes(path) as file, as_input(file, path, dialect, may_show_progress) as opened:
        yield opened


def open_bytes(path: str) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")


@contextlib.contextmanager
def as_input(
    file: Any, path: str, dialect: Dialect, may_show_progress: bool
) -> Iterator[InputFile]:
    with contextlib.ExitStack() as stack:
        on_read = None
        if may_show_progress and sys.stderr.isatty():
            on_read = stack.enter_context(_progress(os.fstat(file.fileno()).st_size or None))
        yield InputFile(file, name_of(path), on_read, dialect)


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
