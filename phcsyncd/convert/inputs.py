"""Opens the files that a command reads, and reads them a second time where that is needed.

The path "-" is standard input. There are two reasons for a second reading. The end of a log may
show that its stamps were placed in the wrong wrap of the counter; `read_in_passes` then runs the
command's work again with what was learnt. And `align --delays` always reads its tables twice, once
for the stamps and once to write the rows out; `RereadableInput` makes sure that it gets the same
bytes both times.
"""

import contextlib
import gc
import os
import stat
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar

from phcsyncd.convert.converter import Findings, InputSettings
from phcsyncd.convert.log import ReadAgain, RereadPlan, StampLog
from phcsyncd.errors import Error, OptionError
from phcsyncd.files import WriteError, birth_ns, temporary_file
from phcsyncd.formats.codec import Format
from phcsyncd.formats.input_file import CHUNK_BYTES, Dialect, InputFile
from phcsyncd.formats.registry import recognise
from phcsyncd.history.records import SUFFIXES as HISTORY_SUFFIXES
from phcsyncd.native import bulk

#: `cli.progress.reading`, which shows the progress of reading one input. It takes the input's size
#: in bytes, or None if that is unknown. Its context gives a function to call with the size of each
#: read, or None if no progress is shown.
ReadProgress = Callable[
    [int | None], contextlib.AbstractContextManager[Callable[[int], None] | None]
]

_Result = TypeVar("_Result")


