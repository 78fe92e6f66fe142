"""Reads when a file was created, which `os.stat` does not give on Linux.

Lock files, files that may lose their names, and whole writes.
"""

import contextlib
import ctypes
import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


def lock(path: str) -> int:
    """Hold a lock until the descriptor is closed, or raise BlockingIOError.

    The file is 0600, as anyone who could read it could take the lock first.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def is_locked(path: str) -> bool:
    """Whether another process holds a record lock on a file. This takes no lock itself."""
    try:
        with open(path, "rb") as file:
            found = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except OSError:
        return False
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


class DirectoryLock:
    """Keeps a directory for one process. A lock that has lost its name keeps nobody out."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, os.path.join(folder, ".lock")
        self._fd: int | None = None
        self._held: os.stat_result | None = None

    def hold(self) -> bool:
        """Make and lock the directory, or raise as `lock` does. Return whether it was lost."""
        if self._held and is_at(self._path, self._held):
            return False
        os.makedirs(self._folder, exist_ok=True)
        fd, was_lost = lock(self._path), self._held is not None
        self.release()
        self._fd, self._held = fd, os.fstat(fd)
        return was_lost

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = self._held = None


def fingerprint(path: str) -> tuple[int, ...]:
    """It changes when the file is written or replaced."""
    about = os.stat(path)
    return about.st_dev, about.st_ino, about.st_size, about.st_mtime_ns


def is_at(path: str, file: os.stat_result) -> bool:
    """Whether a file has this name. Keep it open, or another may be given its number."""
    try:
        return os.path.samestat(os.lstat(path), file)
    except OSError:
        return False


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def replace_file(path: str, data: bytes) -> None:
    """A reader sees all of the old file or all of the new."""
    fresh = f"{path}.new"
    remove(fresh)
    with open(fresh, "xb") as file:
        file.write(data)
    os.rename(fresh, path)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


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
