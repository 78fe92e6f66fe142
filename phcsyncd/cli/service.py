"""The commands that run or examine the service.

`run` is the daemon itself, and `check-config` validates its config. `doctor` checks the devices and
the daemon's answers. `record` saves a clock's bursts (its groups of counter readings) as a trace,
and `replay` feeds a trace through the daemon's model.

The daemon's modules and pydantic are slow to load, so each command imports what it needs itself.
"""

import signal
import sys
from typing import TYPE_CHECKING, TextIO, cast

import click

from phcsyncd.cli import options, show
from phcsyncd.errors import printable
from phcsyncd.status import STATUS_WORDS
from phcsyncd.units import format_bound

if TYPE_CHECKING:
    from phcsyncd.daemon.doctor.devices import DeviceReport
    from phcsyncd.daemon.doctor.report import HostReport


@click.command("run")
@click.option(
    "--config",
    "config_path",
    metavar="FILE",
    help="The config file. [serve every clock that is found]",
)
@click.option(
    "--metrics",
    metavar="HOST:PORT|off",
    help="Where Prometheus may scrape. [the config's, or 127.0.0.1:19588]",
)
@options.runtime_dir_option
@options.state_dir_option
def run(config_path: str | None, metrics: str | None, runtime_dir: str, state_dir: str) -> None:
    """Run the daemon. SIGHUP reloads its config."""
    # Block these signals before the slow imports. One that arrives meanwhile then stays pending
    # until the daemon can handle it, instead of killing the process.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGTERM])
    from phcsyncd.daemon.config.schema import parse_address
    from phcsyncd.daemon.main import RunOptions
    from phcsyncd.daemon.main import run as run_daemon

    try:
        parse_address(metrics or "off")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--metrics") from None
    run_daemon(RunOptions(config_path, runtime_dir, state_dir, metrics))


@click.command("check-config")
@click.argument("path", metavar="FILE")
def check_config(path: str) -> None:
    """Check a config file, and show what it means."""
    from phcsyncd.daemon.config.load import load_config

    config = load_config(path)
    show.say(f"{printable(path)} is valid")
    for key, value in config.model_dump(exclude={"clock", "utc"}).items():
        show.say(
            f"  {key} = {value:04o}"
            if key == "socket_mode"
            else f"  {key} = {_format_value(value)}"
        )
    for clock in config.clock:
        keys = clock.model_dump(exclude={"name"}, exclude_unset=True)
        show.say(f"  clock {clock.name}: {_format_keys(keys)}")
    if not config.clock:
        show.say("  clocks: all that are discovered, and cpu")
    unused = set() if config.utc.source == "ptp4l" else {"domain"}
    keys = config.utc.model_dump(exclude=unused, exclude_none=True)
    keys["history"] = "written" if config.writes_utc_history else "off"
    show.say(printable(f"  utc: {_format_keys(keys)}"))


def _format_keys(keys: dict[str, object]) -> str:
    return ", ".join(f"{key} = {_format_value(value)}" for key, value in keys.items())


def _format_value(value: object) -> object:
    """Return a config value in the form in which `check-config` prints it."""
    if value is None:
        return "none"
    if isinstance(value, bool):
        return str(value).lower()  # as TOML spells it
    return f"{value:g}" if isinstance(value, float) else value


@click.command("doctor")
@click.option(
    "--daemon", "needs_daemon", is_flag=True, help="Count it as a problem if the daemon is down."
)
@click.option(
    "--config",
    "config_path",
    metavar="FILE",
    help="The config that describes the clocks. [the one that the daemon last loaded]",
)
@options.json_option
@options.runtime_dir_option
def doctor(needs_daemon: bool, config_path: str | None, as_json: bool, runtime_dir: str) -> None:
    """Check the devices, the daemon's answers and its bound to UTC.

    It needs the daemon's access to the devices, and fails if it finds a problem.
    """
    import resource

    from phcsyncd.daemon.config.load import load_config
    from phcsyncd.daemon.config.planner import published_config
    from phcsyncd.daemon.doctor.report import examine_host

    config = load_config(config_path) if config_path else published_config(runtime_dir)
    # Every clock is opened, which can exceed the soft limit on descriptors.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    report = examine_host(runtime_dir, config, needs_daemon)
    if as_json:
        show.print_json(_report_json(report))
    else:
        _print_report(report)
    if report.problems:
        sys.exit(options.FAILED)


def _report_json(report: "HostReport") -> dict[str, object]:
    """Return the object that `doctor --json` prints."""
    import dataclasses

    return {
        "devices": list(map(dataclasses.asdict, report.devices)),
        "clocks": report.clocks and [clock._asdict() for clock in report.clocks],
        "utc": report.utc,
        "notes": [{"subject": f.subject, "text": f.text} for f in report.notes],
        "problems": [{"subject": f.subject, "text": f.text} for f in report.problems],
    }


