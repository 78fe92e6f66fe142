"""Holds a conversion's output back while its log may still be refused, and dates its inputs."""

import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Piece

#: So much is held in memory, and the rest in a file that has no name.
_MEMORY_BYTES = 1 << 20


def written_ns(path: str) -> int | None:
    """When an input was last written, unless it is a pipe or has gone."""
    try:
        about = os.stat(0 if path == "-" else path)
    except OSError:
        return None
    return about.st_mtime_ns if stat.S_ISREG(about.st_mode) else None


def created_ns(path: str) -> int | None:
    from phcsyncd.files import birth_ns  # ctypes is slow to load, and seldom needed

    return None if written_ns(path) is None else birth_ns(0 if path == "-" else path)


def once_sure(pieces: Iterable[Piece], tally: Tally) -> Iterator[Piece]:
    with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as held:
        for piece in pieces:
            if tally.doubters:
                _hold(held, piece)
            else:
                tally.has_released = True
                yield from _release(held)
                yield piece
        yield from _release(held)


def _hold(held: IO[bytes], piece: Piece) -> None:
    try:
        held.write(piece)
    except OSError as error:
        raise Error(
            f"can't hold the output back until its times are sure: {error.strerror}; "
            "give --output FILE, or set TMPDIR to a folder with room"
        ) from None


def _release(held: IO[bytes]) -> Iterator[bytes]:
    if held.tell():
        held.seek(0)
        yield from iter(lambda: held.read(_MEMORY_BYTES), b"")
        held.seek(0)
        held.truncate()
