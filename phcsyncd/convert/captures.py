"""Converts a capture, as a stream: which clock stamped each interface, and in what unit.

What a converted capture says of its conversion, and how that is noticed later.

pcapng says it in comments. Classic pcap has room only for a mark in its header.
"""

import re
from array import array
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

from phcsyncd import __version__
from phcsyncd.answers import NO_BOUND, Times
from phcsyncd.columns import Column
from phcsyncd.convert.converter import Conversion, Converter, Stamps, convert_batch
from phcsyncd.convert.sent_packets import AddressHistory, Directions, OrderCheck, check_last_write
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error, printable
from phcsyncd.formats.codec import (
    CaptureFormat,
    Dates,
    Interface,
    Packets,
    Piece,
    Remarks,
)
from phcsyncd.formats.input_file import InputFile
from phcsyncd.history.names import SYSTEM_CLOCK, host_of, is_system_clock
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.reader.lookup import TIMESCALES, axis_of
from phcsyncd.reader.store import Store
from phcsyncd.stamps import PLAUSIBLE_DATES_NS

#: It is written over where the output allows, so it is longer than any bound.
BOUND_TO_COME = "the worst bound is in the last block's comment"

_ON_INTERFACE = re.compile(r"Converted by phcsyncd \S+ from the clock (?P<clock>.+) to (?P<to>\w+)")
#: A mark is these letters, and then the first letter of the timescale.
_MARK_PREFIX = b"phc"
_UNNAMED = "that its pcap file did not name"


def mark_of(to: str) -> int:
    return int.from_bytes(_MARK_PREFIX + to[:1].encode(), "big")


def comments_of_mark(mark: int) -> list[str]:
    """Return the interface's comment that says the same as a pcap's mark, if it is one."""
    if not mark.to_bytes(4, "big").startswith(_MARK_PREFIX):
        return []
    to = next((to for to in TIMESCALES if mark_of(to) == mark), "unknown")
    return [f"Converted by phcsyncd earlier from the clock {_UNNAMED} to {to}"]


def clock_of(store: Store) -> str:
    """An aligned clock's times are another host's, so it says whose."""
    if not store.aligned:
        return store.name
    heading = store.aligned.heading
    assumed = ", with bounds that are only assumed" * heading.is_assumed
    return printable(f"{store.name:.400} (aligned to {heading.reference:.400}{assumed})")


def of_interface(clock: str, to: str) -> str:
    return f"Converted by phcsyncd {__version__} from the clock {clock} to {to}"


def of_capture(clocks: Mapping[str, str], to: str, bound: str) -> str:
    """`clocks` are by interface, or "" for all others."""
    names = ", ".join(
        f"{name} for interface {key}" if key else name for key, name in clocks.items()
    )
    return f"{of_interface(names, to)}; {bound}"


def worst_bound_text(bound_ns: int) -> str:
    return f"worst bound {bound_ns} ns" if bound_ns >= 0 else "no packet got a time"


