"""The socket's methods, of the interfaces io.phcsyncd.Clocks and org.varlink.service.

`SocketMethods.answer` takes one request, validates its parameters and calls the method. Most
methods return their reply at once. Those that wait (Now, Watch, and Convert with `settle`) return
an asynchronous iterator, which the connection runs as a task. The .varlink files beside this module
document each method.

Stamps are converted by an ordinary reader of shared memory, so the socket gives the same answers as
the Python and C readers.
"""

import asyncio
import re
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from phcsyncd import __version__, locations
from phcsyncd.answers import Time, no_time
from phcsyncd.daemon.clock_state import ClockState, SupervisedClock
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.socket import varlink
from phcsyncd.daemon.socket.varlink import CLOCKS, SERVICE, Replies, VarlinkError
from phcsyncd.daemon.supervisor import Supervisor
from phcsyncd.daemon.system_clocks import ServedSystemClock, SystemClockServer
from phcsyncd.daemon.utc_thread import UtcThread
from phcsyncd.errors import InvalidStamp, NoSuchClock, NoTime, TimescaleUnavailable
from phcsyncd.model.epoch import WAITING_INTERVALS
from phcsyncd.reader import lookup, shared
from phcsyncd.reader.lookup import SYSTEM_TIMESCALES
from phcsyncd.reader.protocol import ClockFields, may_change, stamp_fields
from phcsyncd.stamps import MAX_STAMPS_PER_CALL, parse_stamp
from phcsyncd.status import STATUS_WORDS, Status
from phcsyncd.system import raw_ns

#: WAIT_S is how long Now waits for a burst, and the least that `settle` waits for final answers.
#: The other two are how often the timeline is polled for final answers and for a burst.
WAIT_S, SETTLE_POLL_S, BURST_POLL_S = 2.0, 0.05, 0.01

_ServedClock = SupervisedClock | ServedSystemClock

_NS_PATTERN = re.compile(r"-?[0-9]{1,19}")
_STRICT = ConfigDict(strict=True, extra="forbid")


@with_config(_STRICT)
class _NoParameters(TypedDict):
    """The parameters of List, Watch and GetInfo."""


@with_config(_STRICT)
class _DescriptionParameters(TypedDict):
    """The parameters of GetInterfaceDescription."""

    interface: str


@with_config(_STRICT)
class _NowParameters(TypedDict):
    """The parameters of Now."""

    clock: str
    to: NotRequired[str | None]


@with_config(_STRICT)
class _ConvertParameters(TypedDict):
    """The parameters of Convert."""

    clock: str
    # `_parse_stamps` validates these, so that an error can give the stamp's index.
    stamps: list[Any]
    to: NotRequired[str | None]
    near_ns: NotRequired[str | None]
    within_ns: NotRequired[str | None]
    settle: NotRequired[bool | None]


@with_config(_STRICT)
class _ToStampParameters(TypedDict):
    """The parameters of ToStamp."""

    clock: str
    times_ns: list[str]


