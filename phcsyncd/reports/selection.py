"""Selects the part of a history that a report works on: its hosts, its clocks and its span.

A `Selection` holds the options that every `history` command takes. `export_selection` writes the
selected part to a file, and the other reports open it and read it.

Selecting UTC periods by a span needs care, because the span is in system time, which may have been
stepped. `blocks_by_boot` returns each boot's periods in the order of CLOCK_MONOTONIC_RAW ("RAW"),
which is never stepped, and `period_ranges` joins similar periods so that long spans are quick to
process.
"""

import bisect
import functools
import itertools
import operator
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from phcsyncd.convert.outputs import Outputs
from phcsyncd.errors import Error
from phcsyncd.history.catalogue import History, is_state_dir
from phcsyncd.history.export import Exported, export
from phcsyncd.history.hosts import Host
from phcsyncd.history.protection import is_contained
from phcsyncd.history.resolver import (
    SelectedHost,
    check_one_host,
    check_one_machine,
    device_named,
    select_hosts,
    system_clock_in,
)
from phcsyncd.history.runs import StoredRun, Warn
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.locations import system_clock_identified
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.units import NS_PER_S
from phcsyncd.utc.period import UtcPeriod

#: A running daemon's history is never further behind the present than this.
RECORDING_LAG_NS = 3 * NS_PER_S
#: The system's clocks are recorded from the daemon's start, but its first polls of the time daemon
#: are held back for up to this long.
_SOURCE_START_NS = 3 * NS_PER_S
#: What is shown for a clock whose runs have lost their description, and for a host with no name.
UNKNOWN_NAME = "(unknown)"
EMPTY_SPAN = "the history holds nothing in that span of time; see `phcsyncd history info`"


class Selection(NamedTuple):
    """The part of a history that the user asked for. None is an end that was not given."""

    paths: Sequence[str]
    #: The values of --clock. If there are none, every clock of every host is selected.
    names: Sequence[str] = ()
    since_ns: int | None = None
    until_ns: int | None = None

    @property
    def span_ns(self) -> range:
        """The selected times, including both ends."""
        return range(self.since_ns or 0, 2**63 if self.until_ns is None else self.until_ns + 1)

    def open(self, warn: Warn) -> tuple[History, list[SelectedHost]]:
        """Open the history, and return it with the hosts that the names select."""
        history = History(self.paths, warn)
        return history, select_hosts(history, history.utc, self.names, warn)


def is_live(paths: Sequence[str]) -> bool:
    """Return whether any path is a state directory, to which a daemon may still be writing."""
    return any(map(is_state_dir, paths))


def is_single_state_dir(paths: Sequence[str]) -> bool:
    """Return whether the paths are a single state directory, which only one host has written."""
    return len(set(paths)) == 1 and is_state_dir(paths[0])


def own_span(host: SelectedHost) -> tuple[int | None, int | None]:
    """Return the span that a host's files must account for, at each end that the user leaves open.

    An end is the one that its exports recorded. It is extended to the end of the clocks' history,
    if the UTC history stops short of that, so that lost UTC records count as unwatched time. None
    means the end of the UTC history itself. A state directory's end, the present, is not included.
    """
    since_ns, until_ns = host.utc.requested_span()
    first_ns, last_ns = host.utc.span() or (LATEST_NS, EARLIEST_NS)
    # An export's segments may reach beyond the span that it recorded, and do not extend that.
    files_with_span = host.utc.files_with_span
    others = [run for run in host.all_runs if run.path not in files_with_span]
    if runs := host.all_runs if since_ns is None else others:
        due_ns = min(run.first.time_ns + _lead_ns(run) for run in runs)
        if (first_ns if since_ns is None else since_ns) > due_ns:
            since_ns = min(run.first.time_ns for run in runs)
    if runs := host.all_runs if until_ns is None else others:
        clocks_ns = max(run.last.end_ns for run in runs)
        if clocks_ns - (last_ns if until_ns is None else until_ns) > RECORDING_LAG_NS:
            until_ns = clocks_ns
    return since_ns, until_ns


