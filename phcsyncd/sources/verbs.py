"""The HCA's counter register, through pyverbs: mlx4 and mlx5."""

import errno
import os
from contextlib import ExitStack, suppress

from phcsyncd._native import bracket
from phcsyncd.model.burst import Counter, Reading
from phcsyncd.sources.base import READINGS_PER_BURST, NoClock, Unusable, explain
from phcsyncd.sources.discovery import Device

_ALL_ONES = 2**64 - 1


class VerbsSource:
    kind = "verbs"

    def __init__(self, device: Device) -> None:
        try:
            from pyverbs.device import Context
            from pyverbs.pyverbs_error import PyverbsError
        except ImportError as error:
            raise Unusable(
                f"pyverbs can't be imported ({error}); install the distribution's python3-pyverbs, "
                "and make the venv from the system's Python with --system-site-packages"
            ) from None
        if not device.rdma_name or not device.uverbs_path:
            raise Unusable(f"{device.label} has no verbs node; wait out a reset, or load ib_uverbs")
        try:
            os.close(os.open(device.uverbs_path, os.O_RDWR))  # pyverbs would hide the cause
        except OSError as error:
            raise explain(error, device.uverbs_path) from None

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
            self.read()
            stack.pop_all()

    def read(self) -> list[Reading]:
        query = self._context.query_rt_values_ex
        try:
            reads = [bracket(query) for _ in range(READINGS_PER_BURST)]
        except self._error as error:
            if getattr(error, "error_code", None) == errno.EOPNOTSUPP:
                raise NoClock(
                    f"{self._label}'s counter can't be read through verbs, as with ionic, a "
                    'virtual mlx4 function or 64 KiB pages; try source = "page"'
                ) from None
            raise Unusable(f"{self._label}: {error}") from None
        # A removed device reads as zeros, and a dead one as ones, both with no error.
        if all(value & _ALL_ONES in (0, _ALL_ONES) for _, (_, value), _ in reads):
            raise Unusable(f"{self._label} was reset or removed; waiting for it to return")
        mask = self.counter.wrap_mask
        return [(before, value & mask, after) for before, (_, value), after in reads]

    def close(self) -> None:
        with suppress(self._error):  # a removed device refuses even this
            self._context.close()