class SocketMethods:
    """Answers the socket's requests.

    Each method takes its validated parameters and the call's `more` flag.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        system_clocks: SystemClockServer,
        history: HistoryThread,
        utc: UtcThread,
    ) -> None:
        self._system_clocks = system_clocks
        self._supervisor, self._history, self._utc = supervisor, history, utc
        self._settle_lock = asyncio.Lock()
        methods: list[tuple[str, Any, Callable[[Any, bool], Replies]]] = [
            (f"{CLOCKS}.Convert", _ConvertParameters, self._convert),
            (f"{CLOCKS}.ToStamp", _ToStampParameters, self._to_stamp),
            (f"{CLOCKS}.Now", _NowParameters, self._now),
            (f"{CLOCKS}.List", _NoParameters, self._list),
            (f"{CLOCKS}.Watch", _NoParameters, self._watch),
            (f"{SERVICE}.GetInfo", _NoParameters, _get_info),
            (f"{SERVICE}.GetInterfaceDescription", _DescriptionParameters, _get_description),
        ]
        self._methods = {
            name: (TypeAdapter(parameter_type).validator.validate_python, method)
            for name, parameter_type, method in methods
        }

    def answer(self, message: bytes) -> Replies:
        """Return the reply or replies to one request. An invalid request gets an error reply."""
        try:
            call = varlink.read_call(message)
            if call is None:
                # The call is oneway. No method has side effects, so there is nothing to do.
                return b""
            if call["method"] not in self._methods:
                raise _not_found(call["method"])
            validate, method = self._methods[call["method"]]
            return method(validate(call.get("parameters") or {}), bool(call.get("more")))
        except ValidationError as error:
            return varlink.validation_error(error).reply
        except NoSuchClock as error:
            return VarlinkError(f"{CLOCKS}.NoSuchClock", clock=error.clock, known=error.known).reply
        except VarlinkError as error:
            return error.reply

    def _find(self, name: str) -> _ServedClock | None:
        """Return the clock that has a name, or None if it can't answer yet. Raises NoSuchClock."""
        try:
            return self._supervisor.find_current(name)
        except NoSuchClock:
            if not (clock := locations.system_clock_named(name)):
                raise
            return self._system_clocks.find(clock)

    def _convert(self, parameters: _ConvertParameters, more: bool) -> Replies:
        """Answer Convert: at once, or with `settle` when the answers are final."""
        clock = self._find(parameters["clock"])
        stamps = _parse_stamps(parameters["stamps"])
        near_ns = _parse_optional_ns("near_ns", parameters.get("near_ns"))
        within_ns = _parse_optional_ns("within_ns", parameters.get("within_ns"))
        if within_ns is not None and (near_ns is None or within_ns < 0):
            raise varlink.invalid_parameter("within_ns")
        options = near_ns, within_ns, parameters.get("to") or "realtime"
        if clock is None:
            return _times_reply([no_time(Status.NOT_READY)] * len(stamps))
        if parameters.get("settle"):
            # Convert one stamp first, so that an unavailable timescale is refused without a wait.
            _convert_stamps(clock, stamps[:1], *options)
            return _settled_reply(
                clock,
                partial(_convert_stamps, clock, array("Q", stamps), *options),
                self._settle_lock,
            )
        return _times_reply(_convert_stamps(clock, stamps, *options))

    def _to_stamp(self, parameters: _ToStampParameters, more: bool) -> bytes:
        """Answer ToStamp. A clock that has no timeline yet gives `not_ready` for each time."""
        clock, texts = self._find(parameters["clock"]), parameters["times_ns"]
        store = clock.store if clock else None
        if len(texts) > MAX_STAMPS_PER_CALL:
            raise VarlinkError(f"{CLOCKS}.TooManyStamps", limit=MAX_STAMPS_PER_CALL)
        times_ns = [_parse_ns("times_ns", text) for text in texts]
        if store is None:
            stamps = [lookup.no_stamp(Status.NOT_READY)] * len(times_ns)
        else:
            stamps = [lookup.to_stamp(store, time_ns) for time_ns in times_ns]
        return varlink.reply(stamps=[*map(stamp_fields, stamps)])

    def _now(self, parameters: _NowParameters, more: bool) -> Replies:
        """Answer Now, once the clock's next burst has been published."""
        clock = self._find(parameters["clock"])
        to = parameters.get("to") or "realtime"
        if to not in SYSTEM_TIMESCALES:
            reason = "Now gives realtime or utc; for another timescale, pass its stamp to Convert"
            raise VarlinkError(f"{CLOCKS}.TimescaleUnavailable", to=to, reason=reason)
        return _now_reply(clock, to) if clock else _stamp_reply(0, no_time(Status.NOT_READY))

    def _list(self, parameters: _NoParameters, more: bool) -> bytes:
        return varlink.reply(clocks=self._clocks(), utc=self._utc.describe())

    def _watch(self, parameters: _NoParameters, more: bool) -> Replies:
        return self._watch_replies() if more else self._list(parameters, more)

    async def _watch_replies(self) -> AsyncIterator[bytes]:
        """Yield the reply of List at once, and again after each change of state."""
        changed = asyncio.Event()
        self._supervisor.watchers.add(changed.set)
        try:
            while True:
                clocks = self._clocks()
                changed.clear()
                yield varlink.reply(continues=True, clocks=clocks, utc=self._utc.describe())
                await changed.wait()
        finally:
            self._supervisor.watchers.discard(changed.set)

    def _clocks(self) -> list[ClockFields]:
        """Return an up-to-date description of each clock."""
        self._supervisor.refresh()
        faults = self._history.faults
        return [
            clock.describe(faults.get(clock.name, "")) for clock in self._supervisor.clocks.values()
        ]


