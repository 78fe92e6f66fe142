"""The `phcsyncd` command line. This package defines options and prints results.

The work of each command is done by the packages below this one. The modules here are:

- `queries`: `status`, `wait`, `now` and `stamp`, which query a running daemon.
- `service`: `run`, `check-config`, `doctor`, `record` and `replay`, which run or examine it.
- `convert`, `latency`, `align` and `history`: the commands of those names. `history_show` prints
  the events and the audit, and `progress` draws progress bars.
- `options`, `times` and `show`: shared options and exit statuses, the parser of typed times, and
  the printing of tables, JSON and warnings.

This module has the entry point, `main`, and what applies to every command. It makes the standard
streams safe to use when they are closed or full, refuses an option that is given twice, imports the
chosen command, and turns exceptions into messages and exit statuses.
"""

import copy
import errno
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TextIO, cast

import click

from phcsyncd import __version__, system
from phcsyncd.cli.options import FAILED, runtime_dir_option, state_dir_option
from phcsyncd.errors import Error, printable

#: Each command's module and its name there, in the order of `--help`. A module is imported only
#: when one of its commands is used, which keeps start-up short and the daemon's memory small.
_COMMANDS = {
    "run": ("service", "run"),
    "status": ("queries", "status"),
    "wait": ("queries", "wait"),
    "now": ("queries", "now"),
    "convert": ("convert", "command"),
    "stamp": ("queries", "stamp"),
    "latency": ("latency", "command"),
    "align": ("align", "command"),
    "history": ("history", "command"),
    "record": ("service", "record"),
    "replay": ("service", "replay"),
    "doctor": ("service", "doctor"),
    "check-config": ("service", "check_config"),
}


class _LazyGroup(click.Group):
    """The top-level group, which imports commands on demand and refuses repeated options."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        refuse_repeats(self, context.info_name, arguments)
        return super().parse_args(context, arguments)

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        module_name, attribute = _COMMANDS[name]
        module = importlib.import_module(f"phcsyncd.cli.{module_name}")
        command: click.Command = getattr(module, attribute)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="phcsyncd")
@runtime_dir_option
@state_dir_option
def _group(runtime_dir: str, state_dir: str) -> None:
    """Convert RDMA NIC stamps to wall-clock time, with an error bound."""
    # The same options after the command's name take their defaults from these variables.
    os.environ.update(PHCSYNCD_RUNTIME_DIR=runtime_dir, PHCSYNCD_STATE_DIR=state_dir)


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    _prepare_streams()
    # Limit NumPy's OpenBLAS to one thread, because each of its threads reserves much memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if sys.argv[1:2] == ["convert"]:
        # This command never uses NumPy. pyarrow works without it, but would spend a quarter of a
        # small job's time on loading it. An entry of None makes the import fail.
        sys.modules.setdefault("numpy", cast(ModuleType, None))
    try:
        status = _run_command()
        sys.stdout.flush()
    except (click.Abort, KeyboardInterrupt):
        # Die of SIGINT, because a shell script continues if its command merely exits with 130.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`, which needs no message
        status = FAILED
    except Exception as error:
        if (text := _user_message(error)) is None:
            raise
        click.echo(f"phcsyncd: {printable(text)}", err=True)
        status = FAILED
    _finish_streams()
    gc.freeze()  # Python would otherwise search every module for cycles as it exits.
    sys.exit(status)


def _run_command() -> int | str | None:
    """Run the command, print any usage error, and return the exit status."""
    try:
        status: int | None = _group(prog_name="phcsyncd", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except SystemExit as end:
        return end.code
    return status


def _user_message(error: Exception) -> str | None:
    """Return the message for an expected failure, or None for a bug, which needs a traceback."""
    if _is_out_of_memory(error):
        return "out of memory; free some, raise the limit (ulimit -d or -v), or split the input"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, Error | OSError) else None


def _is_out_of_memory(error: Exception) -> bool:
    """Return whether an exception was caused by a lack of memory, directly or indirectly."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if isinstance(error, Error | OSError) and not isinstance(error.__context__, ImportError):
        return False
    # When a library can't be mapped or a thread can't start, the exception does not mention
    # memory, so test whether memory is short.
    try:
        system.check_free_memory()
    except (OSError, MemoryError):
        return True
    return False


