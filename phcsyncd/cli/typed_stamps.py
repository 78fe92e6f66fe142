"""Reads the stamps of a command line in their unit, and widens their bounds by their step."""

from collections.abc import Sequence

import click

from phcsyncd.answers import Times
from phcsyncd.cli import show
from phcsyncd.columns import read_column
from phcsyncd.convert.meaning import Converted, Part, check_unit
from phcsyncd.convert.resolution import ClockFacts, Resolution, Stated


class TypedStamps:
    """They are treated as one short column."""

    def __init__(self, stamps: Sequence[int], clock: ClockFacts, stated: Stated) -> None:
        check_unit(stated, clock.counts_time)
        self._notes: list[str] = []
        column = read_column(stamps, lambda stamp: stamp, lambda row: f"stamp {row + 1}")
        self._part = Part(column, Resolution(clock, stated, self._notes.append), stated)
        for reason in self._part.column.reasons:
            raise click.UsageError(reason)
        #: In nanoseconds, if the clock counts time.
        self.values = list(self._part.column.values)

    def widen(self, times: Times) -> None:
        Converted(self._part.column, times, [(None, self._part)]).widen(is_whole=True)
        for note in self._notes[:1]:
            show.warn(f"the stamps {note}")
