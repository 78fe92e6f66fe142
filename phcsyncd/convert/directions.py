"""Decides which of a capture's packets were sent, and so have the system clock's stamps.

Linux gives a capture the NIC's stamp only for a packet that it received. The evidence for a
packet's direction is its pcapng flags or its cooked header, or else its Ethernet addresses.
"""

from collections.abc import Sequence

from phcsyncd.columns import Column, rows_with
from phcsyncd.convert.port_addresses import AddressHistory, Period
from phcsyncd.errors import Error, printable
from phcsyncd.formats.codec import (
    FROM_ANY_DEVICE,
    NO_DIRECTION,
    RECEIVED,
    SENT,
    Interface,
    MatchAddresses,
    Packets,
)
from phcsyncd.linux.addresses import Port
from phcsyncd.native import bulk
from phcsyncd.native.bulk import NO_ADDRESS, OTHER_ADDRESS, Integers
from phcsyncd.stamps import PLAUSIBLE_DATES_NS

#: How to take a capture that has hardware stamps.
CAPTURE_HINT = "capture with `tcpdump -i PORT -j adapter_unsynced --time-stamp-precision nano`"

_ETHERNET = 1
#: Tables for `bytes.translate`. The last two take the bytes that `match_addresses` returns.
_IS_SENT = bytes(direction == SENT for direction in range(256))
_BY_SOURCE = bytes([RECEIVED, *[SENT] * (NO_ADDRESS - 1), NO_DIRECTION])
_BY_DESTINATION = bytes([NO_DIRECTION, *[RECEIVED] * (NO_ADDRESS - 1), NO_DIRECTION])
_BY_OWN_SOURCE = bytes([NO_DIRECTION]) + _BY_SOURCE[1:]


class Directions:
    """Follows the packets of one interface."""

    def __init__(
        self, addresses: AddressHistory, name: str, is_one_clock: bool, all_hardware: bool
    ) -> None:
        """`name` is the interface's, or "".

        `is_one_clock` is for stamps that are known to come from the given clock in both
        directions. With `all_hardware` the user says so.
        """
        self._addresses, self._name = addresses, name
        self.is_one_clock, self._all_hardware = is_one_clock, all_hardware
        #: Which of the NIC's ports fit every address of ours that the packets have shown so far.
        self._possible_ports: set[str] | None = None
        self._was_addressed = self._has_one_ports_source = False
        self._port_names: list[str] = []
        self._why_unknown = ""

    @property
    def is_port_unconfirmed(self) -> bool:
        """Whether the packets that count as sent may have come from another port of the NIC."""
        return self._has_one_ports_source and not self._was_addressed

    def find_sent(
        self, interface: Interface, packets: Packets, dates: Column, is_time: bool
    ) -> bytes:
        """Return a byte for each packet, which is 1 if the system clock stamped it as it was sent.

        `dates` are the stamps, read as dates. Raises Error if they are to be converted as time
        (`is_time`), and a packet's direction is unknown. Ticks can be told from dates without it.
        """
        none_sent = bytes(len(dates.values))
        if self.is_one_clock:
            return none_sent
        outline = bulk.outline(dates.values, 0)
        if not (is_time or outline.most >= PLAUSIBLE_DATES_NS.start):
            return none_sent
        directions = packets.directions.get(interface, none_sent)
        if FROM_ANY_DEVICE in directions or interface.name == "any":
            raise Error(
                f"{dates.where(max(directions.find(FROM_ANY_DEVICE), 0))}: it was captured on the "
                "`any` device or a tunnel, where the system clock stamps every packet, so its "
                f"time needs no converting; for the NIC's stamps, {CAPTURE_HINT}"
            )
        if self._all_hardware:
            return none_sent
        self._why_unknown = "it has no Ethernet source address"
        if NO_DIRECTION in directions and interface.link_type == _ETHERNET:
            periods = self._addresses.during(outline.least, outline.most)
            found = self._by_address(periods, packets.match_addresses[interface], dates.values)
            bulk.overlay(found, directions)
            directions = bytes(found)
        if not is_time:
            pairs = zip(directions, dates.values, strict=True)
            return bytes(way == SENT and date in PLAUSIBLE_DATES_NS for way, date in pairs)
        if NO_DIRECTION in directions:
            raise Error(
                f"{dates.where(directions.index(NO_DIRECTION))}: nothing says whether it was sent "
                "or received, and Linux stamps sent packets with the system clock: it has no "
                f"direction flag, and {self._why_unknown}; if the NIC stamped every packet, as "
                "with `tcpdump -Q in -j adapter_unsynced`, give --all-hardware; otherwise first "
                "filter out the sent ones, with `not ether src ADDRESS`"
            )
        return directions.translate(_IS_SENT)

    def finish(self) -> None:
        if self.is_port_unconfirmed:
            raise self._unknown_port()

    def _by_address(
        self, periods: Sequence[Period], match: MatchAddresses, dates_ns: Integers
    ) -> bytearray:
        """Return each packet's direction, as far as its addresses show it."""
        clock = self._addresses.clock_name
        periods = [period._replace(ports=self._named_ports(period)) for period in periods]
        ports = [port for period in periods for port in period.ports]
        ours = sorted({address for port in ports for address in port.addresses})
        if not (periods and all(period.ports for period in periods) and len(ours) < NO_ADDRESS):
            self._why_unknown = f"the address of {clock}'s port was not recorded at that time"
            return bytearray(len(dates_ns))
        destinations, sources = match(b"".join(ours))
        for number, address in enumerate(ours, 1):
            owning = [p for p in periods if any(address in port.addresses for port in p.ports)]
            if len(owning) < len(periods):
                _disown(sources, number, owning, dates_ns)
            if number in sources or number in destinations:
                self._narrow_ports(address, owning, is_destination=number in destinations)
        if not any(port.forwards for port in ports):
            return sources.translate(_BY_SOURCE)
        self._why_unknown = f"{clock}'s port also sends from others' addresses, as in a bridge"
        directions = destinations.translate(_BY_DESTINATION)
        bulk.overlay(directions, sources.translate(_BY_OWN_SOURCE))
        return directions

    def _named_ports(self, period: Period) -> list[Port]:
        """A bond or a VLAN has another name than its port, so it may be any of them."""
        return [port for port in period.ports if port.name == self._name] or period.ports

    def _narrow_ports(
        self, address: bytes, periods: Sequence[Period], is_destination: bool
    ) -> None:
        """One clock may stamp several ports, and each can receive what another sent.

        So the addresses in a capture must all fit one port, and that port must be seen to receive.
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
        clock, names = self._addresses.clock_name, printable(", ".join(self._port_names))
        return Error(
            f"{clock} stamps several ports ({names}), and the capture does not show which it was "
            f"taken on, so its sent packets are unknown; give --clock PORT={clock}, or "
            "--all-hardware if the NIC stamped every packet"
        )


def _disown(sources: bytearray, number: int, periods: Sequence[Period], dates_ns: Integers) -> None:
    """Mark a source as another host's in packets from outside the periods in which it was ours."""
    for row in list(rows_with(number, sources)):
        if not any(period.since_ns <= dates_ns[row] <= period.until_ns for period in periods):
            sources[row] = OTHER_ADDRESS
