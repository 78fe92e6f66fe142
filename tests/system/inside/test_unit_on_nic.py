import phcsyncd
from tests.harness import run, scrape, settled
from tests.system.inside.nics import READERS, fakephc
from tests.system.inside.units import journal, set_up, show


def test_the_hardened_unit_tracks_the_nics():
    set_up()
    run("udevadm", "control", "--reload")
    with fakephc():
        try:
            run("systemctl", "start", "phcsyncd")
            run("phcsyncd", "wait", "--timeout", "60")
            for name, read in READERS.items():
                with phcsyncd.open(name) as clock:
                    truth = read()
                    assert truth.admits(settled(clock, truth))
            assert show("User") == "phcsyncd" and show("NRestarts") == "0"
            assert ("kernel_synchronised",) in scrape(19588)  # so adjtimex got through
            run("phcsyncd", "doctor", user="phcsyncd", group="phcsyncd", extra_groups=[])
        finally:
            run("systemctl", "stop", "phcsyncd.service", "phcsyncd.socket")
            print(journal())
