"""Classic pcap. It comes out in the same byte order, in nanoseconds."""

import struct
from collections.abc import Iterator

from phcsyncd.errors import Error
from phcsyncd.formats.converter import Tally
from phcsyncd.formats.packets import (
    MAX_PACKET_BYTES,
    CaptureClocks,
    Interface,
    damaged,
    note_cut_short,
)
from phcsyncd.formats.source import PCAP_MAGICS, Source

_FILE_HEADER_BYTES, _PACKET_HEADER_BYTES = 24, 16
_NANOSECOND_MAGIC = 0xA1B23C4D
_END_OF_TIME_NS = 2**32 * 10**9


def convert_pcap(
    source: Source, clocks: CaptureClocks, tally: Tally
) -> Iterator[bytes | bytearray]:
    """A packet that gets no time is dated 1970, as the format has no place for a status."""
    if source.head[:4] not in PCAP_MAGICS or len(source.head) < _FILE_HEADER_BYTES:
        raise Error(f"{source.name} is not a pcap or pcapng file, or is cut short in its header")
    order, units_per_s = PCAP_MAGICS[source.head[:4]]
    interface = Interface(clocks, 0, "", units_per_s)
    if interface.converter is None:
        raise Error(f"{source.name} has one interface, numbered 0; give --clock NAME")
    read_header = struct.Struct(order + "III").unpack_from
    write_time = struct.Struct(order + "II").pack_into
    yield struct.pack(order + "I", _NANOSECOND_MAGIC) + source.head[4:_FILE_HEADER_BYTES]

    data, skip, done_bytes = bytearray(), _FILE_HEADER_BYTES, _FILE_HEADER_BYTES
    for chunk in source.chunks():
        data += chunk[skip:]
        places, counts = [], []
        at, size, skip, length = 0, len(data), 0, 0
        while at + _PACKET_HEADER_BYTES <= size:
            seconds, fraction, length = read_header(data, at)
            end = at + _PACKET_HEADER_BYTES + length
            if end > size:
                break
            places.append(at)
            counts.append(seconds * units_per_s + fraction)
            at = end
        if length > MAX_PACKET_BYTES:
            raise damaged(source.name, done_bytes + at)
        for place, time_ns in zip(places, interface.convert(counts).time_ns.tolist(), strict=True):
            if 0 <= time_ns < _END_OF_TIME_NS:
                write_time(data, place, time_ns // 1_000_000_000, time_ns % 1_000_000_000)
            else:
                write_time(data, place, 0, 0)
        yield data[:at]
        del data[:at]
        done_bytes += at
    if data:
        note_cut_short(tally, done_bytes)