def refuse_repeats(command: click.Command, name: str | None, arguments: Sequence[str]) -> None:
    """Raise UsageError if a single-valued option is given twice with different values.

    click would silently keep only the last value. The check descends through the subcommands, so
    it also compares an option before a command's name with the same option after it.
    """
    given: dict[str, list[object]] = {}
    context = click.Context(
        command, info_name=name, resilient_parsing=True, **command.context_settings
    )
    while True:
        values, rest = _parse_all_values(context, arguments)
        for flag, flag_values in values.items():
            first, *later = given[flag] = given.get(flag, []) + flag_values
            for other in (value for value in later if value != first):
                text = f"{flag} is given twice, as {first!r:.64} and {other!r:.64}; give it once"
                raise click.UsageError(text, context)
        group = context.command
        if not (isinstance(group, click.Group) and rest):
            return
        name, *arguments = rest
        if (subcommand := group.get_command(context, name)) is None:
            return
        context = click.Context(subcommand, context, name, resilient_parsing=True)


def _parse_all_values(
    context: click.Context, arguments: Sequence[str]
) -> tuple[dict[str, list[object]], list[str]]:
    """Return every value given for each single-valued option, and the remaining arguments.

    It parses with a copy of the command in which those options may be repeated.
    """
    command = copy.copy(context.command)
    command.params = list(map(copy.copy, command.params))
    singles = [
        option
        for option in command.params
        if isinstance(option, click.Option)
        and not (option.multiple or option.is_flag or option.count)
    ]
    for option in singles:
        option.multiple = True
    values, rest, _ = command.make_parser(context).parse_args(list(arguments))
    return {max(o.opts, key=len): values[o.name] for o in singles if o.name in values}, rest


def _prepare_streams() -> None:
    """Replace the standard streams with ones that behave well when closed, full or hung up.

    A stream that was closed at start-up gets a placeholder descriptor, so that no file opened later
    takes its number. The streams are handled in order, because a new descriptor always gets the
    lowest free number.
    """
    if sys.stdin is None:
        sys.stdin = io.TextIOWrapper(
            io.BufferedReader(_ClosedStream("standard input", "name a file"))
        )
    if sys.stdout is None:
        sys.stdout = _text_stream(
            _ClosedStream("standard output", "send it to a file or a pipe"), None
        )
    else:
        sys.stdout = _text_stream(
            _StandardOutput(sys.stdout.fileno(), "w", closefd=False), sys.stdout
        )
    if sys.stderr is None:
        fd = os.open(os.devnull, os.O_WRONLY)
        os.set_inheritable(fd, True)
        sys.stderr = _text_stream(_StandardError(fd, "w", closefd=False), None)
    else:
        sys.stderr = _text_stream(
            _StandardError(sys.stderr.fileno(), "w", closefd=False), sys.stderr
        )


def _finish_streams() -> None:
    """Flush standard output. If that fails, drop the stream, or Python would retry at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        sys.stdout = sys.stderr


def _text_stream(raw: io.RawIOBase, original: TextIO | None) -> TextIO:
    """Wrap a raw stream for text, with the encoding and line buffering of the `original`.

    The result is buffered even with PYTHONUNBUFFERED, because a raw stream may accept only part of
    a write, and the buffer retries the rest.
    """
    if original is None:
        return io.TextIOWrapper(io.BufferedWriter(raw), errors="replace", line_buffering=True)
    by_line = bool(original.line_buffering or getattr(original, "write_through", False))
    return io.TextIOWrapper(
        io.BufferedWriter(raw), original.encoding, original.errors, None, by_line
    )


class _ClosedStream(io.RawIOBase):
    """A placeholder for a stream that was closed at start-up. It fails only if it is used."""

    def __init__(self, name: str, hint: str) -> None:
        self._message = f"{name} is closed; {hint}"
        # The eventfd occupies the stream's descriptor number. /dev/null would do that too, but it
        # could be reopened as /dev/stdout, and the output would then be lost silently.
        self._fd = os.eventfd(0, os.EFD_NONBLOCK)

    def fileno(self) -> int:
        return self._fd

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, _: Any) -> int:
        raise OSError(errno.EBADF, self._message)

    write = readinto


class _StandardOutput(io.FileIO):
    """Standard output, which names itself in the error when a write fails."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = "standard output"
            raise


class _StandardError(io.FileIO):
    """Standard error, which ignores failed writes, so a lost warning can't stop a command."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)
