"""An input file: its first bytes, what kind it is, and its text in pieces."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from phcsyncd.errors import Error

FORMATS = ("csv", "jsonl", "u64", "u64be", "pcap")
#: Files are read this much at a time, whatever their size.
CHUNK_BYTES = 1 << 18
MAX_LINE_BYTES = 1 << 24

PCAPNG_MAGIC = b"\x0a\x0d\x0d\x0a"
PCAP_MAGICS = {  # the byte order, and the fraction's units a second
    b"\xd4\xc3\xb2\xa1": ("<", 10**6),
    b"\xa1\xb2\xc3\xd4": (">", 10**6),
    b"\x4d\x3c\xb2\xa1": ("<", 10**9),
    b"\xa1\xb2\x3c\x4d": (">", 10**9),
}
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_PACKED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz"}
_WR_LOG = re.compile(rb"\s*[0-9]{4,}: nsec [0-9]+ qid ")


class Source:
    def __init__(
        self, file: BinaryIO, name: str, on_read: Callable[[int], None] | None = None
    ) -> None:
        self._file, self.name, self._on_read = file, name, on_read
        self.head = self._read()
        self.bom = next((bom for bom in _BOMS if self.head.startswith(bom)), b"")
        self._wide_encoding = _BOMS.get(self.bom, "")

    def kind(self) -> str:
        """One of FORMATS, or "wr_log"."""
        head, suffix = self.head, os.path.splitext(self.name)[1].lower()
        if head[:4] == PCAPNG_MAGIC or head[:4] in PCAP_MAGICS:
            return "pcap"
        if suffix in (".u64", ".bin", ".raw"):
            return "u64"
        for magic, packer in _PACKED.items():
            if head.startswith(magic):
                raise Error(
                    f"{self.name} is compressed; pipe it through `{packer} -dc` to --input -"
                )
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise Error(f"{self.name} is a workbook, which rounds stamps; use the original log")
        if 16 * head[:4096].count(0) > len(head[:4096]) and not self._wide_encoding:
            raise Error(f"{self.name} is not text or a capture; for raw stamps give --format u64")
        if _WR_LOG.match(head):
            return "wr_log"
        start = head[len(self.bom) :].replace(b"\0", b"").lstrip()
        return "jsonl" if start[:1] == b"{" or suffix in (".jsonl", ".ndjson") else "csv"

    def chunks(self) -> Iterator[bytes]:
        chunk = self.head
        while chunk:
            yield chunk
            chunk = self._read()

    def texts(self) -> Iterator[str]:
        """Whole lines, a chunk's worth at a time.

        Each character stands for one byte (of UTF-8, if the file is wider), so that whatever the
        encoding is, `encode` gives every byte back.
        """
        wide = self._wide_encoding
        decoder = codecs.getincrementaldecoder(wide)("surrogatepass") if wide else None
        rest, skip = "", len(self.bom)
        try:
            for chunk in self.chunks():
                data, skip = chunk[skip:], 0
                if decoder:
                    data = decoder.decode(data).encode("utf-8", "surrogatepass")
                text = data.decode("latin-1")
                end = (text.rfind("\n") + 1) or (text.rfind("\r", 0, -1) + 1)
                if end:
                    yield rest + text[:end]
                    rest = ""
                rest += text[end:]
                if len(rest) > MAX_LINE_BYTES:
                    raise Error(f"{self.name} has a line of over 16 MiB; is it a table?")
        except UnicodeError:
            raise Error(f"{self.name} is not valid {wide}; save it again as UTF-8") from None
        if rest:
            yield rest

    def encode(self, text: str) -> bytes:
        data = text.encode("latin-1")
        if self._wide_encoding:
            return data.decode("utf-8", "surrogatepass").encode(
                self._wide_encoding, "surrogatepass"
            )
        return data

    def _read(self) -> bytes:
        data = self._file.read(CHUNK_BYTES)
        if self._on_read:
            self._on_read(len(data))
        return data


def split_lines(text: str) -> list[str]:
    """Endings are kept. Unlike str.splitlines, only CR and LF end a line."""
    return io.StringIO(text, newline="").readlines()


def readable(text: str) -> str:
    """Turn a piece of `Source.texts` into what its author saw."""
    data = text.encode("latin-1")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
