"""What reading a clock costs its other users, by driver. docs/hardware.md gives each source."""

from typing import NamedTuple

from phcsyncd.sources.base import READINGS_PER_BURST


class Driver(NamedTuple):
    reads_per_second: int
    most_per_burst: int = READINGS_PER_BURST
    #: Whether PTP_SYS_OFFSET_PRECISE is known to fail or delay no other caller.
    is_precise_safe: bool = False
    #: Whether the read lies within PTP_SYS_OFFSET_EXTENDED's bracket.
    is_extended_true: bool = True


#: A read is a few registers, and keeps nobody waiting for longer. It allows whole bursts of a
#: device's two counters.
FAST = Driver(300)
#: A read goes through firmware, a mailbox or a slow bus, or we don't know. It allows one a burst.
SLOW = Driver(20)

#: By the name of the driver, or of the clock if it belongs to no device.
_DRIVERS = {
    **dict.fromkeys(["mlx5_core", "mlx5_ptp", "mlx4_core", "mlx4 ptp", "ionic", "bnxt_en"], FAST),
    **dict.fromkeys(["igc", "igb", "ixgbe", "i40e", "ice", "e1000e", "tsnep", "hyperv"], FAST),
    **dict.fromkeys(["KVM virtual PTP", "vmclock"], FAST._replace(is_precise_safe=True)),
    # It moves the bracket's end back by a delay that it has measured.
    "ptp_ocp": FAST._replace(is_extended_true=False),
    # It brackets the posted writes that latch the time, which may land later.
    "idpf": SLOW._replace(is_extended_true=False),
    # Its callers share one mailbox reply, so each read risks another's.
    "iavf": Driver(8, most_per_burst=1),
    # It allows 125 a second in all, and a read past that blocks every caller.
    "ena": SLOW._replace(most_per_burst=1),
}


def driver_named(name: str) -> Driver:
    return _DRIVERS.get(name, SLOW)