def refuse_converted(file_name: str, label: str, interface: Interface, store: Store) -> bool:
    """Refuse to convert an interface twice, unless it holds PHC time and `store` is a PHC.

    Return whether it is such an interface, all of whose times are known to be the PHC's.
    """
    earlier = [match for text in interface.comments if (match := _ON_INTERFACE.fullmatch(text))]
    if earlier and not (earlier[-1]["to"] == "phc" and store.is_phc()):
        clock, to = earlier[-1].group("clock", "to")
        if clock == _UNNAMED:
            raise Error(
                f"{file_name} is already converted, to {to:.16}; convert the original capture"
            )
        raise Error(
            f"interface {label} of {file_name} is already converted, from the clock "
            f"{clock:.80} to {to:.16}; convert the original capture, "
            "or give only its other interfaces a clock, with --clock INTERFACE=NAME"
        )
    return bool(earlier)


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
    ports, room = _Ports(file.name, clocks, how, tally), BOUND_TO_COME.encode()
    names = {key: clock_of(store) for key, store in clocks.stores.items()}

    def closing() -> str:
        return of_capture(names, how.to, worst_bound_text(ports.worst_bound_ns))

    remarks = Remarks(
        of_capture(names, how.to, BOUND_TO_COME),
        ports.remark_on,
        closing if patches is None else str,
        mark_of(how.to),
        comments_of_mark,
    )
    pieces = chain.from_iterable(
        packets.render(ports.convert(packets))
        for packets in codec.read(file, suffix, remarks, tally.reject)
    )
    yield (header := next(pieces))
    yield from pieces
    ports.finish()
    if patches is not None and room in header:
        worst = worst_bound_text(ports.worst_bound_ns).encode().ljust(len(room))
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
        self._addresses = {key: AddressHistory(store) for key, store in clocks.stores.items()}
        #: The last hardware stamp of each clock and interface, to compare with the file's date.
        self._last_stamps: dict[tuple[Store, int], int] = {}
        #: Interfaces of which it is not yet known which of their NIC's ports they are.
        self._unconfirmed: set[Directions] = set()
        #: By clock and interface number, so that a log goes on from one section to the next.
        self._converters: dict[tuple[Store, int], Converter] = {}
        self._log = how.new_log(tally)
        self.worst_bound_ns = -1

    def convert(self, packets: Packets) -> dict[Interface, Dates]:
        prepared: dict[Interface, tuple[_Port, _Prepared]] = {}
        for interface, column in packets.columns.items():
            if interface not in self._ports:
                self._ports[interface] = self._declare(interface)
            if (port := self._ports[interface]) and column.values:
                prepared[interface] = port, port.prepare(interface, packets)
        shares = [its.received for _, its in prepared.values() if its.received]
        converted = iter(convert_batch(self._log, shares) if shares else ())
        answers = {}
        for interface, (port, its) in prepared.items():
            answers[interface] = port.date(interface, its, its.received and next(converted))
            self.worst_bound_ns = max(self.worst_bound_ns, port.worst_bound_ns)
            self._keep_for_the_end(interface, port)
        return answers

    def _keep_for_the_end(self, interface: Interface, port: "_Port") -> None:
        """Keep what `finish` checks. Until then, piped output from a file is held back."""
        if port.needs_date_check and port.last_stamp:
            self._last_stamps[port.store, interface.number] = port.last_stamp
        if port.directions.is_port_unconfirmed:
            self._unconfirmed.add(port.directions)
        if (self._last_stamps or self._unconfirmed) and self._how.written_ns():
            self._tally.doubters.add(self)

    def remark_on(self, interface: Interface) -> str:
        port = self._ports[interface]
        return of_interface(clock_of(port.store), self._how.to) if port else ""

    def finish(self) -> None:
        if self._unused:
            labels = ", ".join(sorted(self._labels))
            raise Error(f"{self._file_name} has no interface {min(self._unused)}; it has {labels}")
        for directions in self._unconfirmed:
            directions.finish()
        if written_ns := self._how.written_ns():
            for (store, _), stamp in self._last_stamps.items():
                check_last_write(self._file_name, store, stamp, written_ns)
        self._tally.doubters.discard(self)
        # These come last, as only so many notes are shown.
        for label in self._unclocked:
            self._tally.note(f"interface {label} has no --clock, so its times are as they were")

    def _declare(self, interface: Interface) -> "_Port | None":
        self._labels.add(label := interface.name or str(interface.number))
        name = interface.name or self._port_given_for(interface)
        for key in (str(interface.number), name, ""):
            if store := self._clocks.stores.get(key):
                self._unused.discard(key)
                is_phc_time = refuse_converted(self._file_name, label, interface, store)
                directions = Directions(
                    self._addresses[key],
                    name,
                    is_one_clock=is_phc_time or is_system_clock(store.name),
                    all_hardware=self._clocks.all_hardware,
                )
                if (lane := (store, interface.number)) not in self._converters:
                    self._converters[lane] = Converter(store, self._how, self._tally)
                converter, to = self._converters[lane], self._how.to
                return _Port(store, converter, directions, self._clocks, to, self._tally)
        if interface.is_sole:
            raise Error(f"{self._file_name} has one interface, numbered 0; give --clock NAME")
        self._unclocked[label] = None
        return None

    def _port_given_for(self, interface: Interface) -> str:
        """Classic pcap does not name its interface, so --clock PORT=NAME may say which it was."""
        if interface.number or len(self._addresses) != 1:
            return ""
        [(key, addresses)] = self._addresses.items()
        return key if key and addresses.has_port(key) else ""


def _share_host(name: str, other: str) -> bool:
    return (host_of(name) or name) == (host_of(other) or other)


