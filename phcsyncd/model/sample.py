"""Samples, and the backlog of those that have not settled.

Every burst gives a sample, even when the device is silent, because the system clock may still be
steered or stepped during the outage. To keep a long outage cheap, the backlog drops silent samples
that show no change in the system clock.
"""

from dataclasses import dataclass

from phcsyncd.model.burst import Settings
from phcsyncd.model.filter import Estimate

#: While the device is silent, a sample is kept if the system clock's rate has changed by more than
#: the allowance divided by this.
CHANGE_DIVISOR = 10


@dataclass(slots=True)
class Sample:
    """The offsets of the counter and of the system clock from RAW, as one burst measured them.

    A checkpoint stores these fields in this order, except for the last. Those from `step_ns` to
    `synchronised` are copied from the `Burst`.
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
    #: Copied from the burst. If it is set, the interval that ends at this sample gets no time.
    has_hidden_step: bool = False


class Backlog:
    """The unsettled samples, oldest first.

    The current `Epoch` shares the list `samples`, and removes samples from it as they settle.
    """

    def __init__(self, settings: Settings) -> None:
        self.samples: list[Sample] = []
        self._settings = settings
        #: The latest silent sample that was left out because it showed no change.
        self._skipped: Sample | None = None

    def add(self, sample: Sample, is_silent: bool) -> None:
        """Append a sample, unless it is silent and shows no change in the system clock."""
        if is_silent and self.samples and not self._has_changed(self.samples[-1], sample):
            self._skipped = sample
            return
        # Restore the last skipped sample, which shows how long the system clock kept its old rate.
        self.samples += [self._skipped, sample] if self._skipped else [sample]
        self._skipped = None

    def trim(self) -> None:
        """Drop the samples that are too old for a new epoch to be extended back over.

        This is needed only while there is no epoch, since nothing settles then.
        """
        keep_ns = max(self._settings.holdover_ns, self._settings.live_ns)
        while self.samples[0].raw_ns < self.samples[-1].raw_ns - keep_ns:
            del self.samples[0]

    def take_after(self, sample: Sample) -> list[Sample]:
        """Remove and return the samples that are later than `sample`."""
        later = [other for other in self.samples if other.raw_ns > sample.raw_ns]
        del self.samples[len(self.samples) - len(later) :]
        return later

    def _has_changed(self, kept: Sample, sample: Sample) -> bool:
        """Return whether the system clock's rate, step or TAI offset has changed since `kept`."""
        change_ppb = abs(sample.system.rate_ppb - kept.system.rate_ppb)
        return (
            kept.system.restarted
            or sample.system.restarted
            or sample.has_hidden_step
            or change_ppb > self._settings.notable_ppb / CHANGE_DIVISOR
            or (sample.step_ns, sample.tai_offset_s) != (kept.step_ns, kept.tai_offset_s)
        )
