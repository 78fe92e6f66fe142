"""What the commands of `history` share."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import click

from phcsyncd.cli import show
from phcsyncd.cli.options import Callback, histories_option, instant_option, state_dir_option
from phcsyncd.convert.window import WindowOptions
from phcsyncd.history.catalogue import is_state_dir
from phcsyncd.history.resolver import SelectedHost
from phcsyncd.history.runs import Warn
from phcsyncd.units import NS_PER_S

#: A running daemon's history is never further behind the present than this.
GRACE_NS = 3 * NS_PER_S


def which(function: Callback) -> Callback:
    clock = click.option(
        "--clock",
        "names",
        metavar="[HOST/]NAME",
        multiple=True,
        help="HOST/ is all of one host's. [every clock]",
    )
    return histories_option(state_dir_option(clock(function)))


def when(function: Callback) -> Callback:
    """Give a command --since and --until, and refuse them in the wrong order."""

    @functools.wraps(function)
    def in_order(**arguments: Any) -> None:
        check_order(arguments["since_ns"], arguments["until_ns"])
        function(**arguments)

    since = instant_option(
        "--since", "ISO 8601, Unix time, 2h ago or yesterday 22:00Z. [the beginning]"
    )
    return since(instant_option("--until", "Likewise. [the end]")(in_order))


def span_of(since_ns: int | None, until_ns: int | None) -> range:
    return range(since_ns or 0, 2**63 if until_ns is None else until_ns + 1)


def check_order(since_ns: int | None, until_ns: int | None) -> None:
    """Refuse a --until that is not later than --since. Every command with both must call it."""
    if until_ns is not None and until_ns <= (since_ns or 0):
        raise click.UsageError("--until must be later than --since")


def check_window(asked: WindowOptions) -> None:
    if asked.within_ns is not None and asked.near_ns is None:
        raise click.UsageError("--within needs --near, the time that it is measured from")
    check_order(asked.since_ns, asked.until_ns)
    if asked.near_ns is not None and asked.near_ns not in span_of(asked.since_ns, asked.until_ns):
        raise click.UsageError("--near must not be before --since or after --until")


def warn_once() -> Warn:
    return functools.cache(show.warn)


def is_live(paths: Sequence[str]) -> bool:
    return any(map(is_state_dir, paths))


def is_one_host(paths: Sequence[str]) -> bool:
    return len(set(paths)) == 1 and is_state_dir(paths[0])


def no_history(paths: Sequence[str]) -> str:
    if not any(map(os.path.isdir, paths)):
        return f"nothing sound is left in {' or '.join(paths)}; use another copy, or export again"
    return f"there is no history yet in {' or '.join(paths)}; is it the daemon's --state-dir?"


def moment(time_ns: int) -> str:
    """To the millisecond."""
    return show.iso(time_ns)[:-7] + "Z"


def say_title(host: SelectedHost, hosts: Sequence[SelectedHost]) -> None:
    """Print a host's heading, if the command reports on more than one host."""
    if len(hosts) > 1:
        show.say("\n" * (host is not hosts[0]) + f"{host.title}:")
