"""Gives simulated hosts NICs, and writes the histories that their daemons would have recorded.

The segments are computed from the true clocks, without running the model.
"""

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
#: The length of a segment. It is short enough that a segment follows any change in the system
#: clock's steering to within about 20 ns.
BURSTS_APART_NS = SECOND // 32


class NicEpoch(NamedTuple):
    """One epoch of a NIC's counter, in true seconds from the start of the run."""

    since_s: float
    until_s: float
    #: The counter's value at the start of the epoch.
    count: int = 10**12
    boot: str = "first"
    #: The epoch's number. By default a NIC's epochs are numbered from 1.
    epoch: int | None = None


class Nic(NamedTuple):
    """A NIC on a simulated host. It is up during its `epochs`, and down between them."""

    host: Host
    #: The clock's name, as HOST/CLOCK.
    name: str
    epochs: list[NicEpoch]
    khz: int = 156_250
    bits: int = 48
    #: If true, the counter is a PHC that follows the host's system clock, 37 s ahead and without
    #: its step.
    is_phc: bool = False
    #: If true, the history says that the NIC is an mlx4.
    may_lack_carry: bool = False

    def is_up(self, true_ns):
        """Return whether the NIC is up at each of these true times."""
        return np.any([_within(nic_epoch, true_ns) for nic_epoch in self.epochs], axis=0)

    def stamps(self, true_ns):
        """Return the counter's value at each of these true times, or 0 where the NIC is down."""
        counts = [self._positions(nic_epoch, true_ns) for nic_epoch in self.epochs]
        positions = np.select([_within(nic_epoch, true_ns) for nic_epoch in self.epochs], counts)
        return positions.astype(np.uint64) & np.uint64(2**self.bits - 1)

    def record(self, state_dir):
        """Write the NIC's history to `state_dir`."""
        host, clock = self.name.split("/")
        description = Description(clock, f"pci/{clock}", "page", "", self.khz, self.bits, self.bits)
        description = description._replace(
            is_phc=self.is_phc, host=host, may_lack_carry=self.may_lack_carry
        )
        for epoch, nic_epoch in enumerate(self.epochs, 1):
            segments = list(self._segments(nic_epoch, nic_epoch.epoch or epoch))
            histories.write(
                state_dir, description._replace(boot_id=f"{host}-{nic_epoch.boot}"), segments
            )

    def _positions(self, nic_epoch, true_ns):
        """Return the unwrapped counter values at these true times, as if all were in one epoch."""
        if self.is_phc:
            return replace(self.host, step_ns=0).read("realtime", true_ns) + 37 * SECOND
        [start_ns] = self.host.read("oscillator", np.array([nic_epoch.since_s * SECOND]))
        since_ns = self.host.read("oscillator", true_ns) - start_ns
        return nic_epoch.count + since_ns * self.khz // 10**6

    def _segments(self, nic_epoch, epoch):
        """Yield an epoch's segments. The segment with the host's step is marked stepped."""
        step_at_ns, step_ns = self.host.step_at_ns, self.host.step_ns
        true_ns = np.arange(
            nic_epoch.since_s * SECOND, nic_epoch.until_s * SECOND + 1, BURSTS_APART_NS
        )
        positions, times_ns = (
            self._positions(nic_epoch, true_ns),
            self.host.read("realtime", true_ns),
        )
        bursts = zip(true_ns, positions.tolist(), times_ns.tolist(), strict=True)
        for (since_ns, first, time_ns), (until_ns, end, end_ns) in pairwise(bursts):
            stepped_ns = step_ns * bool(since_ns < step_at_ns <= until_ns)
            rate = (end_ns - stepped_ns - time_ns << 48) // (end - first)
            yield segment(first, time_ns, rate, end - first)._replace(
                bound_ns=BOUND_NS + abs(stepped_ns),
                epoch=epoch,
                status=Status.STEPPED if stepped_ns else Status.SETTLED,
            )


def _within(nic_epoch, true_ns):
    return (nic_epoch.since_s * SECOND <= true_ns) & (true_ns < nic_epoch.until_s * SECOND)


def record(nics, folder):
    """Write the NICs' histories in a folder for each host. Return `align`'s --history options."""
    state_dirs = {nic.name: folder / nic.name.partition("/")[0] for nic in nics}
    for nic in nics:
        nic.record(state_dirs[nic.name])
    return [word for path in sorted({*state_dirs.values()}) for word in ("--history", path)]


def stamped(flow, sender, receiver, in_realtime=False):
    """Return a flow's messages as two NICs stamp them, for the times when both NICs were up.

    With `in_realtime`, the stamps are readings of the hosts' system clocks instead.
    """
    ends = (
        (sender, flow.sent_ns + flow.noise_ns[0]),
        (receiver, flow.received_ns + flow.noise_ns[1]),
    )
    stamps = (nic.host.read("realtime", ns) if in_realtime else nic.stamps(ns) for nic, ns in ends)
    traffic = Traffic(sender.name, receiver.name, *stamps, np.rint(flow.received_ns - flow.sent_ns))
    return traffic.take(np.all([nic.is_up(ns) for nic, ns in ends], axis=0))
