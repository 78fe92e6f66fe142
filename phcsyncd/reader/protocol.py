"""Requests and replies of io.phcsyncd.Clocks, with no I/O."""

import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NotRequired, TypedDict

from phcsyncd.answers import NO_BOUND, Time, Times, indexed_as, no_time, put
from phcsyncd.errors import (
    Error,
    InvalidStamp,
    InvalidTime,
    NoSuchClock,
    TimescaleUnavailable,
    Unavailable,
)
from phcsyncd.locations import SOCKET_NAME
from phcsyncd.reader.lookup import Stamp, as_time, no_stamp
from phcsyncd.stamps import MAX_STAMPS_PER_CALL, as_buffer
from phcsyncd.status import STATUS_WORDS, Status

INTERFACE = "io.phcsyncd.Clocks"
DEFAULT_TIMEOUT_S = 10.0

#: The parameters of any call or reply, as JSON has them.
_Parameters = dict[str, Any]

_STATUSES = {word: number for number, word in STATUS_WORDS.items()}


class ClockFields(TypedDict):
    """The socket's Clock type."""

    name: str
    source: str
    state: str
    expected: bool
    #: A 1.0.0 daemon leaves it out.
    absent: NotRequired[bool]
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


class UtcFields(TypedDict):
    """The socket's Utc type."""

    source: str
    state: str
    reference: str | None
    stratum: int | None
    bound_ns: int | None
    terms: dict[str, int] | None
    reason: str | None
    history_fault: str | None


class TimeFields(TypedDict):
    """The socket's Time type."""

    time_ns: str | None
    bound_ns: int | None
    epoch: int | None
    status: str


class StampFields(TypedDict):
    """The socket's Stamp type."""

    stamp: str | None
    bound_ns: int | None
    epoch: int | None
    status: str


def stamp_fields(found: Stamp) -> StampFields:
    status = STATUS_WORDS[found.status]
    if not found.status.has_time:
        return StampFields(stamp=None, bound_ns=None, epoch=None, status=status)
    return StampFields(
        stamp=str(found.stamp), bound_ns=found.bound_ns, epoch=found.epoch, status=status
    )


class Now(NamedTuple):
    """A reading of the counter, and its time."""

    stamp: int
    time: Time


def request(method: str, more: bool = False, **parameters: Any) -> bytes:
    message: _Parameters = {"method": f"{INTERFACE}.{method}", "parameters": parameters}
    return json.dumps(message | {"more": True} if more else message).encode() + b"\0"


def convert_requests(
    clock: str, stamps: Any, near_ns: int | None, within_ns: int | None, to: str, settle: bool
) -> tuple[Times, Iterator[tuple[int, bytes]]]:
    """Return room for the answers, and each request with the index of its first stamp.

    Each reply must be read into that room before the next request is taken.
    """
    values = as_buffer(stamps)
    options: _Parameters = {"clock": clock}
    if near_ns is not None:
        options["near_ns"] = str(operator.index(near_ns))
    if within_ns is not None:
        options["within_ns"] = str(operator.index(within_ns))
    if to != "realtime":
        options["to"] = to
    times, step = indexed_as(stamps, Times(len(values))), MAX_STAMPS_PER_CALL

    def requests() -> Iterator[tuple[int, bytes]]:
        for at in range(0, max(len(values), 1), step):
            texts = [*map(str, values[at : at + step])]
            # The first request's burst came after every stamp, so the others need not wait for one.
            if at or not settle:
                yield at, request("Convert", stamps=texts, **options)
            if settle and (not at or any(map(may_change, times.status[at : at + step]))):
                yield at, request("Convert", stamps=texts, settle=True, **options)

    return times, requests()


def may_change(status: int) -> bool:
    """Whether an answer with this status is worth waiting on."""
    return status in (Status.LIVE, Status.HOLDOVER, Status.NOT_READY)


def now_request(clock: str, to: str) -> bytes:
    """A 1.0.0 daemon knows no `to` here."""
    return request("Now", clock=clock) if to == "realtime" else request("Now", clock=clock, to=to)


