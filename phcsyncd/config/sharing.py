"""Shares out what clocks have in common: a PHC's budget of reads, and a card's process."""

from collections import Counter, defaultdict
from collections.abc import Hashable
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


def share(clocks: list[Planned], config: Config) -> list[Planned]:
    """Give each clock of a device its pace and its sampler."""
    by_phc: dict[Hashable, list[Planned]] = defaultdict(list)
    for clock in clocks:
        if clock.device:
            by_phc[_shared_clock(clock.device)].append(clock)
    given = {clock.name: clock for clock in config.clock}
    paces = {key: _pace(users, given, config.settings) for key, users in by_phc.items()}
    samplers = _samplers(list(by_phc.values()))

    shared = {}
    totals = Counter(samplers[_card(clock)] for users in by_phc.values() for clock in users)
    places: Counter[str] = Counter()
    for clock in sorted((clock for clock in clocks if clock.device), key=_precedence):
        assert clock.device is not None
        pace, sampler = paces[_shared_clock(clock.device)], samplers[_card(clock)]
        places[sampler] += 1
        is_full = places[sampler] <= FULL_CLOCKS
        stride = 1 if is_full else _stride(totals[sampler] - FULL_CLOCKS, pace)
        plan = clock.plan._replace(pace=pace, phc_path=clock.device.ptp_path, stride=stride)
        shared[plan.name] = clock._replace(plan=plan, sampler=sampler)
    return [shared.get(clock.plan.name, clock) for clock in clocks]


def _shared_clock(device: Device) -> Hashable:
    return device.phc or device.identity


def _card(clock: Planned) -> str:
    assert clock.device is not None
    return clock.device.card or clock.device.identity


def _precedence(clock: Planned) -> tuple[bool, str, bool]:
    """By address, where physical functions come before virtual ones and sub-functions."""
    assert clock.device is not None
    return (
        not clock.device.identity.startswith(clock.device.card),
        clock.plan.device,
        clock.plan.is_phc,
    )


def _pace(users: list[Planned], given: dict[str, ClockConfig], settings: Settings) -> Pace:
    """Where names of one PHC differ, the strictest holds for all."""
    device = users[0].device
    assert device is not None
    keys = [given[user.plan.name] for user in users if user.plan.name in given]
    budgets = [key.reads_per_second for key in keys if key.reads_per_second]
    crosses = [key.cross_timestamps for key in keys if key.cross_timestamps is not None]
    has_two = any(user.plan.is_phc for user in users) and any(map(_reads_a_counter, users))
    return pace_of(
        driver_named(device.phc.driver or device.driver if device.phc else device.driver),
        min(budgets, default=None),
        min(crosses, default=None),
        settings.interval_ns,
        counters=2 if has_two else 1,
    )


def _reads_a_counter(clock: Planned) -> bool:
    assert clock.device is not None
    plan = clock.plan
    return not plan.is_phc and (bool(plan.kind) or clock.device.driver in _DRIVERS_WITH_COUNTER)


def _samplers(users_of_each_phc: list[list[Planned]]) -> dict[str, str]:
    """From each card to its sampler's key. Cards that share a PHC share a sampler."""
    groups: list[set[str]] = []
    for users in users_of_each_phc:
        cards = set(map(_card, users))
        apart = [group for group in groups if group.isdisjoint(cards)]
        groups = [*apart, cards.union(*(group for group in groups if group not in apart))]
    return {card: min(group) for group in groups for card in group}


def _stride(others: int, pace: Pace) -> int:
    bursts_per_s = NS_PER_S / pace.interval_ns
    return max(LEAST_STRIDE, ceil(others * bursts_per_s / OTHERS_BURSTS_PER_S))
