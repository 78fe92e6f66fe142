"""Detects steps of the system clock that are hidden between two bursts.

`StepMonitor` and `StepLog` find steps of the system clock that the bursts on either side do not
show. Each burst reads CLOCK_REALTIME - CLOCK_MONOTONIC, so two bursts show the sum of the steps
between them. If that offset went outside the range between its two readings, as with a step forward
and a step back, the step is hidden: the sum understates how wrong a time from that interval may be.

The kernel's timerfd supplies the missing information. It first fires only when the offset has
changed, and so not for a step of zero or a new TAI offset. From then on it counts every setting of
the clock, until it is armed again. It does not report the sizes of the steps.
"""

import select
from functools import partial
from typing import NamedTuple

from phcsyncd.model.burst import Burst
from phcsyncd.native import read_system
from phcsyncd.system import StepAlarm


class StepNotice(NamedTuple):
    """The kernel's notification of one or more steps of the system clock."""

    #: CLOCK_REALTIME - CLOCK_MONOTONIC after the steps.
    step_ns: int
    #: True if there were several steps, so that the clock had an offset that was never read.
    is_hidden: bool


class StepMonitor:
    """Receives the kernel's notifications of steps. `fd` is readable while one is pending."""

    def __init__(self) -> None:
        self._alarm = StepAlarm()
        self.fd = self._alarm.fd
        self._step_ns = read_system().step_ns
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        #: Returns a true value if a notice is pending. It runs at each burst, so it is all in C.
        self.is_pending = partial(poller.poll, 0)

    def take(self) -> StepNotice | None:
        """Return the pending notice and arm the timer again, or return None if there is none.

        There were several steps if the kernel counted more than one, if the offset is back where it
        was, or if it changed again during this call.
        """
        if not self.is_pending():
            return None
        armed_ns, found_ns = self._step_ns, read_system().step_ns
        count = self._alarm.count()
        self._alarm.arm()
        # Arming clears the count, so a step since the count was read shows only in this offset.
        self._step_ns = read_system().step_ns
        return StepNotice(
            self._step_ns, count > 1 or found_ns == armed_ns or found_ns != self._step_ns
        )


class StepLog:
    """The steps of the system clock since one counter's last burst."""

    def __init__(self) -> None:
        self._notices: list[StepNotice] = []
        self._last_step_ns: int | None = None
        #: Whether `mark` would change nothing, if it were given no notice either.
        self.is_idle = False

    def add(self, notice: StepNotice) -> None:
        self._notices.append(notice)
        self.is_idle = False

    def mark(self, burst: Burst, following: StepNotice | None) -> Burst:
        """Return the burst, marked if a step is hidden in the interval that the burst ends.

        `following` is a notice taken just after the burst, so its steps may lie on either side of
        the burst. The caller must also `add` it afterwards, for the next interval.
        """
        last_ns, self._last_step_ns = self._last_step_ns, burst.step_ns
        self.is_idle = not (self._notices or following)
        if self.is_idle:
            return burst
        notices, self._notices = self._notices, []
        is_hidden = any(notice and notice.is_hidden for notice in (*notices, following))
        seen_ns = [notice.step_ns for notice in notices]
        return burst._replace(has_hidden_step=is_hidden or burst.hides_step(last_ns, seen_ns))