def _lead_ns(run: StoredRun) -> int:
    """Return how long before its first UTC period a healthy daemon may begin a run."""
    is_system = system_clock_identified(run.description.identity)
    return RECORDING_LAG_NS + (_SOURCE_START_NS if is_system else 0)


class CorruptionWatch:
    """Passes reports of corruption on, and remembers whether there was one."""

    def __init__(self, warn: Warn) -> None:
        self._warn, self.has_seen = warn, False

    def __call__(self, text: str) -> None:
        self.has_seen = True
        self._warn(text)


def no_history_message(paths: Sequence[str]) -> str:
    """Return the error message for paths that hold no history."""
    names = " or ".join(paths)
    if not any(map(os.path.isdir, paths)):
        return f"no valid record is left in {names}; use another copy, or export again"
    return f"there is no history yet in {names}; is it the daemon's --state-dir?"


# Exporting a selection


def export_selection(selection: Selection, output_path: str, warn: Warn) -> Exported:
    """Write the selected clocks and UTC periods to one portable file, and return the counts.

    The file is not created if the span holds nothing. It may replace an earlier export only if the
    selected clocks and hosts still have all that is in that export, within the span or outside it.
    """
    # The time is taken first, since what a daemon records while the files are read may be missed.
    now_ns, corruption = time.time_ns(), CorruptionWatch(warn)
    history = History(selection.paths, warn)
    utc_by_host = history.open_utc(corruption)
    hosts = select_hosts(history, utc_by_host, selection.names, warn)
    every_host = {host.name: host for host in select_hosts(history, utc_by_host, (), warn)}
    span_ns = selection.span_ns
    own_runs = [_runs_to_export(history, host, warn) for host in hosts]
    # Several names may select the same run, and one copy may be cut short where two names overlap.
    runs = _longest_copies([run for own in own_runs for run in own])
    if not (runs or any(host.utc.files for host in hosts)):
        raise Error(no_history_message(history.paths))
    utc = (
        (
            each.name,
            _blocks_to_export(every_host[each.name].utc, span_ns, _unrelated_boots(each, own)),
        )
        for host, own in zip(hosts, own_runs, strict=True)
        for each in host.hosts
    )
    exported_hosts = [every_host[each.name] for host in hosts for each in host.hosts]
    has_utc = any(host.utc.files for host in hosts)
    requested_ns = [
        _span_to_record(host, selection, now_ns, corruption) for host in exported_hosts if has_utc
    ]
    outputs = Outputs(history.files())
    outputs.reserve(output_path)
    is_replaceable = functools.partial(is_contained, hosts=hosts, runs=runs)
    with outputs.open(output_path, is_binary=True, may_replace_export=is_replaceable) as out:
        segments, periods = export(runs, out, span_ns, warn, utc, requested_ns)
        if not (segments or periods):
            raise Error(EMPTY_SPAN)
    return Exported(segments, periods)


def _span_to_record(
    host: SelectedHost, selection: Selection, now_ns: int, corruption: CorruptionWatch
) -> tuple[int, int]:
    """Return the span that an audit of the export must cover for one host.

    It is the span that an audit of the source would have now. So an export of a state directory
    ends when it is made, and an export of exports ends when they did. An --until in the future is
    the same as none. An end that the source does not know stays open.
    """
    since_ns, until_ns = own_span(host)
    if corruption.has_seen and (held_ns := host.utc.span()):
        # Corrupt records are not exported, and may have lain beyond an open end. The span reaches
        # just past the valid ones, so that the export does not pass where its source would not.
        since_ns = held_ns[0] - 1 if since_ns is None else since_ns
        until_ns = held_ns[1] + 1 if until_ns is None else until_ns
    if selection.since_ns is not None:
        since_ns = selection.since_ns
    if is_live(host.paths):
        recent = host.utc.periods(now_ns - RECORDING_LAG_NS, now_ns)
        recorded_ns = max([now_ns - RECORDING_LAG_NS, *(period.until_ns for period in recent)])
        until_ns = min(recorded_ns, now_ns, selection.span_ns.stop - 1)
    elif selection.until_ns is not None and selection.until_ns <= now_ns:
        until_ns = selection.until_ns
    until_ns = LATEST_NS if until_ns is None else min(until_ns, selection.span_ns.stop - 1)
    return EARLIEST_NS if since_ns is None else min(since_ns, until_ns), until_ns


