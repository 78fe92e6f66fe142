"""Makes one list of what the clocks and the UTC history saw, with each happening once."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from phcsyncd.analysis.clock_events import accounts_of
from phcsyncd.analysis.happening import Account, Happening, Kind
from phcsyncd.analysis.slews import BLOCK_NS
from phcsyncd.analysis.survey import LEAST_GAP_NS
from phcsyncd.analysis.utc_events import UtcWitness, change_of, witnesses_of
from phcsyncd.analysis.utc_walk import SEVERAL_HOSTS
from phcsyncd.errors import Error
from phcsyncd.history.stored_run import Complain, Run
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.utc.reading import Standing

#: Two witnesses date one step to within this, beyond what each admits to.
_STEP_SLACK_NS = 10**8


class Events(NamedTuple):
    happenings: list[Happening]
    #: The earliest and latest times that the clocks, and the UTC history, hold in or near the span.
    clocks_ns: range | None
    utc_ns: range | None
    #: The UTC source's, if it never changed in the span.
    standing: Standing | None


@dataclass
class _Boot:
    #: The best witness of the system clock's rate is first.
    clocks: list[Account] = field(default_factory=list)
    utc: UtcWitness | None = None

    @property
    def accounts(self) -> list[Account]:
        return self.clocks + ([self.utc.account] if self.utc else [])

    @property
    def first_ns(self) -> int:
        return min(account.first_ns for account in self.accounts)

    @property
    def set_first_ns(self) -> int:
        """When it began, by the clock as that was later set."""
        return min(account.first_ns + account.stepped_ns for account in self.accounts)

    @property
    def last_ns(self) -> int:
        return max(account.last_ns for account in self.accounts)


def events(
    devices: Iterable[Sequence[Run]],
    utc: UtcHistory,
    span_ns: range,
    is_one_host: bool,
    complain: Complain,
) -> Events:
    # A slew is known by the rate and the steering around it.
    read_ns = range(span_ns.start - BLOCK_NS, min(span_ns.stop + BLOCK_NS, 2**63))
    by_id: dict[str, _Boot] = collections.defaultdict(_Boot)
    # A PHC is itself steered, which blurs what its segments show of the system clock's rate.
    for runs in sorted(devices, key=lambda runs: runs[-1].description.is_phc):
        for account in accounts_of(runs, read_ns, complain):
            by_id[account.boot_id].clocks.append(account)
    for witness in witnesses_of(utc, read_ns):
        by_id[witness.account.boot_id].utc = witness
    boots = sorted(by_id.values(), key=lambda boot: boot.last_ns)

    found: list[Happening] = []
    earlier, standing = None, None
    for boot in boots:
        has_id = bool(boot.accounts[0].boot_id)
        if earlier and has_id:
            found.append(_reboot(earlier, boot, is_one_host))
        streams = _streams(boot)
        if boot.utc and boot.utc.opening:
            streams[-1][:0] = filter(None, [change_of(standing, boot.utc.opening)])
            standing = boot.utc.standing
        found += _within(list(_merged(streams)), span_ns)
        earlier = boot if has_id else earlier
    found = [h for h in found if h.kind != Kind.REBOOT or _touches(h, span_ns)]
    clocks = [account for boot in boots for account in boot.clocks]
    witnesses = [boot.utc for boot in boots if boot.utc]
    is_steady = not any(h.after for w in witnesses for _, h in w.account.placed)
    return Events(
        found,
        _extent(clocks),
        _extent([witness.account for witness in witnesses]),
        standing if is_steady and len({w.standing for w in witnesses}) == 1 else None,
    )


def _extent(accounts: Sequence[Account]) -> range | None:
    ends_ns = [
        time_ns
        for account in accounts
        for times_ns in (*account.watched, range(account.first_ns, account.last_ns))
        for time_ns in (times_ns.start, times_ns.stop)
    ]
    return range(min(ends_ns), max(ends_ns) + 1) if ends_ns else None


def _reboot(earlier: _Boot, boot: _Boot, is_one_host: bool) -> Happening:
    down_ns = boot.set_first_ns - earlier.last_ns
    if max(boot.first_ns, boot.set_first_ns) < earlier.last_ns and not is_one_host:
        raise Error(SEVERAL_HOSTS.format(earlier.accounts[0].boot_id, boot.accounts[0].boot_id))
    until_ns = earlier.last_ns + max(down_ns, 0)
    return Happening(Kind.REBOOT, earlier.last_ns, until_ns, down_ns if down_ns >= 0 else None)


def _touches(happening: Happening, span_ns: range) -> bool:
    is_stepped_in = happening.is_step and happening.until_ns + (happening.size_ns or 0) in span_ns
    ends_ns = happening.since_ns, happening.until_ns
    return is_stepped_in or (min(ends_ns) < span_ns.stop and max(ends_ns) >= span_ns.start)


def _within(happenings: list[Happening], span_ns: range) -> list[Happening]:
    """With all that happened while the clock was stepped out of the span."""
    steps = [i for i, h in enumerate(happenings) if h.is_step and _touches(h, span_ns)]
    between = range(steps[0], steps[-1]) if steps else ()
    return [h for i, h in enumerate(happenings) if i in between or _touches(h, span_ns)]


def _streams(boot: _Boot) -> list[list[Happening]]:
    """Each witness's happenings in order, less those that a better witness can judge."""
    utc = boot.utc.account.in_order() if boot.utc else []
    restarts = [happening for happening in utc if happening.kind == Kind.RESTART]
    gaps = [happening for happening in utc if happening.kind == Kind.GAP]
    asked = [boot.utc.asked] if boot.utc else []

    def is_news(happening: Happening, better: Sequence[Account]) -> bool:
        if happening.kind == Kind.SLEW or (happening.is_step and happening.is_doubtful):
            return not _was_watched(happening, better)
        if happening.kind == Kind.RESTART and happening.size_ns is None:
            is_told = any(_overlap(happening, other, LEAST_GAP_NS) for other in restarts)
            return not (is_told or _was_watched(happening, asked))
        is_clocks_gap = happening.kind == Kind.GAP and happening.clock
        return not (is_clocks_gap and any(_is_about(happening, gap) for gap in gaps))

    streams = []
    for number, account in enumerate(boot.accounts):
        streams.append([h for h in account.in_order() if is_news(h, boot.clocks[:number])])
        restarts += [happening for happening in streams[-1] if happening.kind == Kind.RESTART]
    return streams


