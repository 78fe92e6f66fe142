"""Finds the packets of a capture that have the system clock's stamps, and not the NIC's.

Such packets must not be converted, but neither pcap nor pcapng records which clock stamped a
packet. There are two cases.

Linux gives a capture the NIC's stamp only for a packet that was received. `Directions` finds the
sent packets, from their pcapng flags or cooked headers, or else by comparing their Ethernet
addresses with those that the NIC's ports had at the time (`AddressHistory`).

tcpdump and dumpcap use the system clock for every packet, unless they are asked for hardware
stamps. `check_last_write` and `OrderCheck` look for signs of that, and refuse the capture.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from phcsyncd import locations
from phcsyncd.answers import NO_TIME
from phcsyncd.columns import Column, rows_with
from phcsyncd.errors import Error, printable
from phcsyncd.formats.codec import (
    FROM_ANY_DEVICE,
    NO_DIRECTION,
    RECEIVED,
    SENT,
    CaptureInterface,
    Packets,
)
from phcsyncd.native import bulk
from phcsyncd.native.bulk import NO_ADDRESS, OTHER_ADDRESS, Integers
from phcsyncd.reader import lookup
from phcsyncd.reader.history import HistoryStore
from phcsyncd.reader.shared import SharedStore
from phcsyncd.reader.store import Store
from phcsyncd.sources.addresses import AddressLog, EthernetPort, parse_ports
from phcsyncd.stamps import PLAUSIBLE_DATES_NS

#: The daemon reads the ports' addresses every 4.5 s, and the history lags by a second or two. So
#: the recorded time of a change may be wrong by up to this much.
_CHANGE_UNCERTAINTY_NS = 10 * 10**9
_FOREVER_NS = 2**64


#: How to take a capture that has hardware stamps.
_CAPTURE_HINT = "capture with `tcpdump -i PORT -j adapter_unsynced --time-stamp-precision nano`"

#: The link type of Ethernet, in pcap and pcapng.
_ETHERNET = 1
#: Tables for `bytes.translate`, which map a result of `match_addresses` to a direction. That result
#: is 0 for another host's address, a number from 1 for one of the NIC's own, or NO_ADDRESS if the
#: packet has none.
_BY_SOURCE = bytes([RECEIVED, *[SENT] * (NO_ADDRESS - 1), NO_DIRECTION])
_BY_DESTINATION = bytes([NO_DIRECTION, *[RECEIVED] * (NO_ADDRESS - 1), NO_DIRECTION])
_BY_OWN_SOURCE = bytes([NO_DIRECTION]) + _BY_SOURCE[1:]


#: A file's date can be this much earlier than its last write, because it comes from a coarse clock.
#: The second value is for file systems and archives that keep only whole or even seconds.
_DATE_TICK_NS, _WHOLE_DATE_TICK_NS = 20 * 10**6, 2 * 10**9
#: libpcap buffers packets for up to a second, so a capture's last write is within this time of its
#: last packet.
_WRITE_DELAY_NS = 2 * 10**9
#: If the PHC's offset is shorter than that delay, the file's date is weaker evidence. The capture
#: is then refused only if the converted times end earlier than the date by `_MIN_MISMATCH_NS`, plus
#: `_MISMATCH_FACTOR` times the gap that the raw times leave.
_MIN_MISMATCH_NS, _MISMATCH_FACTOR = 250 * 10**6, 15
#: A NIC's queues may hand packets to a capture out of order by this much.
_REORDERING_NS = 10 * 10**6


class AddressPeriod(NamedTuple):
    """A span of system time in which a NIC's ports may have had the given addresses."""

    since_ns: int
    until_ns: int
    #: This is empty if no address was recorded, as in the histories of 1.0.0 and 1.1.0.
    ports: list[EthernetPort]


