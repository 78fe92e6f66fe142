"""Why a clock or a link has no time, and the cure."""

from collections import defaultdict

from phcsyncd.analysis.align.aligner import Aligned, Sent
from phcsyncd.analysis.align.link import Fault

_FAULTS = {
    Fault.IMPOSSIBLE: "too many messages would have arrived before they left; check that each "
    "stamp is its own clock's, and after a reset or a step give ticks with their --history",
    Fault.RATES: "its two counters run at very different rates, or one went back over the same "
    "values; for raw counts, or across a reset, give --stamps ticks and each host's --history",
    Fault.LOOP: "it lies on a loop of links that no offsets fit, so one of them is wrong; check "
    "that each name means one clock throughout",
}


def explain(fault: Fault, sent: Sent) -> str:
    return sent.hint if fault is Fault.TURNED else _FAULTS[fault]


class Reasons:
    def __init__(self, aligned: Aligned) -> None:
        self._aligned, host_of = aligned, aligned.clocks.host_of
        #: By host: whom it sent to and received from, in rows that have a place.
        self._sent_to: dict[str, set[str]] = defaultdict(set)
        self._heard: dict[str, set[str]] = defaultdict(set)
        self._placed: set[str] = set()
        for sender, receiver, _, leg in aligned.directions:
            if len(leg.rows):
                self._placed |= {sender, receiver}
                ends = host_of(sender), host_of(receiver)
                ours, theirs = ends[::-1] if aligned.sent is Sent.ACKED else ends
                self._sent_to[ours] |= {theirs} - {ours}
                self._heard[theirs] |= {ours} - {theirs}
        links = aligned.solution.links
        self._groups = {name: group for group in links.groups() for name in group}
        self._contradicted = {t.clock for c in links.contradictions for t in (c.first, c.second)}

    def of(self, name: str) -> str:
        """For a clock that has no time."""
        clocks, reference = self._aligned.clocks, self._aligned.solution.reference
        counter, host = self._aligned.counter_of(name), clocks.host_of(name)
        sent_to, heard, group = self._sent_to[host], self._heard[host], self._groups.get(counter)
        reasons = {
            "its history holds nothing from --since to --until": clocks.has_history(name)
            and not clocks.recorded(name),
            "no history has it; give its host's --history": not clocks.recorded(name),
            "none of its messages has two stamps that the histories can date; check the names, "
            "and give histories of that time": name not in self._placed,
            "it exchanged no message with another host": not (sent_to or heard),
            "it only sends, and an offset needs messages both ways": not heard,
            "it only receives, and an offset needs messages both ways": not sent_to,
            "no host both sends to it and receives from it": not sent_to & heard,
            "its links are contradictory": counter in self._contradicted and not group,
            "its messages never pass both ways at one time": not group,
            f"it is on an island: no chain of sound two-way links leads to {reference}; to align "
            "the island by itself, give --reference": reference not in (group or ()),
        }
        otherwise = f"its links and those that lead to {reference} never hold at one time"
        return next((reason for reason, holds in reasons.items() if holds), otherwise)
