"""Shares out what clocks have in common: a PHC's budget of reads, and a card's process."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from math import ceil
from typing import NamedTuple

from phcsyncd.config.schema import ClockConfig, Config
from phcsyncd.model.burst import NS_PER_S, Settings
from phcsyncd.sources.budget import Pace, pace_of
from phcsyncd.sources.device import Device
from phcsyncd.sources.drivers import driver_named
from phcsyncd.sources.kind import ClockPlan
from phcsyncd.sources.registry import identity_of

#: So many of a card's clocks take every burst: those of four ports, which come first.
FULL_CLOCKS = 8
#: The rest take one burst in two at most, and this many a second between them.
LEAST_STRIDE, OTHERS_BURSTS_PER_S = 2, 1024
#: Drivers whose RDMA functions have a counter that is read apart from the PHC.
_DRIVERS_WITH_COUNTER = ("mlx4_core", "mlx5_core")


class Planned(NamedTuple):
    plan: ClockPlan
    #: Clocks with the same key share a sampler. None waits for its device to be seen.
    sampler: str | None
    #: The device's present name, for people.
    label: str = ""
    device: Device | None = None

    @property
    def identity(self) -> str:
        return identity_of(self.plan)

    @property
    def addresses(self) -> str:
        return self.device.addresses if self.device else ""


class _User(NamedTuple):
    """A clock whose device has been seen."""

    plan: ClockPlan
    device: Device

    @property
    def shared_clock(self) -> Hashable:
        return self.device.phc or self.device.identity

    @property
    def card(self) -> str:
        return self.device.card or self.device.identity

    @property
    def precedence(self) -> tuple[bool, str, bool]:
        """By address, where physical functions come before virtual ones and sub-functions."""
        is_on_card = self.device.identity.startswith(self.device.card)
        return not is_on_card, self.plan.device, self.plan.is_phc

    @property
    def reads_a_counter(self) -> bool:
        may_have_one = bool(self.plan.kind) or self.device.driver in _DRIVERS_WITH_COUNTER
        return may_have_one and not self.plan.is_phc


def share(clocks: list[Planned], config: Config) -> list[Planned]:
    """Give each clock of a device its pace and its sampler."""
    users = [_User(clock.plan, clock.device) for clock in clocks if clock.device]
    by_phc: dict[Hashable, list[_User]] = defaultdict(list)
    for user in users:
        by_phc[user.shared_clock].append(user)
    given = {clock.name: clock for clock in config.clock}
    paces = {key: _pace(group, given, config.settings) for key, group in by_phc.items()}
    samplers = _samplers(by_phc.values())

    by_name = {clock.plan.name: clock for clock in clocks}
    totals = Counter(samplers[user.card] for user in users)
    places: Counter[str] = Counter()
    for user in sorted(users, key=lambda user: user.precedence):
        pace, sampler = paces[user.shared_clock], samplers[user.card]
        places[sampler] += 1
        is_full = places[sampler] <= FULL_CLOCKS
        stride = 1 if is_full else _stride(totals[sampler] - FULL_CLOCKS, pace)
        plan = user.plan._replace(pace=pace, phc_path=user.device.ptp_path, stride=stride)
        by_name[plan.name] = by_name[plan.name]._replace(plan=plan, sampler=sampler)
    return list(by_name.values())


def _pace(users: list[_User], given: dict[str, ClockConfig], settings: Settings) -> Pace:
    """Where names of one PHC differ, the strictest holds for all."""
    device = users[0].device
    keys = [given[user.plan.name] for user in users if user.plan.name in given]
    budgets = [key.reads_per_second for key in keys if key.reads_per_second]
    crosses = [key.cross_timestamps for key in keys if key.cross_timestamps is not None]
    has_two = any(user.plan.is_phc for user in users) and any(u.reads_a_counter for u in users)
    return pace_of(
        driver_named(device.phc.driver or device.driver if device.phc else device.driver),
        min(budgets, default=None),
        min(crosses, default=None),
        settings.interval_ns,
        counters=2 if has_two else 1,
    )


def _samplers(users_of_each_phc: Iterable[list[_User]]) -> dict[str, str]:
    """From each card to its sampler's key. Cards that share a PHC share a sampler."""
    groups: list[set[str]] = []
    for users in users_of_each_phc:
        cards = {user.card for user in users}
        apart = [group for group in groups if group.isdisjoint(cards)]
        groups = [*apart, cards.union(*(group for group in groups if group not in apart))]
    return {card: min(group) for group in groups for card in group}


def _stride(others: int, pace: Pace) -> int:
    bursts_per_s = NS_PER_S / pace.interval_ns
    return max(LEAST_STRIDE, ceil(others * bursts_per_s / OTHERS_BURSTS_PER_S))
