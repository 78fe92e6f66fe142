"""Timeline files in the runtime directory: made whole, renamed into place, and never truncated."""

import contextlib
import mmap
import os

from phcsyncd import native, places
from phcsyncd.timeline import layout
from phcsyncd.timeline.layout import Header
from phcsyncd.timeline.writer import DamagedTimeline, Writer, file_bytes


def open_writer(path: str, wanted: Header) -> Writer:
    """Go on with the file if it is this counter's in this boot, or else replace it."""
    found = read_header(path)
    if found and found == wanted._replace(sequence=found.sequence, hint_shift=found.hint_shift):
        with contextlib.suppress(DamagedTimeline, OSError, ValueError):
            return Writer(_map(path, file_bytes(wanted)))

    fresh = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.new")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(fresh)
    with open(fresh, "xb") as file:
        os.fchmod(file.fileno(), 0o644)
        # A hole that the file system could not fill later would be SIGBUS.
        os.posix_fallocate(file.fileno(), 0, file_bytes(wanted))
        file.write(layout.HEADER.pack(*wanted))
    writer = Writer(_map(fresh, file_bytes(wanted)))
    _mark_retired(path)
    os.rename(fresh, path)
    return writer


def retire(path: str) -> None:
    """Tell readers that the clock is gone, and remove its name."""
    _mark_retired(path)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def follow_rename(folder: str, name: str, identity: str, in_use: set[str]) -> None:
    """Give `name` to the file that a renamed device had, and leave a link at the old name."""
    holders = [
        other
        for other in places.clock_names(folder)
        if (header := read_header(os.path.join(folder, other)))
        and header.identity == identity.encode()
    ]
    if name in holders or not holders:
        return
    old_path, path = os.path.join(folder, holders[0]), os.path.join(folder, name)
    if holders[0] not in in_use:
        retire(path)
        os.rename(old_path, path)
        os.symlink(name, old_path)


def read_header(path: str) -> Header | None:
    try:
        with open(path, "rb", opener=_open_regular) as file:
            data = file.read(layout.HEADER.size)
    except OSError:
        return None
    return layout.unpack_header(data) if len(data) == layout.HEADER.size else None


def _mark_retired(path: str) -> None:
    with contextlib.suppress(OSError, ValueError), _map(path, layout.HEADER.size) as memory:
        native.store_words(memory, layout.RETIRED_OFFSET, layout.WORD.pack(1))


def _map(path: str, size: int) -> mmap.mmap:
    with open(path, "r+b", opener=_open_regular) as file:
        return mmap.mmap(file.fileno(), size)


def _open_regular(path: str, flags: int) -> int:
    """A link is another clock's old name: its file is not ours to write."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
