"""Lock files, and whole writes."""

import fcntl
import os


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


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]