def _was_watched(happening: Happening, accounts: Sequence[Account]) -> bool:
    """At either end, as a step may put the other among times that the clock never showed."""
    ends_ns = happening.since_ns, happening.until_ns
    return any(ns in times for account in accounts for times in account.watched for ns in ends_ns)


def _overlap(a: Happening, b: Happening, slack_ns: int) -> bool:
    return max(a.since_ns, b.since_ns) - min(a.until_ns, b.until_ns) <= slack_ns


def _is_about(gap: Happening, wider: Happening) -> bool:
    """A clock takes a moment to begin again after the daemon has."""
    assert gap.size_ns and wider.size_ns
    return _overlap(gap, wider, 0) and gap.size_ns <= wider.size_ns + 2 * LEAST_GAP_NS


def _merged(streams: Sequence[list[Happening]]) -> Iterator[Happening]:
    """By time, which rises between steps. All that saw a step pass it together."""
    queues = [collections.deque(stream) for stream in streams]
    while queues := [queue for queue in queues if queue]:
        earliest = min(queues, key=lambda queue: queue[0].time_ns)
        happening = earliest.popleft()
        twins = [happening]
        for queue in queues if happening.is_step else ():
            leading = list(itertools.takewhile(lambda h: not h.is_step, queue))
            if queue is earliest or len(leading) == len(queue):
                continue
            if _overlap(happening, queue[len(leading)], _STEP_SLACK_NS):
                yield from (queue.popleft() for _ in leading)
                twins.append(queue.popleft())
        yield min(twins, key=_vagueness)


def _vagueness(step: Happening) -> tuple[bool, bool, int]:
    return step.size_ns is None, step.is_rough, step.until_ns - step.since_ns
