import time

import click

from phcsyncd import locations
from phcsyncd.cli.options import Seconds, runtime_dir_option
from phcsyncd.cli.show import state_and_reason
from phcsyncd.errors import Error, NoSuchClock, Unavailable
from phcsyncd.reader.client import connect
from phcsyncd.reader.protocol import ClockFields
from phcsyncd.sources.kind import Kind
from phcsyncd.sources.registry import KINDS
from phcsyncd.sources.sysfs import link_name

POLL_S = 0.05


@click.command("wait")
@click.option(
    "--clock",
    "names",
    metavar="NAME",
    multiple=True,
    help="A clock to wait for. It may be repeated. [every NIC clock]",
)
@click.option(
    "--timeout",
    "timeout_s",
    metavar="S",
    type=Seconds(0),
    default=30,
    show_default=True,
    help="Give up after this many seconds.",
)
@click.option("--any", "is_any", is_flag=True, help="Any one clock will do, even cpu.")
@click.option(
    "--allow-no-nic",
    is_flag=True,
    envvar="PHCSYNCD_ALLOW_NO_NIC",
    help="Pass on a host that has no NIC clock. One that is lost still fails. "
    "[$PHCSYNCD_ALLOW_NO_NIC]",
)
@runtime_dir_option
def command(
    names: tuple[str, ...], timeout_s: float, is_any: bool, allow_no_nic: bool, runtime_dir: str
) -> None:
    """Wait until the daemon is up and clocks are tracking.

    With no name: every NIC clock that is expected to work, and at least one.
    """
    deadline_s = time.monotonic() + timeout_s
    while True:
        left_s = deadline_s - time.monotonic()
        try:
            with connect(runtime_dir=runtime_dir, timeout=min(max(left_s, 1), 10)) as client:
                clocks = client.list()
            if is_any and any(clock["state"] == "tracking" for clock in clocks):
                return
            folder = locations.clocks_dir(runtime_dir)
            own_names = [link_name(f"{folder}/{name}") or name for name in names]
            wanted = _named(own_names, clocks) or _nics(clocks, allow_no_nic)
            if late := [clock for clock in wanted if clock["state"] != "tracking"]:
                raise Unavailable(state_and_reason(late[0]))
        except Error as error:
            if left_s <= 0:
                raise Error(f"gave up after {timeout_s:g} s: {error}") from None
            time.sleep(POLL_S)
        else:
            return


def _named(names: list[str], clocks: list[ClockFields]) -> list[ClockFields]:
    by_name = {clock["name"]: clock for clock in clocks}
    for name in names:
        if name not in by_name:
            raise NoSuchClock(name, by_name)
    return [by_name[name] for name in names]


def _nics(clocks: list[ClockFields], allow_no_nic: bool) -> list[ClockFields]:
    """Those that are expected to work; failing those, any whose fault can be told."""
    nics = [clock for clock in clocks if KINDS.get(clock["source"], Kind).is_nic]
    if allow_no_nic and all(clock.get("absent") for clock in nics):
        return [clock for clock in clocks if clock["expected"]]
    if not nics:
        raise Unavailable(
            "no NIC clock was found; see `phcsyncd doctor`, or give --clock cpu or --allow-no-nic"
        )
    present = [clock for clock in nics if not clock.get("absent")]
    return [clock for clock in present if clock["expected"]] or present or nics
