"""From messages to an alignment: each stage in its turn."""

import enum
from typing import NamedTuple

from phcsyncd.analysis.align.assumptions import FREE, STEERED
from phcsyncd.analysis.align.clocks import Clocks, Kind
from phcsyncd.analysis.align.counters import Counters, Direction, main_counters, within_hosts
from phcsyncd.analysis.align.legs import stamps_by_clock
from phcsyncd.analysis.align.link import Fault
from phcsyncd.analysis.align.measure import Meter
from phcsyncd.analysis.align.messages import Messages
from phcsyncd.analysis.align.progress import Progress
from phcsyncd.analysis.align.solution import Links, Solution, find_links, solve
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error, listed
from phcsyncd.stamps import PLAUSIBLE_DATES_NS


class Sent(enum.StrEnum):
    """When the sender took its stamp."""

    POSTED = "posted"
    WIRE = "wire"
    ACKED = "acked"

    @property
    def hint(self) -> str:
        """For messages that would fit if each had gone the other way."""
        if self is Sent.ACKED:
            return (
                "the senders' stamps come before the receivers', so they were not taken at the "
                "acknowledgement; the likely choice is --sent wire, or posted"
            )
        return (
            "the senders' stamps come after the receivers', as a reliable send's completion "
            "does; the likely choice is --sent acked"
        )


class Aligned(NamedTuple):
    clocks: Clocks
    sent: Sent
    #: With `acked`, these are the acknowledgements'.
    directions: list[Direction]
    solution: Solution
    meter: Meter
    #: The clock that each name in the messages means.
    names: dict[str, str]
    #: A steered clock had to serve as a counter.
    is_assumed: bool
    #: For each host, the counter that took the most stamps.
    mains: dict[str, str]

    def counter_of(self, name: str) -> str:
        """The one that was aligned in a clock's place."""
        counter = self.clocks.counter_for(name)
        if counter in self.solution.readings or not self.clocks.recorded(name):
            return counter
        return self.mains.get(self.clocks.host_of(name), counter)


def align(
    messages: Messages,
    clocks: Clocks,
    sent: Sent,
    reference: str | None,
    tally: Tally,
    progress: Progress,
) -> Aligned:
    """Every row of `messages.statuses` then says why it has no delay, should it get none."""
    labels = {label for flow in messages.flows for label in (flow.sender, flow.receiver)}
    names = {label: clocks.named(label) for label in sorted(labels)}
    _check_names(names, clocks, reference)
    directions = Counters(clocks, messages, tally).directions(progress)
    if sent is Sent.ACKED:
        directions = [Direction(b, a, count, leg.turned()) for a, b, count, leg in directions]
    legs = [direction.leg for direction in directions if len(direction.leg.rows)]
    counters = {name: its for name in stamps_by_clock(legs) if (its := clocks.recorded(name))}
    if steered := [name for name, counter in counters.items() if counter.about.is_phc]:
        tally.warn(
            "assumed",
            f"{steered[0]:.80} is steered, and no history gives a free counter of its host. So "
            "every interval is only assumed: a step or a hard slew can break it unseen; give "
            "each host's --history",
        )
    has_dates = any(int(leg.sent_ns[0]) in PLAUSIBLE_DATES_NS for leg in legs)
    if has_dates and clocks.kind is Kind.UNSTEERED:
        tally.warn(
            "dates",
            "these stamps look like dates; if they are a system clock's or a steered PHC's, give "
            "--stamps realtime, as these intervals hold only for free counters",
        )
    assumed = STEERED if steered else FREE
    links = find_links(legs, list(within_hosts(legs, clocks)), assumed, progress)
    _check_sent(links, sent)
    mains = main_counters(legs, clocks)
    chosen = _reference(reference, links, clocks, mains) or min(names.values())
    solution = solve(links, chosen, assumed, progress)
    meter = Meter(solution, {name: counter.scale for name, counter in counters.items()})
    return Aligned(clocks, sent, directions, solution, meter, names, bool(steered), mains)


def _check_names(names: dict[str, str], clocks: Clocks, reference: str | None) -> None:
    if clocks.kind is Kind.TICKS and not any(map(clocks.has_history, names.values())):
        raise Error(
            f"the messages name {min(names)!r:.80} and others that no history has; the histories' "
            f"clocks are {clocks.known()}; one that names no host needs --history HOST=PATH"
        )
    hosts = set(map(clocks.host_of, names.values()))
    if reference is not None and _host_meant(reference, clocks) not in hosts:
        raise Error(
            f"--reference {reference!r:.80} is in no message; choose from {listed(sorted(hosts))}"
        )


def _host_meant(label: str, clocks: Clocks) -> str:
    return label if clocks.of_host(label) else clocks.host_of(clocks.named(label))


def _check_sent(links: Links, sent: Sent) -> None:
    count = len(links.by_messages) + len(links.contradictions)
    turned = sum(each.fault is Fault.TURNED for each in links.contradictions)
    if 2 * turned > count:
        raise Error(f"{turned} of {count} links contradict --sent {sent}: {sent.hint}")


def _reference(
    label: str | None, links: Links, clocks: Clocks, mains: dict[str, str]
) -> str | None:
    """A counter. By default it is of the first host, by name, in the largest group."""
    groups = sorted(
        links.groups(), key=lambda group: (-len({*map(clocks.host_of, group)}), min(group))
    )
    if label is None:
        return (
            mains[min(map(clocks.host_of, groups[0]))]
            if groups
            else min(mains.values(), default=None)
        )
    if clocks.of_host(label):
        return mains.get(label, clocks.of_host(label)[0])
    counter = clocks.counter_for(clocks.named(label))
    is_linked = any(counter in group for group in groups)
    return counter if is_linked else mains.get(clocks.host_of(counter), counter)
