"""What a daemon has published of its config, so that commands read devices as it does."""

import os

from pydantic import ValidationError

from phcsyncd import places
from phcsyncd.config.schema import Config
from phcsyncd.config.sharing import Planned
from phcsyncd.linux.system import read_text
from phcsyncd.places import config_path
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import plan_of
from phcsyncd.timeline.files import read_header


def encode_config(config: Config) -> str:
    return config.model_dump_json(exclude_unset=True)


def published_config(runtime_dir: str) -> Config:
    """The last daemon's, or the defaults."""
    try:
        return Config.model_validate_json(read_text(config_path(runtime_dir)))
    except ValidationError:
        return Config()


def published_plan(name: str, runtime_dir: str, planned: dict[str, Planned]) -> ClockPlan | None:
    """How to read the counter that a timeline names: as planned, if any plan is for that one."""
    path = os.path.realpath(os.path.join(places.clocks_dir(runtime_dir), name))
    header = read_header(path) if places.CLOCK_NAME.fullmatch(name) else None
    if header is None:
        return None
    identity = header.identity.decode(errors="replace")
    for entry in (planned.get(name), *planned.values()):
        if entry and entry.identity == identity:
            return entry.plan._replace(name=name)
    return plan_of(name, identity)
