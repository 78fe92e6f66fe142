import dataclasses
import resource
import sys

import click

from phcsyncd.cli import show
from phcsyncd.cli.options import FAILED, json_option, runtime_dir_option
from phcsyncd.daemon.config.load import load_config
from phcsyncd.daemon.config.planner import published_config
from phcsyncd.daemon.doctor.devices import DeviceReport
from phcsyncd.daemon.doctor.report import HostReport, examine_host
from phcsyncd.errors import printable
from phcsyncd.units import format_bound


@click.command("doctor")
@click.option("--daemon", "needs_daemon", is_flag=True, help="A daemon that is down is a problem.")
@click.option(
    "--config",
    "config_path",
    metavar="FILE",
    help="Where the clocks are described. [the last that the daemon loaded]",
)
@json_option
@runtime_dir_option
def command(needs_daemon: bool, config_path: str | None, as_json: bool, runtime_dir: str) -> None:
    """Check the devices, the daemon's answers and its bound to UTC.

    It needs the daemon's access to the devices, and fails if it finds a problem.
    """
    config = load_config(config_path) if config_path else published_config(runtime_dir)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # it opens every clock
    report = examine_host(runtime_dir, config, needs_daemon)
    show.print_json(_as_json(report)) if as_json else _print(report)
    if report.problems:
        sys.exit(FAILED)


def _as_json(report: HostReport) -> dict[str, object]:
    return {
        "devices": list(map(dataclasses.asdict, report.devices)),
        "clocks": report.clocks and [clock._asdict() for clock in report.clocks],
        "utc": report.utc,
        "notes": [{"subject": f.subject, "text": f.text} for f in report.notes],
        "problems": [{"subject": f.subject, "text": f.text} for f in report.problems],
    }


def _print(report: HostReport) -> None:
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


def _print_device(device: DeviceReport) -> None:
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