def _blocks_to_export(
    utc: UtcHistory, span_ns: range, boots_left_out: set[str]
) -> Iterator[PeriodBlock]:
    """Yield the blocks of UTC periods that an audit of a span reads, except those of some boots."""
    for boot_id, blocks in blocks_by_boot(utc, span_ns.start, span_ns.stop - 1):
        if boot_id not in boots_left_out:
            yield from blocks


def _unrelated_boots(host: Host, runs: Sequence[StoredRun]) -> set[str]:
    """Return the boots whose UTC periods must not be exported with these runs.

    Runs with no host name may come from several machines. A boot that is known only from inputs
    that contribute none of the exported runs may be another machine's. A named host has no such
    boots.
    """
    origins, unnamed_runs = {run.origin for run in runs}, [] if host.name else host.runs
    ours = {run.description.boot_id for run in unnamed_runs if run.origin in origins}
    return {run.description.boot_id for run in unnamed_runs} - ours


def _runs_to_export(history: History, host: SelectedHost, warn: Warn) -> list[StoredRun]:
    """Return a host's selected runs. Raise `Error` if a name covers several machines' devices."""
    # The system's own clocks go with every export of their host, as its bound to UTC does.
    of_system = host.hosts[-1].system_runs
    if host.names:
        names = [name for name in host.names if not system_clock_in(history, name, warn)]
        devices = [device_named(history, name, warn) for name in names]
        return [run for device in devices for run in device.runs + device.unattributed] + of_system
    named_host = host.hosts[-1]
    for clock in filter(None, named_host.clocks):
        check_one_host(named_host.full_name(clock), named_host.clocks[clock], warn)
    check_one_machine(named_host)
    return host.runs + of_system


