"""Turns the bytes of users' files into text.

`decode_text` is the only place that decides an encoding, for input files and for the config file.
A byte order mark (BOM) selects UTF-8, UTF-16 or UTF-32. Without a BOM, the bytes are UTF-8 if they
are valid as UTF-8, and otherwise Windows-1252, or Latin-1 if they hold one of the five bytes that
Windows-1252 leaves undefined.

The library is UnicodeDammit, because it follows that fixed order. Statistical detectors need more
text than a column name or a cell has: charset-normalizer finds no encoding for "€ ä" in
Windows-1252, and chardet takes " Ã" in Windows-1252 for truncated UTF-8. Both report UTF-16 with a
BOM without its byte order, which is needed to write a file back in the encoding that it came in.
"""

import codecs
import functools
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from bs4.dammit import UnicodeDammit


class Encoding(NamedTuple):
    """The encoding in which a whole file is read and written back, and its BOM, if it has one.

    A file without a BOM is handled as UTF-8. Bytes that are not valid UTF-8 pass through unchanged,
    so a Windows-1252 file is also written back byte for byte.
    """

    name: str
    bom: bytes

    @property
    def is_wide(self) -> bool:
        """Whether the encoding is UTF-16 or UTF-32."""
        return self.name != "utf-8"

    @property
    def errors(self) -> str:
        """The codec error handler with which invalid input survives decoding and encoding."""
        return "surrogatepass" if self.is_wide else "surrogateescape"


class DecodedText(NamedTuple):
    """The text of some bytes, without any BOM, and the encoding of a file that starts with them."""

    text: str
    file_encoding: Encoding


def decode_text(data: bytes) -> DecodedText:
    """Decode bytes of unknown encoding. This never fails, because any bytes are valid Latin-1."""
    decoded = _decoder_class()(data, user_encodings=["utf-8", "cp1252", "latin-1"])
    name = codecs.lookup(decoded.detector.sniffed_encoding or "utf-8").name
    bom = data.removesuffix(decoded.markup)
    return DecodedText(str(decoded.unicode_markup), Encoding(name, bom))


@functools.cache
def _decoder_class() -> "type[UnicodeDammit]":
    """Import the library at its first use. That is slow, and many commands read no text."""
    import logging

    from bs4.dammit import UnicodeDammit

    # The library mistakes an empty text for a failure, and would log a warning on standard error.
    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)
    return UnicodeDammit
