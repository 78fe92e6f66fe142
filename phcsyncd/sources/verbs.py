"""The `verbs` source, which reads the counter register of mlx4 or mlx5 through pyverbs.

It calls `ibv_query_rt_values_ex`, which reads the mapped register with no system call. pyverbs must
come from the distribution and may be absent, so it is imported only when the source is opened.
"""

import errno
import os
import sys
from contextlib import ExitStack, closing, suppress

from phcsyncd.model.burst import Counter, Reading
from phcsyncd.native import bracket
from phcsyncd.sources.base import NoClock, Unusable, explain_os_error
from phcsyncd.sources.budget import RateLimit
from phcsyncd.sources.direct import DirectCounter
from phcsyncd.sources.discovery import ClockDevice
from phcsyncd.sources.kind import ClockPlan, DeviceSourceKind
from phcsyncd.sources.uverbs import DRIVERS_WITH_PAGE, MappedPage

#: pyverbs returns the count as a signed integer, and this mask makes it unsigned.
_ALL_ONES = 2**64 - 1


class VerbsKind(DeviceSourceKind):
    """The kind of source that reads the counter through libibverbs."""

    name, rank = "verbs", 10
    why = "it reads the whole counter, with no system call"

    @classmethod
    def suits(cls, device: ClockDevice) -> bool:
        """Return whether the device may have a counter register.

        A driver with a clock page reports that in its context. Any other driver must be tried.
        """
        if device.driver not in DRIVERS_WITH_PAGE:
            return True
        try:
            with closing(MappedPage(device)) as page:
                return page.context.has_counter_register
        except Unusable:
            # The `page` source meets the same error, and reports it.
            return False

    def open(self, plan: ClockPlan, device: ClockDevice) -> "VerbsSource":
        return VerbsSource(device, plan.rate_limit)


class VerbsSource:
    """A device's cycle counter, read through a pyverbs context."""

    def __init__(self, device: ClockDevice, rate_limit: RateLimit) -> None:
        try:
            from pyverbs.device import Context
            from pyverbs.pyverbs_error import PyverbsError
        except ImportError as error:
            raise Unusable(
                f"pyverbs can't be imported by Python 3.{sys.version_info.minor} ({error}); "
                "install the distribution's python3-pyverbs, and make any venv from the system's "
                "Python with --system-site-packages. RHEL 9's is only for 3.9, so there run "
                "phcsyncd's container image"
            ) from None
        node = device.verbs_node()
        try:
            # Open the node first, because pyverbs would hide the cause of a failure.
            os.close(os.open(node, os.O_RDWR))
        except OSError as error:
            raise explain_os_error(error, node) from None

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
            self.counter = Counter(khz, stamp_bits=mask.bit_length(), wrap_bits=mask.bit_length())
            self._register = DirectCounter(self._read_one, device.label, rate_limit)
            stack.pop_all()

    def read(self) -> list[Reading]:
        return self._register.read(self.counter.wrap_mask)

    def _read_one(self) -> Reading:
        """Read the counter once. Raises NoClock if the provider cannot, or else Unusable."""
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
        # A removed device refuses even to close its context.
        with suppress(self._error):
            self._context.close()
