"""`history info` and `history plot` show the same events as `history events`, of every kind."""

import collections

import pytest

from phcsyncd.reports import clock_detector, overview
from phcsyncd.reports.detectors import EventKind
from phcsyncd.reports.selection import Selection
from tests.support import histories
from tests.support.event_histories import NIC, list_events, run_with_steps, save_history
from tests.support.utc_scenarios import (
    HOLDOVER,
    MS,
    OTHER,
    T0,
    S,
    UtcHistoryBuilder,
    history_report,
)
from tests.support.world import PHC, World

#: The kinds that `info` and the plot show under another label.
LABELS = {"leap_second": "step", "reset": "new epoch", "phc_step": "new epoch"}


def step(folder):
    save_history(folder, run_with_steps(World(), 5 * MS, -3600 * S))


def leap_second(folder):
    world = World()
    world.tai_offset_s = 37
    world.run(3).tai_offset_s = 38
    world.step_ns -= S
    save_history(folder, world.run(4))


def slew(folder):
    world = World()
    world.run(10).system_ppm += 500
    world.run(3).system_ppm -= 500
    save_history(folder, world.run(10))


def reset(folder):
    """Only one of the host's two clocks is reset."""
    world = World()
    world.run(3).count -= 10**11
    save_history(folder, world.run(3))
    save_history(folder, World(PHC).run(6), histories.PHC)


def phc_step(folder):
    world = World(PHC)
    world.run(3).count -= 2 * S
    save_history(folder, world.run(3), histories.PHC)


def restart(folder):
    world = World().run(5)
    histories.write(folder, NIC, world.segments)
    world.forget_segments()
    world.wait(20 * S)
    world.restart()
    save_history(folder, world.run(5))


def gap(folder):
    """The model bridges an outage of 9 s, so the segments have no hole."""
    world = World().run(5)
    world.wait(9 * S)
    save_history(folder, world.run(5))


def reboot(folder):
    histories.write(folder, histories.NIC, histories.seconds(10, time_ns=T0))
    later = histories.seconds(10, time_ns=T0 + 100 * S, epoch=2)
    histories.write(folder, histories.NIC._replace(boot_id="boot-b"), later)


def state(folder):
    histories.write(folder, histories.NIC, histories.seconds(40, time_ns=T0))
    UtcHistoryBuilder().run(20).run(20, HOLDOVER).write(folder)


def reference(folder):
    histories.write(folder, histories.NIC, histories.seconds(40, time_ns=T0))
    UtcHistoryBuilder().run(20).run(20, OTHER).write(folder)


#: For each kind of event, a function that writes a history with such an event.
SCENARIOS = {
    write.__name__: write
    for write in (step, leap_second, slew, reset, phc_step, restart, gap, reboot, state, reference)
}
each_kind = pytest.mark.parametrize("kind", [kind.value for kind in EventKind])


def counts_for(clock, events):
    """Count a clock's own events and its host's, by label."""
    kinds = [event["kind"] for event in events if event["clock"] in (None, clock)]
    return collections.Counter(LABELS.get(kind, kind) for kind in kinds)


@each_kind
def test_info_counts_the_listed_events(tmp_path, kind):
    SCENARIOS[kind](tmp_path)
    events, clocks = list_events(tmp_path), history_report("info", tmp_path)["clocks"]
    assert clocks and kind in [event["kind"] for event in events]
    for clock in clocks:
        assert clock["events"] == counts_for(clock["clock"], events)


@each_kind
def test_the_plot_marks_the_listed_events(tmp_path, monkeypatch, kind):
    SCENARIOS[kind](folder := tmp_path / "state")
    figures = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: figures.append(self)
    )
    overview.plot_history(Selection([str(folder)]), str(tmp_path / "plot.svg"), pytest.fail)
    panel = figures[0].axes[-1]
    rows = [label.get_text() for label in panel.get_yticklabels()]
    marks = collections.Counter(rows[y] for line in panel.lines for y in line.get_ydata())
    events, clocks = list_events(folder), [path.name for path in (folder / "history").iterdir()]
    assert marks == sum((counts_for(clock, events) for clock in clocks), collections.Counter())


@each_kind
def test_batches_give_the_same_events_as_single_segments(tmp_path, kind):
    """The detector has a fast path for unbroken batches, which must not change what it finds."""
    SCENARIOS[kind](tmp_path)
    history, _ = Selection([str(tmp_path)]).open(pytest.fail)
    runs = [run for run in history.runs() if run.description.is_phc == (kind == "phc_step")]
    logs = [
        clock_detector.detect_in_clock(runs, range(2**63), pytest.fail, batch_size=size)
        for size in (1, 3, 256)
    ]
    assert logs[0] == logs[1] == logs[2]


def test_info_does_not_take_two_machines_for_a_reboot(tmp_path):
    """`events` refuses boots that ran at the same time, but `info` must still show the clocks."""
    other = histories.NIC._replace(clock="other", identity="other", boot_id="boot-b")
    for description in (histories.NIC, other):
        histories.write(tmp_path / description.clock, description, histories.seconds(10))
    assert [clock["events"] for clock in history_report("info", tmp_path)["clocks"]] == [{}, {}]
