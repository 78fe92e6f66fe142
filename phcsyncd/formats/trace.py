"""Traces, which `record` writes and `replay` reads. docs/traces.md gives the format."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, starmap
from operator import attrgetter
from typing import NamedTuple, TextIO

from phcsyncd.errors import Error
from phcsyncd.model.burst import LEAST_KHZ, MOST_KHZ, Burst, Counter, Pair, Reading
from phcsyncd.units import NS_PER_S


class _Row(NamedTuple):
    burst: int
    raw_before_ns: int
    cycles: int
    raw_after_ns: int
    realtime_ns: int
    realtime_raw_ns: int
    step_ns: int


class Query(NamedTuple):
    asked_raw_ns: int
    stamp: int
    #: The asker's own reading of CLOCK_REALTIME, for a checked answer.
    asked_realtime_ns: int | None = None


#: Version 2 adds `hidden_steps`. A trace that has none is written as version 1.
VERSION = 2
TRACE_COLUMNS = ",".join(_Row._fields)
ANSWER_COLUMNS = "asked_raw_ns,stamp,time_ns,bound_ns,status"

# The range of each column. Times leave room for sums in 64 bits.
_TIME, _STAMP, _STEP = range(2**62), range(2**64), range(-(2**62), 2**62)
_RANGES = {"burst": range(2**63), "cycles": _STAMP, "stamp": _STAMP, "step_ns": _STEP}
_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 100_000


class _Header(NamedTuple):
    #: From the `# key=value` lines above it.
    keys: dict[str, str]
    columns: tuple[str, ...]
    delimiter: str
    line_number: int


class Trace(NamedTuple):
    counter: Counter
    interval_ns: int
    pair_ns: int
    bursts: Iterator[Burst]


def read_trace(lines: Iterable[str], name: str) -> Trace:
    lines = iter(lines)
    header = _read_header(lines, name, _Row._fields)

    def setting(key: str, least: float, most: float, default: str | None = None) -> float:
        text = header.keys.get(key, default)
        try:
            value = float(text or "") if key == "rate_hz" else int(text or "", 0)
        except ValueError:
            value = least - 1
        if not least <= value <= most:
            raise Error(f"{name}: it needs a line `# {key}=N`, with N from {least} to {most}")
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
    )
    interval_ns = round(NS_PER_S / setting("rate_hz", 0.001, 1000))
    pair_ns = int(setting("pair_ns", 0, NS_PER_S))
    try:
        hidden = set(map(int, header.keys.get("hidden_steps", "").split()))
    except ValueError:
        raise Error(f"{name}: hidden_steps must be bursts' numbers, with spaces between") from None
    bursts = _bursts(_read_rows(lines, name, header), pair_ns, hidden)
    return Trace(counter, interval_ns, pair_ns, bursts)


def read_queries(lines: Iterable[str], name: str) -> Iterator[Query]:
    lines = iter(lines)
    header = _read_header(lines, name, Query._fields[:-1], Query._fields)
    return starmap(Query, _read_rows(lines, name, header))


def write_trace(out: TextIO, counter: Counter, rate_hz: float, bursts: Sequence[Burst]) -> None:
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
    if hidden:
        keys["hidden_steps"] = " ".join(hidden)
    out.writelines(f"# {key}={value}\n" for key, value in keys.items())
    out.write(TRACE_COLUMNS + "\n")
    for number, burst in enumerate(bursts):
        for reading, (raw_ns, realtime_ns) in zip(burst.readings, burst.pairs, strict=False):
            print(number, *reading, realtime_ns, raw_ns, burst.step_ns, sep=",", file=out)


def _read_header(lines: Iterator[str], name: str, *choices: tuple[str, ...]) -> _Header:
    keys = {}
    for number, line in enumerate(islice(lines, _MAX_PREAMBLE_LINES), 1):
        text = line.replace('"', "").lower().strip().rstrip(_DELIMITERS)
        if text.startswith("#"):
            key, _, value = text[1:].partition("=")
            keys[key.strip()] = value.strip()
        for delimiter in _DELIMITERS:
            if (columns := tuple(map(str.strip, text.split(delimiter)))) in choices:
                return _Header(keys, columns, delimiter, number)
    raise Error(f"{name}: the header must be {' or '.join(map(','.join, choices))}, in UTF-8")


def _read_rows(lines: Iterator[str], name: str, header: _Header) -> Iterator[list[int]]:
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
    origin_ns = last_step_ns = None
    for number, group in groupby(map(_Row._make, rows), key=attrgetter("burst")):
        burst = list(group)
        if origin_ns is None:  # only changes of step_ns matter, but the model needs small offsets
            origin_ns = burst[0].realtime_ns - burst[0].realtime_raw_ns - burst[0].step_ns
        # If the clock was stepped within the burst, the step lies before the pairs that are kept.
        step_ns = burst[-1].step_ns
        readings = [Reading(row.raw_before_ns, row.cycles, row.raw_after_ns) for row in burst]
        pairs = [Pair(r.realtime_raw_ns, r.realtime_ns) for r in burst if r.step_ns == step_ns]
        read = Burst(readings, pairs, pair_ns, step_ns + origin_ns)
        seen_ns = [row.step_ns + origin_ns for row in burst]
        is_hidden = number in hidden or read.hides_step(last_step_ns, seen_ns)
        last_step_ns = read.step_ns
        yield read._replace(has_hidden_step=True) if is_hidden else read
