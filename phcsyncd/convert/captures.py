"""Converts the packet times of a pcap or pcapng capture, as a stream.

Each interface of a capture may have its own clock, whose stamps are either times or ticks of a
counter. `CaptureConverter` gives each interface its clock and converts the packets a batch at a
time. Only received packets are converted, because Linux stamps sent packets with the system clock;
`sent_packets.py` tells the two apart.

The output records that it has been converted, so that a second conversion can be refused. pcapng
records that in comments. Classic pcap has no comments, so it gets a marker in an unused word of its
header.
"""

import re
from array import array
from collections.abc import Iterator, Mapping
from itertools import chain, count
from typing import NamedTuple
from weakref import WeakKeyDictionary

from phcsyncd import __version__
from phcsyncd.answers import NO_BOUND, NO_TIME, Times
from phcsyncd.columns import Column
from phcsyncd.convert.converter import (
    BatchColumn,
    Converter,
    Findings,
    InputSettings,
    convert_columns,
)
from phcsyncd.convert.resolution import Resolution, ScaledStamps, StampFormat, clock_facts
from phcsyncd.convert.sent_packets import (
    AddressHistory,
    Directions,
    OrderCheck,
    check_last_write,
    is_sent,
)
from phcsyncd.errors import Error, printable
from phcsyncd.formats.codec import (
    ERF,
    CaptureComments,
    CaptureFormat,
    CaptureInterface,
    OutputChunk,
    PacketBatch,
    Packets,
    PacketTimes,
)
from phcsyncd.formats.input_file import InputFile
from phcsyncd.history.names import SYSTEM_CLOCK, host_part, is_system_clock
from phcsyncd.native import bulk
from phcsyncd.native.bulk import Integers
from phcsyncd.reader.lookup import TIMESCALES, axis_of
from phcsyncd.reader.store import Store, counts_time, system_clock_of
from phcsyncd.stamps import PLAUSIBLE_DATES_NS

#: The opening comment has this text in place of the worst bound, which is known only at the end. If
#: the output is seekable the bound is written over it, so it must be longer than any bound's text.
_BOUND_PLACEHOLDER = "the worst bound is in the last block's comment"

#: Matches the text of `_interface_comment`.
_INTERFACE_COMMENT = re.compile(
    r"Converted by phcsyncd \S+ from the clock (?P<clock>.+) to (?P<to>\w+)"
)
#: A classic pcap's marker is these letters, followed by the first letter of the timescale.
_MARKER_PREFIX = b"phc"
#: Stands for the clock's name in a comment that is made from a marker.
_UNNAMED = "that its pcap file did not name"


_COARSE_STAMPS_NOTE = (
    "the capture has its stamps only to {} ns, so its times are no better; next time capture with "
    "`tcpdump --time-stamp-precision nano`"
)
_SENT_PACKETS_NOTE = (
    "sent packets keep their times, as Linux stamps them by the system clock; "
    "if the NIC stamped these, give --all-hardware"
)


# Comments and markers


def _marker_for(to: str) -> int:
    """Return the 32-bit marker of a classic pcap that was converted to a timescale."""
    return int.from_bytes(_MARKER_PREFIX + to[:1].encode(), "big")


def _comments_of_marker(marker: int) -> list[str]:
    """Return the interface comment that a pcap's marker stands for, or none if it is no marker."""
    if not marker.to_bytes(4, "big").startswith(_MARKER_PREFIX):
        return []
    to = next((to for to in TIMESCALES if _marker_for(to) == marker), "unknown")
    return [f"Converted by phcsyncd earlier from the clock {_UNNAMED} to {to}"]


def _describe_clock(store: Store) -> str:
    """Return a clock's name for a comment. For an aligned clock, also name the reference."""
    if not store.aligned:
        return store.name
    metadata = store.aligned.metadata
    assumed = ", with bounds that are only assumed" * metadata.is_assumed
    return printable(f"{store.name:.400} (aligned to {metadata.reference:.400}{assumed})")


def _interface_comment(clock: str, to: str) -> str:
    """Return the comment that a converted interface gets."""
    return f"Converted by phcsyncd {__version__} from the clock {clock} to {to}"