class _Prepared(NamedTuple):
    """One interface's packets, sorted by who stamped them."""

    column: Column
    #: What each packet's stamp is as a date, and whether the packet was sent.
    dates_ns: Integers
    are_sent: bytes
    #: The stamps to convert, if any packet was received.
    received: Stamps | None
    #: The received packets and the sent ones, if any was sent.
    groups: bulk.Groups | None


class _Port:
    """Converts one interface's packets."""

    def __init__(
        self,
        store: Store,
        converter: Converter,
        directions: Directions,
        clocks: CaptureClocks,
        to: str,
        tally: Tally,
    ) -> None:
        self.name, self._to, self._tally, is_phc = store.name, to, tally, store.is_phc()
        self.store, self._converter = store, converter
        self.directions, self._order_check = directions, OrderCheck()
        self._is_time = clocks.stamps == "time" if clocks.stamps else is_phc
        self._is_guess = not (clocks.stamps or is_phc)
        #: Whether its times are on the axis of its own host's system clock.
        self._is_local = not store.aligned or _share_host(
            self.name, store.aligned.heading.reference
        )
        #: Whether the file's date can show that the stamps are the system clock's.
        self.needs_date_check = self._is_time and self._is_local and not directions.is_one_clock
        self.last_stamp, self.worst_bound_ns = 0, -1

    def prepare(self, interface: Interface, packets: Packets) -> _Prepared:
        column, rows = packets.columns[interface], packets.rows.get(interface)
        as_dates = column._replace(values=interface.all_as_ns(column.values))
        are_sent = self.directions.find_sent(interface, packets, as_dates, self._is_time)
        received = column = as_dates if self._is_time else column
        groups = None
        if 1 in are_sent:
            self._check_sent(column, are_sent)
            groups = bulk.group_rows(array("I", memoryview(are_sent)), 2)
            if 0 not in groups.rows:
                return _Prepared(column, as_dates.values, are_sent, None, groups)
            received = column.take(own := groups.rows[0])
            rows = own if rows is None else bulk.take(rows, own)
        self._check_ticks(interface, received)
        self.last_stamp = received.values[-1]
        stamps = Stamps(self._converter, received, rows)
        return _Prepared(column, as_dates.values, are_sent, stamps, groups)

    def date(self, interface: Interface, packets: _Prepared, times: Times | None) -> Dates:
        """`times` are those of the received packets. Sent ones keep the times that they have."""
        dates = Dates(times.time_ns, times.status.tobytes()) if times else Dates(array("q"), b"")
        if times and (bounds := bulk.outline(times.bound_ns, NO_BOUND)).present:
            lost_ns = interface.lost_ns * self._is_time
            self.worst_bound_ns = max(self.worst_bound_ns, bounds.most + lost_ns)
            if lost_ns:
                self._tally.note(_COARSE.format(lost_ns))
        if packets.groups:
            rows, places = packets.groups
            times_ns = bytes(dates.times_ns) + bulk.take(packets.dates_ns, rows[1]).tobytes()
            statuses = bulk.take(dates.statuses + bytes(len(rows[1])), places).tobytes()
            dates = Dates(bulk.take(bulk.view(times_ns, "q"), places), statuses)
        if self._is_time:
            self._order_check.add(packets.column, dates.times_ns, packets.are_sent)
        return dates

    def _check_sent(self, column: Column, are_sent: bytes) -> None:
        if self._to != "realtime":
            raise Error(
                f"{column.where(are_sent.index(1))}: it was sent, so its stamp is the system "
                f"clock's, and can't be given as {self._to}; leave out --to, or split the capture "
                "by direction, or give --all-hardware"
            )
        if not self._is_local:
            raise Error(
                f"{column.where(are_sent.index(1))}: it was sent, so its stamp is its own "
                "host's system clock's, and not the reference's; split the capture by direction, "
                f"and give the sent part --clock HOST/{SYSTEM_CLOCK}; or give --all-hardware"
            )
        self._tally.note(_KEPT)

    def _check_ticks(self, interface: Interface, column: Column) -> None:
        if self._is_guess and interface.as_ns(column.values[0]) in PLAUSIBLE_DATES_NS:
            raise Error(
                f"interface {interface.number}'s stamps look like dates, but {self.name} counts "
                f"cycles; for PHC time give --clock {self.name}.phc, and if they really are "
                "ticks, --stamps ticks"
            )
        self._is_guess = False
