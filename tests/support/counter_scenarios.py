"""Seeded counters with wraps, steps, resets and gaps, kept in shared memory or in a history."""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

from phcsyncd.history.catalogue import History
from phcsyncd.model.segment import SEGMENT, Segment, pack_segment
from phcsyncd.reader.history import HistoryStore
from phcsyncd.reader.shared import SharedStore
from phcsyncd.status import Status
from tests.support.histories import NIC, S, write
from tests.support.timelines import new_writer, segment, update

#: A UTC day ends within a scene's first few segments.
MIDNIGHT_NS = 19_700 * 86_400 * S


class Scene(NamedTuple):
    stamp_bits: int
    wrap_bits: int
    segments: list[Segment]

    def stamp(self, position):
        return position % 2**self.wrap_bits


def random_scene(rng, upsets=("step", "reset", "gap"), longest=40, midnight_ns=MIDNIGHT_NS):
    """Segments are short, so that a test can afford to ask about every stamp."""
    stamp_bits, wrap_bits = rng.choice([(7, 7), (9, 9), (12, 8), (16, 16), (64, 64)])
    count_ns, tai_from = rng.choice([0.4, 1, 6.4, 1000]), rng.choice([0, 0, 5, 12])
    position, epoch = rng.choice([rng.randrange(200), 2**wrap_bits - rng.randrange(100)]), 1
    time_ns, segments = midnight_ns - int(rng.randrange(4 * longest) * count_ns), []
    count = rng.randint(2, 24)
    for number in range(count):
        rate = int(count_ns * rng.uniform(0.9, 1.1) * 2**48)
        fields = rng.randint(1, longest), rng.randint(3, 6) + int(count_ns), epoch
        line = segment(position, time_ns, rate, *fields, tai_offset_s=37 * (number >= tai_from))
        position, time_ns = line.end, line.end_ns
        upset = rng.choice(upsets) if upsets and number < count - 1 and rng.random() < 0.2 else None
        size = rng.randint(1, 6 * longest)
        if upset == "step":
            step_ns = rng.choice([-1, 1]) * int(size * count_ns + 1)
            line = line._replace(status=Status.STEPPED, bound_ns=line.bound_ns + abs(step_ns))
            time_ns += step_ns
        elif upset == "reset":
            position, epoch = position + rng.randint(-size, size), epoch + 1
            time_ns += int(rng.randint(-3, size) * count_ns)
        elif upset == "gap":
            position, time_ns = position + size, time_ns + (size * rate >> 48)
        segments.append(line)
    return Scene(stamp_bits, wrap_bits, segments)


@contextlib.contextmanager
def in_shared_memory(scene, rng):
    """Its last few segments are provisional, and a live line goes on from them."""
    segments, settled = scene.segments, len(scene.segments) - 1
    while settled > 1 and segments[settled - 1].end == segments[settled].first:
        if segments[settled - 1].epoch != segments[settled].epoch or rng.random() < 0.4:
            break
        settled -= 1
    provisional = [line._replace(status=Status.LIVE) for line in segments[settled:]]
    with tempfile.TemporaryDirectory() as folder:
        writer = new_writer(Path(folder), scene.stamp_bits, scene.wrap_bits)
        writer.publish(update(segments[:settled], 10, 20, rng.choice([0, 2**46]), provisional))
        yield SharedStore("t", folder)


@contextlib.contextmanager
def in_history(scene, rng, damaged=0):
    """So many of its records are zeroed."""
    about = NIC._replace(stamp_bits=scene.stamp_bits, wrap_bits=scene.wrap_bits)
    with tempfile.TemporaryDirectory() as folder:
        write(folder, about, scene.segments)
        lost = rng.sample(scene.segments[1:], min(damaged, len(scene.segments) - 1))
        for path in Path(folder, "history/nic").iterdir():
            data = path.read_bytes()
            for line in lost:
                data = data.replace(pack_segment(line), bytes(SEGMENT.size))
            path.write_bytes(data)
        told = []
        yield HistoryStore(History(folder, told.append), "nic", told.append)


def repeatable(answers):
    """Leave out the bounds that a check has widened, as they depend on when it was made."""
    return [
        (first, status, epoch, None if status in (Status.LIVE, Status.HOLDOVER) else bound_ns)
        for first, bound_ns, status, epoch in map(_fields, answers)
    ]


def _fields(answer):
    """Those of a Stamp or of a Time."""
    if isinstance(answer, tuple):
        return answer
    return answer.time_ns, answer.bound_ns, answer.status, answer.epoch


def scene_folder(store):
    return store.runtime_dir
