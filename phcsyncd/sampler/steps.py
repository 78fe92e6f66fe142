"""Finds the steps of the system clock that the bursts on either side do not show.

Each burst reads CLOCK_REALTIME - CLOCK_MONOTONIC, so two bursts show the sum of the steps between
them. If the clock went outside the range between those two offsets, the step is hidden: the sum
understates how far off a time from that interval may be.

The kernel's timerfd supplies the rest. It first fires only when that offset has changed, so not
for a step of zero or a new TAI offset. From then on it counts every setting of the clock, until it
is armed again. It does not tell their sizes.
"""

import select
from typing import NamedTuple

from phcsyncd.linux.system import StepAlarm
from phcsyncd.model.burst import Burst
from phcsyncd.native import read_system


class Notice(NamedTuple):
    """The kernel's report of one or more steps."""

    #: CLOCK_REALTIME - CLOCK_MONOTONIC after them.
    step_ns: int
    #: There were several, so the clock had an offset that no one read.
    is_hidden: bool


class StepWatch:
    """Takes the kernel's reports. `fd` is readable while there is one."""

    def __init__(self) -> None:
        self._alarm = StepAlarm()
        self.fd = self._alarm.fd
        self._step_ns = read_system().step_ns
        self._poller = select.poll()
        self._poller.register(self.fd, select.POLLIN)

    def take(self) -> Notice | None:
        if not self._poller.poll(0):
            return None
        armed_ns, found_ns = self._step_ns, read_system().step_ns
        count = self._alarm.count()
        self._alarm.arm()
        # Arming clears the count, so a step that came since it was read shows only here.
        self._step_ns = read_system().step_ns
        return Notice(self._step_ns, count > 1 or found_ns == armed_ns or found_ns != self._step_ns)


class StepLog:
    """The notices since one clock's last burst."""

    def __init__(self) -> None:
        self._notices: list[Notice] = []
        self._last_step_ns: int | None = None

    def add(self, notice: Notice) -> None:
        self._notices.append(notice)

    def mark(self, burst: Burst, following: Notice | None) -> Burst:
        """Return the burst, marked if a step is hidden in the interval that it ends.

        `following` was taken just after the burst, so its steps may lie on either side of it.
        The caller adds it afterwards, for the next interval.
        """
        last_ns, self._last_step_ns = self._last_step_ns, burst.step_ns
        if not (self._notices or following):
            return burst
        notices, self._notices = self._notices, []
        is_hidden = any(notice and notice.is_hidden for notice in (*notices, following))
        seen_ns = [notice.step_ns for notice in notices]
        return burst._replace(has_hidden_step=is_hidden or burst.understates(last_ns, seen_ns))
