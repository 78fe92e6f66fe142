"""The options and exit statuses that several commands share.

Each `*_option` is a click decorator. Options that take a time or a duration are parsed by `times`,
and reach the command as integer nanoseconds. In help texts, brackets hold the default.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from phcsyncd import locations
from phcsyncd.cli.times import parse_instant
from phcsyncd.errors import OptionError
from phcsyncd.reader.lookup import SYSTEM_TIMESCALES
from phcsyncd.units import parse_duration

if TYPE_CHECKING:
    from phcsyncd.convert.window import WindowOptions

FAILED, NO_TIME_GIVEN, BREACH, UNWATCHED = 1, 3, 4, 5
#: What each exit status means, as the man page lists them.
EXIT_STATUSES = {
    0: "All well.",
    FAILED: "It failed, or doctor found a problem.",
    click.UsageError.exit_code: "Wrong usage.",
    NO_TIME_GIVEN: "Some stamps got no time, or align left something out.",
    BREACH: "history audit found a breach.",
    UNWATCHED: "history audit found no breach, but some time was not watched.",
}

#: A command's function, which an option decorates.
Callback = Callable[..., None]

runtime_dir_option = click.option(
    "--runtime-dir",
    metavar="DIR",
    callback=lambda _context, _option, value: locations.runtime_dir(value),
    help="The daemon's socket and timelines. [$PHCSYNCD_RUNTIME_DIR, or /run/phcsyncd]",
)
state_dir_option = click.option(
    "--state-dir",
    metavar="DIR",
    callback=lambda _context, _option, value: locations.state_dir(value),
    help="The daemon's history. [$PHCSYNCD_STATE_DIR, or /var/lib/phcsyncd]",
)
clock_option = click.option(
    "--clock",
    "name",
    metavar="NAME",
    required=True,
    help="The clock, as `status` names it; or realtime, monotonic or monotonic_raw.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
to_utc_option = click.option(
    "--to",
    type=click.Choice(SYSTEM_TIMESCALES, case_sensitive=False),
    default="realtime",
    show_default=True,
    help="With utc, the bound also covers the system clock's error from UTC.",
)
histories_option = click.option(
    "--history",
    "history_paths",
    metavar="[HOST=]PATH",
    multiple=True,
    help="Read an export, a state directory, or a folder of either. It may be repeated.",
)


def _nanoseconds_option(
    flag: str, metavar: str, parse: Callable[[str], int], text: str
) -> Callable[[Callback], Callback]:
    """Return an option that `parse` turns into nanoseconds. `--near` is passed as `near_ns`."""

    def read(_context: click.Context, _option: click.Parameter, value: str | None) -> int | None:
        try:
            return None if value is None else parse(value.strip())
        except ValueError as error:
            raise click.BadParameter(f"{value!r:.64} {error}") from None

    return click.option(flag, f"{flag[2:]}_ns", metavar=metavar, callback=read, help=text)


def instant_option(flag: str, text: str) -> Callable[[Callback], Callback]:
    """Return an option that takes a time, and has `text` as its help."""
    return _nanoseconds_option(flag, "TIME", parse_instant, text)


class Seconds(click.FloatRange):
    """A number of seconds within a range. It refuses NaN, which click.FloatRange accepts."""

    def convert(self, value: Any, option: click.Parameter | None, context: Any) -> Any:
        number = super().convert(value, option, context)
        if number != number:
            self.fail("it must be a number", option, context)
        return number


near_option = instant_option(
    "--near",
    "Roughly when the stamps were taken, or when a file begins: "
    "ISO 8601, Unix time, now or 2h ago.",
)
within_option = _nanoseconds_option(
    "--within",
    "DURATION",
    parse_duration,
    "No stamp was taken farther than this from --near: 100us, 5m.",
)
since_option = instant_option("--since", "No stamp was taken before this time.")
until_option = instant_option(
    "--until", "No stamp was taken after this time. [a file's last write]"
)
limit_option = _nanoseconds_option(
    "--limit", "DURATION", parse_duration, "The widest bound that is allowed: 100us. [required]"
)
resolution_option = _nanoseconds_option(
    "--resolution",
    "DURATION",
    parse_duration,
    "The stamps' step, which is added to their bounds: 1us. [inferred from their values]",
)
unit_option = click.option(
    "--unit",
    type=click.Choice(["s", "ms", "us", "ns"]),
    help="The unit of stamps that are times, and not a counter's cycles. [ns]",
)


def window_options(function: Callback) -> Callback:
    """Add the four options that say when the stamps were taken."""
    return near_option(within_option(since_option(until_option(function))))


def span_of(since_ns: int | None, until_ns: int | None) -> range:
    """Return the times from --since to --until, including both. None is an open end."""
    return range(since_ns or 0, 2**63 if until_ns is None else until_ns + 1)


def check_order(since_ns: int | None, until_ns: int | None) -> None:
    """Refuse a --until that is not later than --since. Every command with both must call it."""
    if until_ns is not None and until_ns <= (since_ns or 0):
        raise click.UsageError("--until must be later than --since")


def check_window(window: "WindowOptions") -> None:
    """Refuse values of --near, --within, --since and --until that contradict each other."""
    if window.within_ns is not None and window.near_ns is None:
        raise click.UsageError("--within needs --near, the time that it is measured from")
    check_order(window.since_ns, window.until_ns)
    if window.near_ns is not None and window.near_ns not in span_of(
        window.since_ns, window.until_ns
    ):
        raise click.UsageError("--near must not be before --since or after --until")


_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _read_delimiter(_: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    """Return the character that --delimiter names, or refuse one that can't separate cells."""
    if text is None:
        return None
    delimiter = _DELIMITER_NAMES.get(text.lower(), text)
    # The cells that `convert` adds contain letters, digits and underscores, and are not quoted.
    if (
        len(delimiter) != 1
        or not delimiter.isascii()
        or delimiter.isalnum()
        or delimiter in '_"\r\n'
    ):
        raise click.BadParameter(
            f"{text!r:.64} can't part cells; give one ASCII mark such as ';', or tab, or space"
        )
    return delimiter


delimiter_option = click.option(
    "--delimiter",
    metavar="C",
    callback=_read_delimiter,
    help="What parts a table's cells: a character, tab or space. [told from the file]",
)
header_line_option = click.option(
    "--header-line",
    metavar="N",
    type=click.IntRange(min=0),
    help="The line of a table's header, from 1; 0 if it has none. [told from the file]",
)
pattern_option = click.option(
    "--pattern",
    metavar="REGEX",
    help=r"Read lines of text, with a named group for each column: 'tsc=(?P<stamp>\d+)'.",
)
layout_option = click.option(
    "--layout",
    metavar="FIELDS",
    help="Read binary records, by NumPy's types: rx:u8,tsc:u8,symbol:S8.",
)
clock_column_option = click.option(
    "--clock-column", metavar="COLUMN", help="A column that names each row's clock."
)
allow_blank_option = click.option(
    "--allow-blank", is_flag=True, help="A blank cell or a null is no fault."
)
align_option = click.option(
    "--align",
    "align_path",
    metavar="FILE",
    help="Give times on the axis of this output of `align`. It needs no --history.",
)


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Report an `OptionError` as click's usage error. Use it to decorate a command's function."""
    try:
        yield
    except OptionError as error:
        raise click.UsageError(str(error)) from None