def _capture_comment(clocks: Mapping[str, str], to: str, bound: str) -> str:
    """Return the comment for the whole capture.

    `clocks` has each clock's description by its interface, with the key "" for all other
    interfaces.
    """
    names = ", ".join(
        f"{name} for interface {key}" if key else name for key, name in clocks.items()
    )
    return f"{_interface_comment(names, to)}; {bound}"


def _worst_bound_text(bound_ns: int) -> str:
    return f"worst bound {bound_ns} ns" if bound_ns >= 0 else "no packet got a time"


def _check_not_converted(
    file_name: str, label: str, interface: CaptureInterface, store: Store
) -> bool:
    """Refuse an interface that has been converted already.

    An interface that was converted to PHC time may be converted again, on a PHC. Return True in
    that case, because then all its times, sent and received, are known to be the PHC's.
    """
    earlier = [
        match for text in interface.comments if (match := _INTERFACE_COMMENT.fullmatch(text))
    ]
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


# The conversion


class CaptureClocks(NamedTuple):
    """What the options say about the clocks of a capture's interfaces."""

    #: The stores by an interface's number or name, with the key "" for all others. An interface
    #: with no store keeps its times.
    stores: Mapping[str, Store]
    #: The value of --stamps: "time" or "ticks". None means time for a PHC, and ticks for any other
    #: clock.
    stamps: str | None = None
    #: The user states, with --all-hardware, that the NIC stamped every packet.
    all_hardware: bool = False


