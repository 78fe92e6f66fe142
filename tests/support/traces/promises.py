"""Replays random hosts, and checks each answer against the guarantees in docs/how-it-works.md.

An answer that breaks a guarantee is "excused" if docs/limits.md describes the case, and is
otherwise "broken".

`python -m tests.support.traces.promises FIRST LAST` checks that range of seeds, with both unchecked
and checked answers.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.harness import cli
from tests.support.traces.hosts import PPM, RAW_ORIGIN, Host, RandomStream, S, World, count, within

#: The daemon's default `allowance_ppm`, as a fraction, and its default holdover.
ALLOWANCE, HOLDOVER = 5 * PPM, 10 * S


class Answer(NamedTuple):
    """One query and its answer.

    `happened` and `asked` are the times of the event and of the query, on the world's axis.
    `time_ns` and `bound_ns` are 0 if the answer has no time.
    """

    happened: float
    asked: int
    stamp: int
    true_ns: int
    time_ns: int
    bound_ns: int
    status: str


def trace_of(world: World) -> str:
    """Return a world's bursts as the text of a trace file."""
    host = world.host
    return (
        f"# nominal_khz={host.khz}\n# mask={world.mask}\n# rate_hz={host.rate_hz}\n"
        f"# pair_ns={world.pair_ns}\n# steered={int(host.servo_hz > 0)}\n"
        f"# tick_ns={world.tick if world.tick > 1 else 0}\n"
        "burst,raw_before_ns,cycles,raw_after_ns,realtime_ns,realtime_raw_ns,step_ns\n"
        + "".join(map("{},{},{},{},{},{},{}\n".format, *world.columns))
    )


def replay(world: World, folder: Path, checked: bool) -> list[Answer]:
    """Run `phcsyncd replay` on a world, and return its answers for random events.

    Each event is queried four times: at once, 0.3 s later, when it must have settled, and up to 30
    s after that.
    """
    host, rng = world.host, RandomStream(world.host.seed, "events")
    near = [when + rng.uniform(-2, 3, 40) * world.interval for when in world.disturbance_times]
    events = np.concatenate((rng.uniform(0, world.end, 25 * host.seconds), *near))
    events = events[(events > world.done[0]) & (events < world.begun[-1])]
    events = events[~within(world.stuck, events)]
    settled = world.done[np.searchsorted(world.begun, events)] + world.settling
    late = settled + rng.uniform(0, 1, events.size) * min(30 * S, world.wrap / 3)
    asked = np.concatenate((events + 2e4, events + 0.3 * S, settled, late)).astype(int)
    events = np.tile(events, 4)
    order = np.argsort(asked, kind="stable")
    order = order[((asked < world.done[-1]) & (asked - events < world.wrap / 2))[order]]
    events, asked = events[order], asked[order]
    stamps, truths = world.stamp(events).tolist(), world.realtime(events).tolist()

    trace, queries = folder / f"{host.seed}.trace.csv", folder / f"{host.seed}.queries.csv"
    trace.write_text(trace_of(world))
    columns = {"asked_raw_ns": (asked + RAW_ORIGIN).tolist(), "stamp": stamps}
    if checked:
        columns["asked_realtime_ns"] = world.realtime(asked).tolist()
    rows = [columns, *zip(*columns.values(), strict=True)]
    queries.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    lines = cli("replay", trace, queries).stdout.splitlines()
    given = ((int(t or 0), int(b or 0), s) for _, _, t, b, s in (x.split(",") for x in lines[1:]))
    known = zip(events.tolist(), asked.tolist(), stamps, truths, strict=True)
    return [Answer(*a, *b) for a, b in zip(known, given, strict=True)]


def is_lasting(world: World, start: float, end: float) -> bool:
    """Return whether only the system clock was disturbed in an interval, and in one direction.

    No part of such a disturbance is undone, so a checked answer must detect it.
    """
    rise, fall = world.swing(start, end)
    directions = {size > 0 for when, size in world.steps if start <= when <= end}
    directions |= {is_rise for is_rise, size in ((True, rise), (False, fall)) if size > ALLOWANCE}
    return len(directions) == 1 and not world.host.servo_hz


