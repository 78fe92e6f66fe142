import sys

import click

from phcsyncd.cli import show
from phcsyncd.cli.options import NO_TIME_GIVEN, json_option, runtime_dir_option
from phcsyncd.client.blocking import connect
from phcsyncd.status import ADVICE


@click.command("now")
@click.option("--clock", "name", metavar="NAME", required=True)
@json_option
@runtime_dir_option
def command(name: str, as_json: bool, runtime_dir: str) -> None:
    """Show the counter at the next burst, and its time."""
    with connect(runtime_dir=runtime_dir) as client:
        stamp, time = client.now(name)
    if as_json:
        show.print_json({"stamp": str(stamp), "time": show.time_json(time)})
    else:
        show.print_times([stamp], [time])
    if not time.status.has_time:
        show.warn(ADVICE[time.status])
        sys.exit(NO_TIME_GIVEN)
