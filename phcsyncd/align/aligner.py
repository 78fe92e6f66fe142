"""Aligns a fleet's clocks from its messages, by running the stages of the solver in order.

`align` converts the stamps to free counters, fits the links, chooses the reference and solves the
network. Between the stages it checks the user's choices against the data: the names, --reference,
--stamps and --sent. Its result, a `FleetAlignment`, is what the report, the delays and the
alignment file are all made from. Nothing here reads a table or writes a file.
"""

import enum
from typing import NamedTuple

from phcsyncd.align.clocks import FleetClocks, StampKind
from phcsyncd.align.counters import Direction, FlowConverter, intra_host_flows, main_counters
from phcsyncd.align.delays import DelayEstimator
from phcsyncd.align.link import FREE, STEERED, LinkFault
from phcsyncd.align.messages import Messages, Progress, stamps_by_clock
from phcsyncd.align.network import FittedLinks, NetworkSolution, find_links, solve_network
from phcsyncd.convert.converter import Findings
from phcsyncd.errors import Error, format_names
from phcsyncd.stamps import PLAUSIBLE_DATES_NS


class SendPoint(enum.StrEnum):
    """When the sender took its stamp: the choices of --sent."""

    #: Before the send was posted.
    POSTED = "posted"
    #: As the message left the NIC.
    WIRE = "wire"
    #: When a reliable send completed, which is after the receiver took its stamp. The message that
    #: is measured is then the acknowledgement.
    ACKED = "acked"

    @property
    def hint(self) -> str:
        """The advice for messages that would fit if each had gone the other way."""
        if self is SendPoint.ACKED:
            return (
                "the senders' stamps come before the receivers', so they were not taken at the "
                "acknowledgement; the likely choice is --sent wire, or posted"
            )
        return (
            "the senders' stamps come after the receivers', as a reliable send's completion "
            "does; the likely choice is --sent acked"
        )


class FleetAlignment(NamedTuple):
    """The solved network, with all that is needed to interpret it."""

    clocks: FleetClocks
    sent: SendPoint
    #: With `--sent acked`, these are the directions of the acknowledgements.
    directions: list[Direction]
    solution: NetworkSolution
    estimator: DelayEstimator
    #: For each label in the table, the name of the clock that it means.
    names: dict[str, str]
    #: Whether a steered clock had to serve as a counter. The bounds then hold only on the
    #: assumption that it was not stepped, and that its frequency changed no faster than
    #: `link.STEERED` allows.
    has_steered_counter: bool
    #: For each host, the counter that took the most stamps.
    main_by_host: dict[str, str]

    def aligned_counter(self, name: str) -> str:
        """Return the counter whose alignment gives a clock its time.

        That is the clock's free counter, unless that was not aligned itself. Then it is the host's
        main counter.
        """
        counter = self.clocks.counter_for(name)
        if counter in self.solution.readings or not self.clocks.recorded(name):
            return counter
        return self.main_by_host.get(self.clocks.host_of(name), counter)


def align(
    messages: Messages,
    clocks: FleetClocks,
    sent: SendPoint,
    reference: str | None,
    findings: Findings,
    progress: Progress,
) -> FleetAlignment:
    """Align the clocks that took the messages' stamps.

    `reference` is the host or clock that the user chose, if any. Afterwards, `messages.statuses`
    has for each row the status that applies if the row gets no delay.
    """
    labels = {label for raw in messages.flows for label in (raw.sender, raw.receiver)}
    names = {label: clocks.resolve(label) for label in sorted(labels)}
    _check_names(names, clocks, reference)
    directions = FlowConverter(clocks, messages, findings).directions(progress)
    if sent is SendPoint.ACKED:
        directions = [Direction(b, a, count, flow.reversed()) for a, b, count, flow in directions]
    flows = [direction.flow for direction in directions if len(direction.flow.rows)]
    counters = {name: clock for name in stamps_by_clock(flows) if (clock := clocks.recorded(name))}
    if steered := [name for name, counter in counters.items() if counter.description.is_phc]:
        findings.warn(
            "assumed",
            f"{steered[0]:.80} is steered, and no history gives a free counter of its host. So "
            "every interval is only assumed, and a step or a fast slew may make it wrong with no "
            "warning; give each host's --history",
        )
    has_dates = any(int(flow.sent_ns[0]) in PLAUSIBLE_DATES_NS for flow in flows)
    if has_dates and clocks.kind is StampKind.UNSTEERED:
        findings.warn(
            "dates",
            "these stamps look like dates; if they are a system clock's or a steered PHC's, give "
            "--stamps realtime, as these intervals hold only for free counters",
        )
    assumptions = STEERED if steered else FREE
    links = find_links(flows, list(intra_host_flows(flows, clocks)), assumptions, progress)
    _check_sent(links, sent)
    main_by_host = main_counters(flows, clocks)
    chosen = _choose_reference(reference, links, clocks, main_by_host) or min(names.values())
    solution = solve_network(links, chosen, assumptions, progress)
    scales = {name: counter.scale for name, counter in counters.items()}
    estimator = DelayEstimator(solution, scales)
    return FleetAlignment(
        clocks,
        sent,
        directions,
        solution,
        estimator,
        names,
        has_steered_counter=bool(steered),
        main_by_host=main_by_host,
    )


def _check_names(names: dict[str, str], clocks: FleetClocks, reference: str | None) -> None:
    """Raise `Error` if ticks have no history at all, or if the reference is in no message."""
    if clocks.kind is StampKind.TICKS and not any(map(clocks.has_history, names.values())):
        raise Error(
            f"no history has {min(names)!r:.80} or any other name in the messages; the histories' "
            f"clocks are {clocks.format_known()}. If a history does not name its host, give it as "
            "--history HOST=PATH"
        )
    hosts = set(map(clocks.host_of, names.values()))
    if reference is not None and _host_meant(reference, clocks) not in hosts:
        choices = format_names(sorted(hosts))
        raise Error(f"--reference {reference!r:.80} is in no message; choose from {choices}")


def _host_meant(label: str, clocks: FleetClocks) -> str:
    """Return the host that a label means, whether it names the host or one of its clocks."""
    return label if clocks.clocks_of(label) else clocks.host_of(clocks.resolve(label))


def _check_sent(links: FittedLinks, sent: SendPoint) -> None:
    """Raise `Error` if most links would fit only with their messages reversed."""
    count = len(links.by_messages) + len(links.contradictions)
    reversed_count = sum(each.fault is LinkFault.REVERSED for each in links.contradictions)
    if 2 * reversed_count > count:
        raise Error(f"{reversed_count} of {count} links contradict --sent {sent}: {sent.hint}")


def _choose_reference(
    label: str | None, links: FittedLinks, clocks: FleetClocks, main_by_host: dict[str, str]
) -> str | None:
    """Return the counter to use as the reference, or None if no message could be converted.

    By default it is the main counter of the first host, by name, in the linked group with the most
    hosts. A `label` that names a host, or a clock with no link, also gives that host's main
    counter.
    """
    groups = sorted(
        links.groups(), key=lambda group: (-len({*map(clocks.host_of, group)}), min(group))
    )
    if label is None:
        return (
            main_by_host[min(map(clocks.host_of, groups[0]))]
            if groups
            else min(main_by_host.values(), default=None)
        )
    if clocks.clocks_of(label):
        return main_by_host.get(label, clocks.clocks_of(label)[0])
    counter = clocks.counter_for(clocks.resolve(label))
    is_linked = any(counter in group for group in groups)
    return counter if is_linked else main_by_host.get(clocks.host_of(counter), counter)
