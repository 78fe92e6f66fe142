import sys
import time
from collections.abc import Sequence

import click

from phcsyncd.cli import options, show
from phcsyncd.cli.times import parse_instant
from phcsyncd.convert.clocks import store_opener
from phcsyncd.errors import Error
from phcsyncd.reader import lookup
from phcsyncd.reader.client import connect
from phcsyncd.reader.lookup import Stamp
from phcsyncd.reader.protocol import stamp_fields
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Extent
from phcsyncd.status import STATUS_WORDS
from phcsyncd.units import format_bound


@click.command("stamp")
@click.argument("texts", metavar="TIME...", nargs=-1, required=True)
@click.option(
    "--clock", "name", metavar="NAME", required=True, help="The clock, as `status` names it."
)
@options.histories_option
@options.json_option
@options.runtime_dir_option
def command(
    texts: Sequence[str], name: str, history_paths: Sequence[str], as_json: bool, runtime_dir: str
) -> None:
    """Show the counter's value at each time.

    A time is ISO 8601, Unix time, `now`, `2h ago` or `in 2s`. It may be up to the
    holdover limit ahead.
    """
    now_ns = time.time_ns()
    times_ns = [_read_time(text, now_ns) for text in texts]
    if not history_paths:
        with connect(runtime_dir=runtime_dir) as client:
            stamps, extents = client.to_stamp(name, times_ns), _live_extents(name, runtime_dir)
    else:
        store = store_opener(history_paths, runtime_dir, show.warn)(name)
        stamps, extents = [lookup.to_stamp(store, ns) for ns in times_ns], store.extents()
    answers = list(zip(times_ns, stamps, strict=True))
    if as_json:
        show.print_json({"stamps": [{"time_ns": str(ns), **stamp_fields(s)} for ns, s in answers]})
    else:
        show.print_table(["TIME", "STAMP", "BOUND", "STATUS", "EPOCH"], [_row(*a) for a in answers])
    refusals = {ns: found.status for ns, found in answers if not found.status.has_time}
    for time_ns, status in refusals.items():
        why = lookup.explain(status, time_ns, extents)
        show.warn(f"{show.iso(time_ns)} is {STATUS_WORDS[status]}: {why}")
    if refusals:
        sys.exit(options.NO_TIME_GIVEN)


def _read_time(text: str, now_ns: int) -> int:
    try:
        return parse_instant(text, now_ns)
    except ValueError as error:
        raise click.UsageError(f"{text!r:.64} {error}") from None


def _live_extents(name: str, runtime_dir: str) -> list[Extent]:
    try:
        return SharedStore(name, runtime_dir).extents()
    except Error:  # a container may have been given only the socket
        return []


def _row(time_ns: int, found: Stamp) -> list[str]:
    when, status = show.iso(time_ns), STATUS_WORDS[found.status]
    if not found.status.has_time:
        return [when, "-", "-", status, "-"]
    return [when, str(found.stamp), format_bound(found.bound_ns), status, str(found.epoch)]
