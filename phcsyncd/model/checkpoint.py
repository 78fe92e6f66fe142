"""Checkpoints, which let a restarted sampler continue its predecessor's epoch in the same boot.

The sampler saves one in the timeline whenever segments settle. Its successor then treats the
restart as an ordinary outage: if the next burst fits the saved estimate, the time between is
interpolated. A checkpoint is stored as a JSON array.
"""

import json
from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

from phcsyncd.model.burst import Counter
from phcsyncd.model.chain import Vertex
from phcsyncd.model.filter import Estimate
from phcsyncd.model.measurement import EpochOrigin
from phcsyncd.model.sample import Sample

#: Fields are stored by position, so increase this whenever they change. A model that cannot read a
#: checkpoint begins a new epoch.
_VERSION = 1
_FIELDS = {kind: [field.name for field in fields(kind)] for kind in (Sample, Estimate, Vertex)}
# This field describes the interval before the sample, which has already settled.
_FIELDS[Sample].remove("has_hidden_step")


class Checkpoint(NamedTuple):
    """An epoch as of its last settled sample. Later samples are lost, and count as an outage."""

    epoch: int
    origin: EpochOrigin
    sample: Sample
    #: The vertex at which the settled segments end.
    frontier: Vertex

    def encode(self) -> bytes:
        """Return the checkpoint's stored form."""
        return _ENCODER.encode([_VERSION, *self]).encode()

    @classmethod
    def resumable(cls, data: bytes | None, raw_ns: int) -> "Checkpoint | None":
        """Return the checkpoint in some bytes, if a model may resume from it at `raw_ns`.

        CLOCK_MONOTONIC_RAW never goes back within a boot, so a checkpoint from a later time is from
        another boot, whatever the boot ID says.
        """
        checkpoint = cls.decode(data or b"")
        return checkpoint if checkpoint and checkpoint.sample.raw_ns <= raw_ns else None

    @classmethod
    def decode(cls, data: bytes) -> "Checkpoint | None":
        """Parse a stored checkpoint, or return None if it is invalid or of another version."""
        try:
            version, epoch, (counter, *origin), values, frontier = json.loads(data)
            named = dict(zip(_FIELDS[Sample], values, strict=True))
            named |= {stage: Estimate(*named[stage]) for stage in ("system", "counter")}
            sample = Sample(**named)
            checkpoint = cls(
                epoch, EpochOrigin(Counter(*counter), *origin), sample, Vertex(*frontier)
            )
        except (ValueError, TypeError):
            return None
        return checkpoint if version == _VERSION else None


def _values(part: Sample | Estimate | Vertex) -> Any:
    """Return a dataclass's stored fields, in order."""
    return _GETTERS[type(part)](part)


_GETTERS = {kind: attrgetter(*names) for kind, names in _FIELDS.items()}
_ENCODER = json.JSONEncoder(default=_values, check_circular=False)
