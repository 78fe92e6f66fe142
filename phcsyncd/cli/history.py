"""The `history` commands: `info`, `events`, `audit`, `export` and `plot`.

Each command turns its options into a `Selection`, and calls one function of `phcsyncd.reports`.
`history_show` prints the results. The commands that have --json collect the reports of corruption
in a dictionary, which drops repeats and keeps the order, and list them under `damage`.
"""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from phcsyncd.cli import history_show, options, show
from phcsyncd.cli.options import Callback
from phcsyncd.reports.audit import audit_hosts
from phcsyncd.reports.audit_page import audit_with_page
from phcsyncd.reports.events import check_not_empty, list_events
from phcsyncd.reports.hours import EXAMPLE, Hours, Schedule, parse_hours
from phcsyncd.reports.overview import plot_history, summarise
from phcsyncd.reports.selection import Selection, export_selection

_EXIT_STATUS_OF_VERDICT = {"breach": options.BREACH, "unwatched": options.UNWATCHED, "within": 0}


def _selection_options(function: Callback) -> Callback:
    """Add --history, --state-dir and --clock, and pass them to the command as one `Selection`.

    The selection also takes --since and --until, if the command has `_span_options`.
    """

    @functools.wraps(function)
    @options.usage_errors()
    def with_selection(
        history_paths: Sequence[str],
        state_dir: str,
        names: Sequence[str],
        since_ns: int | None = None,
        until_ns: int | None = None,
        **others: Any,
    ) -> None:
        options.check_order(since_ns, until_ns)
        function(Selection(history_paths or [state_dir], names, since_ns, until_ns), **others)

    clock = click.option(
        "--clock",
        "names",
        metavar="[HOST/]NAME",
        multiple=True,
        help="HOST/ is all of one host's. [every clock]",
    )
    return options.histories_option(options.state_dir_option(clock(with_selection)))


def _span_options(function: Callback) -> Callback:
    """Add --since and --until."""
    since = options.instant_option(
        "--since", "ISO 8601, Unix time, 2h ago or yesterday 22:00Z. [the beginning]"
    )
    return since(options.instant_option("--until", "Likewise. [the end]")(function))


@click.group("history")
def command() -> None:
    """Look at, audit, export or plot the history."""


@command.command("info")
@_selection_options
@options.json_option
def info_command(selection: Selection, as_json: bool) -> None:
    """Show what is held, and check every record."""
    corruption: dict[str, None] = {}
    summary = summarise(selection, corruption.setdefault)
    if as_json:
        show.print_json(history_show.info_json(summary) | {"damage": list(corruption)})
    else:
        history_show.print_info(summary)
    _warn_of_each(corruption)


@command.command("events")
@_span_options
@_selection_options
@options.json_option
def events_command(selection: Selection, as_json: bool) -> None:
    """List steps, slews, resets, restarts, gaps and changes of the UTC source."""
    corruption: dict[str, None] = {}
    hosts = list_events(selection, corruption.setdefault)
    _warn_of_each(corruption)
    check_not_empty(hosts)
    if as_json:
        show.print_json(history_show.events_json(hosts) | {"damage": list(corruption)})
    else:
        history_show.print_events(hosts)


def _read_hours(
    _context: click.Context, _option: click.Parameter, texts: Sequence[str]
) -> list[Hours]:
    try:
        return [parse_hours(text) for text in texts]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@command.command("audit")
@options.limit_option
@_span_options
@click.option(
    "--hours",
    metavar="HOURS",
    multiple=True,
    callback=_read_hours,
    help=f'Count only these hours: "{EXAMPLE}". It may be repeated. [all]',
)
@click.option(
    "--report",
    "report_path",
    metavar="FILE",
    help="Also write one .html page, to print or to hand over.",
)
@_selection_options
@options.json_option
def audit_command(
    selection: Selection,
    limit_ns: int | None,
    hours: Sequence[Hours],
    report_path: str | None,
    as_json: bool,
) -> None:
    """Check the system clock's bound to UTC against a limit.

    Each host is audited separately. The exit status is 4 if there was a breach, or else 5 if any
    time was not watched.
    """
    if limit_ns is None:
        raise click.UsageError("give the widest bound that is allowed, as in --limit 100us")
    corruption: dict[str, None] = {}
    try:
        if report_path is None:
            schedule = Schedule(hours) if hours else None
            report = audit_hosts(selection, limit_ns, schedule, corruption.setdefault, show.warn)
        else:
            report = audit_with_page(
                selection, limit_ns, Schedule(hours), report_path, corruption, show.warn
            )
    finally:  # corruption may be the reason that there is nothing to audit
        _warn_of_each(corruption)
    if as_json:
        show.print_json(history_show.audits_json(report) | {"damage": list(corruption)})
    else:
        history_show.print_audits(report)
    sys.exit(_EXIT_STATUS_OF_VERDICT[report.verdict])


@command.command("export")
@click.option("--output", "output_path", metavar="FILE", required=True, help="The file to write.")
@_span_options
@_selection_options
def export_command(selection: Selection, output_path: str) -> None:
    """Write one portable file, for --history on any machine."""
    segments, periods = export_selection(selection, output_path, show.warn_once())
    show.warn(f"exported {segments} segments" + f" and {periods} UTC periods" * (periods > 0))


@command.command("plot")
@click.option(
    "--output",
    "output_path",
    metavar="FILE",
    default="phcsyncd-history.png",
    show_default=True,
    help="A .png or .svg file.",
)
@_span_options
@_selection_options
def plot_command(selection: Selection, output_path: str) -> None:
    """Draw drift, bound, the bound to UTC and events over time."""
    plot_history(selection, output_path, show.warn_once())
    show.warn(f"wrote {output_path}")


def _warn_of_each(texts: Iterable[str]) -> None:
    for text in texts:
        show.warn(text)