def to_stamp_requests(clock: str, times_ns: Iterable[int]) -> list[bytes]:
    if isinstance(times_ns, str | bytes) or not isinstance(times_ns, Iterable):
        raise InvalidTime("give the times as an iterable of integers")
    texts, step = [str(as_time(time_ns)) for time_ns in times_ns], MAX_STAMPS_PER_CALL
    return [
        request("ToStamp", clock=clock, times_ns=texts[at : at + step])
        for at in range(0, max(len(texts), 1), step)
    ]


def _read_reply(message: bytes) -> _Parameters:
    """Return a reply's parameters, or raise its error."""
    try:
        reply = json.loads(message)
        fields: _Parameters = reply.get("parameters") or {}
        error = reply.get("error")
    except (ValueError, AttributeError):
        raise Unavailable("what answers on the socket is not phcsyncd") from None
    if error is None:
        return fields
    match error.removeprefix(f"{INTERFACE}."):
        case "NoSuchClock":
            raise NoSuchClock(fields["clock"], fields["known"])
        case "InvalidStamp":
            raise InvalidStamp(fields["reason"])
        case "TimescaleUnavailable":
            raise TimescaleUnavailable(fields["reason"])
        case "org.varlink.service.MethodNotFound":
            raise Unavailable("the daemon is older than this client; restart it, or upgrade it")
        case "Overloaded":
            raise Unavailable("the daemon has too many connections from this user; close some")
    raise Error(f"the daemon refused the request: {error} {json.dumps(fields)}")


def read_times(message: bytes, times: Times, start: int) -> None:
    for index, fields in enumerate(_read_reply(message)["times"], start):
        put(times, index, _read_time(fields))


def read_stamps(message: bytes) -> list[Stamp]:
    return [_read_stamp(fields) for fields in _read_reply(message)["stamps"]]


def read_now(message: bytes) -> Now:
    reply = _read_reply(message)
    return Now(int(reply["stamp"]), _read_time(reply["time"]))


def read_clocks(message: bytes) -> list[ClockFields]:
    clocks: list[ClockFields] = _read_reply(message)["clocks"]
    return clocks


def read_utc(message: bytes) -> UtcFields:
    utc: UtcFields = _read_reply(message)["utc"]
    return utc


def _read_time(fields: TimeFields) -> Time:
    time_ns = fields.get("time_ns")
    if time_ns is None:
        return no_time(_STATUSES.get(fields["status"], Status.NOT_READY))
    status = _STATUSES.get(fields["status"], Status.HOLDOVER)  # a later daemon may have more
    bound_ns, epoch = fields["bound_ns"], fields["epoch"]
    return Time(int(time_ns), NO_BOUND if bound_ns is None else bound_ns, status, epoch or 0)


def _read_stamp(fields: StampFields) -> Stamp:
    stamp = fields.get("stamp")
    if stamp is None:
        return no_stamp(_STATUSES.get(fields["status"], Status.NOT_READY))
    status = Status(_STATUSES.get(fields["status"], Status.HOLDOVER))
    bound_ns, epoch = fields["bound_ns"], fields["epoch"]
    return Stamp(int(stamp), NO_BOUND if bound_ns is None else bound_ns, status, epoch or 0)


def closed() -> Unavailable:
    return Unavailable("the client is closed; connect again")


def unreachable(runtime_dir: str, error: OSError) -> Unavailable:
    path = f"{runtime_dir}/{SOCKET_NAME}"
    if isinstance(error, PermissionError):
        return Unavailable(f"no permission to use {path}; see socket_mode in the daemon's config")
    if isinstance(error, TimeoutError | BlockingIOError):
        return Unavailable(f"the daemon at {path} does not answer; is it stopped or hung?")
    return Unavailable(
        f"no daemon is listening on {path}; start `phcsyncd run`, see `systemctl status phcsyncd` "
        "if it is a service, or give its directory with --runtime-dir or PHCSYNCD_RUNTIME_DIR"
    )
