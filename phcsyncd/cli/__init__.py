"""The `phcsyncd` command: one file a command, each only parsing and printing."""

import importlib
import os
import sys

import click

from phcsyncd import __version__
from phcsyncd.cli.options import FAILED, runtime_dir_option, state_dir_option
from phcsyncd.errors import Error, printable

# Each is imported only when used, so that the daemon never loads rich.
_COMMANDS = (
    "run",
    "status",
    "wait",
    "now",
    "convert",
    "latency",
    "history",
    "record",
    "replay",
    "doctor",
    "check-config",
)


class _Commands(click.Group):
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
    try:
        _group(prog_name="phcsyncd")
    except (Error, OSError) as error:
        text = str(error)
        if isinstance(error, OSError) and error.strerror:
            text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        click.echo(f"phcsyncd: {printable(text)}", err=True)
        sys.exit(FAILED)