class CaptureConverter:
    """Converts one capture, and merges the findings of each batch into `findings`.

    Take all the chunks of `convert`, and then apply `header_patch` if the output allows it.
    """

    def __init__(
        self, file: InputFile, clocks: CaptureClocks, settings: InputSettings, findings: Findings
    ) -> None:
        for aligned in (store.aligned for store in clocks.stores.values()):
            if aligned and not aligned.metadata.is_realtime:
                raise Error(
                    "a capture holds dates, but the alignment's times are "
                    f"{axis_of(aligned.metadata)}; align with the hosts' --history, or make a "
                    "table with `tshark -T fields` and convert that"
                )
        self._file, self._clocks, self._settings, self._findings = file, clocks, settings, findings
        #: The keys of --clock that no interface has matched yet, the labels of all the interfaces,
        #: and the labels of those that have no clock.
        self._unused = set(clocks.stores) - {""}
        self._labels: set[str] = set()
        self._unclocked: dict[str, None] = {}
        #: The keys are weak so that a capture of many sections keeps only the interfaces that its
        #: codec still refers to.
        self._interfaces: WeakKeyDictionary[CaptureInterface, _InterfaceConverter | None] = (
            WeakKeyDictionary()
        )
        self._addresses = {key: AddressHistory(store) for key, store in clocks.stores.items()}
        #: The last received stamp of each clock and interface number, to compare with the file's
        #: date.
        self._last_stamps: dict[tuple[Store, int], int] = {}
        #: The interfaces for which it is not yet known which port of the NIC they are.
        self._unconfirmed: set[Directions] = set()
        #: Keyed by clock and interface number, so that a stream of stamps continues from one
        #: section to the next.
        self._converters: dict[tuple[Store, int], Converter] = {}
        self._log = settings.new_log()
        self._worst_bound_ns = -1
        #: Where the output has the placeholder for the worst bound, or -1 if it has none.
        self._placeholder_offset = -1
        #: Whether the rest of the file may still refuse the times given so far.
        self.is_provisional = False

    def convert(
        self, codec: CaptureFormat, suffix: str = "", can_patch: bool = False
    ) -> Iterator[OutputChunk]:
        """Yield the chunks of the converted capture, and then run the final checks.

        `suffix` is the output's. `can_patch` says that the caller will apply `header_patch`;
        otherwise the worst bound goes in a comment at the end.
        """
        to = self._settings.to
        names = {key: _describe_clock(store) for key, store in self._clocks.stores.items()}

        def closing_comment() -> str:
            bound = _worst_bound_text(self._worst_bound_ns)
            return "" if can_patch else _capture_comment(names, to, bound)

        comments = CaptureComments(
            opening=_capture_comment(names, to, _BOUND_PLACEHOLDER),
            on_interface=self._comment_on,
            closing=closing_comment,
            marker=_marker_for(to),
            comments_of_marker=_comments_of_marker,
            warn=lambda text: self._findings.warn(text, text),
        )
        chunks = chain.from_iterable(
            packets.render(self._convert_packets(packets))
            for packets in codec.read(self._file, suffix, comments, self._findings.reject)
        )
        yield (header := next(chunks))
        self._placeholder_offset = header.rfind(_BOUND_PLACEHOLDER.encode())
        yield from chunks
        self._finish()

    def header_patch(self) -> tuple[int, bytes] | None:
        """Return an offset in the output, and the text of the worst bound to write there.

        Return None if the format has no comment to hold it. Call this after `convert` has ended.
        """
        if self._placeholder_offset < 0:
            return None
        text = _worst_bound_text(self._worst_bound_ns).ljust(len(_BOUND_PLACEHOLDER))
        return self._placeholder_offset, text.encode()

    def _convert_packets(self, batch: PacketBatch) -> dict[CaptureInterface, PacketTimes]:
        """Return the new times of one batch of packets, for each interface that has a clock."""
        prepared: dict[CaptureInterface, tuple[_InterfaceConverter, _PreparedPackets]] = {}
        for interface, packets in batch.packets.items():
            if interface not in self._interfaces:
                self._interfaces[interface] = self._new_converter(interface)
            if (converter := self._interfaces[interface]) and packets:
                if batch.why_not_times and converter.is_time:
                    raise Error(batch.why_not_times)
                prepared[interface] = converter, (own := converter.prepare(interface, packets))
                if own.received_rows is not None:
                    self._findings.note(_SENT_PACKETS_NOTE)
        columns = [own.received for _, own in prepared.values() if own.received]
        all_times, found = convert_columns(self._log, columns) if columns else ([], Findings())
        self._findings.merge(found)
        converted, answers = iter(all_times), {}
        for interface, (converter, own) in prepared.items():
            answers[interface] = converter.new_times(
                interface, own, own.received and next(converted)
            )
            self._worst_bound_ns = max(self._worst_bound_ns, converter.worst_bound_ns)
            if converter.truncation_ns:
                self._findings.note(_COARSE_STAMPS_NOTE.format(converter.truncation_ns))
            self._save_for_final_checks(interface, converter)
        # A pipe does not wait for the final checks, because a live capture may never end.
        if prepared:
            is_pending = (self._last_stamps or self._unconfirmed) and self._settings.written_ns()
            self.is_provisional = batch.is_provisional or bool(is_pending)
        return answers

    def _save_for_final_checks(
        self, interface: CaptureInterface, converter: "_InterfaceConverter"
    ) -> None:
        """Keep what `_finish` needs to check about an interface."""
        if converter.needs_date_check and converter.last_stamp:
            self._last_stamps[converter.store, interface.number] = converter.last_stamp
        if converter.directions.is_port_unconfirmed:
            self._unconfirmed.add(converter.directions)

    def _comment_on(self, interface: CaptureInterface) -> str:
        """Return the comment to add to an interface, or "" if it is not converted."""
        converter = self._interfaces[interface]
        return (
            _interface_comment(_describe_clock(converter.store), self._settings.to)
            if converter
            else ""
        )

    def _finish(self) -> None:
        """Run the checks that need the whole capture, and raise `Error` if one fails."""
        if self._unused:
            labels = ", ".join(sorted(self._labels))
            raise Error(f"{self._file.name} has no interface {min(self._unused)}; it has {labels}")
        for directions in self._unconfirmed:
            directions.finish()
        if written_ns := self._settings.written_ns():
            for (store, _), stamp in self._last_stamps.items():
                check_last_write(self._file.name, store, stamp, written_ns)
        self.is_provisional = False
        # These notes are added last, so that they don't crowd out notes about faults.
        for label in self._unclocked:
            self._findings.note(f"interface {label} has no --clock, so its times are as they were")

    def _new_converter(self, interface: CaptureInterface) -> "_InterfaceConverter | None":
        """Return the converter for a new interface, or None if no --clock applies to it.

        A clock that was given for its number is preferred, then one for its name, and then the
        default.
        """
        self._labels.add(label := interface.name or str(interface.number))
        name = interface.name or self._port_given_for(interface)
        for key in (str(interface.number), name, ""):
            if store := self._clocks.stores.get(key):
                self._unused.discard(key)
                is_phc_time = _check_not_converted(self._file.name, label, interface, store)
                directions = Directions(
                    self._addresses[key],
                    name,
                    is_one_clock=is_phc_time
                    or is_system_clock(store.name)
                    or bool(system_clock_of(store)),
                    all_hardware=self._clocks.all_hardware,
                )
                if (stream := (store, interface.number)) not in self._converters:
                    self._converters[stream] = Converter(store, self._settings)
                converter, to = self._converters[stream], self._settings.to
                return _InterfaceConverter(store, converter, directions, self._clocks, to)
        if interface.is_only_interface:
            raise Error(f"{self._file.name} has one interface, numbered 0; give --clock NAME")
        self._unclocked[label] = None
        return None

    def _port_given_for(self, interface: CaptureInterface) -> str:
        """Return the port that --clock PORT=NAME gives for a capture's unnamed interface, or "".

        Classic pcap does not record its interface's name, so this is how a user says which port it
        was.
        """
        if interface.number or len(self._addresses) != 1:
            return ""
        [(key, addresses)] = self._addresses.items()
        return key if key and addresses.has_port(key) else ""


