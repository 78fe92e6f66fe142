"""The commands that query a running daemon over its socket: `status`, `wait`, `now` and `stamp`.

`stamp` can also read a history instead. Scripts call these commands often, so whatever only one of
them needs is imported inside that command, where it does not slow the start of the others.
"""

import json
import sys
import time
from collections import defaultdict, deque
from collections.abc import Sequence

import click

from phcsyncd.answers import Times, set_answer
from phcsyncd.cli import options, show
from phcsyncd.cli.times import parse_instant
from phcsyncd.errors import Error, Unavailable, printable
from phcsyncd.reader import lookup
from phcsyncd.reader.client import Client, connect
from phcsyncd.reader.lookup import Stamp
from phcsyncd.reader.protocol import ClockFields, UtcFields, stamp_fields
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import RunExtent
from phcsyncd.status import STATUS_WORDS
from phcsyncd.units import format_bound

_STATUS_HEADINGS = ["CLOCK", "STATE", "SOURCE", "DEVICE", "RATE", "DRIFT", "BOUND", "AGE"]
_WATCH_HEADINGS = ["CLOCK", "STATE", "DRIFT", "BOUND", "AGE", "DRIFT TREND"]
_WATCH_INTERVAL_S = 0.5
#: How many refreshes the drift's sparkline spans.
_TREND_POINTS = 16
#: The least range of drift that fills the sparkline's height, so that mere noise looks flat.
_MIN_TREND_RANGE_PPB = 100
_TREND_BARS = "▁▂▃▄▅▆▇█"


@click.command("status")
@options.json_option
@click.option(
    "--watch", is_flag=True, help="Keep it up to date. With --json, print a line at each change."
)
@options.runtime_dir_option
def status(as_json: bool, watch: bool, runtime_dir: str) -> None:
    """Show each clock's state, drift and bound, and the host's bound to UTC."""
    with connect(runtime_dir=runtime_dir) as client:
        try:
            if watch and as_json:
                for clocks in client.watch():
                    click.echo(json.dumps({"clocks": clocks, "utc": client.utc()}))
            elif watch:
                _watch_status(client)
            elif as_json:
                show.print_json({"clocks": client.list(), "utc": client.utc()})
            else:
                clocks = client.list()
                show.print_table(_STATUS_HEADINGS, map(_status_row, clocks))
                for note in _status_notes(clocks, client.utc()):
                    show.say(note)
        except KeyboardInterrupt:
            pass  # Ctrl-C is the normal way to end --watch.


def _status_row(clock: ClockFields) -> list[str]:
    """Return a clock's cells, in the order of `_STATUS_HEADINGS`."""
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


def _status_notes(clocks: list[ClockFields], utc: UtcFields) -> list[str]:
    """Return the lines below the table: the clocks' faults, and the host's bound to UTC."""
    notes = [f"{clock['name']}: {clock['reason']}" for clock in clocks if clock["reason"]]
    notes += sorted({clock["history_fault"] for clock in clocks if clock["history_fault"]})
    notes += show.utc_lines(utc)
    notes += [f"  {text}" for text in (utc["reason"], utc["history_fault"]) if text]
    return list(map(printable, notes))


def _watch_status(client: Client) -> None:
    """Redraw the status until interrupted. While the daemon is down, show why and keep trying."""
    drifts_ppb: dict[str, deque[float | None]] = defaultdict(lambda: deque(maxlen=_TREND_POINTS))
    show.start_redrawing()
    while True:
        try:
            clocks = client.list()
            notes = _status_notes(clocks, client.utc())
        except Unavailable as error:
            clocks, notes = [], [printable(str(error))]
        rows = []
        for clock in clocks:
            name, state, _source, _device, _rate, *figures = _status_row(clock)
            drifts_ppb[name].append(clock["drift_ppb"])
            rows.append([name, state, *figures, _sparkline(drifts_ppb[name])])
        show.redraw(show.table_lines(_WATCH_HEADINGS, rows), notes)
        time.sleep(_WATCH_INTERVAL_S)


