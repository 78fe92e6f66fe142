import codecs
from contextlib import closing
from typing import TextIO, cast

import click

from phcsyncd.cli import show
from phcsyncd.cli.options import Seconds, runtime_dir_option
from phcsyncd.convert.outputs import open_output
from phcsyncd.daemon.record import take_bursts
from phcsyncd.errors import Error, NoSuchClock
from phcsyncd.formats.trace import write_trace
from phcsyncd.locations import clock_names, clocks_dir
from phcsyncd.model.burst import Settings
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import discover, why_not_found
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import Opener


@click.command("record")
@click.option(
    "--clock", "name", metavar="NAME", required=True, help="The clock, as `status` names it."
)
@click.option(
    "--seconds",
    metavar="S",
    type=Seconds(0, 3600, min_open=True),
    required=True,
    help="For how long.",
)
@click.option("--output", metavar="TRACE", required=True, help="The file to write.")
@click.option("--config", "config_path", metavar="FILE", help="Where the clock is described.")
@runtime_dir_option
def command(
    name: str, seconds: float, output: str, config_path: str | None, runtime_dir: str
) -> None:
    """Record a clock's bursts as a trace, for `replay`.

    It reads the device itself, so it needs the daemon's access, but not the daemon.
    """
    plan, settings = _find_plan(name, config_path, runtime_dir)
    plan = plan._replace(stride=1)
    interval_ns = plan.settings_from(settings).interval_ns
    with (
        closing(Card([plan.device])) as card,
        closing(Opener(plan, card).open_patiently()) as source,
        open_output(output, [config_path]) as out,
    ):
        bursts = take_bursts(source, interval_ns, round(seconds * 1e9), show.warn)
        # A TextIOWrapper would close `out` if a write failed.
        text = cast(TextIO, codecs.getwriter("ascii")(out))
        write_trace(text, source.counter, round(1e9 / interval_ns, 3), bursts)
    show.warn(f"recorded {len(bursts)} bursts of {name}")


def _find_plan(name: str, config_path: str | None, runtime_dir: str) -> tuple[ClockPlan, Settings]:
    """The file's, if one is given. Else the daemon's, or failing that what discovery finds."""
    from phcsyncd.daemon.config.load import load_config
    from phcsyncd.daemon.config.planner import Planner, published_config, published_plan

    config = load_config(config_path) if config_path else published_config(runtime_dir)
    devices = discover(config.scope)
    planned = Planner().plan(config, devices)
    if not config_path:
        if plan := published_plan(name, runtime_dir, planned):
            return plan, config.settings
        if name not in planned:
            unlisted = config.model_copy(update={"clock": []})
            planned |= Planner().plan(unlisted, discover(unlisted.scope))
    if name not in planned:
        raise NoSuchClock(name, {*planned, *clock_names(clocks_dir(runtime_dir))})
    if planned[name].sampler is None:
        raise Error(why_not_found(planned[name].label, devices))
    return planned[name].plan, config.settings
