"""Requests and replies of io.phcsyncd.Clocks, with no I/O."""

import json
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from phcsyncd.answers import Time, Times, no_time
from phcsyncd.errors import Error, InvalidStamp, NoSuchClock, TimescaleUnavailable, Unavailable
from phcsyncd.places import SOCKET_NAME
from phcsyncd.stamps import MAX_STAMPS_PER_CALL, as_buffer
from phcsyncd.status import STATUS_WORDS, Status

INTERFACE = "io.phcsyncd.Clocks"
DEFAULT_TIMEOUT_S = 10.0

Fields = dict[str, Any]

_STATUSES = {word: number for number, word in STATUS_WORDS.items()}


class Now(NamedTuple):
    """A reading of the counter, and its time."""

    stamp: int
    time: Time


def request(method: str, more: bool = False, **parameters: Any) -> bytes:
    message: Fields = {"method": f"{INTERFACE}.{method}", "parameters": parameters}
    return json.dumps(message | {"more": True} if more else message).encode() + b"\0"


def convert_requests(
    clock: str, stamps: Any, near_ns: int | None, to: str, settle: bool
) -> tuple[Times, Iterator[tuple[int, bytes]]]:
    """Return room for the answers, and each request with the index of its first stamp."""
    values = as_buffer(stamps)
    options: Fields = {"clock": clock}
    if near_ns is not None:
        options["near_ns"] = str(operator.index(near_ns))
    if to != "realtime":
        options["to"] = to
    if settle:
        options["settle"] = True
    return Times(len(values)), (
        (
            at,
            request(
                "Convert", stamps=[*map(str, values[at : at + MAX_STAMPS_PER_CALL])], **options
            ),
        )
        for at in range(0, max(len(values), 1), MAX_STAMPS_PER_CALL)
    )


def read_reply(message: bytes) -> Fields:
    """Return a reply's parameters, or raise its error."""
    try:
        reply = json.loads(message)
        fields: Fields = reply.get("parameters") or {}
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
        case "Overloaded":
            raise Unavailable("the daemon has too many connections from this user; close some")
    raise Error(f"the daemon refused the request: {error} {json.dumps(fields)}")


def read_time(fields: Fields) -> Time:
    if fields.get("time_ns") is None:
        return no_time(_STATUSES.get(fields["status"], Status.NOT_READY))
    status = _STATUSES.get(fields["status"], Status.HOLDOVER)  # a later daemon may have more
    return Time(int(fields["time_ns"]), fields["bound_ns"], status, fields["epoch"])


def read_times(fields: Fields, times: Times, start: int) -> None:
    for index, time in enumerate(fields["times"], start):
        times._put(index, read_time(time))


def read_now(fields: Fields) -> Now:
    return Now(int(fields["stamp"]), read_time(fields["time"]))


def unreachable(runtime_dir: str, error: OSError) -> Unavailable:
    path = f"{runtime_dir}/{SOCKET_NAME}"
    if isinstance(error, PermissionError):
        return Unavailable(f"no permission to use {path}; see socket_mode in the daemon's config")
    if isinstance(error, TimeoutError | BlockingIOError):
        return Unavailable(f"the daemon at {path} does not answer; is it stopped or hung?")
    return Unavailable(
        f"no daemon is listening on {path}; start `phcsyncd run`, "
        "or give its directory with --runtime-dir or PHCSYNCD_RUNTIME_DIR"
    )
