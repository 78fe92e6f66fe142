"""The last release is not disturbed by a UTC history, nor by hosts' names."""

import json

from phcsyncd.history.utc_history import UtcWriter
from tests.cli.test_named_hosts import export, write_host
from tests.support.harness import cli, run
from tests.support.histories import FIRST, T0, time_of, write_nic
from tests.support.utc_histories import record, steady


def test_the_release_reads_a_state_directory_and_an_export_as_before(release, tmp_path):
    def seen(path):
        info = run(*release.command, "history", "info", "--json", "--history", path)
        flags = "--clock", "nic", "--json", "--history", path
        converted = run(*release.command, "convert", *flags, FIRST + 5)
        assert info.stderr == converted.stderr == ""
        assert json.loads(converted.stdout)["times"][0]["time_ns"] == str(time_of(FIRST + 5))
        return json.loads(info.stdout)

    state, output = write_nic(tmp_path / "state"), tmp_path / "export.phch"
    before = seen(state)
    *closed, growing = steady(9000)
    UtcWriter(str(record(state, closed))).publish_growing(growing)
    said = cli("history", "export", "--history", state, "--output", output).stderr
    assert "200 segments and 9000 UTC periods" in said
    assert seen(state) == before
    (tmp_path / "state/utc").rename(tmp_path / "away")
    cli("history", "export", "--history", state, "--output", tmp_path / "plain.phch")
    assert seen(output) == seen(tmp_path / "plain.phch")


def test_the_release_reads_a_named_host_and_never_blends_several(release, tmp_path):
    def convert(path, name, status=0):
        flags = "--clock", name, "--json", "--history", path
        return run(*release.command, "convert", *flags, FIRST, status=status)

    for host, later_ns in (("a", 0), ("b", 7)):
        write_host(tmp_path / "states" / host, host, later_ns, 10**4)
    for path in (tmp_path / "states/b", export(tmp_path / "b", tmp_path / "states/b")):
        assert json.loads(convert(path, "nic").stdout)["times"][0]["time_ns"] == str(T0 + 7)
    both = export(tmp_path / "both", tmp_path / "states")
    assert "no clock is named 'nic'" in convert(both, "nic", status=1).stderr
