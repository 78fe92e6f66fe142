"""Options and exit statuses that commands share."""

import datetime
import re
import time
from collections.abc import Callable
from typing import Any

import click

from phcsyncd import places

FAILED, NO_TIME_GIVEN = 1, 3

Callback = Callable[..., None]

runtime_dir_option = click.option(
    "--runtime-dir",
    metavar="DIR",
    callback=lambda _context, _option, value: places.runtime_dir(value),
    help="The daemon's socket and timelines. [$PHCSYNCD_RUNTIME_DIR, or /run/phcsyncd]",
)
state_dir_option = click.option(
    "--state-dir",
    metavar="DIR",
    callback=lambda _context, _option, value: places.state_dir(value),
    help="The daemon's history. [$PHCSYNCD_STATE_DIR, or /var/lib/phcsyncd]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
history_option = click.option(
    "--history", "history_path", metavar="PATH", help="Read an export or a state directory."
)


def _parse_instant(text: str) -> int | None:
    """ISO 8601 (UTC unless it says otherwise), seconds or nanoseconds since 1970, or `now`."""
    if text == "now":
        return time.time_ns()
    if re.fullmatch(r"[0-9]{17,19}", text):
        return int(text)
    # The fraction is taken out first, as datetime would drop the nanoseconds.
    fraction = re.search(r"[.,](?P<digits>[0-9]+)", text)
    fraction_ns = int(fraction["digits"][:9].ljust(9, "0")) if fraction else 0
    whole = text.replace(fraction.group(), "", 1) if fraction else text
    if re.fullmatch(r"@?[0-9]{9,10}|0", whole):
        return int(whole.lstrip("@")) * 10**9 + fraction_ns
    if whole.isdigit() and len(whole) != len("20260131"):
        return None  # milliseconds or microseconds: we can't tell which
    try:
        moment = datetime.datetime.fromisoformat(whole)
    except ValueError:
        return None
    return (
        int(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()) * 10**9 + fraction_ns
    )


def instant_option(flag: str, text: str) -> Callable[[Callback], Callback]:
    """`--near` becomes the argument `near_ns`."""

    def read(_context: click.Context, _option: click.Parameter, value: str | None) -> int | None:
        time_ns = None if value is None else _parse_instant(value.strip())
        if value is not None and (time_ns is None or not 0 <= time_ns < 2**63):
            raise click.BadParameter(
                f"{value!r:.64} is not a time; write ISO 8601 (2026-01-31T12:00Z), "
                "seconds or nanoseconds since 1970, or now"
            )
        return time_ns

    return click.option(flag, f"{flag[2:]}_ns", metavar="TIME", callback=read, help=text)


class Seconds(click.FloatRange):
    """FloatRange lets NaN through."""

    def convert(self, value: Any, option: click.Parameter | None, context: Any) -> Any:
        number = super().convert(value, option, context)
        if number != number:
            self.fail("it must be a number", option, context)
        return number


near_option = instant_option("--near", "Roughly when it was: ISO 8601, Unix time or `now`.")