class AddressHistory:
    """Looks up the Ethernet addresses that the ports of a clock's NIC had at a given time.

    A history stores the addresses with each run of segments, and the daemon publishes those of its
    live clocks. An alignment has none.
    """

    def __init__(self, store: Store) -> None:
        self.clock_name, self._store = store.name, store
        self._known: list[AddressPeriod] | None = None

    def during(self, since_ns: int, until_ns: int) -> list[AddressPeriod]:
        """Return the periods that overlap a span of system time.

        If none does, return the nearest period that has addresses, moved to cover the span.
        """
        periods = self._periods()
        overlapping = [p for p in periods if p.since_ns <= until_ns and since_ns <= p.until_ns]
        known = [period for period in periods if period.ports]
        if overlapping or not known:
            return overlapping
        nearest = min(known, key=lambda p: max(p.since_ns - until_ns, since_ns - p.until_ns))
        return [AddressPeriod(since_ns, until_ns, nearest.ports)]

    def has_port(self, name: str) -> bool:
        """Return whether the NIC has ever had a port of this name."""
        return any(port.name == name for period in self._periods() for port in period.ports)

    def _periods(self) -> list[AddressPeriod]:
        """Return all the periods, each extended by the uncertainty of its ends.

        Those of a live clock are read again on each call, because addresses may change while a pipe
        is being converted.
        """
        if self._known is None or isinstance(self._store, SharedStore):
            self._known = []
            for text, group in groupby(_recorded_addresses(self._store), key=lambda span: span[2]):
                starts_ns, ends_ns, _ = zip(*group, strict=True)
                since_ns = min(starts_ns) - _CHANGE_UNCERTAINTY_NS
                until_ns = max(ends_ns) + _CHANGE_UNCERTAINTY_NS
                self._known.append(AddressPeriod(since_ns, until_ns, parse_ports(text)))
        return self._known


def _recorded_addresses(store: Store) -> list[tuple[int, int, str]]:
    """Return the start, the end and the addresses of each span that was recorded, oldest first."""
    if isinstance(store, HistoryStore):
        runs = [run for run in store.runs if not run.description.is_lost]
        return sorted((r.first.time_ns, r.last.end_ns, r.description.addresses) for r in runs)
    if isinstance(store, SharedStore):
        log = AddressLog(locations.addresses_path(store.runtime_dir))
        changes = log.changes.get(store.header().identity.decode(errors="replace"), [])
        ends_ns = [*(since_ns for since_ns, _ in changes[1:]), _FOREVER_NS]
        return [(ns, end_ns, text) for (ns, text), end_ns in zip(changes, ends_ns, strict=False)]
    return []