def _parse_stamps(texts: list[Any]) -> list[int]:
    """Parse Convert's stamps. Raises VarlinkError if there are too many or one is invalid."""
    if len(texts) > MAX_STAMPS_PER_CALL:
        raise VarlinkError(f"{CLOCKS}.TooManyStamps", limit=MAX_STAMPS_PER_CALL)
    stamps: list[int] = []
    try:
        for text in texts:
            if not isinstance(text, str):
                raise InvalidStamp("send each stamp as a string, since JSON numbers get rounded")
            stamps.append(parse_stamp(text))
    except InvalidStamp as error:
        raise VarlinkError(f"{CLOCKS}.InvalidStamp", index=len(stamps), reason=str(error)) from None
    return stamps


def _parse_optional_ns(name: str, text: str | None) -> int | None:
    return None if text is None else _parse_ns(name, text)


def _parse_ns(name: str, text: str) -> int:
    """Parse the parameter `name` as a decimal 64-bit integer, or raise VarlinkError."""
    if not _NS_PATTERN.fullmatch(text) or not -(2**63) <= int(text) < 2**63:
        raise varlink.invalid_parameter(name)
    return int(text)


def _convert_stamps(
    clock: _ServedClock,
    stamps: Sequence[int],
    near_ns: int | None,
    within_ns: int | None,
    to: str,
) -> Sequence[Time]:
    """Return a Time for each stamp. Raises VarlinkError if the timescale is unavailable."""
    reader = clock.reader
    # While a jump is suspected, a reader that is given `near_ns` still returns settled answers. The
    # jump may have repeated those counter values, so give no answer.
    if reader is None or (near_ns is not None and _is_suspect(clock)):
        return [no_time(Status.NOT_READY)] * len(stamps)
    try:
        if len(stamps) == 1 and near_ns is None and to in SYSTEM_TIMESCALES:
            return [reader.convert(stamps[0], to=to)]
        return reader.convert_many(stamps, near_ns=near_ns, within_ns=within_ns, to=to)
    except NoTime as error:
        return [no_time(error.status)]
    except TimescaleUnavailable as error:
        raise VarlinkError(f"{CLOCKS}.TimescaleUnavailable", to=to, reason=str(error)) from None


def _is_suspect(clock: _ServedClock) -> bool:
    """Return whether the model suspects that the clock's counter has jumped."""
    snapshot = clock.snapshot()
    return bool(snapshot and shared.is_suspect(snapshot))


async def _settled_reply(
    clock: _ServedClock, convert: Callable[[], Sequence[Time]], lock: asyncio.Lock
) -> AsyncIterator[bytes]:
    """Yield Convert's reply once a new burst is in and all answers are final, or time is up.

    `convert` is `_convert_stamps`, with its arguments bound. It is called again only when a segment
    has been settled since the last attempt.
    """
    loop = asyncio.get_running_loop()
    await _wait_for_burst(clock)
    wait_s = max(WAIT_S, WAITING_INTERVALS * clock.interval_ns / 1e9)
    deadline_s, converted_count = loop.time() + wait_s, -1
    while True:
        snapshot = clock.snapshot()
        segment_count, is_late = snapshot.state.count if snapshot else 0, loop.time() >= deadline_s
        if segment_count != converted_count or is_late:
            # One new segment wakes every waiting request. The lock and the sleep let the event loop
            # serve other clients between their conversions.
            async with lock:
                await asyncio.sleep(0)
                converted_count, times = segment_count, convert()
                is_done = is_late or not any(may_change(time.status) for time in times)
                reply = _times_reply(times) if is_done else b""
                # Many requests may be waiting, and each would otherwise keep its answers in memory.
                del times
            if reply:
                yield reply
                return
        await asyncio.sleep(SETTLE_POLL_S)


