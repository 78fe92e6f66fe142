"""Gives simulated hosts NICs, and writes the histories that their daemons would have."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from phcsyncd.history.records import Description
from phcsyncd.status import Status
from tests.support import histories
from tests.support.fleets.generator import SECOND, Host
from tests.support.fleets.judging import Traffic
from tests.support.timelines import segment

BOUND_NS = 600
#: So close that a line between two follows each change of steering to some 20 ns.
BURSTS_APART_NS = SECOND // 32


class Life(NamedTuple):
    """An epoch, in true seconds from the start of the run."""

    since_s: float
    until_s: float
    #: What the counter showed at its start.
    count: int = 10**12
    boot: str = "first"
    #: By default they count up from 1.
    epoch: int | None = None


class Nic(NamedTuple):
    host: Host
    #: HOST/CLOCK
    name: str
    lives: list[Life]
    khz: int = 156_250
    bits: int = 48
    #: Its counter is the host's system clock and an offset.
    is_phc: bool = False

    def is_up(self, true_ns):
        return np.any([_within(life, true_ns) for life in self.lives], axis=0)

    def stamps(self, true_ns):
        """0 while it is down."""
        counts = [self._positions(life, true_ns) for life in self.lives]
        positions = np.select([_within(life, true_ns) for life in self.lives], counts)
        return positions.astype(np.uint64) & np.uint64(2**self.bits - 1)

    def record(self, state_dir):
        host, clock = self.name.split("/")
        about = Description(clock, f"pci/{clock}", "page", "", self.khz, self.bits, self.bits)
        about = about._replace(is_phc=self.is_phc, host=host)
        for epoch, life in enumerate(self.lives, 1):
            segments = list(self._segments(life, life.epoch or epoch))
            histories.write(state_dir, about._replace(boot_id=f"{host}-{life.boot}"), segments)

    def _positions(self, life, true_ns):
        if self.is_phc:
            return replace(self.host, step_ns=0).read("realtime", true_ns) + 37 * SECOND
        [start_ns] = self.host.read("oscillator", np.array([life.since_s * SECOND]))
        since_ns = self.host.read("oscillator", true_ns) - start_ns
        return life.count + since_ns * self.khz // 10**6

    def _segments(self, life, epoch):
        step_at_ns, step_ns = self.host.step_at_ns, self.host.step_ns
        true_ns = np.arange(life.since_s * SECOND, life.until_s * SECOND + 1, BURSTS_APART_NS)
        positions, times_ns = self._positions(life, true_ns), self.host.read("realtime", true_ns)
        bursts = zip(true_ns, positions.tolist(), times_ns.tolist(), strict=True)
        for (since_ns, first, time_ns), (until_ns, end, end_ns) in pairwise(bursts):
            stepped_ns = step_ns * bool(since_ns < step_at_ns <= until_ns)
            rate = (end_ns - stepped_ns - time_ns << 48) // (end - first)
            yield segment(first, time_ns, rate, end - first)._replace(
                bound_ns=BOUND_NS + abs(stepped_ns),
                epoch=epoch,
                status=Status.STEPPED if stepped_ns else Status.SETTLED,
            )


def _within(life, true_ns):
    return (life.since_s * SECOND <= true_ns) & (true_ns < life.until_s * SECOND)


def record(nics, folder):
    """Return the options that give align their histories."""
    state_dirs = {nic.name: folder / nic.name.partition("/")[0] for nic in nics}
    for nic in nics:
        nic.record(state_dirs[nic.name])
    return [word for path in sorted({*state_dirs.values()}) for word in ("--history", path)]


def stamped(flow, sender, receiver, in_realtime=False):
    """The messages of a flow for which both NICs were up."""
    ends = (
        (sender, flow.sent_ns + flow.noise_ns[0]),
        (receiver, flow.received_ns + flow.noise_ns[1]),
    )
    stamps = (nic.host.read("realtime", ns) if in_realtime else nic.stamps(ns) for nic, ns in ends)
    traffic = Traffic(sender.name, receiver.name, *stamps, np.rint(flow.received_ns - flow.sent_ns))
    return traffic.take(np.all([nic.is_up(ns) for nic, ns in ends], axis=0))
