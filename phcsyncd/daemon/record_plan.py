"""Works out how `phcsyncd record` should read the clock that the user names.

`record` opens the device itself, and must work whether or not a daemon is running. It therefore
plans the clocks as the daemon would, and picks the plan for the one name.
"""

from phcsyncd.daemon.config.load import load_config
from phcsyncd.daemon.config.planner import Planner, published_config, published_plan
from phcsyncd.errors import Error, NoSuchClock
from phcsyncd.locations import clock_names, clocks_dir
from phcsyncd.model.burst import Settings
from phcsyncd.sources.discovery import discover, why_not_found
from phcsyncd.sources.kind import ClockPlan


def plan_recording(
    name: str, config_path: str | None, runtime_dir: str
) -> tuple[ClockPlan, Settings]:
    """Return the plan for reading a clock, and the config's settings.

    If a config file is given, only that file is used. Otherwise the name means the clock that the
    daemon publishes under it, or failing that the clock that discovery finds. The plan's stride is
    1, because the clock is read alone and need not take turns with the card's other clocks.
    """
    config = load_config(config_path) if config_path else published_config(runtime_dir)
    devices = discover(config.scope)
    planned = Planner().plan(config, devices)
    if not config_path:
        if plan := published_plan(name, runtime_dir, planned):
            return plan._replace(stride=1), config.settings
        if name not in planned:
            unlisted = config.model_copy(update={"clock": []})
            planned |= Planner().plan(unlisted, discover(unlisted.scope))
    if name not in planned:
        raise NoSuchClock(name, {*planned, *clock_names(clocks_dir(runtime_dir))})
    if planned[name].sampler is None:
        raise Error(why_not_found(planned[name].label, devices))
    return planned[name].plan._replace(stride=1), config.settings
