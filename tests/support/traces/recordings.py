"""Scenarios in which the system clock follows the recorded steering of a real time daemon.

Each file of steering/ is ten minutes of a clock's rate against its free oscillator, as set by an
unmodified chronyd 4.3, or ptp4l or phc2sys 3.1, on clknetsim's simulated clocks and network:

    chrony-pool      default polling; 8 ms away, with 1.5 ms of jitter
    chrony-starting  the same, from 20 s after it started
    chrony-lan       polled every 16 s; 50 us of jitter
    chrony-fast      polled every second; 10 us of jitter
    ptp4l-software   software stamps, 1 sync a second; 10 us of jitter
    ptp4l-hardware   hardware stamps, 8 syncs a second; 100 ns of jitter
    ptp4l-loaded     hardware stamps, 1 sync a second; 5 us of queueing in plain switches
    phc2sys-vm       its defaults; PHC reads with 1 us of noise
"""

from pathlib import Path

import numpy as np

from tests.support.traces import tracegen

FOLDER = Path(__file__).with_name("steering")
NAMES = sorted(path.stem for path in FOLDER.glob("*.csv"))

#: The largest fraction of unchecked fresh answers that may lie outside their bounds. No settled or
#: checked answer may do so.
MOST_SHARE_OUTSIDE = 0.0005
#: The limit on the median bound of fresh answers, so that the limit above cannot be met by widening
#: every bound.
MOST_MEDIAN_BOUND_NS = dict.fromkeys(NAMES, 950) | {"ptp4l-loaded": 4000, "chrony-starting": 1500}


def scenario(name: str) -> tracegen.Scenario:
    """Return the scenario of an undisturbed NIC on a host with the named steering."""
    rows = np.loadtxt(FOLDER / f"{name}.csv", delimiter=",", skiprows=1)
    return tracegen.Scenario(rates=lambda _: [(when, ppb / 1e9) for when, ppb in rows])
