"""File operations that several packages share: locks, identity checks and careful writes.

The daemon runs for months, during which an administrator or a cleaner may delete or replace its
files. An open descriptor keeps working after that, so `has_path` and `DirectoryLock` check that a
path still leads to the file that was opened.
"""

import contextlib
import fcntl
import io
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from phcsyncd.errors import Error

_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
_AT_FDCWD, _AT_EMPTY_PATH, _STATX_BTIME = -100, 0x1000, 0x800
#: The fields stx_mask and stx_btime of struct statx, and the size of the whole struct.
_STATX, _STATX_BYTES = struct.Struct("=I76xqI"), 256


def lock(path: str) -> int:
    """Create and lock a file, and return its descriptor. Closing the descriptor releases the lock.

    This raises BlockingIOError if the lock is held already. The file's mode is 0600, because any
    user who could read the file could take the lock first.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def is_locked(path: str) -> bool:
    """Return whether another process holds a record lock on a file, without taking a lock."""
    try:
        with open(path, "rb") as file:
            found = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except OSError:
        return False
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


class DirectoryLock:
    """Reserves a directory for one process, by locking the file `.lock` in it.

    If that file is deleted, the lock stops excluding other processes. The owner therefore calls
    `hold` again before it writes, which takes a new lock if necessary.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, os.path.join(folder, ".lock")
        self._fd: int | None = None
        self._held: os.stat_result | None = None

    def hold(self) -> bool:
        """Create and lock the directory unless it is still locked, or raise as `lock` does.

        Return True if an earlier lock had been lost, and so had to be taken again.
        """
        if self._held and has_path(self._path, self._held):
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


def file_version(path: str) -> tuple[int, ...]:
    """Return a value that changes whenever the file is written or replaced."""
    stat = os.stat(path)
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


def has_path(path: str, file: os.stat_result) -> bool:
    """Return whether `path` still names the file whose `stat` result is given.

    The caller must keep the file open, or a new file could reuse its inode number.
    """
    try:
        return os.path.samestat(os.lstat(path), file)
    except OSError:
        return False


def remove(path: str) -> None:
    """Delete a file if it exists."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def replace_file(path: str, data: bytes) -> None:
    """Replace a file atomically, so that a reader sees either all the old data or all the new."""
    temporary = f"{path}.new"
    remove(temporary)
    with open(temporary, "xb") as file:
        file.write(data)
    os.rename(temporary, path)


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data`, continuing after any partial write."""
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


class WriteError(Error):
    """An output or a temporary file can't be written. No input is to blame."""


class ExplainedFile(io.FileIO):
    """An unbuffered file whose failed writes raise the exception that `explain` returns.

    An `OSError` from a write names no file. A command may be writing several files at once, so only
    the file itself can say whose disk is full. Closing this object closes the descriptor.
    """

    def __init__(self, fd: int, mode: str, explain: Callable[[OSError], Exception]) -> None:
        super().__init__(fd, mode)
        self._explain = explain

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise self._explain(error) from None


@contextlib.contextmanager
def temporary_file(purpose: str) -> Iterator[BinaryIO]:
    """Give an unnamed, buffered file in $TMPDIR. A failed write raises an `Error` that says so.

    `purpose` completes the message "can't write a temporary file for ...". Call `flush` before
    using the file's descriptor directly.
    """
    import tempfile  # slow to load, and most commands don't need it

    def explain(error: OSError) -> WriteError:
        return WriteError(
            f"can't write a temporary file for {purpose}: {error.strerror}; set TMPDIR to a folder "
            "with room"
        )

    try:
        with tempfile.TemporaryFile(buffering=0) as unnamed:
            raw = ExplainedFile(os.dup(unnamed.fileno()), "r+", explain)
    except OSError as error:
        raise explain(error) from None
    file = io.BufferedRandom(raw)
    with raw:  # closing the raw file discards the buffer, which nobody can read any more
        yield file


def birth_ns(path: str | int) -> int | None:
    """Return the creation time of a path or descriptor, or None if that is not available.

    `os.stat` does not give this time on Linux, so this calls statx(2). Some file systems do not
    record the time.
    """
    import ctypes  # slow to load, and seldom needed

    statx = getattr(ctypes.CDLL(None), "statx", None)
    found = ctypes.create_string_buffer(_STATX_BYTES)
    where = (
        (path, b"", _AT_EMPTY_PATH) if isinstance(path, int) else (_AT_FDCWD, os.fsencode(path), 0)
    )
    if statx is None or statx(*where, _STATX_BTIME, found):
        return None
    mask, seconds, nanoseconds = _STATX.unpack_from(found)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None
