"""The socket's methods: io.phcsyncd.Clocks and org.varlink.service."""

import asyncio
import re
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from phcsyncd import __version__
from phcsyncd.answers import Time, no_time
from phcsyncd.daemon.clock_state import ClockState, SupervisedClock
from phcsyncd.daemon.history_thread import HistoryThread
from phcsyncd.daemon.socket import varlink
from phcsyncd.daemon.socket.varlink import CLOCKS, SERVICE, Refusal, Replies
from phcsyncd.daemon.supervisor import Supervisor
from phcsyncd.daemon.utc_thread import UtcThread
from phcsyncd.errors import InvalidStamp, NoSuchClock, NoTime, TimescaleUnavailable
from phcsyncd.model.epoch import WAITING_INTERVALS
from phcsyncd.reader import lookup, shared
from phcsyncd.reader.lookup import SYSTEM_TIMESCALES
from phcsyncd.reader.protocol import ClockFields, may_change, stamp_fields
from phcsyncd.stamps import MAX_STAMPS_PER_CALL, parse_stamp
from phcsyncd.status import STATUS_WORDS, Status
from phcsyncd.system import raw_ns

#: The longest that Now waits for a burst and `settle` for final answers, and how often they look.
WAIT_S, SETTLE_POLL_S, BURST_POLL_S = 2.0, 0.05, 0.01

_NS = re.compile(r"-?[0-9]{1,19}")
_STRICT = ConfigDict(strict=True, extra="forbid")


@with_config(_STRICT)
class _Nothing(TypedDict):
    pass


@with_config(_STRICT)
class _Interface(TypedDict):
    interface: str


@with_config(_STRICT)
class _Now(TypedDict):
    clock: str
    to: NotRequired[str | None]


@with_config(_STRICT)
class _Convert(TypedDict):
    clock: str
    stamps: list[Any]  # read below, so that an error can give the index
    to: NotRequired[str | None]
    near_ns: NotRequired[str | None]
    within_ns: NotRequired[str | None]
    settle: NotRequired[bool | None]


@with_config(_STRICT)
class _ToStamp(TypedDict):
    clock: str
    times_ns: list[str]