class Directions:
    """Works out which of one interface's packets were sent, a batch at a time."""

    def __init__(
        self, addresses: AddressHistory, name: str, is_one_clock: bool, all_hardware: bool
    ) -> None:
        """Start on the interface `name`, which is "" if the capture does not name it.

        `is_one_clock` says that the given clock is known to have stamped the packets in both
        directions. `all_hardware` says that the user has stated so.
        """
        self._addresses, self._name = addresses, name
        self.is_one_clock, self._all_hardware = is_one_clock, all_hardware
        #: The ports that own every one of the NIC's addresses that the packets have shown so far.
        self._possible_ports: set[str] | None = None
        #: Whether an address that only some of the ports own has been seen as a destination, and
        #: whether one has been seen only as a source.
        self._was_addressed = self._has_one_ports_source = False
        self._port_names: list[str] = []
        #: Why the addresses don't show a packet's direction, for the error message.
        self._why_unknown = ""

    @property
    def is_port_unconfirmed(self) -> bool:
        """Return whether the packets taken as sent may have come from another port of the NIC."""
        return self._has_one_ports_source and not self._was_addressed

    def find_received(
        self, interface: CaptureInterface, packets: Packets, dates: Column, is_time: bool
    ) -> "Integers | None":
        """Return the rows of the packets that the NIC stamped, or None if it stamped them all.

        `dates` has the stamps, read as dates. If the stamps are to be converted as times
        (`is_time`), a packet of unknown direction raises `Error`. Ticks need no direction, because
        they don't look like dates.
        """
        if self.is_one_clock:
            return None
        directions = packets.directions
        stats = bulk.column_statistics(dates.values, 0)
        if not (is_time or stats.most >= PLAUSIBLE_DATES_NS.start):
            return None
        if FROM_ANY_DEVICE in directions or interface.name == "any":
            raise Error(
                f"{dates.where(max(directions.find(FROM_ANY_DEVICE), 0))}: it was captured on the "
                "`any` device or a tunnel, where the system clock stamps every packet, so its "
                f"time needs no converting; for the NIC's stamps, {_CAPTURE_HINT}"
            )
        if self._all_hardware:
            return None
        self._why_unknown = "it has no Ethernet source address"
        if NO_DIRECTION in directions and interface.link_type == _ETHERNET:
            periods = self._addresses.during(stats.least, stats.most)
            directions = self._by_address(periods, packets.places, dates.values)
            bulk.overlay(directions, packets.directions)
        if is_time and NO_DIRECTION in directions:
            raise Error(
                f"{dates.where(directions.index(NO_DIRECTION))}: nothing says whether it was sent "
                "or received, and Linux stamps sent packets with the system clock: it has no "
                f"direction flag, and {self._why_unknown}; if the NIC stamped every packet, as "
                "with `tcpdump -Q in -j adapter_unsynced`, give --all-hardware; otherwise first "
                "filter out the sent ones, with `not ether src ADDRESS`"
            )
        if SENT not in directions:
            return None
        kept_ns = range(_FOREVER_NS) if is_time else PLAUSIBLE_DATES_NS
        rows = bulk.view(bulk.rows_not_sent(directions, dates.values, kept_ns[0], kept_ns[-1]), "I")
        return rows if len(rows) < len(directions) else None

    def finish(self) -> None:
        """Refuse the capture if it has ended without showing which port it was taken on."""
        if self.is_port_unconfirmed:
            raise self._unknown_port()

    def _by_address(
        self, periods: Sequence[AddressPeriod], places: bulk.PacketPlaces, dates_ns: Integers
    ) -> bytearray:
        """Return each packet's direction as its addresses show it, or else NO_DIRECTION.

        A packet was sent if its source is one of the NIC's addresses, and was otherwise received. A
        port that forwards, as in a bridge, also sends with other hosts' addresses. There a packet
        counts as received only if its destination is one of the NIC's addresses.
        """
        clock = self._addresses.clock_name
        periods = [period._replace(ports=self._named_ports(period)) for period in periods]
        ports = [port for period in periods for port in period.ports]
        own_addresses = sorted({address for port in ports for address in port.addresses})
        if not (
            periods and all(period.ports for period in periods) and len(own_addresses) < NO_ADDRESS
        ):
            self._why_unknown = f"the address of {clock}'s port was not recorded at that time"
            return bytearray(len(dates_ns))
        destinations, sources = bulk.match_addresses(*places, b"".join(own_addresses))
        for number, address in enumerate(own_addresses, 1):
            owning = [p for p in periods if any(address in port.addresses for port in p.ports)]
            if len(owning) < len(periods):
                _mark_foreign_source(sources, number, owning, dates_ns)
            if number in sources or number in destinations:
                self._narrow_ports(address, owning, is_destination=number in destinations)
        if not any(port.forwards for port in ports):
            return sources.translate(_BY_SOURCE)
        self._why_unknown = f"{clock}'s port also sends from others' addresses, as in a bridge"
        directions = destinations.translate(_BY_DESTINATION)
        bulk.overlay(directions, sources.translate(_BY_OWN_SOURCE))
        return directions

    def _named_ports(self, period: AddressPeriod) -> list[EthernetPort]:
        """Return the port that has the interface's name, or else all the ports.

        A bond or a VLAN is not named after its port, so it may be on any of them.
        """
        return [port for port in period.ports if port.name == self._name] or period.ports

    def _narrow_ports(
        self, address: bytes, periods: Sequence[AddressPeriod], is_destination: bool
    ) -> None:
        """Rule out the ports that don't own an address that was seen in the capture.

        One clock may stamp several ports, and each port can receive what another sent. So the NIC's
        addresses in a capture must all belong to one port, and that port must be seen to receive.
        """
        ports = [port for period in periods for port in period.ports]
        if all(address in port.addresses for port in ports):
            return
        self._port_names = sorted({port.name for port in ports})
        owners = {port.name for port in ports if address in port.addresses}
        self._possible_ports = owners & (self._possible_ports or owners)
        self._was_addressed |= is_destination
        self._has_one_ports_source |= not is_destination
        if not self._possible_ports:
            raise self._unknown_port()

    def _unknown_port(self) -> Error:
        """Return the error for a capture that does not show which port it was taken on."""
        clock, names = self._addresses.clock_name, printable(", ".join(self._port_names))
        return Error(
            f"{clock} stamps several ports ({names}), and the capture does not show which it was "
            f"taken on, so its sent packets are unknown; give --clock PORT={clock}, or "
            "--all-hardware if the NIC stamped every packet"
        )


