import phcsyncd
from tests.harness import ROOT, run, scrape, settled, wait_for
from tests.prometheus import dashboard_queries, prometheus
from tests.system.inside.nics import READERS, fakephc
from tests.system.inside.units import journal, set_up, show


def test_the_hardened_unit_tracks_the_nics(tmp_path):
    with fakephc():
        try:
            set_up()
            run("phcsyncd", "wait", "--timeout", "60")
            for name, read in READERS.items():
                with phcsyncd.open(name) as clock:
                    truth = read()
                    assert truth.admits(settled(clock, truth))
            assert show("User") == "phcsyncd" and show("NRestarts") == "0"
            assert ("kernel_synchronised",) in scrape(19588)  # so adjtimex got through
            run("phcsyncd", "doctor", user="phcsyncd", group="phcsyncd", extra_groups=[])
            with prometheus(ROOT / "prometheus", 19588, tmp_path) as query:
                for expression in dashboard_queries():
                    wait_for(lambda e=expression: query(e), expression, timeout_s=120)
        finally:
            run("systemctl", "stop", "phcsyncd.service", "phcsyncd.socket")
            print(journal())
