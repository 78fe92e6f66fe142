"""The base classes for a kind of source, and the plan that says how one clock is to be read.

A kind is what the config's `source` names, such as `register` or `cpu`. Its class declares its
config keys and opens the source. A `DeviceSourceKind` is one way to read a device's cycle counter,
and the registry tries those in order of rank. A `StandaloneSourceKind` reads a counter that belongs
to no device, and so also defines that counter's identity.

To add a kind, subclass one of the two in a new file, and list the class in `registry`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Generic, NamedTuple, TypeVar

from phcsyncd.model.burst import Counter, Settings
from phcsyncd.sources.base import CounterSource
from phcsyncd.sources.budget import RateLimit
from phcsyncd.sources.card import Card
from phcsyncd.sources.discovery import ClockDevice

_Default = TypeVar("_Default", bound=int | None)


class ClockPlan(NamedTuple):
    """One clock to serve, as the config or discovery describes it."""

    name: str
    #: The name of the kind of source, or None for the best that the device offers.
    kind: str | None = None
    #: The device's identity, or the config's name for it if the device has not been seen yet.
    device: str = ""
    #: Whether the clock counts PHC nanoseconds, and not raw cycles.
    is_phc: bool = False
    #: The config's `ptp` and `khz`, which override what is discovered.
    ptp_path: str | None = None
    khz: int | None = None
    #: The config's values for the kind's own keys. Read them with `ConfigKey.value_in`.
    options: Mapping[str, int] = {}
    #: True if the config does not name the clock, so it is no fault if the device lacks it.
    is_optional: bool = False
    #: The limit on reads, which is the same for all the clocks that share a PHC.
    rate_limit: RateLimit = RateLimit()
    #: The device's PHC at the time of planning. It is here so that a new PHC changes the plan.
    phc_path: str = ""
    #: The clock takes one burst in this many. It is above 1, and the clock's ring in shared memory
    #: is smaller, when a card has too many clocks to serve in full.
    stride: int = 1

    def settings_from(self, settings: Settings) -> Settings:
        """Return the config's settings, adjusted for how often this clock is really read.

        The rate limit and the stride may lengthen the interval. Holdover is extended to span at
        least two intervals.
        """
        interval_ns = max(settings.interval_ns, self.rate_limit.interval_ns) * self.stride
        holdover_ns = max(settings.holdover_ns, 2 * interval_ns)
        return settings._replace(interval_ns=interval_ns, holdover_ns=holdover_ns)


class ConfigKey(NamedTuple, Generic[_Default]):
    """An integer key of the config's [[clock]] table that a kind of source defines."""

    name: str
    #: None marks an optional key that adds something beside the counter. Such a key is not part of
    #: the counter's identity.
    default: _Default
    least: int
    most: int
    #: The key's description in the man page.
    description: str = ""

    def value_in(self, plan: ClockPlan) -> int | _Default:
        """Return the key's value in a plan, or its default if the plan came from discovery."""
        return plan.options.get(self.name, self.default)


AnyKey = ConfigKey[int] | ConfigKey[None]


class SourceKind:
    """A kind of source. Subclass DeviceSourceKind or StandaloneSourceKind, not this class.

    An instance serves one clock. It opens the source again each time that the source is lost, so it
    is the place for state that must outlive a source.
    """

    #: The value of the config's `source` that selects this kind.
    name: ClassVar[str]
    keys: ClassVar[tuple[AnyKey, ...]] = ()
    #: The nominal rate if the config gives no `khz`. With None, the source finds the rate itself.
    default_khz: ClassVar[int | None] = None
    #: Whether `phcsyncd wait` waits for clocks of this kind when it is given no name.
    is_nic: ClassVar[bool] = True


class DeviceSourceKind(SourceKind, ABC):
    """A kind of source that reads a device's cycle counter."""

    #: The order of preference. The lowest rank is tried first.
    rank: ClassVar[int]
    #: Why this kind is preferred to those of higher rank. `doctor` prints the text.
    why: ClassVar[str]
    needs_rdma: ClassVar[bool] = True

    def __init__(self, card: Card) -> None:
        self.card = card

    @classmethod
    @abstractmethod
    def suits(cls, device: ClockDevice) -> bool:
        """Return whether this kind is worth trying on the device when the config names none."""

    @abstractmethod
    def open(self, plan: ClockPlan, device: ClockDevice) -> CounterSource:
        """Open the device's counter. Raises Unusable, or NoReading if it needs another call."""


class StandaloneSourceKind(SourceKind, ABC):
    """A kind of source whose counter belongs to no device."""

    is_nic = False
    #: Whether a clock of this kind, named after the kind, is served when the config lists none.
    is_default: ClassVar[bool] = False

    @abstractmethod
    def open(self, plan: ClockPlan) -> CounterSource:
        """Open the counter. Raises Unusable."""

    @classmethod
    def identity(cls, plan: ClockPlan) -> str:
        """Return the counter's identity, such as `simulated/156250/0/48`.

        The parts are the kind's name, the nominal rate if the plan sets it, and the value of each
        key that affects the counter.
        """
        khz = [plan.khz or cls.default_khz] if cls.default_khz else []
        values = [key.value_in(plan) for key in cls._counter_keys()]
        return "/".join(map(str, [cls.name, *khz, *values]))

    @classmethod
    def plan_of(cls, name: str, identity: str) -> ClockPlan | None:
        """Return the plan whose `identity` this is, or None if it is not valid for this kind."""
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
        """Return the counter's rate and width if the plan alone decides them, or else None.

        This lets a config be checked without opening the source.
        """
        return None

    @classmethod
    def companion_phc(cls, plan: ClockPlan) -> ClockPlan | None:
        """Return the plan of the companion clock NAME.phc, if this plan asks for one."""
        return None

    @classmethod
    def _counter_keys(cls) -> list[AnyKey]:
        """Return the keys that are part of the counter's identity."""
        return [key for key in cls.keys if key.default is not None]
