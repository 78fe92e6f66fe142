"""What a model leaves behind so that its successor, in the same boot, can go on with the epoch."""

import json
from dataclasses import fields
from typing import Any, NamedTuple

from phcsyncd.model.burst import Counter
from phcsyncd.model.chain import Vertex
from phcsyncd.model.filter import Estimate
from phcsyncd.model.measurement import Origin
from phcsyncd.model.sample import Sample

#: Fields are stored by position, so change this with them. A model that can't read a checkpoint
#: begins a new epoch.
_VERSION = 1
_FIELDS = {kind: [field.name for field in fields(kind)] for kind in (Sample, Estimate, Vertex)}
_FIELDS[Sample].remove("has_hidden_step")  # it describes an interval that has settled


class Checkpoint(NamedTuple):
    """The last settled sample. Later ones are lost, and become part of the gap."""

    epoch: int
    origin: Origin
    sample: Sample
    frontier: Vertex

    def encode(self) -> bytes:
        return json.dumps([_VERSION, *self], default=_values).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Checkpoint | None":
        try:
            version, epoch, (counter, *origin), values, frontier = json.loads(data)
            named = dict(zip(_FIELDS[Sample], values, strict=True))
            named |= {stage: Estimate(*named[stage]) for stage in ("system", "counter")}
            sample = Sample(**named)
            checkpoint = cls(epoch, Origin(Counter(*counter), *origin), sample, Vertex(*frontier))
        except (ValueError, TypeError):
            return None
        return checkpoint if version == _VERSION else None


def _values(part: Sample | Estimate | Vertex) -> list[Any]:
    return [getattr(part, name) for name in _FIELDS[type(part)]]
