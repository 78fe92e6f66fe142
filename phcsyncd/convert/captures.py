"""Converts a capture, as a stream: which clock stamped each interface, and in what unit."""

from array import array
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

from phcsyncd.alignment.names import SYSTEM_CLOCK, host_of, is_system_clock
from phcsyncd.answers import NO_BOUND
from phcsyncd.clock.lookup import axis_of
from phcsyncd.clock.store import Store
from phcsyncd.columns import Column
from phcsyncd.convert import provenance
from phcsyncd.convert.converter import Conversion, Converter
from phcsyncd.convert.mixtures import HardwareCheck, SoftwareCheck
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.codec import (
    NO_DIRECTION,
    SENT,
    CaptureFormat,
    Dates,
    Interface,
    Packets,
    Piece,
    Remarks,
)
from phcsyncd.formats.input_file import InputFile
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.stamps import PLAUSIBLE_DATES_NS

_NO_DIRECTIONS = (
    "the capture does not say which packets were sent, so all were taken to have hardware stamps; "
    "to leave sent ones out, capture with `tcpdump -Q in`"
)
_COARSE = (
    "the capture has its stamps only to {} ns, so its times are no better; next time capture with "
    "`tcpdump --time-stamp-precision nano`"
)
_KEPT = (
    "sent packets keep their times, as Linux stamps them by the system clock; "
    "if the NIC stamped these, give --all-hardware"
)


class CaptureClocks(NamedTuple):
    #: By an interface's number or name, or "" for all others. One with none has system time.
    stores: Mapping[str, Store]
    #: "time" or "ticks"; None is time for a PHC and ticks for any other clock.
    stamps: str | None = None
    #: The user vouches that no software stamps are mixed in.
    all_hardware: bool = False


class Patch(NamedTuple):
    """What is to be written over an earlier part of the output."""

    offset: int
    data: bytes


def convert_capture(
    file: InputFile,
    codec: CaptureFormat,
    clocks: CaptureClocks,
    how: Conversion,
    tally: Tally,
    suffix: str = "",
    patches: list[Patch] | None = None,
) -> Iterator[Piece]:
    """`suffix` is the output's. If that can be written over, give a list for what is to be."""
    for aligned in (store.aligned for store in clocks.stores.values()):
        if aligned and not aligned.heading.is_realtime:
            raise Error(
                f"a capture holds dates, but the alignment's times are {axis_of(aligned.heading)}; "
                "align with the hosts' --history, or make a table with `tshark -T fields` and "
                "convert that"
            )
    ports, room = _Ports(file.name, clocks, how, tally), provenance.BOUND_TO_COME.encode()
    names = {key: provenance.clock_of(store) for key, store in clocks.stores.items()}

    def closing() -> str:
        return provenance.of_capture(names, how.to, provenance.worst(ports.worst_bound_ns))

    remarks = Remarks(
        provenance.of_capture(names, how.to, provenance.BOUND_TO_COME),
        ports.remark_on,
        closing if patches is None else str,
    )
    pieces = chain.from_iterable(
        packets.render(ports.convert(packets))
        for packets in codec.read(file, suffix, remarks, tally.reject)
    )
    yield (header := next(pieces))
    yield from pieces
    ports.finish()
    if patches is not None and room in header:
        worst = provenance.worst(ports.worst_bound_ns).encode().ljust(len(room))
        patches.append(Patch(header.rindex(room), worst))


class _Ports:
    """Gives each interface its clock."""

    def __init__(
        self, file_name: str, clocks: CaptureClocks, how: Conversion, tally: Tally
    ) -> None:
        self._file_name, self._clocks, self._how, self._tally = file_name, clocks, how, tally
        self._unused = set(clocks.stores) - {""}
        self._labels: set[str] = set()
        self._unclocked: dict[str, None] = {}
        # Weak, so that a capture of many sections keeps only those that its codec does.
        self._ports: WeakKeyDictionary[Interface, _Port | None] = WeakKeyDictionary()
        self._suspicious: set[SoftwareCheck] = set()
        self.worst_bound_ns = -1

    def convert(self, packets: Packets) -> dict[Interface, Dates]:
        answers = {}
        for interface, column in packets.columns.items():
            if interface not in self._ports:
                self._ports[interface] = self._declare(interface)
            if (port := self._ports[interface]) and column.values:
                answers[interface] = port.convert(interface, packets)
                self.worst_bound_ns = max(self.worst_bound_ns, port.worst_bound_ns)
                if port.software_check.suspect:
                    self._suspicious.add(port.software_check)
        return answers

    def remark_on(self, interface: Interface) -> str:
        port = self._ports[interface]
        return (
            provenance.of_interface(provenance.clock_of(port.store), self._how.to) if port else ""
        )

    def finish(self) -> None:
        if self._unused:
            labels = ", ".join(sorted(self._labels))
            raise Error(f"{self._file_name} has no interface {min(self._unused)}; it has {labels}")
        for check in self._suspicious:
            check.finish()
        # These come last, as only so many notes are shown.
        for label in self._unclocked:
            self._tally.note(f"interface {label} has no --clock, so its times are as they were")

    def _declare(self, interface: Interface) -> "_Port | None":
        self._labels.add(label := interface.name or str(interface.number))
        for key in (str(interface.number), interface.name, ""):
            if store := self._clocks.stores.get(key):
                self._unused.discard(key)
                provenance.refuse_converted(self._file_name, label, interface.comments, store)
                return _Port(store, self._clocks, self._how, self._tally)
        if interface.is_sole:
            raise Error(f"{self._file_name} has one interface, numbered 0; give --clock NAME")
        self._unclocked[label] = None
        return None


