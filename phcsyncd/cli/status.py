import json
import sys
import time
from collections import defaultdict, deque
from collections.abc import Sequence

import click

from phcsyncd.cli import show
from phcsyncd.cli.options import json_option, runtime_dir_option
from phcsyncd.errors import Unavailable, printable
from phcsyncd.reader.client import Client, connect
from phcsyncd.reader.protocol import ClockFields, UtcFields
from phcsyncd.units import format_bound

HEADINGS = ["CLOCK", "STATE", "SOURCE", "DEVICE", "RATE", "DRIFT", "BOUND", "AGE"]
REFRESH_S = 0.5
TREND_POINTS = 16
_BARS = "▁▂▃▄▅▆▇█"


@click.command("status")
@json_option
@click.option("--watch", is_flag=True, help="Keep it up to date. With --json, a line a change.")
@runtime_dir_option
def command(as_json: bool, watch: bool, runtime_dir: str) -> None:
    """Show each clock's state, drift and bound, and the host's bound to UTC."""
    with connect(runtime_dir=runtime_dir) as client:
        try:
            if watch and as_json:
                for clocks in client.watch():
                    click.echo(json.dumps({"clocks": clocks, "utc": client.utc()}))
            elif watch:
                _watch(client)
            elif as_json:
                show.print_json({"clocks": client.list(), "utc": client.utc()})
            else:
                clocks = client.list()
                show.print_table(HEADINGS, map(_row, clocks))
                for note in _notes(clocks, client.utc()):
                    show.say(note)
        except KeyboardInterrupt:
            pass


def _row(clock: ClockFields) -> list[str]:
    khz, drift_ppb, age_ns = clock["khz"], clock["drift_ppb"], clock["sample_age_ns"]
    return [
        clock["name"],
        clock["state"],
        clock["source"],
        clock["device"] or "-",
        f"{khz / 1000:g} MHz" if khz else "-",
        "-" if drift_ppb is None else f"{drift_ppb / 1000:+.3f} ppm",
        format_bound(clock["bound_ns"]),
        "-" if age_ns is None else f"{age_ns / 1e9:.2f} s",
    ]


def _notes(clocks: list[ClockFields], utc: UtcFields | None) -> list[str]:
    notes = [f"{clock['name']}: {clock['reason']}" for clock in clocks if clock["reason"]]
    notes += sorted({clock["history_fault"] for clock in clocks if clock["history_fault"]})
    if utc:
        notes += show.utc_lines(utc)
        notes += [f"  {text}" for text in (utc["reason"], utc["history_fault"]) if text]
    return list(map(printable, notes))


def _watch(client: Client) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    drifts: dict[str, deque[float | None]] = defaultdict(lambda: deque(maxlen=TREND_POINTS))
    with Live(auto_refresh=False) as live:
        while True:
            try:
                clocks = client.list()
                notes = _notes(clocks, client.utc())
            except Unavailable as error:
                clocks, notes = [], [str(error)]
            table = Table("CLOCK", "STATE", "DRIFT", "BOUND", "AGE", "DRIFT TREND", box=None)
            for clock in clocks:
                drifts[clock["name"]].append(clock["drift_ppb"])
                name, state, _, _, _, *figures = _row(clock)
                cells = [name, state, *figures, _trend(drifts[name])]
                table.add_row(*(Text(cell, style=show.STYLES.get(cell, "")) for cell in cells))
            view = Group(table, *map(Text, notes))
            if sys.stdout.isatty():
                live.update(view, refresh=True)
            else:
                live.console.print(view)
            time.sleep(REFRESH_S)


def _trend(drifts_ppb: Sequence[float | None]) -> str:
    """Its full height is at least 100 ppb, so that noise looks flat."""
    known = [drift for drift in drifts_ppb if drift is not None] or [0]
    middle, height = (min(known) + max(known)) / 2, max(max(known) - min(known), 100)
    return "".join(
        " " if drift is None else _BARS[round(((drift - middle) / height + 0.5) * (len(_BARS) - 1))]
        for drift in drifts_ppb
    )
