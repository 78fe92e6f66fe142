"""The daemon that the tests of names and of the shared-memory layout share."""

import pytest

from tests.conftest import open_folder
from tests.support.harness import SIM, Daemon, clock_config
from tests.support.nics import Host
from tests.support.time_daemons import StandInChronyd, utc_config


@pytest.fixture(scope="package")
def full_daemon():
    """Run a daemon with a made-up NIC and a bound to UTC, so that it reports every figure."""
    with open_folder() as devices, open_folder() as folder, StandInChronyd() as chronyd:
        host = Host(devices)
        host.rdma_nic("mlx5_0", "eth0", "0000:03:00.0")
        config = SIM + clock_config("nic", "mlx5_0") + utc_config(chronyd.port)
        with Daemon(folder, config, env=host.env) as daemon:
            daemon.start("sim", "nic", "nic.phc").wait_utc("synchronised")
            yield daemon
