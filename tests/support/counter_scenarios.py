"""Generates counters with wraps, steps, resets and gaps, in shared memory or in a history.

A scenario is a seeded list of short segments. Tests store it, convert its stamps through the real
readers, and compare the answers with each other or with the segments.
"""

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

#: A UTC midnight that falls within a scenario's first few segments, so that its history spans two
#: day files.
MIDNIGHT_NS = 19_700 * 86_400 * S


class CounterScenario(NamedTuple):
    """A counter's widths in bits, and the segments of its timeline."""

    stamp_bits: int
    wrap_bits: int
    segments: list[Segment]

    def stamp(self, position):
        """Return the stamp that the counter shows at an unwrapped position."""
        return position % 2**self.wrap_bits


def random_scenario(
    rng, disturbances=("step", "reset", "gap"), longest=40, midnight_ns=MIDNIGHT_NS
):
    """Return a scenario of 2 to 24 segments, each at most `longest` counts long.

    About one segment in five ends with one of `disturbances`: a step of the system clock, a reset
    of the counter, or a gap in sampling. The segments are short so that a test can afford to
    convert every stamp.
    """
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
        disturbance = (
            rng.choice(disturbances)
            if disturbances and number < count - 1 and rng.random() < 0.2
            else None
        )
        size = rng.randint(1, 6 * longest)
        if disturbance == "step":
            step_ns = rng.choice([-1, 1]) * int(size * count_ns + 1)
            line = line._replace(status=Status.STEPPED, bound_ns=line.bound_ns + abs(step_ns))
            time_ns += step_ns
        elif disturbance == "reset":
            position, epoch = position + rng.randint(-size, size), epoch + 1
            time_ns += int(rng.randint(-3, size) * count_ns)
        elif disturbance == "gap":
            position, time_ns = position + size, time_ns + (size * rate >> 48)
        segments.append(line)
    return CounterScenario(stamp_bits, wrap_bits, segments)


@contextlib.contextmanager
def in_shared_memory(scenario, rng):
    """Publish a scenario in a temporary timeline file, and yield a store that reads it.

    The last few segments are published as provisional, and the live line continues from them.
    """
    segments, settled = scenario.segments, len(scenario.segments) - 1
    while settled > 1 and segments[settled - 1].end == segments[settled].first:
        if segments[settled - 1].epoch != segments[settled].epoch or rng.random() < 0.4:
            break
        settled -= 1
    provisional = [line._replace(status=Status.LIVE) for line in segments[settled:]]
    with tempfile.TemporaryDirectory() as folder:
        writer = new_writer(Path(folder), scenario.stamp_bits, scenario.wrap_bits)
        writer.publish(update(segments[:settled], 10, 20, rng.choice([0, 2**46]), provisional))
        yield SharedStore("t", folder)


@contextlib.contextmanager
def in_history(scenario, rng, damaged=0):
    """Write a scenario to a temporary history, and yield a store that reads it.

    `damaged` records, chosen at random, are overwritten with zeros.
    """
    description = NIC._replace(stamp_bits=scenario.stamp_bits, wrap_bits=scenario.wrap_bits)
    with tempfile.TemporaryDirectory() as folder:
        write(folder, description, scenario.segments)
        lost = rng.sample(scenario.segments[1:], min(damaged, len(scenario.segments) - 1))
        for path in Path(folder, "history/nic").iterdir():
            data = path.read_bytes()
            for line in lost:
                data = data.replace(pack_segment(line), bytes(SEGMENT.size))
            path.write_bytes(data)
        warnings = []
        yield HistoryStore(History(folder, warnings.append), "nic", warnings.append)


def repeatable(answers):
    """Return answers as tuples that compare equal from one run to the next.

    The bounds of live and holdover answers are left out, because the check against the system clock
    widens them by an amount that depends on when it is made.
    """
    return [
        (first, status, epoch, None if status in (Status.LIVE, Status.HOLDOVER) else bound_ns)
        for first, bound_ns, status, epoch in map(_fields, answers)
    ]


def _fields(answer):
    """Return the fields of a `Stamp` or of a `Time` as a tuple."""
    if isinstance(answer, tuple):
        return answer
    return answer.time_ns, answer.bound_ns, answer.status, answer.epoch


def runtime_dir_of(store):
    """Return the runtime directory of a store from `in_shared_memory`."""
    return store.runtime_dir
