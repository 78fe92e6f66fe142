import codecs
from contextlib import closing
from typing import TextIO, cast

import click

from phcsyncd.cli import show
from phcsyncd.cli.options import Seconds, runtime_dir_option
from phcsyncd.cli.output import open_output
from phcsyncd.config.published import published_plan
from phcsyncd.errors import NoSuchClock
from phcsyncd.formats.trace import write_trace
from phcsyncd.places import clock_names, clocks_dir
from phcsyncd.replay.recorder import take_bursts
from phcsyncd.sources.discovery import discover
from phcsyncd.sources.opener import Opener


@click.command("record")
@click.option("--clock", "name", metavar="NAME", required=True)
@click.option("--seconds", metavar="S", type=Seconds(0, 3600, min_open=True), required=True)
@click.option("--output", metavar="TRACE", required=True)
@click.option("--config", "config_path", metavar="FILE", help="Where the clock is described.")
@runtime_dir_option
def command(
    name: str, seconds: float, output: str, config_path: str | None, runtime_dir: str
) -> None:
    """Record a clock's bursts as a trace, for `replay`.

    It reads the device itself, so it needs the daemon's access, but not the daemon.
    """
    from phcsyncd.config.load import load_config
    from phcsyncd.config.planner import Planner

    config = load_config(config_path)
    plans = {n: planned.plan for n, planned in Planner().plan(config, discover()).items()}
    plan = (None if config_path else published_plan(name, runtime_dir)) or plans.get(name)
    if plan is None:
        raise NoSuchClock(name, {*plans, *clock_names(clocks_dir(runtime_dir))})
    with closing(Opener(plan).open()) as source, open_output(output, [config_path]) as out:
        bursts = take_bursts(source, config.settings.interval_ns, round(seconds * 1e9), show.warn)
        # A TextIOWrapper would close `out` if a write failed.
        text = cast(TextIO, codecs.getwriter("ascii")(out))
        write_trace(text, source.counter, config.bursts_per_second, bursts)
    show.warn(f"recorded {len(bursts)} bursts of {name}")
