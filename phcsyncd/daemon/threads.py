"""What the history's thread and the UTC thread share."""

import errno
import os
import threading

from phcsyncd.errors import Error


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError:
        raise Error("can't start a thread; raise the limit on memory or on tasks") from None


def cause_of(error: Exception) -> str:
    """Return why the state directory could not be written."""
    if isinstance(error, BlockingIOError):
        return "another phcsyncd holds it"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, MemoryError):
        return os.strerror(errno.ENOMEM)
    return f"an internal error, {error!r:.200}"


def traceback_of(error: Exception) -> Exception | None:
    """Return the `exc_info` to log. A full disk or a lack of memory is no bug, and needs none."""
    return None if isinstance(error, OSError | MemoryError) else error
