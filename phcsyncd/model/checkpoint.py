"""What a model leaves behind so that its successor, in the same boot, can go on with the epoch."""

import json
from dataclasses import fields
from typing import Any, NamedTuple

from phcsyncd.model.brackets import Frame
from phcsyncd.model.burst import Counter
from phcsyncd.model.outline import Vertex
from phcsyncd.model.system import Knot
from phcsyncd.model.track import Point

#: Change it with the fields below. A model that can't read a checkpoint begins a new epoch.
_VERSION = 1
_POINT_FIELDS = [field.name for field in fields(Point)]
_KNOT_FIELDS = [field.name for field in fields(Knot)]


class Checkpoint(NamedTuple):
    """The last settled knot. Later ones are lost, and become part of the gap."""

    epoch: int
    frame: Frame
    knot: Knot
    frontier: Vertex

    def encode(self) -> bytes:
        knot = [getattr(self.knot, name) for name in _KNOT_FIELDS]
        parts = [_VERSION, self.epoch, self.frame, knot, self.frontier]
        return json.dumps(parts, default=_point_values).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Checkpoint | None":
        try:
            version, epoch, (counter, *origin), values, frontier = json.loads(data)
            knot = dict(zip(_KNOT_FIELDS, values, strict=True))
            knot |= {name: Point(*knot[name]) for name in ("system", "counter")}
            frame = Frame(Counter(*counter), *origin)
            return (
                cls(epoch, frame, Knot(**knot), Vertex(*frontier)) if version == _VERSION else None
            )
        except (ValueError, TypeError):
            return None


def _point_values(point: Point) -> list[Any]:
    return [getattr(point, name) for name in _POINT_FIELDS]
