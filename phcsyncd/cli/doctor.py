import dataclasses
import sys

import click

from phcsyncd.cli import show
from phcsyncd.cli.options import FAILED, json_option, runtime_dir_option
from phcsyncd.doctor.devices import DeviceReport
from phcsyncd.doctor.report import HostReport, examine_host
from phcsyncd.errors import printable


@click.command("doctor")
@json_option
@runtime_dir_option
def command(as_json: bool, runtime_dir: str) -> None:
    """Check the devices, and the daemon's answers.

    It needs the daemon's access to the devices, and fails if it finds a problem.
    """
    report = examine_host(runtime_dir)
    show.print_json(_as_json(report)) if as_json else _print(report)
    if report.problems:
        sys.exit(FAILED)


def _as_json(report: HostReport) -> dict[str, object]:
    return {
        "devices": list(map(dataclasses.asdict, report.devices)),
        "clocks": report.clocks and [clock._asdict() for clock in report.clocks],
        "notes": [{"subject": f.subject, "text": f.text} for f in report.notes],
        "problems": [{"subject": f.subject, "text": f.text} for f in report.problems],
    }


def _print(report: HostReport) -> None:
    for device in report.devices:
        _print_device(device)
    if report.clocks:
        rows = [
            [c.name, c.state, str(c.checked), str(c.wrong), show.bound(c.bound_ns)]
            for c in report.clocks
        ]
        show.print_table(["CLOCK", "STATE", "CHECKED", "WRONG", "BOUND"], rows)
        show.say("")
    for subject, text, is_problem in report.notes + report.problems:
        label = click.style("problem", fg="red") if is_problem else click.style("note", fg="yellow")
        show.say(f"{label}: {printable(f'{subject}: {text}')}")
    count = len(report.problems)
    show.say(f"{count or 'No'} problem{'' if count == 1 else 's'} found.")


def _print_device(device: DeviceReport) -> None:
    stamps = f"{device.stamp_format}, {device.stamp_bits} bits" if device.stamp_format else ""
    if device.khz:
        stamps += f" (matched on {device.wrap_bits}), at {device.khz} kHz"
    lines = {
        "driver": device.driver or "unknown",
        "capabilities": ", ".join(device.capabilities) or "none",
        "PHC": device.phc or "none",
        "timescale": device.timescale,
        "stamps": stamps,
        "source": f"{device.source}: {device.why}" if device.source else "none",
        "routes": {True: "agree", False: "DISAGREE", None: None}[device.routes_agree],
    }
    show.say(click.style(printable(f"{device.name} ({device.identity})"), bold=True))
    for label, text in lines.items():
        if text:
            show.say(f"  {label:<13} {printable(text)}")
    show.say("")
