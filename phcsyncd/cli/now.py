import sys

import click

from phcsyncd.answers import Times, put
from phcsyncd.cli import show
from phcsyncd.cli.options import NO_TIME_GIVEN, json_option, runtime_dir_option
from phcsyncd.cli.stamp_list import StampList, through_socket
from phcsyncd.client.blocking import connect
from phcsyncd.clock.causes import Question


@click.command("now")
@click.option("--clock", "name", metavar="NAME", required=True)
@json_option
@runtime_dir_option
def command(name: str, as_json: bool, runtime_dir: str) -> None:
    """Show the counter at the next burst, and its time."""
    with connect(runtime_dir=runtime_dir) as client:
        stamp, time = client.now(name)
        times = Times(1)
        put(times, 0, time)
        found = StampList(through_socket(client, name, runtime_dir), [stamp], Question(), times)
    if as_json:
        show.print_json(
            {"stamp": str(stamp), "time": {**show.time_json(time), **found.cause_json(0)}}
        )
    else:
        show.print_times([stamp], [time])
    if found.warn_of_untimed([stamp]):
        sys.exit(NO_TIME_GIVEN)
