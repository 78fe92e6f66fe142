"""The HCA's counter register, through pyverbs: mlx4 and mlx5."""

import errno
import os
from contextlib import ExitStack, closing, suppress

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.native import bracket
from phcsyncd.sources.base import NoClock, Unusable, explain
from phcsyncd.sources.budget import Pace
from phcsyncd.sources.direct import DirectCounter
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.kind import ClockPlan, Route
from phcsyncd.sources.uverbs import DRIVERS_WITH_PAGE, MappedPage

_ALL_ONES = 2**64 - 1


class Verbs(Route):
    name, rank = "verbs", 10
    why = "it reads the whole counter, with no system call"

    @classmethod
    def suits(cls, device: Device) -> bool:
        """A driver with a clock page tells us whether it has the register too."""
        if device.driver not in DRIVERS_WITH_PAGE:
            return True
        try:
            with closing(MappedPage(device)) as page:
                return page.context.has_counter_register
        except Unusable:
            return False  # the page's route will say why

    def open(self, plan: ClockPlan, device: Device) -> "VerbsSource":
        return VerbsSource(device, plan.pace)


class VerbsSource:
    def __init__(self, device: Device, pace: Pace) -> None:
        try:
            from pyverbs.device import Context
            from pyverbs.pyverbs_error import PyverbsError
        except ImportError as error:
            raise Unusable(
                f"pyverbs can't be imported ({error}); install the distribution's python3-pyverbs, "
                "and make the venv from the system's Python with --system-site-packages"
            ) from None
        node = device.verbs_node()
        try:
            os.close(os.open(node, os.O_RDWR))  # pyverbs would hide the cause
        except OSError as error:
            raise explain(error, node) from None

        self._label, self._error = device.label, PyverbsError
        with ExitStack() as stack:
            try:
                self._context = Context(name=device.rdma_name)
                stack.callback(self._context.close)
                attributes = self._context.query_device_ex()
            except PyverbsError as error:
                raise Unusable(
                    f"libibverbs can't open {device.label} ({error}); install ibverbs-providers"
                ) from None
            khz, mask = attributes.hca_core_clock, attributes.completion_timestamp_mask
            if not khz or not mask:
                raise NoClock(
                    f"{device.label} has no clock: its hca_core_clock or timestamp mask is 0; if "
                    "the hardware can stamp completions, update its firmware to enable timestamps"
                )
            self.counter = Counter(khz, mask.bit_length(), mask.bit_length())
            self._register = DirectCounter(self._read_one, device.label, pace)
            stack.pop_all()

    def read(self) -> list[Reading]:
        mask = self.counter.wrap_mask
        return [
            Reading(before, value & mask, after) for before, value, after in self._register.read()
        ]

    def _read_one(self) -> Reading:
        try:
            before_ns, (_, value), after_ns = bracket(self._context.query_rt_values_ex)
        except self._error as error:
            if getattr(error, "error_code", None) == errno.EOPNOTSUPP:
                raise NoClock(
                    f"{self._label}'s counter can't be read through verbs, as with ionic, a "
                    'virtual mlx4 function or 64 KiB pages; try source = "page"'
                ) from None
            raise Unusable(f"{self._label}: {error}") from None
        return Reading(before_ns, value & _ALL_ONES, after_ns)

    def close(self) -> None:
        with suppress(self._error):  # a removed device refuses even this
            self._context.close()
