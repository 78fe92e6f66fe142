"""Holds today's code to the last release: its interfaces, its open readers and its files."""

import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import varlink

import phcsyncd
from phcsyncd import Status, Time
from phcsyncd.model.segment import LiveLine, Newest, Segment, Update
from phcsyncd.system import boot_id
from tests.conftest import open_folder
from tests.support.harness import (
    COMMAND,
    CPU,
    SIM,
    Daemon,
    cli,
    compile_c,
    fetch,
    run,
    settled,
    simulated,
    wait_for,
)
from tests.support.time_daemons import StandInChronyd, utc_config
from tests.support.timelines import new_writer, segment, update

HERE = Path(__file__).parent


def broken_promises(then, now):
    """Both map each thing's name to what it offers and demands."""
    faults = [f"{name} is gone" for name in then if name not in now]
    for name in then.keys() & now.keys():
        old, new = then[name], now[name]
        faults += [f"{name}: no longer true: {f}" for f in old["offers"] if f not in new["offers"]]
        faults += [f"{name}: now demands {d}" for d in new["demands"] if d not in old["demands"]]
    return faults


def includes(now, then):
    """Whether JSON has all that it had. An object may gain members."""
    if isinstance(then, dict):
        return all(key in now and includes(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(includes, now, then))
    return now == then


@pytest.fixture(scope="module")
def released_daemon(release):
    with open_folder() as folder, Daemon(folder, SIM + CPU, command=release.command) as shared:
        yield shared.start("sim", "cpu")


def test_commands_flags_and_python_names(release):
    then = json.loads(run(*release.python, HERE / "surface.py").stdout)
    now = json.loads(run(sys.executable, "-P", HERE / "surface.py").stdout)
    assert then["file"] != now["file"] == phcsyncd.__file__
    assert "--since takes String" in then["surface"]["phcsyncd history export"]["offers"]
    assert "near_ns by keyword" in then["surface"]["phcsyncd.Clock.convert"]["offers"]
    assert broken_promises(then["surface"], now["surface"]) == []


def varlink_surface(daemon):
    def spelt(kind):
        inner = getattr(kind, "element_type", None)
        return f"{type(kind).__name__} {spelt(inner) if inner else getattr(kind, 'name', '')}"

    def fields(prefix, struct):
        return [f"{prefix} {name}: {spelt(kind)}" for name, kind in struct.fields.items()]

    surface = {}
    with varlink.Client.new_with_address(f"unix:{daemon.runtime_dir}/phcsyncd.sock") as client:
        for interface in client.get_interfaces():
            for name, member in client.get_interface(interface).members.items():
                if hasattr(member, "in_type"):
                    takes = fields("takes", member.in_type)
                    offers = takes + fields("gives", member.out_type)
                else:
                    takes, offers = [], fields("has", member.type)
                demands = [field for field in takes if "_Maybe" not in field]
                surface[f"{interface}.{name}"] = {"offers": offers, "demands": demands}
    return surface


def test_the_varlink_interface(released_daemon, daemon):
    then = varlink_surface(released_daemon)
    assert len(then["io.phcsyncd.Clocks.Convert"]["demands"]) == 2
    assert broken_promises(then, varlink_surface(daemon)) == []


def test_the_released_client_is_served(release, daemon):
    truth = simulated()
    answer = settled(daemon.open(), truth)
    asked = run(
        *release.command, "convert", "--clock", "sim", "--json", truth.stamp, env=daemon.env
    )
    assert json.loads(asked.stdout)["times"][0]["time_ns"] == str(answer.time_ns)
    for command in ("status", "now --clock sim", "wait"):
        run(*release.command, *command.split(), env=daemon.env)


def test_the_released_daemons_memory_gives_stamps_though_its_socket_does_not(released_daemon):
    truth = simulated()
    with released_daemon.open() as clock:
        assert clock.to_stamp(settled(clock, truth).time_ns).stamp == truth.stamp
        soon_ns = truth.latest_ns + 5 * 10**9
        assert clock.to_stamp(soon_ns, checked=False).stamp > truth.stamp
        with pytest.raises(phcsyncd.NoTime, match=r"not_ready.*restart"):
            clock.to_stamp(soon_ns)
    assert "older" in released_daemon.cli("stamp", "--clock", "sim", "now", status=1).stderr


def test_metric_names_types_and_labels(released_daemon, daemon):
    def series(of):
        text = fetch(f"{of.port}/metrics").replace(f'version="{phcsyncd.__version__}"', "version")
        return set(re.findall(r"(?m)^# TYPE .*|^\w+(?:\{.*\})?", text.replace('="1.0.0"', "")))

    then = series(released_daemon)
    assert 'phcsyncd_clock_state{clock="sim",state="lost"}' in then
    wait_for(lambda: then <= series(daemon), f"{then - series(daemon)}", timeout_s=10)


CONFIGS = {
    "least": """
        holdover_seconds = 2
        allowance_ppm = 0
        bursts_per_second = 1
        metrics = "off"
        history_days = 0
        socket_mode = 0o600
        clock = [{ name = "a", source = "simulated", khz = 100, drift_ppb = -100000000, bits = 21 }]
    """,
    "most": """
        holdover_seconds = 3600
        allowance_ppm = 200000
        bursts_per_second = 128
        metrics = "[::1]:65535"
        history_days = 36500
        socket_mode = "0777"
        clock = [
            { name = "a", source = "Simulated", khz = 10000000, drift_ppb = 100000000, bits = 64 },
            { name = "b", source = "cpu", khz = 2000000 },
            { name = "c", source = "page", device = "ionic_0", ptp = "/dev/ptp3" },
            { name = "d", source = "verbs", device = "0000:03:00.0", khz = 156250 },
            { name = "e.phc", source = "ptp", device = "/dev/ptp0" },
            { name = "f", device = "eth0" },
        ]
    """,
    "defaults": "",
}


def test_config_keys_limits_and_defaults(release, tmp_path):
    code = "from phcsyncd.daemon.config import *\n"
    code += "print(*Config.model_fields, *ClockConfig.model_fields)"
    keys = run(*release.python, "-c", code).stdout.split()
    assert len(keys) == 14 and [key for key in keys if f"{key} = " not in CONFIGS["most"]] == []
    for name, text in CONFIGS.items():
        (tmp_path / name).write_text(text)
    for path in (*tmp_path.iterdir(), release.tree / "config/phcsyncd.toml"):
        then = run(*release.command, "check-config", path).stdout.splitlines()
        assert set(then) - set(cli("check-config", path).stdout.splitlines()) == set()


def test_each_field_of_shared_memory_is_where_it_was(release, tmp_path):
    """Today's writer gives each field its own value. Both headers must find it by its name."""
    writer, now_ns = new_writer(tmp_path, 61, 41, is_phc=True), time.time_ns()
    writer.publish(update([segment(5000 + 100 * i, 10**18, 1, 100) for i in range(3)]))
    lines = {
        name: Segment(first, 10**18 + i, 20 + i, 30 + i, span, 40, 1 + i, True, 50 + i, 60 + i)
        for i, (name, first, span) in enumerate(
            [("settled", 1000, 70), ("provisional", 1070, 80), ("live", 1230, 0)]
        )
    }
    provisional = [lines["provisional"]._replace(first=first) for first in (1070, 1150)] * 3
    live = LiveLine(lines["live"], growth=91, live_span=4000, reach=9300)
    newest = Newest(time_ns=now_ns, raw_ns=94, stamp=95)
    writer.publish(Update([lines["settled"]], provisional, live, newest, holdover_ns=96))

    header = {"version": 1, "capacity": 1024, "stamp_bits": 61, "sequence": 2, "retired": 0}
    header |= {"wrap_bits": 41, "is_phc": 1, "hint_count": 4096, "hint_shift": 28}
    state = {"newest_ns": now_ns, "holdover_ns": 96, "unique_span": 5000 - 1230, "growth": 91}
    state |= {"live_span": 4000, "reach": 9300, "drift_limit": 200, "ready": 1, "count": 4}
    state |= {"run_count": 2, "provisional_count": 6, "newest_stamp": 95, "newest_raw_ns": 94}
    parts = {
        "header": header | {"boot_id": boot_id(), "identity": "t"},
        "state": state,
        "run": {"first": 1000, "span": 230 + 9300, "begin": 3, "end": 4},
    }
    for name, line in lines.items():
        parts[name] = {key: getattr(line, key) for key in ("first", "time_ns", "rate", "bound_ns")}
        parts[name]["span_epoch"] = line.span | line.epoch << 32
        parts[name]["tags"] = line.status | 1 << 8 | line.tai_offset_s << 16 | line.drift_ppb << 32
    written = {f"{p}.{key}": str(value) for p in parts for key, value in parts[p].items()}
    for include in (release.include, phcsyncd.get_include()):
        program = compile_c(tmp_path / "fields", HERE / "fields.c", f"-I{include}")
        assert dict(map(str.split, run(program, tmp_path, "t").stdout.splitlines())) == written


@contextlib.contextmanager
def open_reader(*command):
    """Yield a function that asks one process, which stays the same, for a stamp's answer."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), text=True, bufsize=1, **pipes) as process:

        def ask(stamp):
            print(stamp, file=process.stdin)
            return Time(*map(int, process.stdout.readline().split()))

        yield ask


def test_released_readers_stay_open_across_an_upgrade(release, new_daemon, tmp_path):
    programs = [
        [compile_c(tmp_path / "then", HERE / "reader.c", f"-I{release.include}")],
        [compile_c(tmp_path / "now", HERE / "reader.c")],
        [*release.python, HERE / "reader.py"],
    ]
    daemon = new_daemon(command=release.command).start("sim")
    with contextlib.ExitStack() as stack:
        readers = [
            stack.enter_context(open_reader(*p, daemon.runtime_dir, "sim")) for p in programs
        ]

        def final_answers(truth):
            for ask in readers:
                fresh = ask(truth.stamp)
                # 1.0.0's daemon publishes no line for today's header to check an answer against.
                has_no_line = ask is readers[1] and daemon.command == release.command
                assert truth.admits(fresh) or (has_no_line and fresh.status == Status.NOT_READY)
            wait_for(lambda: readers[0](truth.stamp).status == Status.SETTLED, "a final answer")
            [answer] = {ask(truth.stamp) for ask in readers}
            assert truth.admits(answer)
            return answer

        before = simulated()
        answer = final_answers(before)
        daemon.stop()
        between = simulated()
        daemon.command = COMMAND
        daemon.start("sim")
        assert final_answers(before) == answer
        assert final_answers(between).epoch == final_answers(simulated()).epoch == answer.epoch


def test_an_open_reader_gains_bounds_to_utc_with_the_upgrade(release, new_daemon):
    daemon = new_daemon(command=release.command).start("sim")
    with daemon.open() as clock, StandInChronyd() as chronyd:

        def status(truth):
            return clock.convert_many([truth.stamp], to="utc")[0].status

        settled(clock, before := simulated())
        assert status(before) == Status.UNSYNCHRONISED
        daemon.stop()
        daemon.command = COMMAND
        daemon.config.write_text(daemon.config.read_text() + utc_config(chronyd.port))
        daemon.start("sim")
        wait_for(lambda: status(simulated()).has_time, "a bound to UTC")
        assert status(before) == Status.UNSYNCHRONISED


def test_what_the_release_stored_gives_the_same_answers(release, new_daemon, tmp_path):
    daemon = new_daemon(command=release.command).start("sim")
    export, trace, queries = (tmp_path / name for name in ("export", "trace", "queries"))

    def then(*arguments):
        return run(*release.command, *arguments, env=daemon.env).stdout

    first = simulated()
    then("record", "--clock", "sim", "--seconds", 2, "--output", trace)
    last = simulated()
    daemon.stop()
    then("history", "export", "--output", export)

    stamps = range(first.stamp, last.stamp, (last.stamp - first.stamp) // 500)
    convert = ["convert", "--clock", "sim", "--json", *stamps, "--history"]
    answers = json.loads(then(*convert, export))
    assert {answer["status"] for answer in answers["times"]} == {"settled"}
    for path in (export, daemon.state_dir):
        assert includes(json.loads(cli(*convert, path).stdout), answers)
        info = ["history", "info", "--json", "--history", path]
        assert includes(json.loads(cli(*info).stdout), json.loads(then(*info)))

    rows = [line.split(",") for line in trace.read_text().splitlines() if line[0].isdigit()]
    asked = [f"{row[5]},{rows[j][2]}\n" for i, row in enumerate(rows) for j in (i, i // 3)]
    queries.write_text("".join(["asked_raw_ns,stamp\n", *asked]))
    replayed = then("replay", trace, queries)
    assert ",live" in replayed and ",settled" in replayed
    # The model may improve, so a trace's answers need only agree within their bounds.
    both = zip(
        replayed.splitlines(), cli("replay", trace, queries).stdout.splitlines(), strict=True
    )
    for old, new in ((a.split(","), b.split(",")) for a, b in list(both)[1:]):
        assert old[:2] == new[:2] and bool(old[2]) == bool(new[2])
        assert not old[2] or abs(int(old[2]) - int(new[2])) <= int(old[3]) + int(new[3])

    # Today's daemon goes on in the same files, and spoils nothing in them.
    daemon.command = COMMAND
    later = daemon.start("sim") and simulated()
    answer = settled(daemon.open(), later)
    daemon.stop()
    assert includes(json.loads(cli(*convert, daemon.state_dir).stdout), answers)
    assert phcsyncd.open_history(daemon.state_dir, "sim").convert(later.stamp) == answer
