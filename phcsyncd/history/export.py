"""Writes runs and UTC periods into one portable file, in the history's own format."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from phcsyncd.history.epochs import Epoch, Stretch, epochs_of, name_epochs
from phcsyncd.history.hosts import hosts_of
from phcsyncd.history.records import Description, Encoder, LongSegment, Notes
from phcsyncd.history.stored_run import NO_LOSS, Complain, Run, tai_settings
from phcsyncd.history.utc_records import Block, write_asked, write_sections
from phcsyncd.model.segment import Segment, TaiSetting


class _Piece(NamedTuple):
    """The part of a stretch that is exported."""

    epoch: Epoch
    stretch: Stretch
    first: Segment
    last: Segment

    @property
    def description(self) -> Description:
        runs = self.stretch.runs
        return runs[0].description._replace(
            tick_ns=max(run.description.tick_ns for run in runs),
            addresses=max(run.description.addresses for run in runs),
        )

    @property
    def former_host(self) -> str:
        return max(run.notes.former_host for run in self.stretch.runs)


class Exported(NamedTuple):
    segments: int
    periods: int


def export(
    runs: Sequence[Run],
    out: BinaryIO,
    span_ns: range,
    complain: Complain,
    utc: Iterable[tuple[str, Iterable[Block]]] = (),
    asked_ns: tuple[int, int] | None = None,
) -> Exported:
    """Write each host's UTC periods, and then the sound segments that touch the span, each once."""
    has_thinned = any(run.is_thinned and run.may_touch(span_ns) for run in runs)
    encoder, count, periods = Encoder(has_thinned=has_thinned), 0, 0
    if asked_ns:
        write_asked(asked_ns, out, encoder)
    for number, (host, blocks) in enumerate(utc):
        periods += write_sections((b.with_host(host) for b in blocks), number, out, encoder)
    clocks = {(run.description.host, run.description.clock) for run in runs}
    hosts_with = collections.Counter(clock for _, clock in clocks)
    by_host = _grouped(runs, lambda run: run.description.host)
    for origin, own in enumerate(itertools.chain.from_iterable(map(hosts_of, by_host))):
        for named in _grouped(own, lambda run: run.description.clock):
            epochs = epochs_of(named)
            pieces = list(_pieces(epochs, span_ns, complain))
            others = _other_epochs(epochs, pieces)
            totals = _totals(pieces, Notes(origin))
            settings = tai_settings(named)
            for piece in pieces:
                notes = _with_losses(totals[piece.description.identity], piece)
                notes = _with_tai(notes, piece, settings)._replace(former_host=piece.former_host)
                notes = notes._replace(other_epochs=others.get(id(piece), ""))
                about = piece.description
                if about.host and about.clock and hosts_with[about.clock] > 1:
                    # 1.0.0 knows no hosts, and would blend their clocks.
                    about = about._replace(clock=f"{about.host}/{about.clock}")
                # An epoch ends with a run of one segment. Its description, far from the first,
                # can be borrowed if that is lost.
                last, was_thinned = piece.epoch.last, None
                for segment in _within(piece.stretch, span_ns, complain):
                    is_thinned = isinstance(segment, LongSegment)
                    if is_thinned != was_thinned or segment == last:
                        out.write(encoder.begin_run(about, notes))
                    was_thinned = is_thinned
                    out.write(encoder.segment(segment))
                    count += 1
    if count or periods:
        out.write(encoder.trailer())
    return Exported(count, periods)


def _grouped(runs: Iterable[Run], key: Callable[[Run], str]) -> Iterable[list[Run]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups.values()


def _touches(segment: Segment, span_ns: range) -> bool:
    return segment.end_ns >= span_ns.start and segment.time_ns < span_ns.stop


def _within(stretch: Stretch, span_ns: range, complain: Complain) -> Iterator[Segment]:
    return (segment for segment in stretch.segments(complain) if _touches(segment, span_ns))


def _pieces(epochs: Sequence[Epoch], span_ns: range, complain: Complain) -> Iterator[_Piece]:
    for epoch in epochs:
        for stretch in epoch.stretches:
            if _touches(stretch.first, span_ns) and _touches(stretch.last, span_ns):
                yield _Piece(epoch, stretch, stretch.first, stretch.last)
                continue
            if all(run.is_thinned and not run.may_touch(span_ns) for run in stretch.runs):
                continue
            # With steps of the system clock, its ends don't say what lies between them.
            segments = _within(stretch, span_ns, complain)
            if first := next(segments, None):
                [last] = collections.deque(segments, maxlen=1) or [first]
                yield _Piece(epoch, stretch, first, last)


def _totals(pieces: Sequence[_Piece], common: Notes) -> dict[str, Notes]:
    """By identity."""
    devices = collections.defaultdict(list)
    for piece in pieces:
        devices[piece.description.identity].append(piece)
    return {
        identity: common._replace(
            epochs=len({(piece.description.boot_id, piece.first.epoch) for piece in own}),
            since_ns=min(piece.first.time_ns for piece in own),
            until_ns=max(piece.last.end_ns for piece in own),
        )
        for identity, own in devices.items()
    }


def _other_epochs(epochs: Sequence[Epoch], pieces: Sequence[_Piece]) -> dict[int, str]:
    """Return the note of what each device's export lacks, by the id of its first and last piece."""
    notes: dict[int, str] = {}
    for identity in {piece.description.identity for piece in pieces}:
        own = [piece for piece in pieces if piece.description.identity == identity]
        its = [epoch for epoch in epochs if epoch.runs[0].description.identity == identity]
        note = name_epochs(its, [(piece.first, piece.last) for piece in own])
        notes |= {id(own[0]): note, id(own[-1]): note}
    return notes


def _with_losses(notes: Notes, piece: _Piece) -> Notes:
    """What the history had lost must stay known, though no damaged record is exported."""
    epoch = piece.epoch
    before = epoch.before if piece.first == epoch.first else NO_LOSS
    after = epoch.after if piece.last == epoch.last else NO_LOSS
    return notes._replace(
        lost_before_ns=before.reach_ns,
        lost_before=before.what.value,
        lost_after_ns=after.reach_ns,
        lost_after=after.what.value,
    )


def _with_tai(notes: Notes, piece: _Piece, settings: Sequence[TaiSetting]) -> Notes:
    """A piece that ends with no TAI offset borrows one, perhaps from after the span."""
    if piece.last.tai_offset_s or not settings:
        return notes
    setting = next((s for s in settings if s.since_ns > piece.last.time_ns), settings[-1])
    return notes._replace(tai_since_ns=setting.since_ns, tai_offset_s=setting.offset_s)
