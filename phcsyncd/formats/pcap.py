"""Classic pcap. It comes out in the same byte order, in nanoseconds."""

import struct
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

from phcsyncd.columns import Column
from phcsyncd.errors import Error
from phcsyncd.formats import pcapng
from phcsyncd.formats.capture import (
    MAX_PACKET_BYTES,
    Numbering,
    cooked_directions,
    damaged,
    reject_cut_short,
)
from phcsyncd.formats.codec import CaptureFormat, Dates, Interface, Packets, Reject
from phcsyncd.formats.input_file import InputFile


class _Variant(NamedTuple):
    byte_order: str
    units_per_s: int


_MAGICS = {
    b"\xd4\xc3\xb2\xa1": _Variant("<", 10**6),
    b"\xa1\xb2\xc3\xd4": _Variant(">", 10**6),
    b"\x4d\x3c\xb2\xa1": _Variant("<", 10**9),
    b"\xa1\xb2\x3c\x4d": _Variant(">", 10**9),
}
_FILE_HEADER_BYTES, _PACKET_HEADER_BYTES = 24, 16
_LINK_TYPE_OFFSET, _LINK_TYPE_MASK = 20, 0xFFFF
_NANOSECOND_MAGIC = 0xA1B23C4D
_END_OF_TIME_NS = 2**32 * 10**9


def _read(file: InputFile, reject: Reject) -> Iterator[Packets]:
    if file.head[:4] not in _MAGICS or len(file.head) < _FILE_HEADER_BYTES:
        raise Error(f"{file.name} is not a pcap or pcapng file, or is cut short in its header")
    order, units_per_s = _MAGICS[file.head[:4]]
    (link_type,) = struct.unpack_from(order + "I", file.head, _LINK_TYPE_OFFSET)
    interface = Interface(0, "", link_type & _LINK_TYPE_MASK, units_per_s, is_sole=True)
    header = struct.pack(order + "I", _NANOSECOND_MAGIC) + file.head[4:_FILE_HEADER_BYTES]
    yield Packets({interface: Column.empty()}, lambda _: [header])

    read_header, numbering = struct.Struct(order + "III").unpack_from, Numbering(interface)
    data, done_bytes = bytearray(), _FILE_HEADER_BYTES
    for chunk in file.chunks(_FILE_HEADER_BYTES):
        data += chunk
        places, counts = [], []
        at, size, length = 0, len(data), 0
        while at + _PACKET_HEADER_BYTES <= size:
            seconds, fraction, length = read_header(data, at)
            end = at + _PACKET_HEADER_BYTES + length
            if end > size:
                break
            places.append(at)
            counts.append(seconds * units_per_s + fraction)
            at = end
        if length > MAX_PACKET_BYTES:
            raise damaged(file.name, done_bytes + at)
        whole = data[:at]
        yield Packets(
            {interface: numbering.column(counts)},
            partial(_render, whole, order, places),
            partial(_directions, whole, places),
        )
        del data[:at]
        done_bytes += at
    if data:
        reject_cut_short(reject, done_bytes)


def _directions(data: bytearray, places: list[int], interface: Interface) -> bytes:
    spans = (
        (place + _PACKET_HEADER_BYTES, end - place - _PACKET_HEADER_BYTES)
        for place, end in pairwise(chain(places, [len(data)]))
    )
    return cooked_directions(interface.link_type, data, spans)


def _render(
    data: bytearray, order: str, places: list[int], answers: Mapping[Interface, Dates]
) -> list[bytearray]:
    """A packet that gets no time is dated 1970, as the format has no place for a status."""
    write_time = struct.Struct(order + "II").pack_into
    for dates in answers.values():
        for place, time_ns in zip(places, dates.times_ns, strict=True):
            if 0 <= time_ns < _END_OF_TIME_NS:
                write_time(data, place, time_ns // 1_000_000_000, time_ns % 1_000_000_000)
            else:
                write_time(data, place, 0, 0)
    return [data]


#: Users call both "pcap", and the first bytes tell them apart.
PCAP = CaptureFormat(
    "pcap",
    lambda file: file.head[:4] in (*_MAGICS, pcapng.MAGIC),
    lambda file, reject: (pcapng.read if file.head[:4] == pcapng.MAGIC else _read)(file, reject),
)
