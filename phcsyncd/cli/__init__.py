"""The `phcsyncd` command: one file a command, each only parsing and printing."""

import errno
import importlib
import os
import signal
import sys

import click

from phcsyncd import __version__, system
from phcsyncd.cli.options import FAILED, runtime_dir_option, state_dir_option
from phcsyncd.cli.repeats import refuse_repeats
from phcsyncd.cli.streams import finish_streams, prepare_streams
from phcsyncd.errors import Error, printable

# Each is imported only when used, so that the daemon never loads rich.
_COMMANDS = (
    "run",
    "status",
    "wait",
    "now",
    "convert",
    "stamp",
    "latency",
    "align",
    "history",
    "record",
    "replay",
    "doctor",
    "check-config",
)


class _Commands(click.Group):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        refuse_repeats(self, context.info_name, arguments)
        return super().parse_args(context, arguments)

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        module = importlib.import_module(f"phcsyncd.cli.{name.replace('-', '_')}")
        command: click.Command = module.command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="phcsyncd")
@runtime_dir_option
@state_dir_option
def _group(runtime_dir: str, state_dir: str) -> None:
    """Convert RDMA NIC stamps to wall-clock time, with an error bound."""
    os.environ.update(PHCSYNCD_RUNTIME_DIR=runtime_dir, PHCSYNCD_STATE_DIR=state_dir)


def main() -> None:
    prepare_streams()
    # NumPy only draws plots here, and each of its threads would reserve much memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        status = _run()
        sys.stdout.flush()
    except (click.Abort, KeyboardInterrupt):
        # A shell stops its script only if the command died of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`, which needs no message
        status = FAILED
    except Exception as error:
        if (text := _explain(error)) is None:
            raise
        click.echo(f"phcsyncd: {printable(text)}", err=True)
        status = FAILED
    finish_streams()
    sys.exit(status)


def _run() -> int | str | None:
    """Return the exit status."""
    try:
        status: int | None = _group(prog_name="phcsyncd", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except SystemExit as end:
        return end.code
    return status


def _explain(error: Exception) -> str | None:
    """Return None for a fault of ours, which is better shown with its traceback."""
    if _is_for_lack_of_memory(error):
        return "out of memory; free some, raise the limit (ulimit -d or -v), or split the input"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, Error | OSError) else None


def _is_for_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if isinstance(error, Error | OSError) and not isinstance(error.__context__, ImportError):
        return False
    # A library that can't be mapped or a thread that can't start raises some other error.
    try:
        system.check_room()
    except (OSError, MemoryError):
        return True
    return False
