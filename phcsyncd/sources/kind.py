"""What a kind of source owns: its keys in the config, its identity, and how it is opened."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from phcsyncd.model.burst import Counter
from phcsyncd.sources.base import Source
from phcsyncd.sources.discovery import Device


class ClockPlan(NamedTuple):
    """One clock to serve, as the config or discovery describes it."""

    name: str
    #: None is the best that the device offers.
    kind: str | None = None
    #: The device's identity, or what the config called it if it has not been seen.
    device: str = ""
    is_phc: bool = False
    ptp_path: str | None = None
    khz: int | None = None
    #: The value of each of the kind's own keys. Only the kind reads them.
    options: Mapping[str, int] = {}
    #: Nobody asked for it by name, so it is no fault if the device can't give it.
    is_optional: bool = False


class Key(NamedTuple):
    """A key of [[clock]] that only one kind takes."""

    name: str
    default: int
    least: int
    most: int


class Kind:
    """Subclass Route or Standalone.

    An instance serves one clock. It opens the source again each time that is lost, and may
    remember whatever must outlast it.
    """

    name: ClassVar[str]
    keys: ClassVar[tuple[Key, ...]] = ()
    #: For a config that gives no `khz`. None leaves it to the source.
    default_khz: ClassVar[int | None] = None
    #: Whether `phcsyncd wait`, given no name, waits for it.
    is_nic: ClassVar[bool] = True


class Route(Kind, ABC):
    """A way to a device's cycles."""

    #: Lower is tried first.
    rank: ClassVar[int]
    #: Why it is preferred to those after it.
    why: ClassVar[str]

    @classmethod
    @abstractmethod
    def suits(cls, device: Device) -> bool:
        """Whether it is worth trying when the config names no source."""

    @abstractmethod
    def open(self, plan: ClockPlan, device: Device) -> Source:
        """Raises Unusable."""


class Standalone(Kind, ABC):
    """A counter that belongs to no device."""

    #: Whether it is served, under the kind's name, when the config lists no clocks.
    is_default: ClassVar[bool] = False

    @abstractmethod
    def open(self, plan: ClockPlan) -> Source:
        """Raises Unusable."""

    @classmethod
    def identity(cls, plan: ClockPlan) -> str:
        return cls.name

    @classmethod
    def plan_of(cls, name: str, identity: str) -> ClockPlan | None:
        """The inverse of `identity`, or None for another kind's."""
        return ClockPlan(name, cls.name) if identity == cls.name else None

    @classmethod
    def planned_counter(cls, plan: ClockPlan) -> Counter | None:
        """The counter, if the plan alone decides it, so that the config can be checked."""
        return None
