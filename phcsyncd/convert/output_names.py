"""Chooses the format of a table's or a capture's output, and its name in a folder of outputs.

The format and the compression come from the output's extension, or from --output-format. A log
that has been rotated has a number or a date after its extension, as in `cap.pcap1` or
`log.csv.1.gz`. A new extension goes after that part, so the outputs stay distinct and in order.
"""

import os
import re
from typing import NamedTuple

from phcsyncd.convert.outputs import split_name
from phcsyncd.errors import OptionError
from phcsyncd.formats.input_file import COMPRESSIONS, Compression, FileName
from phcsyncd.formats.records import RAW_SUFFIXES
from phcsyncd.formats.registry import CAPTURE_SUFFIXES, FOREIGN_SUFFIXES, WRITERS

#: The extensions that a new one replaces, apart from those of the formats that can be written.
_INPUT_SUFFIXES = (*RAW_SUFFIXES, ".txt", ".log", ".dat", ".cap")
#: Matches the number or the date that rotation adds after an extension.
_ROTATION = r"[._-]?([0-9][0-9._:TZ-]*)"


class OutputFormat(NamedTuple):
    """The format that the user asked for. The input may still decide, if `suffix` names none."""

    suffix: str = ""
    compression: Compression | None = None
    #: Whether --output-format gave it. An extension may be a mere name, but this must be obeyed.
    is_stated: bool = False

    @classmethod
    def parse(cls, text: str) -> "OutputFormat":
        """Read the value of --output-format, such as `parquet` or `csv.gz`."""
        name = FileName.of(f"name.{text.removeprefix('.')}")
        if name.stem != "name" or name.suffix not in (*WRITERS, *CAPTURE_SUFFIXES):
            formats = ", ".join(suffix[1:] for suffix in (*WRITERS, *CAPTURE_SUFFIXES))
            compressions = ", ".join(each.suffixes[0] for each in COMPRESSIONS)
            raise OptionError(
                f"--output-format can't be {text!r:.64}; give one of {formats}, and after it any "
                f"of {compressions}"
            )
        return cls(name.suffix, name.compression, is_stated=True)

    @classmethod
    def of(cls, path: str | None, stated: "OutputFormat | None" = None) -> "OutputFormat":
        """Return the format of the output at `path`. Its name must not contradict `stated`."""
        name = split_name(path or "")
        if stated is None:
            return cls(name.suffix, name.compression)
        # Several extensions may mean one format, and then they have one writer.
        is_same = WRITERS.get(name.suffix, name.suffix) == WRITERS.get(stated.suffix, stated.suffix)
        is_other = name.suffix in (*WRITERS, *CAPTURE_SUFFIXES, *FOREIGN_SUFFIXES) and not is_same
        compression = stated.compression or name.compression
        if is_other or (name.compression != compression and (is_same or name.compression)):
            raise OptionError(
                f"--output-format {stated.extension[1:]} contradicts the name {path}; leave the "
                f"option out, or end the name in {stated.extension}"
            )
        return stated._replace(compression=compression)

    @property
    def extension(self) -> str:
        return self.suffix + (self.compression.suffixes[0] if self.compression else "")


def renamed(path: str, stated: OutputFormat | None, is_binary: bool) -> str:
    """Return the name for an input's output, given the input's path below the shared folder.

    Without --output-format the name is kept. But raw stamps, and any input that `is_binary`, are
    written as CSV, and gain that extension.
    """
    name = split_name(path)
    if stated is None:
        gains_csv = is_binary or name.suffix in RAW_SUFFIXES
        return f"{name.stem}{name.suffix}.csv{name.compressed_suffix}" if gains_csv else path
    folder, base = os.path.split(name.stem + name.suffix)
    known = "|".join(map(re.escape, (*WRITERS, *CAPTURE_SUFFIXES, *_INPUT_SUFFIXES)))
    if parts := re.fullmatch(f"(.+)(?:{known})(?:{_ROTATION})?", base, re.IGNORECASE | re.DOTALL):
        base = ".".join(filter(None, parts.groups()))
    return os.path.join(folder, base + stated.extension)
