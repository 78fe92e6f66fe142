"""Samples, and the backlog of those that have not settled."""

from dataclasses import dataclass

from phcsyncd.model.burst import Settings
from phcsyncd.model.filter import Estimate

#: While the device is silent, a change of the system's rate under this share of the allowance
#: needs no sample of its own.
CHANGE_DIVISOR = 10


@dataclass(slots=True)
class Sample:
    """The counter's and the system clock's offsets from CLOCK_MONOTONIC_RAW, by one burst.

    A checkpoint holds these fields in this order, but for the last.
    """

    raw_ns: int
    system: Estimate
    step_ns: int
    tai_offset_s: int
    suspended_ns: int
    synchronised: bool
    #: None if the device was silent, or its readings are pending or rejected.
    counter: Estimate | None = None
    #: How long before `raw_ns` the counter was first read.
    lead_ns: int = 0
    #: As in its burst. The interval that ends here gets no time.
    has_hidden_step: bool = False


class Backlog:
    """Samples, oldest first. An epoch shares the list, and removes them as they settle."""

    def __init__(self, settings: Settings) -> None:
        self.samples: list[Sample] = []
        self._settings = settings
        #: The latest silent sample that told nothing new, and so was left out.
        self._skipped: Sample | None = None

    def add(self, sample: Sample, is_silent: bool) -> None:
        if is_silent and self.samples and not self._has_changed(self.samples[-1], sample):
            self._skipped = sample
            return
        # The skipped one shows how long the system clock stayed on its old line.
        self.samples += [self._skipped, sample] if self._skipped else [sample]
        self._skipped = None

    def trim(self) -> None:
        """With no epoch, keep only what a new one may reach back over."""
        keep_ns = max(self._settings.holdover_ns, self._settings.live_ns)
        while self.samples[0].raw_ns < self.samples[-1].raw_ns - keep_ns:
            del self.samples[0]

    def take_after(self, sample: Sample) -> list[Sample]:
        later = [other for other in self.samples if other.raw_ns > sample.raw_ns]
        del self.samples[len(self.samples) - len(later) :]
        return later

    def _has_changed(self, kept: Sample, sample: Sample) -> bool:
        change_ppb = abs(sample.system.rate_ppb - kept.system.rate_ppb)
        return (
            kept.system.restarted
            or sample.system.restarted
            or sample.has_hidden_step
            or change_ppb > self._settings.notable_ppb / CHANGE_DIVISOR
            or (sample.step_ns, sample.tai_offset_s) != (kept.step_ns, kept.tai_offset_s)
        )
