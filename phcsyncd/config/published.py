"""The plan of a clock that a daemon already serves, from its timeline."""

import os

from phcsyncd import places
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import plan_of
from phcsyncd.timeline.files import read_header


def published_plan(name: str, runtime_dir: str) -> ClockPlan | None:
    path = os.path.realpath(os.path.join(places.clocks_dir(runtime_dir), name))
    header = read_header(path) if places.CLOCK_NAME.fullmatch(name) else None
    return plan_of(name, header.identity.decode(errors="replace")) if header else None
