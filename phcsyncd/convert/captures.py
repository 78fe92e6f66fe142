"""Converts a capture, as a stream: which clock stamped each interface, and in what unit."""

import operator
from array import array
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.clock.store import Store
from phcsyncd.columns import Column
from phcsyncd.convert.converter import Conversion, Converter
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.codec import CaptureFormat, Interface
from phcsyncd.formats.input_file import InputFile

#: Counts that, read as time, fall in 2015 to 2100 are unlikely to be ticks.
_PLAUSIBLE_DATES_NS = range(1_420_070_400 * 10**9, 4_102_444_800 * 10**9)
#: A smaller PHC offset can't be told from the reordering that several queues cause.
_LEAST_TELLING_OFFSET_NS = 10**7


class CaptureClocks(NamedTuple):
    #: By an interface's number or name, or "" for all others. One with none has system time.
    stores: Mapping[str, Store]
    #: "time" or "ticks"; None is time for a PHC and ticks for any other clock.
    stamps: str | None = None
    #: The user vouches that no software stamps are mixed in.
    all_hardware: bool = False


def convert_capture(
    file: InputFile, codec: CaptureFormat, clocks: CaptureClocks, how: Conversion, tally: Tally
) -> Iterator[bytes | bytearray]:
    unused, labels = set(clocks.stores) - {""}, set()

    def declare(interface: Interface) -> "_Port | None":
        labels.add(label := interface.name or str(interface.number))
        for key in (str(interface.number), interface.name, ""):
            if store := clocks.stores.get(key):
                unused.discard(key)
                return _Port(store, clocks, Converter(store, how, tally))
        if interface.is_sole:
            raise Error(f"{file.name} has one interface, numbered 0; give --clock NAME")
        tally.note(f"interface {label} has no --clock, so its times are as they were")
        return None

    # Weak, so that a capture of many sections keeps only those that its codec does.
    ports: WeakKeyDictionary[Interface, _Port | None] = WeakKeyDictionary()
    for packets in codec.read(file, tally.reject):
        answers = {}
        for interface, column in packets.columns.items():
            if interface not in ports:
                ports[interface] = declare(interface)
            if (port := ports[interface]) and column.values:
                answers[interface] = port.convert(interface, column)
        yield from packets.render(answers)
    if unused:
        raise Error(
            f"{file.name} has no interface {min(unused)}; it has {', '.join(sorted(labels))}"
        )


class _Packet(NamedTuple):
    stamp: int
    time_ns: int


class _Port:
    """Converts one interface's packets."""

    def __init__(self, store: Store, clocks: CaptureClocks, converter: Converter) -> None:
        self._name, self._converter, is_phc = store.name, converter, store.is_phc()
        self._is_time = clocks.stamps == "time" if clocks.stamps else is_phc
        self._is_guess = not (clocks.stamps or is_phc)
        self._may_be_mixed = is_phc and not clocks.all_hardware
        self._last: _Packet | None = None

    def convert(self, interface: Interface, column: Column) -> Times:
        if self._is_guess and interface.as_ns(column.values[0]) in _PLAUSIBLE_DATES_NS:
            raise Error(
                f"interface {interface.number}'s stamps look like dates, but {self._name} counts "
                f"cycles; for PHC time give --clock {self._name}.phc, and if they really are "
                "ticks, --stamps ticks"
            )
        self._is_guess = False
        if self._is_time and not interface.counts_ns:
            column = column._replace(values=array("Q", map(interface.as_ns, column.values)))
        times = self._converter.convert(column)
        if self._may_be_mixed:
            self._refuse_mixture(column, times)
        return times

    def _refuse_mixture(self, column: Column, times: Times) -> None:
        stamps = column.values
        last, self._last = self._last, _Packet(stamps[-1], times.time_ns[-1])
        if (last is None or last.stamp <= stamps[0]) and all(map(operator.le, stamps, stamps[1:])):
            return
        for row, packet in enumerate(map(_Packet, stamps, times.time_ns)):
            if last and packet.stamp < last.stamp and _seems_software(last, packet):
                raise Error(
                    f"{column.where(row)}: it goes back by {(last.stamp - packet.stamp) / 1e9:.3f} "
                    "s, about the PHC's offset, so hardware and software stamps seem mixed, and "
                    "nothing tells which is which; split the capture by direction, or give "
                    "--all-hardware"
                )
            last = packet


def _seems_software(last: _Packet, packet: _Packet) -> bool:
    """Among PHC stamps, a software one shows as a jump back by about the PHC's offset."""
    known = last if packet.time_ns == NO_TIME else packet
    offset_ns, back_ns = abs(known.stamp - known.time_ns), last.stamp - packet.stamp
    is_phc_step = NO_TIME != last.time_ns <= packet.time_ns
    return not is_phc_step and _LEAST_TELLING_OFFSET_NS < offset_ns < 2 * back_ns < 4 * offset_ns
