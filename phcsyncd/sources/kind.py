"""What a kind of source owns: its keys in the config, its identity, and how it is opened."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Generic, NamedTuple, TypeVar

from phcsyncd.model.burst import Counter, Settings
from phcsyncd.sources.base import Source
from phcsyncd.sources.budget import Pace
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import Device

_Default = TypeVar("_Default", bound=int | None)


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
    #: What the config gives for the kind's own keys. Read it with `Key.value_in`.
    options: Mapping[str, int] = {}
    #: Nobody asked for it by name, so it is no fault if the device can't give it.
    is_optional: bool = False
    #: The same for all the clocks that share a PHC.
    pace: Pace = Pace()
    #: Its PHC when it was planned, so that a change of that is a change of plan.
    phc_path: str = ""
    #: It is one of a large card's many. It takes one burst in this many, and has a smaller ring.
    stride: int = 1

    def settings_from(self, settings: Settings) -> Settings:
        """The config's, for this clock's own bursts. Holdover must span two of them."""
        interval_ns = max(settings.interval_ns, self.pace.interval_ns) * self.stride
        holdover_ns = max(settings.holdover_ns, 2 * interval_ns)
        return settings._replace(interval_ns=interval_ns, holdover_ns=holdover_ns)


class Key(NamedTuple, Generic[_Default]):
    """An integer key of [[clock]] that a kind brings."""

    name: str
    #: None for a key that adds something beside the counter, and so is not in its identity.
    default: _Default
    least: int
    most: int
    #: For the man page.
    description: str = ""

    def value_in(self, plan: ClockPlan) -> int | _Default:
        """The default, where the plan comes from discovery and not from a config."""
        return plan.options.get(self.name, self.default)


AnyKey = Key[int] | Key[None]


class Kind:
    """Subclass Route or Standalone.

    An instance serves one clock. It opens the source again each time that is lost, and may
    remember whatever must outlast it.
    """

    name: ClassVar[str]
    keys: ClassVar[tuple[AnyKey, ...]] = ()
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
    needs_rdma: ClassVar[bool] = True

    def __init__(self, card: Card) -> None:
        self.card = card

    @classmethod
    @abstractmethod
    def suits(cls, device: Device) -> bool:
        """Whether it is worth trying when the config names no source."""

    @abstractmethod
    def open(self, plan: ClockPlan, device: Device) -> Source:
        """Raises Unusable, or NoReading if it needs another try."""


class Standalone(Kind, ABC):
    """A counter that belongs to no device."""

    is_nic = False
    #: Whether it is served, under the kind's name, when the config lists no clocks.
    is_default: ClassVar[bool] = False

    @abstractmethod
    def open(self, plan: ClockPlan) -> Source:
        """Raises Unusable."""

    @classmethod
    def identity(cls, plan: ClockPlan) -> str:
        """The kind's name, its rate if that is the plan's to give, and each key's value."""
        khz = [plan.khz or cls.default_khz] if cls.default_khz else []
        values = [key.value_in(plan) for key in cls._counter_keys()]
        return "/".join(map(str, [cls.name, *khz, *values]))

    @classmethod
    def plan_of(cls, name: str, identity: str) -> ClockPlan | None:
        """The inverse of `identity`, or None for another kind's."""
        keys = cls._counter_keys()
        khz_pattern = "/([1-9][0-9]*)" if cls.default_khz else "()"
        pattern = re.escape(cls.name) + khz_pattern + "/(-?[0-9]+)" * len(keys)
        match = re.fullmatch(pattern, identity)
        if match is None:
            return None
        khz, *values = match.groups()
        options = {key.name: int(value) for key, value in zip(keys, values, strict=True)}
        if not all(key.least <= options[key.name] <= key.most for key in keys):
            return None
        return ClockPlan(name, cls.name, khz=int(khz) if khz else None, options=options)

    @classmethod
    def planned_counter(cls, plan: ClockPlan) -> Counter | None:
        """The counter, if the plan alone decides it, so that the config can be checked."""
        return None

    @classmethod
    def phc_beside(cls, plan: ClockPlan) -> ClockPlan | None:
        """The clock NAME.phc, if the plan asks for one."""
        return None

    @classmethod
    def _counter_keys(cls) -> list[AnyKey]:
        return [key for key in cls.keys if key.default is not None]
