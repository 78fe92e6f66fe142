"""mlx5's counter register, mapped through a verbs context of our own."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from phcsyncd.model.burst import LEAST_KHZ, MOST_KHZ, Counter, Reading, as_reading
from phcsyncd.native import read_register
from phcsyncd.sources.base import NotOffered, explain, gone
from phcsyncd.sources.budget import Pace
from phcsyncd.sources.direct import DirectCounter
from phcsyncd.sources.discovery import Device
from phcsyncd.sources.kind import ClockPlan, Route
from phcsyncd.sources.uverbs import Context, MappedPage, open_context

#: What the driver gives as the stamps' mask.
MLX5_BITS = 63


class Register(Route):
    name, rank = "register", 5
    why = "it reads the whole counter from C, with no system call"

    @classmethod
    def suits(cls, device: Device) -> bool:
        return device.driver == "mlx5_core"

    def open(self, plan: ClockPlan, device: Device) -> "RegisterSource":
        if not self.suits(device):
            raise NotOffered(f"only mlx5 has the register source; remove `source` for {plan.name}")
        return RegisterSource(device, plan.pace)


class RegisterSource:
    def __init__(self, device: Device, pace: Pace) -> None:
        self._label = device.label
        with ExitStack() as stack:
            self._context = stack.enter_context(closing(open_context(device)))
            read_one = map_register(self._context, device, stack)
            self._register = DirectCounter(read_one, device.label, pace)
            self.counter = self._ask_counter(device)
            self.close = stack.pop_all().close

    def read(self) -> list[Reading]:
        if self._context.has_failed():
            raise gone(self._label)
        mask = self.counter.wrap_mask
        return [
            Reading(before, value & mask, after) for before, value, after in self._register.read()
        ]

    def _ask_counter(self, device: Device) -> Counter:
        with suppress(OSError):
            khz, mask = self._context.query_clock()
            if LEAST_KHZ <= khz <= MOST_KHZ and mask:
                return Counter(khz, mask.bit_length(), mask.bit_length())
        # The page's rate may be a steered one, which misstates only the drift.
        with closing(MappedPage(device)) as page:
            return Counter(page.counter(steered_ppb=0).khz, MLX5_BITS, MLX5_BITS)


def map_register(
    context: Context, device: Device, stack: ExitStack
) -> Callable[[], Reading | None]:
    """Return what reads it, until `stack` is closed. Raises Unusable."""
    try:
        memory = context.map_register()
    except OSError as error:
        raise explain(error, device.verbs_node()) from None
    offset = context.register_offset
    if memory is not None:
        stack.enter_context(memory)
    if memory is None or offset % 4 or offset + 8 > len(memory):
        raise NotOffered(
            f"{device.label} offers no counter register, as on a kernel with 64 KiB pages; "
            "remove `source`, to take the best that it has"
        )

    def read_one() -> Reading | None:
        triple = read_register(memory, offset)
        return triple and as_reading(triple)

    return read_one