def _share_host(name: str, other: str) -> bool:
    """Return whether two clocks of an alignment are on the same host."""
    return (host_part(name) or name) == (host_part(other) or other)


def _erf_dates(interface: CaptureInterface, packets: Packets, dates: Column) -> Column:
    """Return the stamps in the packets' ERF headers, which may be finer than the records' `dates`.

    The two should be copies of one stamp. If they are not, nothing says which the NIC gave, so the
    capture is refused. Either copy may have been cut to microseconds by an earlier program.
    """
    limit_ns = max(interface.truncation_ns, 1000)
    erf_ns, row = bulk.read_erf_times(*packets.places, dates.values, limit_ns)
    erf_dates = dates._replace(values=bulk.view(erf_ns, "Q"))
    if row >= 0:
        raise Error(
            f"{dates.where(row)}: its ERF header has the stamp {erf_dates.values[row]} ns, but its "
            f"record has {dates.values[row]} ns; convert the original capture, or if the ERF "
            "header's is the NIC's, copy it with `editcap -F pcap IN - | editcap -F nsecpcap - OUT`"
        )
    return erf_dates


def _untimed(times: Times, rows: "Integers | None") -> Iterator[tuple[int, int]]:
    """Yield the row and status of each answer that has no time. `rows` has the answers' rows."""
    if bulk.column_statistics(times.time_ns, NO_TIME).present < len(times.time_ns):
        for i, time_ns in enumerate(times.time_ns):
            if time_ns == NO_TIME:
                yield i if rows is None else rows[i], times.status[i]


class _PreparedPackets(NamedTuple):
    """One interface's packets in a batch, divided into the received and the sent."""

    #: Every packet's stamp.
    column: Column
    #: Each packet's stamp read as a date.
    dates_ns: Integers
    #: The stamps to convert, if any packet was received.
    received: BatchColumn | None
    #: The rows of the received packets, or None if none was sent.
    received_rows: "Integers | None"


