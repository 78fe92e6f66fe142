import sys

import click

from phcsyncd.answers import Times, put
from phcsyncd.cli import show
from phcsyncd.cli.options import NO_TIME_GIVEN, json_option, runtime_dir_option, to_utc_option
from phcsyncd.cli.unsynchronised import warn_if_unsynchronised
from phcsyncd.convert.stamp_list import StampList, through_socket
from phcsyncd.convert.window import When
from phcsyncd.reader.client import connect


@click.command("now")
@click.option(
    "--clock", "name", metavar="NAME", required=True, help="The clock, as `status` names it."
)
@to_utc_option
@json_option
@runtime_dir_option
def command(name: str, to: str, as_json: bool, runtime_dir: str) -> None:
    """Show the counter at the next burst, and its time."""
    client = click.get_current_context().with_resource(connect(runtime_dir=runtime_dir))
    stamp, time = client.now(name, to=to)
    times, route = Times(1), through_socket(client, name, runtime_dir)
    put(times, 0, time)
    found = StampList(route, [stamp], When(), to, times)
    if as_json:
        show.print_json(
            {"stamp": str(stamp), "time": {**show.time_json(time), **found.cause_json(0)}}
        )
    else:
        show.print_times([stamp], [time])
    if to == "realtime":
        warn_if_unsynchronised(runtime_dir)
    if not stamp and not time.status.has_time:
        show.warn(f"no burst came, so 0 is no reading; {route.fault() or 'try again'}")
        sys.exit(NO_TIME_GIVEN)
    for line in (lines := found.untimed_warnings([stamp])):
        show.warn(line)
    if lines:
        sys.exit(NO_TIME_GIVEN)
