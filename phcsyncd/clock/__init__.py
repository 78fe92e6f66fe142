"""The Python reader."""

from phcsyncd.clock.base import Clock
from phcsyncd.clock.shared import open

__all__ = ["Clock", "open"]
