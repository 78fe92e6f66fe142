"""The bound to UTC from an emulated ENA, whose PHC stands for UTC.

`phc_error_bound` has the form that the driver's ena_sysfs.c gives it: a number and a newline.
"""

import time

import pytest

from tests.support.harness import raw_ns, wait_for
from tests.support.time_daemons import StandInChronyd, utc_config

ADDRESS, ERROR_NS = "0000:00:05.0", 30_000
ENA = '[utc]\nsource = "ena"\n'


def add_ena(host, ahead_ns=0, drift_ppb=0):
    """Add an ENA whose PHC is `ahead_ns` from the system clock, and return it."""
    nic = host.nic("ens5", ADDRESS, "ena", counter=host.counter(drift_ppb=drift_ppb))
    nic.phc.start_ns += time.time_ns() + ahead_ns - nic.phc.at(raw_ns())
    (nic.folder / "phc_error_bound").write_text(f"{ERROR_NS}\n")
    return nic


@pytest.mark.parametrize(("ahead_ns", "drift_ppb"), [(-3_000_000, 0), (0, 90_000)])
def test_the_bound_holds_with_no_time_daemon(host, on_host, ahead_ns, drift_ppb):
    """Nothing steers the system clock, so it may be far from the PHC, and leaving it fast."""
    nic = add_ena(host, ahead_ns, drift_ppb)
    daemon = on_host(ENA).start("ens5.phc")
    utc = daemon.wait_utc("synchronised")
    assert (utc["source"], utc["reference"]) == ("ena", ADDRESS)
    assert daemon.metrics()["utc_breach_seconds_total",] == 0
    slacks_ns = []
    with daemon.open("ens5.phc") as clock:
        while len(slacks_ns) < 100:
            time.sleep(0.03)
            [answer] = clock.convert_many([stamp := nic.phc.truth().stamp], to="utc")
            if answer.status.has_time:
                slacks_ns.append(answer.bound_ns - abs(answer.time_ns - stamp) - ERROR_NS)
    assert 0 <= min(slacks_ns) < 500_000


@pytest.mark.parametrize("text", ["", "0\n", "4294967295\n", "-5\n", "lots\n", "9" * 5000])
def test_a_figure_that_is_no_error_bound_gives_none(host, on_host, text):
    figure = add_ena(host).folder / "phc_error_bound"
    daemon = on_host(ENA).start()
    daemon.wait_utc("synchronised")
    figure.write_text(text)
    assert "states no error bound" in daemon.wait_utc("unknown")["reason"]


def test_a_host_without_the_file_or_whose_phc_is_not_read_is_told_so(host, on_host):
    daemon = on_host('exclude = ["ens5"]\n' + ENA).start()
    wait_for(lambda: "phc_enable=1" in daemon.utc()["reason"])
    add_ena(host)
    wait_for(lambda: f"the PHC of {ADDRESS} is not being read" in daemon.utc()["reason"])


@pytest.mark.parametrize("delay_ns", [1, 10_000], ids=["no delay", "as Amazon sets it up"])
def test_it_replaces_a_chronyd_that_follows_a_refclock_but_not_a_server(host, on_host, delay_ns):
    add_ena(host)
    with StandInChronyd() as chronyd:
        daemon = on_host(utc_config(chronyd.port)).start("ens5.phc")
        assert daemon.wait_utc("synchronised")["source"] == "chrony"
        chronyd.set(address="", ref_id=int.from_bytes(b"PHC0"), delay_ns=delay_ns, stratum=1)
        utc = wait_for(lambda: (utc := daemon.utc())["source"] == "ena" and utc)
        assert utc["state"] == "synchronised" and utc["terms"]["dispersion_ns"] >= ERROR_NS


def test_its_figure_is_added_to_chronyds_while_its_phc_is_not_read(host, on_host):
    figure = add_ena(host).folder / "phc_error_bound"
    with StandInChronyd(address="", ref_id=int.from_bytes(b"PHC0"), stratum=1) as chronyd:
        daemon = on_host('exclude = ["ens5"]\n' + utc_config(chronyd.port)).start()
        utc = daemon.wait_utc("synchronised")
        assert utc["source"] == "chrony"
        assert utc["terms"]["dispersion_ns"] >= chronyd.dispersion_ns + ERROR_NS
        figure.write_text("0\n")
        daemon.wait_utc("unknown")
        figure.unlink()
        assert daemon.wait_utc("synchronised")["terms"]["dispersion_ns"] < ERROR_NS