def why_outside(world: World, answer: Answer, checked: bool) -> str:
    """Return the verdict on an answer outside its bound: "excused: ..." or "broken: ..."."""
    begun, done, happened = world.begun, world.done, answer.happened
    newest = int(np.searchsorted(done, answer.asked, "right")) - 1
    before = max(int(np.searchsorted(done, happened)) - 1, 0)
    after = int(np.searchsorted(begun, happened))
    unseen, around = (begun[max(newest - 1, 0)], answer.asked), (begun[before], done[after])
    breaks, final = world.steps + world.jumps, answer.status in ("settled", "stepped")
    if count(world.jumps, unseen[0], happened if final else answer.asked):
        return f"excused: {answer.status} before two bursts showed a jump"
    if not final and (count(world.steps, *unseen) or max(world.swing(*unseen)) > ALLOWANCE):
        if checked and after > newest and is_lasting(world, *unseen):
            return f"broken: checked {answer.status} outside its bound"
        return f"excused: {answer.status} before two bursts showed a step or slew"
    if after <= newest and (count(breaks, *around) > 1 or min(world.swing(*around)) > ALLOWANCE):
        return "excused: there and back between two bursts"
    return f"broken: {answer.status} outside its bound"


def is_overdue(world: World, answer: Answer, after: int) -> bool:
    """Return whether an answer should have settled. `after` indexes the burst after its event."""
    is_late = answer.asked >= world.done[after] + world.settling
    return is_late and not count(world.jumps, world.begun[max(after - 2, 0)], answer.asked)


def judge(world: World, answers: list[Answer], checked: bool) -> Iterator[tuple[str, Answer]]:
    """Yield a verdict, with its answer, for each answer that is refused, excused or broken."""
    finals: dict[float, Answer] = {}
    newest = np.searchsorted(world.done, [a.asked for a in answers], "right") - 1
    following = np.searchsorted(world.begun, [a.happened for a in answers])
    for answer, last, after in zip(answers, newest.tolist(), following.tolist(), strict=True):
        if not answer.time_ns:
            since = 0 if answer.status == "ambiguous" else world.begun[max(min(after, last) - 4, 0)]
            is_recently_sampled = answer.asked - world.done[last] < 0.9 * min(
                HOLDOVER, 0.4 * world.wrap
            )
            if after > 3 and is_recently_sampled and not count(world.jumps, since, answer.asked):
                yield f"refused: {answer.status}", answer
        elif abs(answer.time_ns - answer.true_ns) > answer.bound_ns:
            yield why_outside(world, answer, checked), answer
        elif answer.status in ("settled", "stepped"):
            if finals.setdefault(answer.happened, answer)[4:] != answer[4:]:
                yield "broken: a final answer changed", answer
        elif answer.status == "live" and is_overdue(world, answer, after):
            yield "broken: not settled in time", answer
    settled = sorted(answer for answer in finals.values() if answer.status == "settled")
    for a, b in pairwise(settled):
        if b.time_ns < a.time_ns and not count(world.steps + world.jumps, a.happened, b.happened):
            yield "broken: settled time went back", b


def broken(host: Host, checked: bool = False) -> dict[str, Answer]:
    """Replay a host, and return one example answer for each guarantee that is broken."""
    world = World(host)
    with tempfile.TemporaryDirectory() as folder:
        answers = replay(world, Path(folder), checked)
    assert any(answer.status == "settled" for answer in answers)
    verdicts = judge(world, answers, checked)
    return {verdict: answer for verdict, answer in verdicts if verdict.startswith("broken")}


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    faults = 0
    for seed in range(first, last + 1):
        for checked in (False, True):
            for verdict, answer in broken(Host.draw(seed), checked).items():
                faults += 1
                print(f"seed {seed}{', checked' * checked}: {verdict}: {answer}")
    sys.exit(faults > 0)
