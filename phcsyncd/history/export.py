"""Writes runs and UTC periods into one portable file, in the history's own format.

The UTC periods come first, in sections, and then each host's clocks, epoch by epoch. Duplicate
segments are written once and corrupt records are left out. Each description carries notes on what
the source history knew beyond the exported segments: its losses, its other epochs and its TAI
offset. An export therefore gives the same answers and refusals as its source.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from phcsyncd.history.epochs import StoredEpoch, StoredStretch, epochs_of, other_epochs_note
from phcsyncd.history.hosts import group_by_timeline
from phcsyncd.history.records import Description, Encoder, LongSegment, Notes
from phcsyncd.history.runs import NO_LOSS, StoredRun, Warn, tai_settings
from phcsyncd.history.utc_records import (
    PeriodBlock,
    write_host_name,
    write_requested_span,
    write_sections,
)
from phcsyncd.model.segment import Segment, TaiSetting


class _ExportedStretch(NamedTuple):
    """The part of a stretch that lies within the exported span."""

    epoch: StoredEpoch
    stretch: StoredStretch
    first: Segment
    last: Segment

    @property
    def description(self) -> Description:
        """The description to write, with the longest tick and any addresses of the copies."""
        runs = self.stretch.runs
        return runs[0].description._replace(
            tick_ns=max(run.description.tick_ns for run in runs),
            addresses=max(run.description.addresses for run in runs),
        )

    @property
    def former_host(self) -> str:
        return max(run.notes.former_host for run in self.stretch.runs)


class Exported(NamedTuple):
    """How many segments and UTC periods an export holds."""

    segments: int
    periods: int


def export(
    runs: Sequence[StoredRun],
    out: BinaryIO,
    span_ns: range,
    warn: Warn,
    utc: Iterable[tuple[str, Iterable[PeriodBlock]]] = (),
    requested_ns: Sequence[tuple[int, int]] = (),
) -> Exported:
    """Write each host's UTC periods, and then each valid segment that touches `span_ns`.

    `utc` has each host's name and periods. `requested_ns` has, in the same order, the span that an
    audit must cover for each host. A host with such a span is named even if it has no periods. The
    trailer is written only if there was a segment or a period.
    """
    has_thinned = any(run.is_thinned and run.may_touch(span_ns) for run in runs)
    encoder, segments, periods = Encoder(has_thinned=has_thinned), 0, 0
    for number, ends_ns in enumerate(requested_ns):
        write_requested_span(ends_ns, number, out, encoder)
    for number, (host, blocks) in enumerate(utc):
        count = write_sections((b.with_host(host) for b in blocks), number, out, encoder)
        if requested_ns and not count:
            write_host_name(host, number, out, encoder)
        periods += count
    by_host = _grouped(runs, lambda run: run.description.host)
    timelines = itertools.chain.from_iterable(map(group_by_timeline, by_host))
    for origin, timeline_runs in enumerate(timelines):
        for clock_runs in _grouped(timeline_runs, lambda run: run.description.clock):
            epochs = epochs_of(clock_runs)
            parts = list(_exported_stretches(epochs, span_ns, warn))
            others = _other_epochs(epochs, parts)
            totals = _totals(parts, Notes(origin=origin))
            settings = tai_settings(clock_runs)
            for part in parts:
                notes = _with_losses(totals[part.description.identity], part)
                notes = _with_tai(notes, part, settings)._replace(former_host=part.former_host)
                notes = notes._replace(other_epochs=others.get(id(part), ""))
                description = part.description
                # An epoch's last segment gets a run of its own. That puts a second
                # description far from the first, which a reader can use if the first is lost.
                last, was_thinned = part.epoch.last, None
                for segment in _within(part.stretch, span_ns, warn):
                    is_thinned = isinstance(segment, LongSegment)
                    if is_thinned != was_thinned or segment == last:
                        out.write(encoder.begin_run(description, notes))
                    was_thinned = is_thinned
                    out.write(encoder.segment(segment))
                    segments += 1
    if segments or periods:
        out.write(encoder.trailer())
    return Exported(segments, periods)


def _grouped(
    runs: Iterable[StoredRun], key: Callable[[StoredRun], str]
) -> Iterable[list[StoredRun]]:
    """Group runs by a key, in order of first appearance."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups.values()