def _hurry(clock: _ServedClock) -> None:
    """Have a system clock's next bursts taken early, because a client is about to wait for them."""
    if isinstance(clock, ServedSystemClock):
        clock.hurry()


async def _wait_for_burst(clock: _ServedClock) -> None:
    """Wait for an accepted burst that began after this call, unless none is coming."""
    _hurry(clock)
    if clock.store:
        wait = shared.BurstWait(clock.store.finder)
        while wait.outcome(is_sampled=clock.state != ClockState.LOST) is None:
            await asyncio.sleep(BURST_POLL_S)


async def _now_reply(clock: _ServedClock, to: str) -> AsyncIterator[bytes]:
    """Yield Now's reply: the counter value of the clock's next burst, and its time.

    If no burst comes within WAIT_S, the stamp is 0 and the status says why.
    """
    loop = asyncio.get_running_loop()
    deadline_s, asked_ns = loop.time() + WAIT_S, raw_ns()
    stamp, time = 0, None
    _hurry(clock)
    while time is None and loop.time() < deadline_s:
        await asyncio.sleep(BURST_POLL_S)
        snapshot = clock.snapshot()
        # The margin excludes a burst that was already under way when the request arrived.
        if snapshot and snapshot.state.newest_raw_ns > asked_ns + clock.interval_ns // 16:
            stamp = snapshot.state.newest_stamp
            [time] = _convert_stamps(clock, [stamp], snapshot.state.newest_ns, None, to)
    time = time or no_time(
        Status.STALE if clock.snapshot() and clock.state == ClockState.LOST else Status.NOT_READY
    )
    yield _stamp_reply(stamp, time)


def _stamp_reply(stamp: int, time: Time) -> bytes:
    """Encode Now's reply."""
    return f'{{"parameters":{{"stamp":"{stamp}","time":{_time_json(time)}}}}}\0'.encode()


def _time_json(time: Time) -> str:
    """Return a Time as JSON.

    It is formatted directly, because the `json` module would take longer than the rest of the call.
    """
    status = time.status
    if status > Status.STEPPED:
        return f'{{"time_ns":null,"bound_ns":null,"status":"{STATUS_WORDS[status]}","epoch":null}}'
    return (
        f'{{"time_ns":"{time.time_ns}","bound_ns":{time.bound_ns},'
        f'"status":"{STATUS_WORDS[status]}","epoch":{time.epoch}}}'
    )


def _times_reply(times: Sequence[Time]) -> bytes:
    """Encode Convert's reply."""
    return f'{{"parameters":{{"times":[{",".join(map(_time_json, times))}]}}}}\0'.encode()


def _get_info(parameters: _NoParameters, more: bool) -> bytes:
    """Answer org.varlink.service.GetInfo."""
    return varlink.reply(
        vendor="phcsyncd",
        product="phcsyncd",
        version=__version__,
        url="",
        interfaces=[SERVICE, CLOCKS],
    )


def _get_description(parameters: _DescriptionParameters, more: bool) -> bytes:
    """Answer org.varlink.service.GetInterfaceDescription with the text of a .varlink file."""
    name = parameters["interface"]
    if name not in (SERVICE, CLOCKS):
        raise VarlinkError(f"{SERVICE}.InterfaceNotFound", interface=name)
    return varlink.reply(description=Path(__file__).with_name(f"{name}.varlink").read_text())


def _not_found(method: str) -> VarlinkError:
    """Return the error for an unknown method, or for an unknown interface."""
    interface, _, _ = method.rpartition(".")
    if interface in (SERVICE, CLOCKS):
        return VarlinkError(f"{SERVICE}.MethodNotFound", method=method)
    return VarlinkError(f"{SERVICE}.InterfaceNotFound", interface=interface)
