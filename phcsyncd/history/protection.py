"""Recognises the files of a history, so that no command's output destroys one.

A history may be the only record of how a counter related to the time, and can't be made again. The
daemon's own files may never be replaced. An export may be replaced by a new export, if the source
of the new one still has all that the old one holds. `convert/outputs.py` applies these rules.
"""

import contextlib
import heapq
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from phcsyncd.errors import Unavailable
from phcsyncd.history import records, utc_records
from phcsyncd.history.catalogue import History, year_of
from phcsyncd.history.day_log import day_of, history_dir, utc_dir
from phcsyncd.history.epochs import agrees_with
from phcsyncd.history.resolver import SelectedHost
from phcsyncd.history.runs import StoredRun, counts_ahead, open_for_reading
from phcsyncd.history.scan import FileScan, NotAHistory, has_true_trailer
from phcsyncd.history.utc_records import PeriodBlock
from phcsyncd.model.ranges import uncovered
from phcsyncd.model.segment import U64

#: The suffixes of all the files that a history may have.
SUFFIXES = (*records.SUFFIXES, utc_records.SUFFIX)


def is_daemon_file(path: str) -> bool:
    """Return whether a path is, or is to be, a day file, a thinned file or a UTC file.

    A name that is not yet taken counts if it is in a state directory, because the daemon would
    append to that file or delete it. The path must not contain symbolic links.
    """
    if _is_written_by_daemon(path):
        return True
    folder = os.path.dirname(path)
    above = os.path.dirname(folder)
    is_placed = folder == utc_dir(above) or above == history_dir(os.path.dirname(above))
    if not (is_placed and _has_daemon_name(path) and os.path.isdir(folder)):
        return False
    return any(_is_written_by_daemon(os.path.join(folder, name)) for name in os.listdir(folder))


def _has_daemon_name(path: str) -> bool:
    is_day = day_of(path, records.SUFFIX) is not None
    return is_day or bool(year_of(path)) or path.endswith(utc_records.SUFFIX)


def _is_written_by_daemon(path: str) -> bool:
    """Return whether a file has one of the daemon's names, and is not an export named by a date."""
    if not (_has_daemon_name(path) and os.path.isfile(path)):
        return False
    with open_for_reading(path) as fd:
        return not (path.endswith(records.SUFFIX) and has_true_trailer(fd))


def holds_history(path: str) -> bool:
    """Return whether a regular file holds any history, whatever its name.

    A file with a history's suffix is searched for valid records, as its header may be corrupt.
    """
    with open_for_reading(path) as fd:
        if os.pread(fd, len(records.MAGIC), 0).startswith((records.MAGIC, utc_records.MAGIC)):
            return True
        with contextlib.suppress(NotAHistory):
            if path.endswith(records.SUFFIXES):
                scan = FileScan(path, fd, _ignore)
                return bool(scan.runs or scan.sections)
    return False


def is_contained(path: str, hosts: Sequence[SelectedHost], runs: Iterable[StoredRun]) -> bool:
    """Return whether some hosts and their runs have all that the export at `path` holds.

    A thinned day counts as having the segments that it was made from.
    """
    try:
        old = History(path, _ignore)
        old_runs, old_names = old.all_runs(), {*old.hosts, *old.utc.names}
    except Unavailable:
        return False
    names = {name for host in hosts for h in host.hosts for name in (h.name, *h.former_names)}
    by_epoch = defaultdict(list)
    for run in runs:
        by_epoch[_epoch_key(run)].append(run)
    return (
        old_names <= {"", *names}
        and all(_has_segments(run, by_epoch[_epoch_key(run)]) for run in old_runs)
        and _has_periods(list(old.utc.of(old.utc.names).blocks()), hosts)
    )


def _epoch_key(run: StoredRun) -> tuple[str, str, int]:
    return run.description.identity, run.description.boot_id, run.first.epoch


def _has_segments(old: StoredRun, runs: Sequence[StoredRun]) -> bool:
    """Return whether the valid segments of some runs of one epoch cover those of `old`."""
    start, end = old.first.first, old.last.end
    parts = (
        run.between(start, end)
        for run in runs
        if counts_ahead(start, run.last.end) > 0 < counts_ahead(run.first.first, end)
        and agrees_with(run, old.first)
    )
    covered = (
        ((counts_ahead(start, s.first), counts_ahead(start, s.end)) for s in part.segments(_ignore))
        for part in parts
        if part
    )
    gaps = uncovered(0, old.span, heapq.merge(*covered))
    return not any(old.between((start + a) & U64, (start + b) & U64) for a, b in gaps)


def _has_periods(old: Sequence[PeriodBlock], hosts: Sequence[SelectedHost]) -> bool:
    """Return whether the hosts' UTC periods cover the blocks, in each boot's own time."""
    covered: dict[str, list[tuple[int, int]]] = {block.boot_id: [] for block in old}
    for host in hosts if old else ():
        for block in host.utc.blocks(boots=covered):
            covered[block.boot_id].append(block.raw_ends_ns())
    return not any(
        any(uncovered(*block.raw_ends_ns(), sorted(covered[block.boot_id]))) for block in old
    )


def _ignore(_: str) -> None:
    """Discard a warning of corruption, which concerns only those who read the history."""
