"""Events and audits of what the last release's own daemon wrote."""

from tests.support.harness import run, settled, simulated
from tests.support.utc_scenarios import ask


def test_its_restart_is_seen_and_its_time_is_unwatched(release, new_daemon, tmp_path):
    daemon = new_daemon(command=release.command)
    for _ in range(2):
        with daemon.start("sim").open() as clock:
            settled(clock, simulated())
        daemon.stop()
    run(*release.command, "history", "export", "--output", tmp_path / "a.phch", env=daemon.env)
    for path in (daemon.state_dir, tmp_path / "a.phch"):
        found = ask("events", path)
        assert [event["kind"] for event in found["events"]].count("restart") == 1
        assert any("no UTC part" in note for note in found["notes"])
        assert ask("audit", path, "--limit", "1s", status=5)["within_ns"] == 0
