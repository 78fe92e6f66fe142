import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import click

from phcsyncd import system
from phcsyncd.cli import history_options
from phcsyncd.cli import options as shared
from phcsyncd.convert.inputs import split_histories
from phcsyncd.errors import Error
from phcsyncd.reports.figures import check_plot_path

#: The first with isotonic_regression. Debian 12 has 1.10.
_LEAST_SCIPY = (1, 12)


class Given(NamedTuple):
    paths: Sequence[str]
    sent: str | None
    stamps_are: str
    history_paths: Sequence[str]
    since_ns: int | None
    until_ns: int | None
    reference: str | None
    output_path: str | None
    delays_path: str | None
    plot_path: str | None
    delimiter: str | None
    header_line: int | None
    layout: str | None
    as_json: bool


@click.command("align")
@click.argument("paths", metavar="MESSAGES...", nargs=-1, required=True)
@click.option(
    "--sent",
    type=click.Choice(["posted", "wire", "acked"], case_sensitive=False),
    help="When the sender's stamp was taken. [required]",
)
@click.option(
    "--stamps",
    "stamps_are",
    type=click.Choice(["ticks", "unsteered", "realtime"], case_sensitive=False),
    default="ticks",
    show_default=True,
    help="Raw counts, a free counter's nanoseconds, or CLOCK_REALTIME's.",
)
@shared.histories_option
@shared.instant_option("--since", "Use the histories only from this time.")
@shared.instant_option("--until", "And only up to this one.")
@click.option("--reference", metavar="NAME", help="Whose time the others get. [the first host]")
@click.option("--output", "output_path", metavar="FILE", help="Write an alignment, for --align.")
@click.option("--delays", "delays_path", metavar="FILE", help="Write each row with its delay.")
@click.option(
    "--plot", "plot_path", metavar="FILE", help="Draw offsets and queueing, as .png or .svg."
)
@shared.delimiter_option
@shared.header_line_option
@shared.layout_option
@shared.json_option
@shared.usage_errors()
def command(**arguments: Any) -> None:
    """Align hosts, and find one-way delays, from their messages.

    MESSAGES is a table with the columns from, to, sent and received.
    """
    given = Given(**arguments)
    paths, history_paths = split_histories(given.paths, given.history_paths)
    given = given._replace(paths=paths, history_paths=history_paths)
    _check_inputs(given)
    _check_outputs(given)
    _check_scipy()
    system.check_free_memory()
    # The list of commands must be shown without NumPy.
    from phcsyncd.cli.align_run import run

    sys.exit(run(given))


def _check_scipy() -> None:
    from importlib import metadata  # slow to import, and only this command needs it

    found = metadata.version("scipy") if find_spec("numpy") and find_spec("scipy") else None
    if not found or tuple(map(int, found.split(".")[:2])) < _LEAST_SCIPY:
        raise Error(
            f"align needs NumPy and SciPy 1.12 or later, and found {found or 'none'}; "
            "`pip install --upgrade scipy` in phcsyncd's venv. With the Debian package, "
            "`apt install python3-scipy` on 13, and use the wheel on 12"
        )


def _check_inputs(given: Given) -> None:
    if not given.paths:
        raise click.UsageError("give a table of MESSAGES, beside the histories")
    if not given.sent:
        raise click.UsageError(
            "say when the senders' stamps were taken: --sent posted (before the send was posted), "
            "wire (as it left the NIC), or acked (as a reliable send completed)"
        )
    if given.stamps_are == "ticks" and not given.history_paths:
        raise click.UsageError(
            "ticks need each host's --history; if the stamps are nanoseconds, give --stamps "
            "unsteered for free counters, or --stamps realtime for system clocks"
        )
    if given.stamps_are == "unsteered" and given.history_paths:
        raise click.UsageError(
            "a history can't date unsteered stamps; leave out --history, or if the stamps are "
            "its counter's own values, leave out --stamps"
        )
    if (given.since_ns, given.until_ns) != (None, None) and not given.history_paths:
        raise click.UsageError("--since and --until choose from the histories; give --history")
    if given.header_line == 0:
        raise click.UsageError("align goes by names; add the header from,to,sent,received")
    history_options.check_order(given.since_ns, given.until_ns)


def _check_outputs(given: Given) -> None:
    if given.output_path == "-":
        raise click.UsageError("an alignment is binary; give --output FILE")
    if given.delays_path == "-" and given.as_json:
        raise click.UsageError("--json and --delays - can't share standard output; give a FILE")
    outputs = [path for path in (given.output_path, given.delays_path, given.plot_path) if path]
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise click.UsageError("--output, --delays and --plot each need a file of their own")
    if given.plot_path is not None:
        check_plot_path(given.plot_path)
