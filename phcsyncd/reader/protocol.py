"""Encodes requests to the daemon's socket, and decodes its replies.

The socket speaks Varlink: JSON messages that each end in a NUL. The interface is defined in
daemon/socket/io.phcsyncd.Clocks.varlink. This module does no I/O, so the blocking client and the
asyncio client share it. The daemon builds its replies from the same TypedDicts.

Stamps and times travel as decimal strings, because many JSON readers round numbers above 2^53.
"""

import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypedDict

from phcsyncd import system
from phcsyncd.answers import NO_BOUND, Time, Times, no_time, set_answer, with_index_of
from phcsyncd.errors import (
    Error,
    InvalidStamp,
    InvalidTime,
    NoSuchClock,
    TimescaleUnavailable,
    Unavailable,
)
from phcsyncd.locations import SOCKET_NAME, system_clock_named
from phcsyncd.reader.lookup import Stamp, as_time, no_stamp
from phcsyncd.stamps import MAX_STAMPS_PER_CALL, as_buffer
from phcsyncd.status import STATUS_WORDS, Status

INTERFACE = "io.phcsyncd.Clocks"
DEFAULT_TIMEOUT_S = 10.0

#: The decoded JSON parameters of a call or a reply.
_Parameters = dict[str, Any]

_STATUSES = {word: number for number, word in STATUS_WORDS.items()}


class ClockFields(TypedDict):
    """One clock's state: the `Clock` type of the Varlink interface."""

    name: str
    source: str
    state: str
    expected: bool
    absent: bool
    device: str | None
    reason: str | None
    is_phc: bool
    khz: int | None
    stamp_bits: int | None
    wrap_bits: int | None
    epoch: int | None
    drift_ppb: float | None
    bound_ns: int | None
    sample_age_ns: int | None
    history_fault: str | None
    identity: str | None


class UtcFields(TypedDict):
    """The host's bound to UTC: the `Utc` type of the Varlink interface."""

    source: str
    state: str
    reference: str | None
    stratum: int | None
    bound_ns: int | None
    terms: dict[str, int] | None
    reason: str | None
    history_fault: str | None
    limit_ns: int | None


class TimeFields(TypedDict):
    """The answer for one stamp: the `Time` type of the Varlink interface."""

    time_ns: str | None
    bound_ns: int | None
    epoch: int | None
    status: str


class StampFields(TypedDict):
    """The answer for one time: the `Stamp` type of the Varlink interface."""

    stamp: str | None
    bound_ns: int | None
    epoch: int | None
    status: str


class NowReply(NamedTuple):
    """A fresh reading of a counter, as `Client.now` returns it.

    Attributes:
        stamp: The counter's value, or 0 if it could not be read.
        time: The Time of that value.
    """

    stamp: int
    time: Time


def stamp_fields(found: Stamp) -> StampFields:
    """Return a Stamp in its JSON form, with nulls if it has no answer."""
    status = STATUS_WORDS[found.status]
    if not found.status.has_time:
        return StampFields(stamp=None, bound_ns=None, epoch=None, status=status)
    return StampFields(
        stamp=str(found.stamp), bound_ns=found.bound_ns, epoch=found.epoch, status=status
    )


def may_change(status: int) -> bool:
    """Return whether waiting could improve an answer that has this status."""
    return status in (Status.LIVE, Status.HOLDOVER, Status.NOT_READY)


def encode_request(method: str, more: bool = False, **parameters: Any) -> bytes:
    """Encode a call of one of the interface's methods. `more` asks for a stream of replies."""
    if system.monotonic_shift_ns():
        system.refuse_if_shifted(system_clock_named(parameters.get("clock", "")))
    message: _Parameters = {"method": f"{INTERFACE}.{method}", "parameters": parameters}
    return json.dumps(message | {"more": True} if more else message).encode() + b"\0"


def convert_requests(
    clock: str, stamps: Any, near_ns: int | None, within_ns: int | None, to: str, settle: bool
) -> tuple[Times, Iterator[tuple[int, bytes]]]:
    """Split a batch of stamps into Convert requests that fit the socket's limit.

    Returns an empty Times for the answers, and an iterator of requests, each with the index of its
    first stamp. The caller must read each reply into the Times before it takes the next request,
    because with `settle` the answers decide whether a request is repeated.
    """
    values = as_buffer(stamps)
    options: _Parameters = {"clock": clock}
    if near_ns is not None:
        options["near_ns"] = str(operator.index(near_ns))
    if within_ns is not None:
        options["within_ns"] = str(operator.index(within_ns))
    if to != "realtime":
        options["to"] = to
    times, per_call = with_index_of(stamps, Times(len(values))), MAX_STAMPS_PER_CALL

    def requests() -> Iterator[tuple[int, bytes]]:
        """Yield each encoded request, with the index of its first stamp."""
        for start in range(0, max(len(values), 1), per_call):
            texts = [*map(str, values[start : start + per_call])]
            # The first request waits for a burst, which then follows every stamp in the batch. So
            # later requests are sent without `settle`, and repeated with it only if some of their
            # answers are not final.
            if start or not settle:
                yield start, encode_request("Convert", stamps=texts, **options)
            if settle and (
                not start or any(map(may_change, times.status[start : start + per_call]))
            ):
                yield start, encode_request("Convert", stamps=texts, settle=True, **options)

    return times, requests()