def _mark_foreign_source(
    sources: bytearray, number: int, periods: Sequence[AddressPeriod], dates_ns: Integers
) -> None:
    """Mark source address `number` as another host's, outside the periods when the NIC had it."""
    for row in list(rows_with(number, sources)):
        if not any(period.since_ns <= dates_ns[row] <= period.until_ns for period in periods):
            sources[row] = OTHER_ADDRESS


def check_last_write(file_name: str, store: Store, stamp: int, written_ns: int) -> None:
    """Refuse a capture if its last received stamp fits the file's date only when not converted.

    That shows that the stamps are the system clock's already. With hardware stamps it happens only
    by chance, if the file was written as long after its last packet as the PHC is ahead. To keep
    that chance small for small offsets, the raw stamp must fit many times better than the converted
    one.
    """
    tick_ns = _DATE_TICK_NS if written_ns % 10**9 else _WHOLE_DATE_TICK_NS
    if not -tick_ns <= written_ns - stamp <= _WRITE_DELAY_NS:
        return
    time = lookup.convert_one(store, stamp, written_ns)
    if not time.status.has_time:
        return
    raw_delay_ns, delay_ns = max(written_ns - stamp, 0), written_ns - time.time_ns
    longest_ns = min(
        _MIN_MISMATCH_NS + _MISMATCH_FACTOR * raw_delay_ns, raw_delay_ns + _WRITE_DELAY_NS
    )
    slack_ns = tick_ns + time.bound_ns
    if not -slack_ns <= delay_ns <= longest_ns + slack_ns:
        raise Error(
            f"the times in {file_name} end when it was last written, and converted they would end "
            f"{abs(delay_ns) / 1e9:.3f} s {'earlier' if delay_ns > 0 else 'later'}, so they are "
            f"the system clock's already; for the NIC's stamps, {_CAPTURE_HINT}; if the NIC did "
            "stamp them and the file's date fits by chance, `touch` the file or pipe it in"
        )


def is_sent(row: int, received_rows: "Integers | None") -> bool:
    """Return whether a packet was sent, given the result of `Directions.find_received`."""
    if received_rows is None:
        return False
    at = bisect_left(received_rows, row)
    return at == len(received_rows) or received_rows[at] != row


class _Packet(NamedTuple):
    """A packet's stamp as it was captured, its new time, and whether it was sent."""

    stamp: int
    time_ns: int
    is_sent: bool


class OrderCheck:
    """Refuses a conversion that would put a sent packet and a received one out of order.

    Packets are captured in order. If their stamps show that order and their new times do not, then
    one clock stamped both directions, and only one direction has been moved.
    """

    def __init__(self) -> None:
        self._last = _Packet(stamp=0, time_ns=NO_TIME, is_sent=False)

    def add(self, column: Column, times_ns: Integers, received_rows: "Integers | None") -> None:
        """Check a batch's new times against each other, and against the previous batch's last."""

        def packet(row: int) -> _Packet:
            return _Packet(column.values[row], times_ns[row], is_sent(row, received_rows))

        # Within the batch, only the packets at which the times go back need checking.
        rows = [0]
        if received_rows is not None:
            rows += bulk.view(bulk.rows_going_back(times_ns, _REORDERING_NS), "I")
        for row in rows:
            a, b = packet(row - 1) if row else self._last, packet(row)
            if a.is_sent == b.is_sent or NO_TIME in (a.time_ns, b.time_ns):
                continue
            if a.time_ns - b.time_ns > max(abs(a.stamp - b.stamp), _REORDERING_NS):
                raise Error(
                    f"{column.where(row)}: converted, it would come before the packet ahead of it, "
                    "so one clock stamped both the sent and the received packets; if that was the "
                    "system clock, they need no converting; if it was the NIC, give "
                    "--all-hardware; if the capture was sorted or merged, convert the original"
                )
        self._last = packet(len(times_ns) - 1)