class _InterfaceConverter:
    """Selects the stamps of one interface that need converting, and merges their times back."""

    def __init__(
        self,
        store: Store,
        converter: Converter,
        directions: Directions,
        clocks: CaptureClocks,
        to: str,
    ) -> None:
        self.name, self._to, is_time = store.name, to, counts_time(store)
        self.store, self._converter = store, converter
        self.directions, self._order_check = directions, OrderCheck()
        self._resolution = Resolution(clock_facts(store), StampFormat())
        self.is_time = clocks.stamps == "time" if clocks.stamps else is_time
        #: Whether the stamps are read as ticks only by default, and that has not been checked yet.
        self._is_assumed_ticks = not (clocks.stamps or is_time)
        #: Whether the converted times are on the system clock of the host that took the capture.
        self._is_local = not store.aligned or _share_host(
            self.name, store.aligned.metadata.reference
        )
        #: Whether the file's date could reveal that the stamps are really the system clock's.
        self.needs_date_check = self.is_time and self._is_local and not directions.is_one_clock
        self.last_stamp, self.worst_bound_ns = 0, -1
        #: How much the file's unit may have cut off each time. It is 0 until a packet has a time.
        self.truncation_ns = 0

    def prepare(self, interface: CaptureInterface, packets: Packets) -> _PreparedPackets:
        """Find which packets of a batch were received, and gather their stamps for conversion."""
        as_dates = packets.column._replace(values=interface.all_as_ns(packets.column.values))
        if self.is_time and interface.link_type == ERF:
            as_dates = _erf_dates(interface, packets, as_dates)
        received_rows = self.directions.find_received(interface, packets, as_dates, self.is_time)
        received = column = as_dates if self.is_time else packets.column
        rows, stamps = packets.rows, None
        if received_rows is not None:
            self._check_sent(column, received_rows)
            received = column.take(received_rows)
            rows = received_rows if rows is None else bulk.take(rows, received_rows)
        if received.values:
            self._check_ticks(interface, received)
            self.last_stamp = received.values[-1]
            stamps = BatchColumn(self._converter, received, rows)
        return _PreparedPackets(column, as_dates.values, stamps, received_rows)

    def new_times(
        self, interface: CaptureInterface, packets: _PreparedPackets, times: Times | None
    ) -> PacketTimes:
        """Return the time to write for each packet.

        `times` has the answers for the received packets. Sent packets keep the times that they
        have.
        """
        rows = packets.received_rows
        times_ns: Integers = times.time_ns if times else array("q")
        if rows is not None:
            times_ns = bulk.view(bulk.replace_times(packets.dates_ns, rows, times_ns), "q")
        if times and (bounds := bulk.column_statistics(times.bound_ns, NO_BOUND)).present:
            self.truncation_ns = self._truncation_ns(interface, packets, times) * self.is_time
            self.worst_bound_ns = max(self.worst_bound_ns, bounds.most + self.truncation_ns)
        if self.is_time:
            self._order_check.add(packets.column, times_ns, rows)
        return PacketTimes(times_ns, _untimed(times, rows) if times else ())

    def _truncation_ns(
        self, interface: CaptureInterface, packets: _PreparedPackets, times: Times
    ) -> int:
        """Return how much may have been cut off the stamps so far.

        That is the file's unit, unless the stamps are plainly coarser, as they are when a capture
        of microseconds has been saved again in nanoseconds.
        """
        assert packets.received
        stamps = ScaledStamps(
            packets.received.column, self._resolution, StampFormat(), is_in_ns=True
        )
        stamps.observe(times.status.tobytes())
        found_ns = stamps.quantum_ns if stamps.quantum_ns > 2 * interface.truncation_ns else 0
        return max(found_ns, interface.truncation_ns, self.truncation_ns)

    def _check_sent(self, column: Column, received_rows: Integers) -> None:
        """Refuse sent packets, unless the output's times are on their own host's system clock."""
        if self._to == "realtime" and self._is_local:
            return
        where = column.where(next(row for row in count() if is_sent(row, received_rows)))
        if self._to != "realtime":
            raise Error(
                f"{where}: it was sent, so its stamp is the system clock's, and can't be given as "
                f"{self._to}; leave out --to, or split the capture by direction, or give "
                "--all-hardware"
            )
        raise Error(
            f"{where}: it was sent, so its stamp is its own host's system clock's, and not the "
            "reference's; split the capture by direction, and give the sent part "
            f"--clock HOST/{SYSTEM_CLOCK}; or give --all-hardware"
        )

    def _check_ticks(self, interface: CaptureInterface, column: Column) -> None:
        """Refuse stamps that were assumed to be ticks, if the first of them looks like a date."""
        if self._is_assumed_ticks and interface.as_ns(column.values[0]) in PLAUSIBLE_DATES_NS:
            raise Error(
                f"interface {interface.number}'s stamps look like dates, but {self.name} counts "
                f"cycles; for PHC time give --clock {self.name}.phc, and if they really are "
                "ticks, --stamps ticks"
            )
        self._is_assumed_ticks = False
