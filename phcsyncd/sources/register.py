"""The `register` source, which reads mlx5's counter register from a page that we map ourselves.

This is the preferred source on mlx5. The read and its bracket are made in C with no system call,
and rdma-core is not needed. The driver offers the page only on kernels with 4 KiB pages.
"""

from contextlib import ExitStack, closing, suppress
from functools import partial

from phcsyncd.model.burst import LEAST_KHZ, MOST_KHZ, Counter, Reading
from phcsyncd.native import read_register
from phcsyncd.sources.base import NotOffered, explain_os_error, removed_error
from phcsyncd.sources.budget import RateLimit
from phcsyncd.sources.direct import DirectCounter, ReadOne
from phcsyncd.sources.discovery import ClockDevice
from phcsyncd.sources.kind import ClockPlan, DeviceSourceKind
from phcsyncd.sources.uverbs import MappedPage, VerbsContext, open_context

#: The width of the timestamp mask that the mlx5 driver reports.
MLX5_BITS = 63


class RegisterKind(DeviceSourceKind):
    """The kind of source that maps mlx5's counter register."""

    name, rank = "register", 5
    why = "it reads the whole counter from C, with no system call"

    @classmethod
    def suits(cls, device: ClockDevice) -> bool:
        return device.driver == "mlx5_core"

    def open(self, plan: ClockPlan, device: ClockDevice) -> "RegisterSource":
        if not self.suits(device):
            raise NotOffered(f"only mlx5 has the register source; remove `source` for {plan.name}")
        return RegisterSource(device, plan.rate_limit)


class RegisterSource:
    """An mlx5 function's cycle counter, read through a verbs context of our own."""

    def __init__(self, device: ClockDevice, rate_limit: RateLimit) -> None:
        self._label = device.label
        with ExitStack() as stack:
            self._context = stack.enter_context(closing(open_context(device)))
            read_one = map_register(self._context, device, stack)
            self._register = DirectCounter(read_one, device.label, rate_limit)
            self.counter = self._query_counter(device)
            self.close = stack.pop_all().close

    def read(self) -> list[Reading]:
        """Take a burst. Raises Unusable if the device has been reset or removed."""
        if self._context.has_failed():
            raise removed_error(self._label)
        return self._register.read(self.counter.wrap_mask)

    def _query_counter(self, device: ClockDevice) -> Counter:
        """Return the counter's rate and width, from the driver or else from the clock page."""
        with suppress(OSError):
            khz, mask = self._context.query_clock()
            if LEAST_KHZ <= khz <= MOST_KHZ and mask:
                return Counter(khz, stamp_bits=mask.bit_length(), wrap_bits=mask.bit_length())
        # The page's rate includes any steering by a servo. That affects only the drift that is
        # reported, because the model measures the true rate.
        with closing(MappedPage(device)) as page:
            return Counter(
                page.counter(steered_ppb=0).khz, stamp_bits=MLX5_BITS, wrap_bits=MLX5_BITS
            )


def map_register(context: VerbsContext, device: ClockDevice, stack: ExitStack) -> ReadOne:
    """Map the counter register, and return a function that reads it once. Raises Unusable.

    The mapping lasts until `stack` is closed.
    """
    try:
        memory = context.map_register()
    except OSError as error:
        raise explain_os_error(error, device.verbs_node()) from None
    offset = context.register_offset
    if memory is not None:
        stack.enter_context(memory)
    if memory is None or offset % 4 or offset + 8 > len(memory):
        raise NotOffered(
            f"{device.label} offers no counter register, as on a kernel with 64 KiB pages; "
            "remove `source` from the config, so that the best available source is used"
        )
    return partial(read_register, memory, offset)
