"""Measures the size and accuracy of a thinned day, and the cost of reading five thinned years."""

import contextlib
import gc
import itertools
import shutil
import tempfile
import time
from pathlib import Path

import phcsyncd
from benchmarks.common import HEADINGS, compare, format_duration, head, row, timed, verdict
from benchmarks.files import END, cost, write_history
from phcsyncd.daemon.replay import TracePlayer
from phcsyncd.formats.trace import read_trace
from phcsyncd.history.catalogue import History
from phcsyncd.history.day_log import date_of
from phcsyncd.history.records import LongSegment
from phcsyncd.history.thinning import Retention, ThinnedFileDraft
from phcsyncd.model.burst import Settings
from phcsyncd.shm.layout import take_snapshot
from phcsyncd.units import NS_PER_DAY
from tests.support import histories
from tests.support.harness import COMMAND
from tests.support.traces import recordings, tracegen

SEED = 1
FIVE_YEARS_DAYS = 1826
LINES_A_DAY = 1000


def modelled(scenario):
    """Return the model's segments for ten minutes of a scenario, without those of its start-up."""
    trace = tracegen.generate(scenario, SEED)
    with tempfile.TemporaryDirectory() as folder:
        tracegen.write(trace, tracegen.ask(trace), Path(folder, "run"))
        counter, *_, bursts = read_trace(Path(folder, "run.trace.csv").read_text().splitlines(), "")
    bursts = list(bursts)
    player = TracePlayer(counter, Settings(), iter(bursts))
    player.ask(bursts[-1].pairs[-1][0], 1)
    return take_snapshot(player.writer.timeline, 0, 2**16).segments[10:]


def whole_day(segments):
    """Yield the segments repeatedly, moved so that they adjoin from one midnight to the next."""
    first, time_ns = 10**12, END.time_ns
    for segment in itertools.cycle(segments):
        if time_ns >= END.time_ns + NS_PER_DAY:
            return
        yield (moved := segment._replace(first=first, time_ns=time_ns))
        first, time_ns = moved.end, moved.end_ns


def thin_a_day(name, scenario):
    """Thin a day of a scenario, and print its size, the widening of its bounds and the CPU time."""
    day = list(whole_day(modelled(scenario)))
    with tempfile.TemporaryDirectory() as folder:
        histories.write(folder, histories.NIC._replace(khz=156_250), day)
        gc.freeze()  # so that collecting this benchmark's own objects is not timed
        steps = Retention(folder).steps(0, None, END.time_ns + NS_PER_DAY)
        step_ends_ns = [time.thread_time_ns(), *(time.thread_time_ns() for _ in steps)]
        gc.unfreeze()
        [path] = Path(folder, "history/nic").iterdir()
        size_kb = path.stat().st_size / 1000
        answers = phcsyncd.open_history(folder, "nic").convert_many([s.first for s in day])
    wider_ns = max(new - old.bound_ns for new, old in zip(answers.bound_ns, day, strict=True))
    longest_ns = max(b - a for a, b in itertools.pairwise(step_ends_ns))
    size = f"{size_kb:.0f} kB", verdict(size_kb, 200, " kB")
    widening = format_duration(wider_ns), verdict(wider_ns / 1000, 10, " µs")
    row(
        name,
        *size,
        *widening,
        format_duration(step_ends_ns[-1] - step_ends_ns[0]),
        format_duration(longest_ns),
    )


def add_thinned_years(state_dir, boot_days):
    """Add five thinned years before a history's first day, with a reboot every `boot_days`."""
    oldest = History(state_dir, print).runs()[0]
    stop = oldest.first.time_ns // NS_PER_DAY
    line_ns = NS_PER_DAY // LINES_A_DAY
    line = LongSegment(*END)._replace(span=(line_ns << 48) // END.rate)
    for year, days in itertools.groupby(
        range(stop - FIVE_YEARS_DAYS, stop), lambda d: date_of(d).year
    ):
        with contextlib.closing(ThinnedFileDraft(f"{state_dir}/history/nic/{year}.phct")) as draft:
            for day in days:
                boot, age = divmod(day - stop + FIVE_YEARS_DAYS, boot_days)
                lines = (
                    line._replace(
                        first=1 + (age * LINES_A_DAY + n) * line.span,
                        time_ns=day * NS_PER_DAY + n * line_ns,
                        epoch=boot + 2,
                    )
                    for n in range(LINES_A_DAY)
                )
                list(draft.add_run(oldest.description._replace(boot_id=f"boot-{boot}"), lines))
            draft.commit()
    return state_dir


def open_five_years(folder):
    """Print the cost of converting one stamp from five thinned years, against 14 full days."""
    fortnight = write_history(folder / "14", 14)
    recent = END.first - 10**9, END.time_ns - 6_400_000_000
    for what, boot_days in (("a year", 366), ("a month", 31)):
        years = add_thinned_years(shutil.copytree(fortnight, folder / "years"), boot_days)
        old = History(years, print).runs()[0].first
        asked = (years, old.first + 10**12, old.time_ns + 6_400 * 10**9), (fortnight, *recent)

        def in_process(path, stamp, near_ns):
            def ask():
                clock = phcsyncd.open_history(path, "nic")
                assert clock.convert_many([stamp], near_ns=near_ns)[0].status.has_time

            return timed(ask)

        def by_command(path, stamp, near_ns):
            flags = "--clock", "nic", "--history", path, "--near", near_ns
            return cost([*COMMAND, "convert", *flags, stamp]).cpu_ns

        rounds = [[by_command(*each) for each in asked] for _ in range(9)]
        compare(f"one stamp from five thinned years, a reboot {what}", "from 14 days", rounds, 2)
        rounds = [[in_process(*each) for each in asked] for _ in range(51)]
        # Each boot is a run to read, whatever its length, and the 14 days have only one boot.
        compare("the same, `open_history` and one conversion alone", "from 14 days", rounds, 2)
        shutil.rmtree(years)


def main():
    head("A thinned day", "Size", "Target", "Bounds wider by", "Target", "CPU", "Longest step")
    thin_a_day("unsteered", tracegen.SCENARIOS["thermal"])
    for name in recordings.NAMES:
        thin_a_day(name, recordings.scenario(name))
    print()
    head(*HEADINGS)
    with tempfile.TemporaryDirectory() as folder:
        open_five_years(Path(folder))
