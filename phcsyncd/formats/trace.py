"""Reads and writes traces, the recordings of clock readings that `replay` feeds to the model.

A trace is a CSV file. Lines of the form `# key=value` describe the counter, and each row below the
header is one reading of it, with the number of the burst that the reading belongs to. `record`
writes traces. `replay` also reads a file of queries, which are the stamps to convert and the times
at which they are asked for. docs/traces.md specifies both formats.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, starmap
from operator import attrgetter
from typing import NamedTuple, TextIO

from phcsyncd.errors import Error
from phcsyncd.model.burst import LEAST_KHZ, MOST_KHZ, Burst, Counter, Pair, Reading
from phcsyncd.units import NS_PER_S


class _TraceRow(NamedTuple):
    """One row of a trace. The field names are the file's column names."""

    burst: int
    raw_before_ns: int
    cycles: int
    raw_after_ns: int
    realtime_ns: int
    realtime_raw_ns: int
    step_ns: int


class Query(NamedTuple):
    """A request to convert `stamp`, made when CLOCK_MONOTONIC_RAW read `asked_raw_ns`."""

    asked_raw_ns: int
    stamp: int
    #: The caller's own reading of CLOCK_REALTIME, if it wants a checked answer.
    asked_realtime_ns: int | None = None


#: Version 2 adds `hidden_steps`. A trace that has none is written as version 1.
VERSION = 2
TRACE_COLUMNS = ",".join(_TraceRow._fields)
ANSWER_COLUMNS = "asked_raw_ns,stamp,time_ns,bound_ns,status"

# The valid range of each column. Times are limited to 62 bits, so that sums of them fit in 64.
_TIME, _STAMP, _STEP = range(2**62), range(2**64), range(-(2**62), 2**62)
_RANGES = {"burst": range(2**63), "cycles": _STAMP, "stamp": _STAMP, "step_ns": _STEP}
_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 100_000


class _TraceHeader(NamedTuple):
    """The header line of a trace or a file of queries, and the settings above it."""

    #: The settings from the `# key=value` lines.
    keys: dict[str, str]
    columns: tuple[str, ...]
    delimiter: str
    line_number: int


class Trace(NamedTuple):
    """A trace's settings, and an iterator that reads its bursts on demand.

    `interval_ns` is the time between bursts, and `pair_ns` is the `Burst.pair_ns` of every burst.
    """

    counter: Counter
    interval_ns: int
    pair_ns: int
    bursts: Iterator[Burst]


def read_trace(lines: Iterable[str], name: str) -> Trace:
    """Parse and validate a trace's settings. `name` is the file's name, for messages.

    The rows are read lazily, so an invalid row raises its Error during iteration of the bursts.
    """
    lines = iter(lines)
    header = _read_header(lines, name, _TraceRow._fields)

    def setting(key: str, minimum: float, maximum: float, default: str | None = None) -> float:
        """Return a numeric setting, or raise an Error if it is missing or out of range."""
        text = header.keys.get(key, default)
        try:
            value = float(text or "") if key == "rate_hz" else int(text or "", 0)
        except ValueError:
            value = minimum - 1
        if not minimum <= value <= maximum:
            raise Error(f"{name}: it needs a line `# {key}=N`, with N from {minimum} to {maximum}")
        return value

    if setting("version", 1, 2**31, "1") > VERSION:
        raise Error(f"{name} was recorded by a later phcsyncd; upgrade this one")
    mask = int(setting("mask", 1, 2**64 - 1))
    if mask & (mask + 1):
        raise Error(f"{name}: the mask must be one less than a power of two")
    bits = mask.bit_length()
    counter = Counter(
        khz=int(setting("nominal_khz", LEAST_KHZ, MOST_KHZ)),
        stamp_bits=int(setting("stamp_bits", bits, 64, str(bits))),
        wrap_bits=bits,
        is_phc=bool(setting("steered", 0, 1, "0")),
        tick_ns=int(setting("tick_ns", 0, NS_PER_S, "0")),
        may_lack_carry=bool(setting("may_lack_carry", 0, 1, "0")),
    )
    interval_ns = round(NS_PER_S / setting("rate_hz", 0.001, 1000))
    pair_ns = int(setting("pair_ns", 0, NS_PER_S))
    try:
        hidden = set(map(int, header.keys.get("hidden_steps", "").split()))
    except ValueError:
        raise Error(f"{name}: hidden_steps must be burst numbers, separated by spaces") from None
    bursts = _bursts(_read_rows(lines, name, header), pair_ns, hidden)
    return Trace(counter, interval_ns, pair_ns, bursts)


