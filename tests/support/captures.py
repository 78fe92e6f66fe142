"""Builds pcap and pcapng files byte by byte, and reads them back with tshark."""

import struct

from tests.support.harness import need, run
from tests.support.histories import FIRST, T0, S

PAYLOAD = bytes(range(61))
TAI = 37 * S


def pcap(counts, order="<", units=S, link_type=1, payloads=None):
    head = struct.pack(
        order + "IHH4I", 0xA1B23C4D if units == S else 0xA1B2C3D4, 2, 4, 0, 0, 65535, link_type
    )
    return head + b"".join(
        struct.pack(order + "4I", *divmod(c, units), 61, 61) + payload
        for c, payload in zip(counts, payloads or [PAYLOAD] * len(counts), strict=True)
    )


class Pcapng:
    def __init__(self, order="<", options=()):
        self.order, self._data = order, bytearray()
        self.block(0x0A0D0D0A, "IHHq", 0x1A2B3C4D, 1, 0, -1, options=options)

    @property
    def data(self):
        return bytes(self._data)

    def block(self, kind, layout, *fields, options=()):
        body = struct.pack(self.order + layout, *fields)
        for code, value in [*options, (0, b"")] if options else ():
            body += (
                struct.pack(self.order + "HH", code, len(value)) + value + bytes(-len(value) % 4)
            )
        length = struct.pack(self.order + "I", len(body) + 12)
        self._data += struct.pack(self.order + "I", kind) + length + body + length
        return self

    def interface(self, *options, link_type=1):
        return self.block(1, "HHI", link_type, 0, 65535, options=options)

    def packet(self, count, interface=0, options=(), payload=PAYLOAD):
        return self.block(
            6, "5I64s", interface, *divmod(count, 2**32), 61, 61, payload, options=options
        )


def blocks_of(data):
    """Yield each one's byte order, kind and body."""
    at = 0
    while at < len(data):
        if data[at : at + 4] == b"\n\r\r\n":
            order = "<" if data[at + 8] == 0x4D else ">"
        kind, length = struct.unpack_from(order + "II", data, at)
        yield order, kind, data[at + 8 : at + length - 4]
        at += length


def unremarked(data):
    """Less pcap's mark, or the comments on its conversion, which are each block's last option."""
    if not data.startswith(b"\n\r\r\n"):
        return data[:12] + bytes(4) + data[16:]
    kept = bytearray()
    for order, kind, body in blocks_of(data):
        if (at := body.find(b"Converted by phcsyncd")) >= 0:
            if kind == 5:
                continue
            body = body[: at - 4] + bytes(4 * (at - 4 > {0x0A0D0D0A: 16, 1: 8}[kind]))
        length = struct.pack(order + "I", len(body) + 12)
        kept += struct.pack(order + "I", kind) + length + body + length
    return kept


def tshark(data, field="frame.time_epoch"):
    need("tshark")
    lines = (
        run("tshark", "-r", "-", "-T", "fields", "-e", field, input=data, text=False)
        .stdout.decode()
        .splitlines()
    )
    return [int(line.replace(".", "")) for line in lines if line] if "time" in field else lines


COPYABLE, UNCOPYABLE = (2988, 2989), (19372, 19373)
EXAMPLE_VENDOR = 32473


def customised(order, counts, codes, custom_blocks):
    """Every kind of block that has options, with custom ones before and after a comment."""
    vendor = struct.pack(order + "I", EXAMPLE_VENDOR)
    custom = [(code, vendor + b"odd" * (code % 3)) for code in codes]
    options = [*custom, (1, b"note"), *custom]
    lookalike = struct.pack(order + "HH", UNCOPYABLE[0], 4) * 2  # data, though, and no option
    capture = Pcapng(order, options).interface(*options, (9, b"\x09"))
    capture.block(4, "HH4s8s4x", 1, 11, lookalike, b"a.host", options=options)
    capture.block(10, "II8s", 0x544C534B, 7, lookalike[:7], options=options)
    capture.packet(counts[0], options=options, payload=lookalike.rjust(61))
    for kind in custom_blocks:
        capture.block(kind, "I8s", EXAMPLE_VENDOR, lookalike)
    capture.packet(counts[1], options=[(1, lookalike)]).packet(counts[2], options=custom)
    capture.block(2, "HH4I64s", 0, 0, *divmod(counts[3], 2**32), 61, 61, PAYLOAD, options=options)
    return capture.block(5, "3I", 0, 0, 99, options=options).data


ETHERNET_DEVICE, IPOIB_DEVICE, LOOPBACK_DEVICE, TUN_DEVICE = 1, 32, 772, 65534


def directed(ways, counts, mark="SLL pcap", device_type=IPOIB_DEVICE):
    """`ways` has an s for each packet sent, and an r for each received."""
    link_type = 276 if "SLL2" in mark else 113 if "SLL" in mark else 1
    cooked = {113: "!HH57x", 276: "!8xHB50x", 1: "!58xHB"}[link_type]
    fields = [(4 if way == "s" else 0, device_type) for way in ways]
    payloads = [struct.pack(cooked, *(f if link_type == 113 else f[::-1])) for f in fields]
    if mark.endswith("pcap"):
        return pcap(counts, link_type=link_type, payloads=payloads)
    capture = Pcapng(">" if "big" in mark else "<").interface((9, b"\x09"), link_type=link_type)
    for way, count, payload in zip(ways, counts, payloads, strict=True):
        flags = struct.pack(capture.order + "I", 4 | (2 if way == "s" else 1))
        options = [(1, b"first"), (2, flags)] if "flags" in mark else []
        capture.packet(count, options=options, payload=payload)
    return capture.data


CUSTOMISED = customised(">", [FIRST, 5, FIRST, FIRST], UNCOPYABLE[:1], [0x40000BAD])
SAMPLES = [
    pcap([FIRST, 5, T0 + TAI]),
    directed("rs", [FIRST, T0], "flags"),
    directed("rs", [FIRST, T0], "SLL2 pcap"),
    CUSTOMISED,
    Pcapng()
    .interface((9, b"\x09"), (14, bytes(8)))
    .packet(FIRST)
    .packet(5, options=[(1, b"x")])
    .block(5, "3I", 0, 0, 9, options=[(2, bytes(8))])
    .data,
]