def _touches(segment: Segment, span_ns: range) -> bool:
    return segment.end_ns >= span_ns.start and segment.time_ns < span_ns.stop


def _within(stretch: StoredStretch, span_ns: range, warn: Warn) -> Iterator[Segment]:
    return (segment for segment in stretch.segments(warn) if _touches(segment, span_ns))


def _exported_stretches(
    epochs: Sequence[StoredEpoch], span_ns: range, warn: Warn
) -> Iterator[_ExportedStretch]:
    """Yield the part of each stretch that touches the span."""
    for epoch in epochs:
        for stretch in epoch.stretches:
            if _touches(stretch.first, span_ns) and _touches(stretch.last, span_ns):
                yield _ExportedStretch(epoch, stretch, stretch.first, stretch.last)
                continue
            if all(run.is_thinned and not run.may_touch(span_ns) for run in stretch.runs):
                continue
            # If the system clock was stepped, the times at a stretch's ends do not limit the times
            # between them, so the segments must be read.
            segments = _within(stretch, span_ns, warn)
            if first := next(segments, None):
                [last] = collections.deque(segments, maxlen=1) or [first]
                yield _ExportedStretch(epoch, stretch, first, last)


def _totals(parts: Sequence[_ExportedStretch], common: Notes) -> dict[str, Notes]:
    """Return notes with each device's number of epochs and span of time, by its identity."""
    devices = collections.defaultdict(list)
    for part in parts:
        devices[part.description.identity].append(part)
    return {
        identity: common._replace(
            epochs=len({(part.description.boot_id, part.first.epoch) for part in own}),
            since_ns=min(part.first.time_ns for part in own),
            until_ns=max(part.last.end_ns for part in own),
        )
        for identity, own in devices.items()
    }


def _other_epochs(
    epochs: Sequence[StoredEpoch], parts: Sequence[_ExportedStretch]
) -> dict[int, str]:
    """Return each device's `other_epochs` note, keyed by the `id` of its first and last part."""
    notes: dict[int, str] = {}
    for identity in {part.description.identity for part in parts}:
        own = [part for part in parts if part.description.identity == identity]
        device_epochs = [
            epoch for epoch in epochs if epoch.runs[0].description.identity == identity
        ]
        note = other_epochs_note(device_epochs, [(part.first, part.last) for part in own])
        notes |= {id(own[0]): note, id(own[-1]): note}
    return notes


def _with_losses(notes: Notes, part: _ExportedStretch) -> Notes:
    """Add to the notes any loss at an end of the epoch that the part reaches.

    Corrupt records are not exported, so without this note a reader would not know of the loss.
    """
    epoch = part.epoch
    before = epoch.before if part.first == epoch.first else NO_LOSS
    after = epoch.after if part.last == epoch.last else NO_LOSS
    return notes._replace(
        lost_before_ns=before.reach_ns,
        lost_before=before.kind.value,
        lost_after_ns=after.reach_ns,
        lost_after=after.kind.value,
    )


def _with_tai(notes: Notes, part: _ExportedStretch, settings: Sequence[TaiSetting]) -> Notes:
    """Add a TAI setting to the notes of a part that ends with no TAI offset.

    The setting is the clock's next, or else its last, and may lie outside the exported span.
    """
    if part.last.tai_offset_s or not settings:
        return notes
    setting = next((s for s in settings if s.since_ns > part.last.time_ns), settings[-1])
    return notes._replace(tai_since_ns=setting.since_ns, tai_offset_s=setting.offset_s)