class Methods:
    def __init__(self, supervisor: Supervisor, history: HistoryThread, utc: UtcThread) -> None:
        self._supervisor, self._history, self._utc = supervisor, history, utc
        self._turn = asyncio.Lock()
        methods: list[tuple[str, Any, Callable[[Any, bool], Replies]]] = [
            (f"{CLOCKS}.Convert", _Convert, self._convert),
            (f"{CLOCKS}.ToStamp", _ToStamp, self._to_stamp),
            (f"{CLOCKS}.Now", _Now, self._now),
            (f"{CLOCKS}.List", _Nothing, self._list),
            (f"{CLOCKS}.Watch", _Nothing, self._watch),
            (f"{SERVICE}.GetInfo", _Nothing, _get_info),
            (f"{SERVICE}.GetInterfaceDescription", _Interface, _get_description),
        ]
        self._methods = {
            name: (TypeAdapter(shape).validator.validate_python, method)
            for name, shape, method in methods
        }

    def answer(self, message: bytes) -> Replies:
        try:
            call = varlink.read_call(message)
            if call is None:
                return b""  # no method changes anything, so there is nothing to do
            if call["method"] not in self._methods:
                raise _not_found(call["method"])
            validate, method = self._methods[call["method"]]
            return method(validate(call.get("parameters") or {}), bool(call.get("more")))
        except ValidationError as error:
            return varlink.refusal_for(error).reply
        except NoSuchClock as error:
            return Refusal(f"{CLOCKS}.NoSuchClock", clock=error.clock, known=error.known).reply
        except Refusal as refusal:
            return refusal.reply

    def _convert(self, parameters: _Convert, more: bool) -> Replies:
        clock = self._supervisor.find(parameters["clock"])
        stamps = _read_stamps(parameters["stamps"])
        near_ns = _read_ns("near_ns", parameters.get("near_ns"))
        within_ns = _read_ns("within_ns", parameters.get("within_ns"))
        if within_ns is not None and (near_ns is None or within_ns < 0):
            raise varlink.invalid_parameter("within_ns")
        options = near_ns, within_ns, parameters.get("to") or "realtime"
        if parameters.get("settle"):
            _times(clock, stamps[:1], *options)  # a wrong timescale is refused with no wait
            return _settle(clock, partial(_times, clock, array("Q", stamps), *options), self._turn)
        return _times_reply(_times(clock, stamps, *options))

    def _to_stamp(self, parameters: _ToStamp, more: bool) -> bytes:
        store, texts = self._supervisor.find(parameters["clock"]).store, parameters["times_ns"]
        if len(texts) > MAX_STAMPS_PER_CALL:
            raise Refusal(f"{CLOCKS}.TooManyStamps", limit=MAX_STAMPS_PER_CALL)
        times_ns = [_parse_ns("times_ns", text) for text in texts]
        if store is None:
            stamps = [lookup.no_stamp(Status.NOT_READY)] * len(times_ns)
        else:
            stamps = [lookup.to_stamp(store, time_ns) for time_ns in times_ns]
        return varlink.reply(stamps=[*map(stamp_fields, stamps)])

    def _now(self, parameters: _Now, more: bool) -> Replies:
        clock, to = self._supervisor.find(parameters["clock"]), parameters.get("to") or "realtime"
        if to not in SYSTEM_TIMESCALES:
            reason = "Now gives realtime or utc; for any other timescale, convert its stamp"
            raise Refusal(f"{CLOCKS}.TimescaleUnavailable", to=to, reason=reason)
        return _next_burst(clock, to)

    def _list(self, parameters: _Nothing, more: bool) -> bytes:
        return varlink.reply(clocks=self._clocks(), utc=self._utc.describe())

    def _watch(self, parameters: _Nothing, more: bool) -> Replies:
        return self._changes() if more else self._list(parameters, more)

    async def _changes(self) -> AsyncIterator[bytes]:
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
        self._supervisor.refresh()
        faults = self._history.faults
        return [
            clock.describe(faults.get(clock.name, "")) for clock in self._supervisor.clocks.values()
        ]


def _read_stamps(texts: list[Any]) -> list[int]:
    if len(texts) > MAX_STAMPS_PER_CALL:
        raise Refusal(f"{CLOCKS}.TooManyStamps", limit=MAX_STAMPS_PER_CALL)
    stamps: list[int] = []
    try:
        for text in texts:
            if not isinstance(text, str):
                raise InvalidStamp("send each stamp as a string, since JSON numbers get rounded")
            stamps.append(parse_stamp(text))
    except InvalidStamp as error:
        raise Refusal(f"{CLOCKS}.InvalidStamp", index=len(stamps), reason=str(error)) from None
    return stamps


def _read_ns(name: str, text: str | None) -> int | None:
    return None if text is None else _parse_ns(name, text)


def _parse_ns(name: str, text: str) -> int:
    if not _NS.fullmatch(text) or not -(2**63) <= int(text) < 2**63:
        raise varlink.invalid_parameter(name)
    return int(text)


def _times(
    clock: SupervisedClock,
    stamps: Sequence[int],
    near_ns: int | None,
    within_ns: int | None,
    to: str,
) -> Sequence[Time]:
    reader = clock.reader
    # With near_ns a reader still gives settled answers, whose values a jump may have repeated.
    if reader is None or (near_ns is not None and _is_suspect(clock)):
        return [no_time(Status.NOT_READY)] * len(stamps)
    try:
        if len(stamps) == 1 and near_ns is None and to in SYSTEM_TIMESCALES:
            return [reader.convert(stamps[0], to=to)]
        return reader.convert_many(stamps, near_ns=near_ns, within_ns=within_ns, to=to)
    except NoTime as error:
        return [no_time(error.status)]
    except TimescaleUnavailable as error:
        raise Refusal(f"{CLOCKS}.TimescaleUnavailable", to=to, reason=str(error)) from None