def _print_report(report: "HostReport") -> None:
    """Print the devices, the checks of each clock, the bound to UTC, and then the findings."""
    for device in report.devices:
        _print_device(device)
    if report.clocks:
        rows = [
            [c.name, c.state, str(c.checked), str(c.wrong), format_bound(c.bound_ns)]
            for c in report.clocks
        ]
        show.print_table(["CLOCK", "STATE", "CHECKED", "WRONG", "BOUND"], rows)
        show.say("")
    if report.utc:
        for line in show.utc_lines(report.utc):
            show.say(line)
        show.say("")
    for subject, text, is_problem in report.notes + report.problems:
        label = click.style("problem", fg="red") if is_problem else click.style("note", fg="yellow")
        show.say(f"{label}: {printable(f'{subject}: {text}')}")
    count = len(report.problems)
    unchecked = " The daemon's answers were not checked." if report.clocks is None else ""
    show.say(f"{count or 'No'} problem{'' if count == 1 else 's'} found.{unchecked}")


def _print_device(device: "DeviceReport") -> None:
    """Print one device's section of the report, leaving out the lines that do not apply."""
    stamps = f"{device.stamp_format}, {device.stamp_bits} bits" if device.stamp_format else ""
    if device.khz:
        stamps += f" (matched on {device.wrap_bits}), at {device.khz} kHz"
    tick = f", with a tick of {device.tick_ns} ns at most" if device.tick_ns else ""
    reads, budget = device.reads_per_second, device.budget_per_second
    page_ns = device.page_less_phc_ns
    lines = {
        "driver": device.driver or "unknown",
        "capabilities": ", ".join(device.capabilities) or "none",
        "PHC": device.phc or "none",
        "timescale": device.timescale,
        "stamps": stamps,
        "source": f"{device.source}: {device.why}" if device.source else "none",
        "method": device.method and device.method + tick,
        "reads": f"{reads:g} a second, of a budget of {budget}" if reads else None,
        "page less PHC": None if page_ns is None else f"{page_ns:+} ns",
        "routes": {True: "agree", False: "DISAGREE: see below", None: None}[device.routes_agree],
    }
    show.say(click.style(printable(f"{device.name} ({device.identity})"), bold=True))
    for label, text in lines.items():
        if text:
            show.say(f"  {label:<13} {printable(text)}")
    show.say("")


@click.command("record")
@options.clock_option
@click.option(
    "--seconds",
    metavar="S",
    type=options.Seconds(0, 3600, min_open=True),
    required=True,
    help="How long to record for.",
)
@click.option("--output", metavar="TRACE", required=True, help="The file to write.")
@click.option(
    "--config", "config_path", metavar="FILE", help="The config that describes the clock."
)
@options.runtime_dir_option
def record(
    name: str, seconds: float, output: str, config_path: str | None, runtime_dir: str
) -> None:
    """Record a clock's bursts as a trace, for `replay`.

    It reads the device itself, so it needs the daemon's access, but not the daemon.
    """
    import codecs
    from contextlib import closing

    from phcsyncd.convert.outputs import Outputs
    from phcsyncd.daemon.record import take_bursts
    from phcsyncd.daemon.record_plan import plan_recording
    from phcsyncd.formats.trace import write_trace
    from phcsyncd.sources.card import Card
    from phcsyncd.sources.registry import SourceOpener

    outputs = Outputs([], [config_path] if config_path else [])
    outputs.reserve(output)
    plan, settings = plan_recording(name, config_path, runtime_dir)
    interval_ns = plan.settings_from(settings).interval_ns
    with (
        closing(Card([plan.device])) as card,
        closing(SourceOpener(plan, card).open_with_retries()) as source,
        outputs.open(output) as out,
    ):
        bursts = take_bursts(source, interval_ns, round(seconds * 1e9), show.warn)
        # A TextIOWrapper would close `out` if a write failed.
        text = cast(TextIO, codecs.getwriter("ascii")(out))
        write_trace(text, source.counter, round(1e9 / interval_ns, 3), bursts)
    show.warn(f"recorded {len(bursts)} bursts of {name}")


@click.command("replay")
@click.argument("trace_path", metavar="TRACE")
@click.argument("queries_path", metavar="QUERIES")
def replay(trace_path: str, queries_path: str) -> None:
    """Answer queries from a trace, as the daemon would have."""
    from phcsyncd.daemon.replay import TracePlayer
    from phcsyncd.formats.trace import ANSWER_COLUMNS, read_queries, read_trace
    from phcsyncd.model.burst import Pair, Settings

    with (
        open(trace_path, encoding="utf-8-sig", errors="replace") as trace_file,
        open(queries_path, encoding="utf-8-sig", errors="replace") as queries_file,
    ):
        trace = read_trace(trace_file, trace_path)
        queries = read_queries(queries_file, queries_path)
        player = TracePlayer(trace.counter, Settings(interval_ns=trace.interval_ns), trace.bursts)
        write = sys.stdout.write
        write(ANSWER_COLUMNS + "\n")
        for asked_raw_ns, stamp, realtime_ns in queries:
            if realtime_ns is None:
                time = player.ask(asked_raw_ns, stamp)
            else:
                time = player.ask_checked(Pair(asked_raw_ns, realtime_ns), trace.pair_ns, stamp)
            answer = f"{time.time_ns},{time.bound_ns}" if time.status.has_time else ","
            write(f"{asked_raw_ns},{stamp},{answer},{STATUS_WORDS[time.status]}\n")
