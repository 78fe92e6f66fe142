"""Lays out one device's runs and holes for the native Archive, which finds stamps in them."""

import contextlib
import os
import resource
import weakref

from phcsyncd import native
from phcsyncd.history.epochs import Hole, epochs_of, gaps_of
from phcsyncd.history.identity import Device
from phcsyncd.history.records import Description, pack_stored
from phcsyncd.history.stored_run import Run
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS, Width, pack_gap
from phcsyncd.model.segment import U64

#: The newest files are held open, so that they may be moved or removed. Any other is opened
#: whenever it is read.
HELD_FILES = 8
#: All clocks together hold at most one in this many of the descriptors that the process may have.
_HELD_DIVISOR = 4
#: Of the counters whose stamps are wider than their wrap, mlx5's by `page` has the narrowest.
_NARROWEST_HIDDEN_WRAP_BITS = 41
#: No counter that began within such a wrap gets this far.
_BEYOND_HIDDEN_WRAPS = range(2**59, 2**63)

_held_fds: set[int] = set()


class ArchivePlan:
    def __init__(self, device: Device) -> None:
        described = [run for run in device.runs if not run.description.is_lost] or device.runs
        self.newest = described[-1].description
        self._fds = _hold([run.path for run in reversed(device.runs)])
        weakref.finalize(self, _close, list(self._fds.values()))
        #: Numbered as in the Archive.
        self.runs: list[Run] = []
        boot_ids = dict.fromkeys(["", *(run.description.boot_id for run in reversed(device.runs))])
        #: Likewise. The first stands for any that is not known.
        self.boot_ids = list(boot_ids)[: native.MOST_BOOTS]
        self._boots = {boot_id: number for number, boot_id in enumerate(self.boot_ids)}
        kept: list[native.ArchiveRun] = []
        lost: list[native.ArchiveRun] = []
        epochs = epochs_of(device.runs)
        self.stretches = [stretch for epoch in epochs for stretch in epoch.stretches]
        for number, epoch in enumerate(epochs):
            runs = [run for stretch in epoch.stretches for run in stretch.parts]
            self.runs += runs
            kept += [self._kept(run, number) for run in runs]
            lost += [_lost(hole, runs[0].description, number) for hole in epoch.holes()]
        # These matter only if they are this device's, so they may be given its widths.
        for number, epoch in enumerate(epochs_of(device.doubtful), len(epochs)):
            holes = [Hole(run.first, run.span) for run in epoch.runs] + epoch.holes()
            lost += [_lost(hole, self.newest, number) for hole in holes]
        self._runs_and_holes = (*kept, *lost)
        gaps = gaps_of(epochs, Width(self.newest.wrap_bits, self.newest.is_phc))
        self._gaps = b"".join(map(pack_gap, gaps))
        spans = [(each.first.time_ns, each.last.end_ns) for each in self.stretches]
        spans += [(gap.since_ns, gap.until_ns) for gap in gaps if not gap.is_outside]
        #: The first and the last time of all that the host is known to have recorded.
        self.since_ns = max(min(map(min, spans)), EARLIEST_NS)
        self.until_ns = min(max(map(max, spans)), LATEST_NS)

    def new_archive(self) -> native.Archive:
        wrap_mask = 2**self.newest.wrap_bits - 1
        return native.Archive(self._runs_and_holes, self._gaps, wrap_mask, self)

    def _kept(self, run: Run, epoch_id: int) -> native.ArchiveRun:
        return _lost(Hole(run.first, run.span), run.description, epoch_id)._replace(
            last=pack_stored(run.last),
            path=os.fsencode(run.path),
            fd=self._fds.get(run.path, -1),
            offset=run.offset,
            records=run.length,
            boot=self._boots.get(run.description.boot_id, 0),
        )


def _lost(hole: Hole, about: Description, epoch_id: int) -> native.ArchiveRun:
    line, span, wrap_bits = pack_stored(hole.line), min(hole.span, U64), about.wrap_bits
    if about.is_lost and hole.line.first not in _BEYOND_HIDDEN_WRAPS:
        wrap_bits = _NARROWEST_HIDDEN_WRAP_BITS
    masks = 2**about.stamp_bits - 1, 2**wrap_bits - 1
    return native.ArchiveRun(line, line, span, *masks, not about.is_lost, epoch_id)


def _hold(paths: list[str]) -> dict[str, int]:
    fds = {}
    room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _HELD_DIVISOR - len(_held_fds)
    for path in list(dict.fromkeys(paths))[: min(max(room, 0), HELD_FILES)]:
        with contextlib.suppress(OSError):  # it is named when a stamp needs it
            fds[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    _held_fds.update(fds.values())
    return fds


def _close(fds: list[int]) -> None:
    _held_fds.difference_update(fds)
    for fd in fds:
        os.close(fd)