def to_stamp_requests(clock: str, times_ns: Iterable[int]) -> list[bytes]:
    """Split times into ToStamp requests that fit the socket's limit. Raises InvalidTime.

    Even an empty batch gives one request, so that an unknown clock is still reported.
    """
    if isinstance(times_ns, str | bytes) or not isinstance(times_ns, Iterable):
        raise InvalidTime("give the times as an iterable of integers")
    texts, per_call = [str(as_time(time_ns)) for time_ns in times_ns], MAX_STAMPS_PER_CALL
    return [
        encode_request("ToStamp", clock=clock, times_ns=texts[start : start + per_call])
        for start in range(0, max(len(texts), 1), per_call)
    ]


def _read_reply(message: bytes) -> _Parameters:
    """Return a reply's parameters, or raise the exception that matches its Varlink error."""
    try:
        reply = json.loads(message)
        fields: _Parameters = reply.get("parameters") or {}
        error = reply.get("error")
    except (ValueError, AttributeError):
        raise Unavailable("the program that answers on the socket is not phcsyncd") from None
    if error is None:
        return fields
    match error.removeprefix(f"{INTERFACE}."):
        case "NoSuchClock":
            raise NoSuchClock(fields["clock"], fields["known"])
        case "InvalidStamp":
            raise InvalidStamp(fields["reason"])
        case "TimescaleUnavailable":
            raise TimescaleUnavailable(fields["reason"])
        case "Overloaded":
            raise Unavailable("the daemon has too many connections from this user; close some")
    raise Error(f"the daemon refused the request: {error} {json.dumps(fields)}")


def read_times(message: bytes, times: Times, start: int) -> None:
    """Decode a reply to Convert, and store its answers in `times` from the index `start`."""
    for index, fields in enumerate(_read_reply(message)["times"], start):
        set_answer(times, index, _read_time(fields))


def read_stamps(message: bytes) -> list[Stamp]:
    """Decode a reply to ToStamp."""
    return [_read_stamp(fields) for fields in _read_reply(message)["stamps"]]


def read_now_reply(message: bytes) -> NowReply:
    """Decode a reply to Now."""
    reply = _read_reply(message)
    return NowReply(int(reply["stamp"]), _read_time(reply["time"]))


def read_clocks(message: bytes) -> list[ClockFields]:
    """Decode the clocks in a reply to List or Watch."""
    clocks: list[ClockFields] = _read_reply(message)["clocks"]
    return clocks


def read_utc(message: bytes) -> UtcFields:
    """Decode the bound to UTC in a reply to List."""
    utc: UtcFields = _read_reply(message)["utc"]
    return utc


def _read_time(fields: TimeFields) -> Time:
    """Decode one answer of Convert or Now.

    The interface allows new statuses. An unknown one is read as HOLDOVER if it comes with a time,
    and as NOT_READY if it does not.
    """
    time_ns = fields.get("time_ns")
    if time_ns is None:
        return no_time(_STATUSES.get(fields["status"], Status.NOT_READY))
    status = _STATUSES.get(fields["status"], Status.HOLDOVER)
    bound_ns, epoch = fields["bound_ns"], fields["epoch"]
    return Time(int(time_ns), NO_BOUND if bound_ns is None else bound_ns, status, epoch or 0)


def _read_stamp(fields: StampFields) -> Stamp:
    """Decode one answer of ToStamp. Unknown statuses are treated as in `_read_time`."""
    stamp = fields.get("stamp")
    if stamp is None:
        return no_stamp(_STATUSES.get(fields["status"], Status.NOT_READY))
    status = Status(_STATUSES.get(fields["status"], Status.HOLDOVER))
    bound_ns, epoch = fields["bound_ns"], fields["epoch"]
    return Stamp(int(stamp), NO_BOUND if bound_ns is None else bound_ns, status, epoch or 0)


def closed_error() -> Unavailable:
    """Return the error for a call on a client that has been closed."""
    return Unavailable("the client is closed; connect again")


def unreachable_error(runtime_dir: str, error: OSError) -> Unavailable:
    """Return the error for a failure to reach the daemon, with a hint that fits the cause."""
    path = f"{runtime_dir}/{SOCKET_NAME}"
    if isinstance(error, PermissionError):
        return Unavailable(f"no permission to use {path}; see socket_mode in the daemon's config")
    if isinstance(error, TimeoutError | BlockingIOError):
        return Unavailable(f"the daemon at {path} does not answer; is it stopped or hung?")
    return Unavailable(
        f"no daemon is listening on {path}; start `phcsyncd run`, see `systemctl status phcsyncd` "
        "if it is a service, or give its directory with --runtime-dir or PHCSYNCD_RUNTIME_DIR"
    )
