"""Reads when a file was created, which `os.stat` does not give on Linux."""

import ctypes
import os
import struct

_AT_FDCWD, _AT_EMPTY_PATH, _STATX_BTIME = -100, 0x1000, 0x800
#: struct statx, as far as stx_mask and stx_btime; and its whole size.
_STATX, _STATX_BYTES = struct.Struct("=I76xqI"), 256


def birth_ns(path: str | int) -> int | None:
    """Return the creation time of a file or a descriptor, if its file system keeps one."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    found = ctypes.create_string_buffer(_STATX_BYTES)
    where = (
        (path, b"", _AT_EMPTY_PATH) if isinstance(path, int) else (_AT_FDCWD, os.fsencode(path), 0)
    )
    if statx is None or statx(*where, _STATX_BTIME, found):
        return None
    mask, seconds, nanoseconds = _STATX.unpack_from(found)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None
