"""Builds pcap and pcapng files byte by byte, and reads them back with tshark.

Nothing here uses the package's codecs, so a fault in a codec cannot hide itself. `order` is a
`struct` byte order, and a `count` is a packet's timestamp in the file's units.
"""

import struct

from tests.support.harness import need, run
from tests.support.histories import FIRST, T0, S

PAYLOAD = bytes(range(61))
TAI = 37 * S


def pcap(counts, order="<", units=S, link_type=1, payloads=None):
    """Return a pcap file with a 61-byte packet for each count. `units` is counts per second."""
    head = struct.pack(
        order + "IHH4I", 0xA1B23C4D if units == S else 0xA1B2C3D4, 2, 4, 0, 0, 65535, link_type
    )
    return head + b"".join(
        struct.pack(order + "4I", *divmod(c, units), 61, 61) + payload
        for c, payload in zip(counts, payloads or [PAYLOAD] * len(counts), strict=True)
    )


class Pcapng:
    """Builds one section of a pcapng file.

    Each method appends a block and returns the builder. Options are (code, bytes) pairs.
    """

    def __init__(self, order="<", options=()):
        self.order, self._data = order, bytearray()
        self.block(0x0A0D0D0A, "IHHq", 0x1A2B3C4D, 1, 0, -1, options=options)

    @property
    def data(self):
        return bytes(self._data)

    def block(self, kind, layout, *fields, options=()):
        """Append a block of the type `kind`, whose fields are packed by the `struct` layout."""
        body = struct.pack(self.order + layout, *fields)
        for code, value in [*options, (0, b"")] if options else ():
            body += (
                struct.pack(self.order + "HH", code, len(value)) + value + bytes(-len(value) % 4)
            )
        length = struct.pack(self.order + "I", len(body) + 12)
        self._data += struct.pack(self.order + "I", kind) + length + body + length
        return self

    def interface(self, *options, link_type=1):
        """Append an Interface Description Block."""
        return self.block(1, "HHI", link_type, 0, 65535, options=options)

    def packet(self, count, interface=0, options=(), payload=PAYLOAD):
        """Append an Enhanced Packet Block with a 61-byte payload."""
        return self.block(
            6, "5I64s", interface, *divmod(count, 2**32), 61, 61, payload, options=options
        )


def blocks_of(data):
    """Yield the byte order, type and body of each block of a pcapng file."""
    at = 0
    while at < len(data):
        if data[at : at + 4] == b"\n\r\r\n":
            order = "<" if data[at + 8] == 0x4D else ">"
        kind, length = struct.unpack_from(order + "II", data, at)
        yield order, kind, data[at + 8 : at + length - 4]
        at += length


def without_conversion_marks(data):
    """Return a converted capture without the marks that say that it was converted.

    In pcap the mark is the header's sigfigs field, which is zeroed. In pcapng the marks are
    comments, each the last option of its block, and a statistics block that holds such a comment.
    """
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
    """Return one field of each packet, as tshark decodes it. Times are in nanoseconds."""
    need("tshark")
    lines = (
        run("tshark", "-r", "-", "-T", "fields", "-e", field, input=data, text=False)
        .stdout.decode()
        .splitlines()
    )
    return [int(line.replace(".", "")) for line in lines if line] if "time" in field else lines


#: The codes of pcapng's custom options that a rewriting tool may copy, and of those that it may
#: not.
COPYABLE, UNCOPYABLE = (2988, 2989), (19372, 19373)
#: The Private Enterprise Number that is reserved for documentation.
EXAMPLE_VENDOR = 32473


def capture_with_custom_options(order, counts, codes, custom_blocks):
    """Return a pcapng file with custom options in every type of block that has options.

    The options have these `codes`, and stand before and after a comment. The file has four packets,
    and a block of each type in `custom_blocks`.
    """
    vendor = struct.pack(order + "I", EXAMPLE_VENDOR)
    custom = [(code, vendor + b"odd" * (code % 3)) for code in codes]
    options = [*custom, (1, b"note"), *custom]
    # These bytes look like the header of a custom option, but are only ever used as data.
    lookalike = struct.pack(order + "HH", UNCOPYABLE[0], 4) * 2
    capture = Pcapng(order, options).interface(*options, (9, b"\x09"))
    capture.block(4, "HH4s8s4x", 1, 11, lookalike, b"a.host", options=options)
    capture.block(10, "II8s", 0x544C534B, 7, lookalike[:7], options=options)
    capture.packet(counts[0], options=options, payload=lookalike.rjust(61))
    for kind in custom_blocks:
        capture.block(kind, "I8s", EXAMPLE_VENDOR, lookalike)
    capture.packet(counts[1], options=[(1, lookalike)]).packet(counts[2], options=custom)
    capture.block(2, "HH4I64s", 0, 0, *divmod(counts[3], 2**32), 61, 61, PAYLOAD, options=options)
    return capture.block(5, "3I", 0, 0, 99, options=options).data


#: Linux's ARPHRD_* device types, as cooked (SLL) headers give them.
ETHERNET_DEVICE, IPOIB_DEVICE, LOOPBACK_DEVICE, TUN_DEVICE = 1, 32, 772, 65534


def capture_with_directions(directions, counts, mark="SLL pcap", device_type=IPOIB_DEVICE):
    """Return a capture that records whether each packet was sent or received.

    `directions` has an "s" for each packet sent, and an "r" for each packet received. The words in
    `mark` choose how that is recorded: "SLL" or "SLL2" for a Linux cooked header, and "flags" for
    pcapng's flags option. The file is pcap if `mark` ends with "pcap", and otherwise pcapng, which
    "big" makes big-endian.
    """
    link_type = 276 if "SLL2" in mark else 113 if "SLL" in mark else 1
    cooked = {113: "!HH57x", 276: "!8xHB50x", 1: "!58xHB"}[link_type]
    fields = [(4 if direction == "s" else 0, device_type) for direction in directions]
    payloads = [struct.pack(cooked, *(f if link_type == 113 else f[::-1])) for f in fields]
    if mark.endswith("pcap"):
        return pcap(counts, link_type=link_type, payloads=payloads)
    capture = Pcapng(">" if "big" in mark else "<").interface((9, b"\x09"), link_type=link_type)
    for direction, count, payload in zip(directions, counts, payloads, strict=True):
        flags = struct.pack(capture.order + "I", 4 | (2 if direction == "s" else 1))
        options = [(1, b"first"), (2, flags)] if "flags" in mark else []
        capture.packet(count, options=options, payload=payload)
    return capture.data


CUSTOMISED = capture_with_custom_options(
    ">", [FIRST, 5, FIRST, FIRST], UNCOPYABLE[:1], [0x40000BAD]
)
#: Small captures of each shape, for the tests that truncate or corrupt them.
SAMPLES = [
    pcap([FIRST, 5, T0 + TAI]),
    capture_with_directions("rs", [FIRST, T0], "flags"),
    capture_with_directions("rs", [FIRST, T0], "SLL2 pcap"),
    CUSTOMISED,
    Pcapng()
    .interface((9, b"\x09"), (14, bytes(8)))
    .packet(FIRST)
    .packet(5, options=[(1, b"x")])
    .block(5, "3I", 0, 0, 9, options=[(2, bytes(8))])
    .data,
]