def _is_suspect(clock: SupervisedClock) -> bool:
    snapshot = clock.snapshot()
    return bool(snapshot and shared.is_suspect(snapshot))


async def _settle(
    clock: SupervisedClock, convert: Callable[[], Sequence[Time]], turn: asyncio.Lock
) -> AsyncIterator[bytes]:
    loop = asyncio.get_running_loop()
    await _new_burst(clock)
    wait_s = max(WAIT_S, WAITING_INTERVALS * clock.interval_ns / 1e9)
    deadline_s, seen = loop.time() + wait_s, -1
    while True:
        snapshot = clock.snapshot()
        progress, is_late = snapshot.state.count if snapshot else 0, loop.time() >= deadline_s
        if progress != seen or is_late:
            # All who wait are woken by the same segment, so let others be served between them.
            async with turn:
                await asyncio.sleep(0)
                seen, times = progress, convert()
                is_done = is_late or not any(may_change(time.status) for time in times)
                reply = _times_reply(times) if is_done else b""
                del times  # many may be waiting, and each would hold a list of answers
            if reply:
                yield reply
                return
        await asyncio.sleep(SETTLE_POLL_S)


async def _new_burst(clock: SupervisedClock) -> None:
    """Wait for a burst that began after this call, unless none is coming."""
    if clock.store:
        wait = shared.BurstWait(clock.store.finder)
        while wait.outcome(is_sampled=clock.state != ClockState.LOST) is None:
            await asyncio.sleep(BURST_POLL_S)


async def _next_burst(clock: SupervisedClock, to: str) -> AsyncIterator[bytes]:
    loop = asyncio.get_running_loop()
    deadline_s, asked_ns = loop.time() + WAIT_S, raw_ns()
    stamp, time = 0, None
    while time is None and loop.time() < deadline_s:
        await asyncio.sleep(BURST_POLL_S)
        snapshot = clock.snapshot()
        # The margin is for a burst that was under way when we were asked.
        if snapshot and snapshot.state.newest_raw_ns > asked_ns + clock.interval_ns // 16:
            stamp = snapshot.state.newest_stamp
            [time] = _times(clock, [stamp], snapshot.state.newest_ns, None, to)
    time = time or no_time(
        Status.STALE if clock.snapshot() and clock.state == ClockState.LOST else Status.NOT_READY
    )
    yield f'{{"parameters":{{"stamp":"{stamp}","time":{_time_json(time)}}}}}\0'.encode()


def _time_json(time: Time) -> str:
    """By hand, as `json` would take longer than all the rest of a call."""
    status = time.status
    if status > Status.STEPPED:
        return f'{{"time_ns":null,"bound_ns":null,"status":"{STATUS_WORDS[status]}","epoch":null}}'
    return (
        f'{{"time_ns":"{time.time_ns}","bound_ns":{time.bound_ns},'
        f'"status":"{STATUS_WORDS[status]}","epoch":{time.epoch}}}'
    )


def _times_reply(times: Sequence[Time]) -> bytes:
    return f'{{"parameters":{{"times":[{",".join(map(_time_json, times))}]}}}}\0'.encode()


def _get_info(parameters: _Nothing, more: bool) -> bytes:
    return varlink.reply(
        vendor="phcsyncd",
        product="phcsyncd",
        version=__version__,
        url="",
        interfaces=[SERVICE, CLOCKS],
    )


def _get_description(parameters: _Interface, more: bool) -> bytes:
    name = parameters["interface"]
    if name not in (SERVICE, CLOCKS):
        raise Refusal(f"{SERVICE}.InterfaceNotFound", interface=name)
    return varlink.reply(description=Path(__file__).with_name(f"{name}.varlink").read_text())


def _not_found(method: str) -> Refusal:
    interface, _, _ = method.rpartition(".")
    if interface in (SERVICE, CLOCKS):
        return Refusal(f"{SERVICE}.MethodNotFound", method=method)
    return Refusal(f"{SERVICE}.InterfaceNotFound", interface=interface)