def read_queries(lines: Iterable[str], name: str) -> Iterator[Query]:
    """Return an iterator over a file of queries, whose column `asked_realtime_ns` is optional."""
    lines = iter(lines)
    header = _read_header(lines, name, Query._fields[:-1], Query._fields)
    return starmap(Query, _read_rows(lines, name, header))


def write_trace(out: TextIO, counter: Counter, rate_hz: float, bursts: Sequence[Burst]) -> None:
    """Write the counter's settings and then the bursts, with one row for each reading."""
    hidden = [str(number) for number, burst in enumerate(bursts) if burst.has_hidden_step]
    keys = {
        "version": VERSION if hidden else 1,
        "nominal_khz": counter.khz,
        "mask": counter.wrap_mask,
        "stamp_bits": counter.stamp_bits,
        "tick_ns": counter.tick_ns,
        "rate_hz": f"{rate_hz:g}",
        "pair_ns": max((burst.pair_ns for burst in bursts), default=0),
        "steered": int(counter.is_phc),
    }
    if counter.may_lack_carry:
        keys["may_lack_carry"] = 1
    if hidden:
        keys["hidden_steps"] = " ".join(hidden)
    out.writelines(f"# {key}={value}\n" for key, value in keys.items())
    out.write(TRACE_COLUMNS + "\n")
    for number, burst in enumerate(bursts):
        for reading, (raw_ns, realtime_ns) in zip(burst.readings, burst.pairs, strict=False):
            print(number, *reading, realtime_ns, raw_ns, burst.step_ns, sep=",", file=out)


def _read_header(lines: Iterator[str], name: str, *choices: tuple[str, ...]) -> _TraceHeader:
    """Consume lines up to and including a header that has one of the `choices` of columns.

    Quotes, letter case and trailing delimiters are ignored, because a spreadsheet may have saved
    the file.
    """
    keys = {}
    for number, line in enumerate(islice(lines, _MAX_PREAMBLE_LINES), 1):
        text = line.replace('"', "").lower().strip().rstrip(_DELIMITERS)
        if text.startswith("#"):
            key, _, value = text[1:].partition("=")
            keys[key.strip()] = value.strip()
        for delimiter in _DELIMITERS:
            if (columns := tuple(map(str.strip, text.split(delimiter)))) in choices:
                return _TraceHeader(keys, columns, delimiter, number)
    raise Error(f"{name}: the header must be {' or '.join(map(','.join, choices))}, in UTF-8")


def _read_rows(lines: Iterator[str], name: str, header: _TraceHeader) -> Iterator[list[int]]:
    """Yield each row as integers, skipping blank lines. Any other invalid line is an error."""
    ranges = [_RANGES.get(column, _TIME) for column in header.columns]
    for number, line in enumerate(lines, header.line_number + 1):
        text = line.replace('"', "").strip().rstrip(header.delimiter)
        try:
            row = list(map(int, text.split(header.delimiter)))
        except ValueError:
            row = []
        if len(row) == len(ranges) and all(map(range.__contains__, ranges, row)):
            yield row
        elif text:
            columns = ",".join(header.columns)
            raise Error(f"{name}, line {number}: expected {columns}, as integers in range")


def _bursts(rows: Iterator[list[int]], pair_ns: int, hidden: set[int]) -> Iterator[Burst]:
    """Group rows into bursts. `hidden` has the numbers of the bursts with a hidden clock step."""
    origin_ns = last_step_ns = None
    for number, group in groupby(map(_TraceRow._make, rows), key=attrgetter("burst")):
        burst_rows = list(group)
        # Only changes of step_ns matter, so it is rebased to keep the model's offsets small.
        if origin_ns is None:
            origin_ns = (
                burst_rows[0].realtime_ns - burst_rows[0].realtime_raw_ns - burst_rows[0].step_ns
            )
        # If CLOCK_REALTIME was stepped during the burst, only the pairs after the step are kept.
        step_ns = burst_rows[-1].step_ns
        readings = [Reading(row.raw_before_ns, row.cycles, row.raw_after_ns) for row in burst_rows]
        pairs = [Pair(r.realtime_raw_ns, r.realtime_ns) for r in burst_rows if r.step_ns == step_ns]
        burst = Burst(readings, pairs, pair_ns, step_ns + origin_ns)
        seen_ns = [row.step_ns + origin_ns for row in burst_rows]
        is_hidden = number in hidden or burst.hides_step(last_step_ns, seen_ns)
        last_step_ns = burst.step_ns
        yield burst._replace(has_hidden_step=True) if is_hidden else burst
