"""The daemon's bound to UTC under a stand-in for ptp4l."""

from tests.support.harness import SIM, wait_for
from tests.support.ptp4l import StandInPtp4l
from tests.support.utc_clients import bounded, to_utc

MS = 10**6


def ptp4l_config(ptp4l, clock):
    """Return a [utc] table that names the stand-in ptp4l, and the clock that it steers."""
    return f'[utc]\nsource = "ptp4l"\naddress = "{ptp4l.path}"\ndomain = 7\nclock = "{clock}"\n'


def test_with_hardware_stamps_the_distance_to_the_phc_is_measured(new_daemon):
    """ptp4l reports a lock throughout. Only the PHC shows how far off the system clock is."""
    daemon = new_daemon()
    with StandInPtp4l(daemon.folder / "ptp4lro") as ptp4l:
        ptp4l.set(state=9, utc_offset_s=37)
        daemon.start()
        for clock, phc_offset_ns, off_ns in [
            ("sim.phc", 37_000 * MS, 0),
            ("sim", 36_997 * MS, 3 * MS),
            ("sim.phc", 0, 37_000 * MS),  # phc2sys -O 0, which puts the system clock on TAI
        ]:
            daemon.reload(f"{SIM}phc_offset_ns = {phc_offset_ns}\n{ptp4l_config(ptp4l, clock)}")

            def is_measured(off_ns=off_ns):
                terms = daemon.utc()["terms"]
                return terms and off_ns <= terms["phc_ns"] < off_ns + MS

            wait_for(is_measured, f"a distance of {off_ns} ns")
            with daemon.open() as sim:
                assert to_utc(sim, bounded(sim)).bound_ns > off_ns
        daemon.reload(SIM + ptp4l_config(ptp4l, "sim"))
        wait_for(lambda: "not a PHC" in (daemon.utc()["reason"] or ""))
        daemon.reload(SIM + ptp4l_config(ptp4l, "CLOCK_REALTIME"))
        assert daemon.wait_utc("synchronised")["terms"]["phc_ns"] == 0