def _sparkline(drifts_ppb: Sequence[float | None]) -> str:
    """Return one bar for each drift, scaled to their range. An unknown drift is a space."""
    known = [drift for drift in drifts_ppb if drift is not None] or [0]
    middle_ppb = (min(known) + max(known)) / 2
    range_ppb = max(max(known) - min(known), _MIN_TREND_RANGE_PPB)
    top = len(_TREND_BARS) - 1
    return "".join(
        " " if drift is None else _TREND_BARS[round(((drift - middle_ppb) / range_ppb + 0.5) * top)]
        for drift in drifts_ppb
    )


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
    type=options.Seconds(0),
    default=30,
    show_default=True,
    help="Give up after this many seconds.",
)
@click.option("--any", "any_clock", is_flag=True, help="Any one clock will do, even cpu.")
@click.option(
    "--allow-no-nic",
    is_flag=True,
    envvar="PHCSYNCD_ALLOW_NO_NIC",
    help="Succeed on a host that has no NIC clock. A NIC clock that is lost still fails. "
    "[$PHCSYNCD_ALLOW_NO_NIC]",
)
@options.runtime_dir_option
def wait(
    names: tuple[str, ...], timeout_s: float, any_clock: bool, allow_no_nic: bool, runtime_dir: str
) -> None:
    """Wait until the daemon is up and clocks are tracking.

    Without --clock, it waits for every NIC clock that is expected to work, and needs at least one.
    """
    from phcsyncd.reader.readiness import wait_until_ready

    wait_until_ready(runtime_dir, names, timeout_s, any_clock=any_clock, allow_no_nic=allow_no_nic)


@click.command("now")
@options.clock_option
@options.to_utc_option
@options.json_option
@options.runtime_dir_option
def now(name: str, to: str, as_json: bool, runtime_dir: str) -> None:
    """Show the counter's next reading, and its time."""
    from phcsyncd.convert.stamp_list import StampList, through_socket
    from phcsyncd.convert.window import WindowOptions

    client = click.get_current_context().with_resource(connect(runtime_dir=runtime_dir))
    reading, answer = client.now(name, to=to)
    times, route = Times(1), through_socket(client, name, runtime_dir)
    set_answer(times, 0, answer)
    found = StampList(route, [reading], WindowOptions(), to, times)
    if as_json:
        show.print_json(
            {"stamp": str(reading), "time": {**show.time_json(answer), **found.cause_json(0)}}
        )
    else:
        show.print_times([reading], [answer])
    if to == "realtime":
        show.warn_if_unsynchronised(runtime_dir)
    if not reading and not answer.status.has_time:
        show.warn(f"no burst came, so 0 is no reading; {route.fault() or 'try again'}")
        sys.exit(options.NO_TIME_GIVEN)
    if warnings := found.untimed_warnings([reading]):
        for line in warnings:
            show.warn(line)
        sys.exit(options.NO_TIME_GIVEN)


@click.command("stamp")
@click.argument("texts", metavar="TIME...", nargs=-1, required=True)
@options.clock_option
@options.histories_option
@options.json_option
@options.runtime_dir_option
def stamp(
    texts: Sequence[str], name: str, history_paths: Sequence[str], as_json: bool, runtime_dir: str
) -> None:
    """Show the counter's value at each time.

    A time is ISO 8601, Unix time, `now`, `2h ago` or `in 2s`. It may be in the future, by up to
    the daemon's holdover limit.
    """
    now_ns = time.time_ns()  # read once, so that all relative times share one present
    times_ns = [_parse_time_argument(text, now_ns) for text in texts]
    if not history_paths:
        with connect(runtime_dir=runtime_dir) as client:
            stamps, extents = client.to_stamp(name, times_ns), _live_extents(name, runtime_dir)
    else:
        from phcsyncd.convert.clocks import store_opener

        store = store_opener(history_paths, runtime_dir, show.warn)(name)
        stamps, extents = [lookup.to_stamp(store, ns) for ns in times_ns], store.extents()
    answers = list(zip(times_ns, stamps, strict=True))
    if as_json:
        show.print_json({"stamps": [{"time_ns": str(ns), **stamp_fields(s)} for ns, s in answers]})
    else:
        rows = [_stamp_row(time_ns, found) for time_ns, found in answers]
        show.print_table(["TIME", "STAMP", "BOUND", "STATUS", "EPOCH"], rows)
    refusals = {ns: found.status for ns, found in answers if not found.status.has_time}
    for time_ns, refusal in refusals.items():
        why = lookup.explain_no_stamp(refusal, time_ns, extents)
        show.warn(f"{show.iso(time_ns)} is {STATUS_WORDS[refusal]}: {why}")
    if refusals:
        sys.exit(options.NO_TIME_GIVEN)


def _parse_time_argument(text: str, now_ns: int) -> int:
    try:
        return parse_instant(text, now_ns)
    except ValueError as error:
        raise click.UsageError(f"{text!r:.64} {error}") from None


def _live_extents(name: str, runtime_dir: str) -> list[RunExtent]:
    """Return the spans of time that shared memory covers, which help to explain a refusal."""
    try:
        return SharedStore(name, runtime_dir).extents()
    except Error:  # a container may have been given only the socket
        return []


def _stamp_row(time_ns: int, found: Stamp) -> list[str]:
    when, word = show.iso(time_ns), STATUS_WORDS[found.status]
    if not found.status.has_time:
        return [when, "-", "-", word, "-"]
    return [when, str(found.stamp), format_bound(found.bound_ns), word, str(found.epoch)]