def _longest_copies(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Return the runs, keeping only the longest of those that begin at the same record."""
    longest: dict[tuple[str, int], StoredRun] = {}
    for run in runs:
        place = run.path, run.offset
        longest[place] = max(longest.get(place, run), run, key=lambda each: each.length)
    return list(longest.values())


# The UTC periods of a span

#: The kernel slews by at most a tenth, so a gain of over one part in this many must be a step.
_STEP_DIVISOR = 8
#: CLOCK_REALTIME and RAW are read at most about this far apart at each end of a period.
PAIR_UNCERTAINTY_NS = 5000


class PeriodRange(NamedTuple):
    """Consecutive UTC periods with one synchronisation status, on one side of a limit."""

    #: The first period, extended to the end of the last.
    whole: UtcPeriod
    #: The first of the periods with the widest bound.
    worst: UtcPeriod


def blocks_by_boot(
    history: UtcHistory, since_ns: int, until_ns: int
) -> Iterator[tuple[str, Iterator[PeriodBlock]]]:
    """Yield each boot's ID and blocks, from its first period in the span to its last.

    All periods between those two are included, even if the system clock was stepped out of the span
    for a time. Each boot's blocks must be consumed before the next boot is asked for.
    """
    by_boot = itertools.groupby(history.blocks(since_ns, until_ns), lambda block: block.boot_id)
    for boot_id, blocks in by_boot:
        yield boot_id, _with_periods_outside(history, blocks, range(since_ns, until_ns))


def end_raw_ns(period: UtcPeriod) -> int:
    """Return the RAW time at which a period ends."""
    return period.raw_ns + period.length_ns


def gained_ns(period: UtcPeriod) -> int:
    """Return how much the system clock gained on RAW during a period."""
    return period.until_ns - period.since_ns - period.length_ns


def is_certainly_stepped(period: UtcPeriod) -> bool:
    """Return whether the system clock gained or lost more in a period than any slew could cause."""
    return is_step(gained_ns(period), period.length_ns)


def is_step(gain_ns: int, length_ns: int) -> bool:
    """Return whether no slew could make the system clock gain or lose so much in so long."""
    return abs(gain_ns) > length_ns // _STEP_DIVISOR + PAIR_UNCERTAINTY_NS


def join_periods(first: UtcPeriod, last: UtcPeriod) -> UtcPeriod:
    """Return the first period, extended to the end of the last."""
    return first._replace(length_ns=end_raw_ns(last) - first.raw_ns, until_ns=last.until_ns)


#: Given a block and the indices at which a range of it starts and stops, returns the indices at
#: which that range must be split further.
Splitter = Callable[[PeriodBlock, int, int], Iterable[int]]


def period_ranges(
    block: PeriodBlock, limit_ns: int, split: Splitter | None = None
) -> Iterator[PeriodRange]:
    """Split a block wherever the status or the `extra` term changes, or the bound crosses a limit.

    The work is done on whole columns, so that years of periods take seconds without NumPy.
    """
    bounds_ns = block.column("bound_ns").tolist()
    starts = {0, block.length, *_changes(block.label_keys()), *_changes(block.extra_terms())}
    if max(bounds_ns) > limit_ns:
        are_over = bytes([bound_ns > limit_ns for bound_ns in bounds_ns])
        starts.update(at for over in re.finditer(b"\1+", are_over) for at in over.span())
    if split:
        starts.update(*(split(block, *ends) for ends in itertools.pairwise(sorted(starts))))
    for start, stop in itertools.pairwise(sorted(starts)):
        first = block.period(start)
        if stop - start == 1:
            yield PeriodRange(whole=first, worst=first)
        else:
            worst = block.period(bounds_ns.index(max(bounds_ns[start:stop]), start))
            yield PeriodRange(join_periods(first, block.period(stop - 1)), worst)


def _changes(column: memoryview) -> Iterable[int]:
    """Return the index of each value that differs from the one before it."""
    if column.tobytes() == column[:1].tobytes() * len(column):
        return ()
    values = column.tolist()
    return itertools.compress(itertools.count(1), map(operator.ne, values, values[1:]))


def _with_periods_outside(
    history: UtcHistory, blocks: Iterator[PeriodBlock], span_ns: range
) -> Iterator[PeriodBlock]:
    """Yield one boot's blocks, adding those in which the clock was stepped out of the span.

    Blocks are selected by system time. Without this, a step out of the span and back would hide
    everything that happened between the two steps.
    """
    last = None
    for block in blocks:
        first = block.period(0)
        while last and end_raw_ns(last) < first.raw_ns and last.until_ns not in span_ns:
            found = None
            for found in _blocks_between(history, last, first):
                yield found
            last = found.period(-1) if found else None
        yield block
        last = block.period(-1)


def _blocks_between(history: UtcHistory, a: UtcPeriod, b: UtcPeriod) -> Iterator[PeriodBlock]:
    """Yield the periods that follow `a` and precede `b` in RAW time, up to the next step."""
    reach_ns = min(a.until_ns + b.raw_ns - end_raw_ns(a), 2**63 - 1)
    next_raw_ns = end_raw_ns(a)
    for block in history.blocks(a.until_ns, reach_ns, {a.boot_id}):
        starts = block.column("raw_ns")
        start, stop = (bisect.bisect_left(starts, ns) for ns in (next_raw_ns, b.raw_ns))
        if start < stop:
            if starts[start] > next_raw_ns > end_raw_ns(a):
                return
            yield block.cut(start, stop)
            next_raw_ns = max(end_raw_ns(block.period(stop - 1)), starts[stop - 1] + 1)