def _share_host(name: str, other: str) -> bool:
    return (host_of(name) or name) == (host_of(other) or other)


class _Port:
    """Converts one interface's packets."""

    def __init__(self, store: Store, clocks: CaptureClocks, how: Conversion, tally: Tally) -> None:
        self.name, self._to, self._tally, is_phc = store.name, how.to, tally, store.is_phc()
        self.store, self._converter = store, Converter(store, how, tally)
        self._is_time = clocks.stamps == "time" if clocks.stamps else is_phc
        self._is_guess = not (clocks.stamps or is_phc)
        # A system clock stamps both directions, so nothing can be mixed in.
        self._is_unmixed = clocks.all_hardware or is_system_clock(store.name)
        self._hardware_check = HardwareCheck() if is_phc and not self._is_unmixed else None
        self.software_check, self.worst_bound_ns = SoftwareCheck(), -1

    def convert(self, interface: Interface, packets: Packets) -> Dates:
        column = packets.columns[interface]
        directions = b"" if self._is_unmixed else packets.directions.get(interface, b"")
        are_sent = self._sent_by_software(interface, column, directions)
        may_be_sent = not directions or NO_DIRECTION in directions
        counts = column.values
        if self._is_time:
            column = column._replace(values=interface.all_as_ns(counts))
        if any(are_sent):
            dates = self._convert_received(interface, column, counts, are_sent, may_be_sent)
            self.software_check.add(column.values, dates.times_ns, column.where, are_sent)
            return dates
        dates = self._convert_all(interface, column, may_be_sent)
        if directions.count(NO_DIRECTION) < len(directions):
            rows = array("I", [0, len(counts) - 1])  # only these can be next to a sent packet
            ends, times_ns = column.take(rows), bulk.take(dates.times_ns, rows)
            self.software_check.add(ends.values, times_ns, ends.where, [False, False])
        return dates

    def _sent_by_software(
        self, interface: Interface, column: Column, directions: bytes
    ) -> list[bool]:
        """Linux stamps a sent packet as it hands it to the driver, so by the system clock."""
        if SENT not in directions:
            return []
        return [
            direction == SENT and (self._is_time or interface.as_ns(count) in PLAUSIBLE_DATES_NS)
            for direction, count in zip(directions, column.values, strict=True)
        ]

    def _convert_received(
        self,
        interface: Interface,
        column: Column,
        counts: Integers,
        are_sent: list[bool],
        may_be_sent: bool,
    ) -> Dates:
        if self._to != "realtime":
            raise Error(
                f"{column.where(are_sent.index(True))}: it was sent, so its stamp is the system "
                f"clock's, and can't be given as {self._to}; leave out --to, or split the capture "
                "by direction, or give --all-hardware"
            )
        aligned = self.store.aligned
        if aligned and not _share_host(self.name, aligned.heading.reference):
            raise Error(
                f"{column.where(are_sent.index(True))}: it was sent, so its stamp is its own "
                "host's system clock's, and not the reference's; split the capture by direction, "
                f"and give the sent part --clock HOST/{SYSTEM_CLOCK}; or give --all-hardware"
            )
        rows = array("I", [row for row, is_sent in enumerate(are_sent) if not is_sent])
        self._tally.note(_KEPT)
        times_ns, statuses = (
            bulk.view(bytearray(interface.all_as_ns(counts)), "q"),
            bytearray(len(counts)),
        )
        if rows:
            dates = self._convert_all(interface, column.take(rows), may_be_sent)
            for row, time_ns, status in zip(rows, *dates, strict=True):
                times_ns[row], statuses[row] = time_ns, status
        return Dates(times_ns, bytes(statuses))

    def _convert_all(self, interface: Interface, column: Column, may_be_sent: bool) -> Dates:
        if self._is_guess and interface.as_ns(column.values[0]) in PLAUSIBLE_DATES_NS:
            raise Error(
                f"interface {interface.number}'s stamps look like dates, but {self.name} counts "
                f"cycles; for PHC time give --clock {self.name}.phc, and if they really are "
                "ticks, --stamps ticks"
            )
        self._is_guess = False
        times = self._converter.convert(column)
        dates = Dates(times.time_ns, times.status.tobytes())
        if (bounds := bulk.outline(times.bound_ns, NO_BOUND)).present:
            lost_ns = interface.lost_ns * self._is_time
            self.worst_bound_ns = max(self.worst_bound_ns, bounds.most + lost_ns)
            if lost_ns:
                self._tally.note(_COARSE.format(lost_ns))
        if self._hardware_check:
            self._hardware_check.add(column.values, dates.times_ns, column.where, may_be_sent)
            if may_be_sent and self._hardware_check.is_offset_telling:
                self._tally.note(_NO_DIRECTIONS)
        return dates
