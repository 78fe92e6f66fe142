"""What the history's thread and the UTC thread share."""

import threading

from phcsyncd.errors import Error

#: Seldom, so that a system clock which is briefly years ahead is unlikely to expire everything.
EXPIRY_S = 3600


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError:
        raise Error("can't start a thread; raise the limit on memory or on tasks") from None


def cause_of(error: OSError) -> str:
    """Why the state directory could not be written."""
    is_held = isinstance(error, BlockingIOError)
    return "another phcsyncd holds it" if is_held else error.strerror or str(error)