def split_histories(
    arguments: Sequence[str], histories: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Move history files from a command's positional arguments to its list of histories.

    When the shell expands `--history *.phch`, the option gets only the first file, and the rest
    look like positional arguments. Return the remaining arguments, and all the histories.
    """
    more = [argument for argument in arguments if histories and argument.endswith(HISTORY_SUFFIXES)]
    return [argument for argument in arguments if argument not in more], [*histories, *more]


def check_paths(paths: Sequence[str], warn: Callable[[str], None]) -> None:
    """Refuse inputs that are missing or are folders, and warn of any that is given twice.

    Call this before reading any, so that a mistake in the last path does not waste the work on the
    others.
    """
    seen = set()
    for path in paths:
        if path != "-" and stat.S_ISDIR(os.stat(path).st_mode):
            raise Error(f"{path} is a folder; name its files, as with {os.path.join(path, '*')}")
        if (real := os.path.realpath(path)) in seen:
            if path == "-":
                raise OptionError("standard input can be read only once; give - once")
            warn(f"the input {path} is given twice")
        seen.add(real)


@contextlib.contextmanager
def naming_the_file(findings: Findings) -> Iterator[None]:
    """Put the name of the current input before the message of any `Error` that lacks it.

    The name is taken from `findings.prefix`, which is empty if the command has only one input.
    """
    try:
        yield
    except Error as error:
        if isinstance(error, _ReadAllAgain | WriteError):
            raise
        if findings.prefix.removesuffix(": ") in str(error):
            raise
        raise Error(f"{findings.prefix}{error}") from None


class _ReadAllAgain(Error):
    """Ends a pass in which some inputs were found to need the new `plans`, given by path."""

    def __init__(self, plans: Mapping[str, RereadPlan]) -> None:
        self.plans = plans


class InputFiles(NamedTuple):
    """The input files of a command, and how they are to be read."""

    paths: Sequence[str]
    dialect: Dialect
    settings: InputSettings
    #: The value of --format, or None to recognise each file by its contents and its name.
    format_name: str | None = None
    progress: ReadProgress | None = None


class OpenedInput(NamedTuple):
    """An input that is open, with the codec of its format."""

    file: InputFile
    codec: Format
    #: The command's settings, with this file's dates and its plan.
    settings: InputSettings


class InputPass:
    """One reading of a command's inputs, from the first to the last."""

    def __init__(self, files: InputFiles, plans: Mapping[str, RereadPlan]) -> None:
        """Prepare a pass. `plans` has, by path, what earlier passes have shown about the inputs."""
        self.files, self._plans = files, plans
        #: Whether another pass is possible. It is not if an input is a pipe. The caller clears this
        #: when it sends output that can't be recalled.
        self.can_repeat = all(path != "-" and _written_ns(path) is not None for path in files.paths)
        #: The logs of the open input. `InputSettings.new_log` adds them, through `on_log`.
        self._logs: list[StampLog] = []
        self._is_earlier_input_provisional = False

    @property
    def is_provisional(self) -> bool:
        """Return whether any time that was given in this pass may still turn out to be wrong."""
        return self._is_earlier_input_provisional or any(log.is_provisional for log in self._logs)

    def open_each(self, findings: Findings) -> Generator[OpenedInput, None, None]:
        """Open and yield each input in turn, and set `findings.prefix` to name it.

        When the next input is asked for, the previous one is closed and `StampLog.finish` checks
        each of its logs, which may raise `Error`. So the caller must run this generator to its end,
        or the last input goes unchecked. If inputs need another pass, the rest are still read
        first, so that one more pass can serve them all.
        """
        # Each batch allocates and frees large buffers, so keep that memory between batches.
        bulk.keep_heap()
        # A batch's many objects die with it, so frequent searches for cycles would find nothing.
        gc.set_threshold(100_000)
        files, new_plans = self.files, dict[str, RereadPlan]()
        has_opened = False
        for number, path in enumerate(files.paths, 1):
            findings.prefix = f"{name_of(path)}: " * (len(files.paths) > 1)
            self._is_earlier_input_provisional, self._logs = self.is_provisional, []
            settings = files.settings._replace(
                written_ns=partial(_written_ns, path),
                created_ns=partial(_created_ns, path),
                plan=self._plans.get(path, RereadPlan()),
                on_log=self._logs.append,
            )
            with (
                open_bytes(path) as stored,
                as_input(stored, path, files.dialect, files.progress) as file,
            ):
                # A rotated log may be empty. It has no header, and would not match the others.
                if file.head or (number == len(files.paths) and not has_opened):
                    has_opened = True
                    yield OpenedInput(file, recognise(file, files.format_name), settings)
            try:
                for log in self._logs:
                    if warning := log.finish():
                        findings.warn("ambiguous stamps", warning)
            except ReadAgain as again:
                if not self.can_repeat:
                    raise
                new_plans[path] = again.plan
        if new_plans:
            raise _ReadAllAgain(new_plans)


def read_in_passes(files: InputFiles, work: Callable[[InputPass], _Result]) -> _Result:
    """Call `work` with a pass over the inputs, and return its result.

    If the end of a log shows that its times were wrong, `work` is interrupted by an exception and
    is called again with a new pass. So it must start from nothing each time. For `convert`, it is
    `pipeline._write_output`.
    """
    plans: dict[str, RereadPlan] = {}
    while True:
        try:
            return work(InputPass(files, plans))
        except _ReadAllAgain as again:
            plans = {**plans, **again.plans}


def name_of(path: str) -> str:
    """Return what messages call an input."""
    return "standard input" if path == "-" else path


def open_bytes(path: str) -> contextlib.AbstractContextManager[Any]:
    """Open an input for reading bytes. Standard input is left open when the context ends."""
    return contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")


@contextlib.contextmanager
def as_input(
    file: Any, path: str, dialect: Dialect, progress: ReadProgress | None
) -> Iterator[InputFile]:
    """Wrap an open binary file for the codecs, and report the progress of reading it."""
    with contextlib.ExitStack() as stack:
        on_read = stack.enter_context(progress(_size_of(file))) if progress else None
        yield InputFile(file, name_of(path), on_read, dialect)


def _size_of(file: Any) -> int | None:
    """Return the size of an open file, or None if it has none, as with a pipe."""
    try:
        return os.fstat(file.fileno()).st_size or None
    except OSError:
        return None


def _written_ns(path: str) -> int | None:
    """Return when an input was last written, or None if it is a pipe or no longer exists."""
    try:
        info = os.stat(0 if path == "-" else path)
    except OSError:
        return None
    return info.st_mtime_ns if stat.S_ISREG(info.st_mode) else None


def _created_ns(path: str) -> int | None:
    """Return when an input was created, or None if it is a pipe or that is not recorded."""
    return None if _written_ns(path) is None else birth_ns(0 if path == "-" else path)


class RereadableInput:
    """An input that is read more than once, and must be the same each time.

    A pipe is first copied to an unnamed temporary file, which `stack` closes.
    """

    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self._path = path
        self._copy: IO[bytes] | None = None
        if path == "-" or not stat.S_ISREG(os.stat(path).st_mode):
            purpose = f"a copy of {name_of(path)}, which --delays must read twice"
            self._copy = stack.enter_context(temporary_file(purpose))
            with open_bytes(path) as pipe:
                self._copy.writelines(iter(partial(pipe.read, CHUNK_BYTES), b""))
            self._copy.flush()
        self._version = self._version_now()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the input at its start, and check before and after that it is unchanged."""
        self.check()
        with open(
            self._copy.fileno() if self._copy else self._path, "rb", closefd=not self._copy
        ) as file:
            file.seek(0)
            yield file
        self.check()

    def check(self) -> None:
        """Raise `Error` if the input has changed since this object was made."""
        if self._version_now() != self._version:
            raise self.changed()

    def changed(self) -> Error:
        """Return the error for an input that has changed."""
        return Error(
            f"{name_of(self._path)} has changed since it was opened, and --delays must read it "
            "twice; align a copy, or wait until it is complete"
        )

    def _version_now(self) -> tuple[int, ...]:
        """Return values that change whenever the file is written, replaced or removed."""
        try:
            info = os.stat(self._copy.fileno() if self._copy else self._path)
        except FileNotFoundError:
            return ()
        # A program can restore a file's mtime, but not its ctime.
        return info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
