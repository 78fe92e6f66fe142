"""Timeline files in the runtime directory: made whole, renamed into place, and never truncated."""

import contextlib
import fcntl
import mmap
import os
import re
from collections.abc import Container, Iterator
from typing import BinaryIO

from phcsyncd import locations, native
from phcsyncd.files import is_at, lock, remove
from phcsyncd.shm import layout
from phcsyncd.shm.layout import Header
from phcsyncd.shm.writer import DamagedTimeline, Writer, file_bytes

#: What lies beside a timeline: its sampler's lock, and its successor while that is being made.
_COMPANION = re.compile(rf"\.(?P<clock>{locations.CLOCK_NAME.pattern})\.(lock|new)")


def lock_path(path: str) -> str:
    return _companion(path, "lock")


def open_writer(path: str, wanted: Header) -> Writer:
    """Go on with the file if it is this counter's in this boot, or else replace it."""
    found = read_header(path)
    if found and found == wanted._replace(
        sequence=found.sequence, hint_shift=found.hint_shift, tick_ns=found.tick_ns
    ):
        with contextlib.suppress(DamagedTimeline, OSError, ValueError):
            return Writer(_map(path, file_bytes(wanted)))

    with scratch(path, file_bytes(wanted)) as file:
        file.write(layout.HEADER.pack(*wanted))
        file.flush()
        writer = Writer(mmap.mmap(file.fileno(), file_bytes(wanted)))
        mark_retired(path)
        os.rename(file.name, path)
    return writer


def claim(path: str) -> BinaryIO | None:
    """Keep other writers off a file, if there is one, even once every lock file is deleted.

    Raises BlockingIOError if another process has claimed it. A claim ends when this process
    closes any descriptor of the file.
    """
    try:
        file = open(path, "r+b", opener=open_regular)  # noqa: SIM115
    except OSError:
        return None
    try:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    # Any reader could make this one fail, so only the shared lock's failure refuses us.
    with contextlib.suppress(OSError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


class HeldTimeline:
    """A timeline kept open, so that it can be put back or retired after it has lost its name."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = open(path, "r+b", buffering=0, opener=open_regular)  # noqa: SIM115
        self._about = os.fstat(self._file.fileno())

    @property
    def is_in_place(self) -> bool:
        return is_at(self._path, self._about)

    @property
    def is_retired(self) -> bool:
        return any(os.pread(self._file.fileno(), layout.WORD.size, layout.RETIRED_OFFSET))

    def check_room(self) -> None:
        """Raise the OSError that `put_back` would."""
        with scratch(self._path, self._about.st_size):
            pass

    def put_back(self) -> None:
        """Give its name to a copy, and send readers there. Its writer must have ended."""
        with scratch(self._path, self._about.st_size) as file:
            file.write(os.pread(self._file.fileno(), self._about.st_size, 0))
            file.flush()
            mark_retired(self._path)
            os.rename(file.name, self._path)
        self.retire()

    def retire(self) -> None:
        set_retired(self._file)
        if self.is_in_place:
            remove(self._path)

    def close(self) -> None:
        self._file.close()


def retire(path: str) -> None:
    """Tell readers that the clock is gone, and remove its name."""
    mark_retired(path)
    remove(path)


def follow_rename(folder: str, name: str, identity: str, in_use: set[str]) -> None:
    """Give `name` to the file that a renamed device had, and leave a link at the old name."""
    holders = [
        other
        for other in locations.clock_names(folder)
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


def sweep(folder: str, in_use: Container[str]) -> dict[str, str]:
    """Remove the locks, scratch files and links of other clocks. Return the links that stay."""
    links = {}
    for entry in os.listdir(folder):
        path = os.path.join(folder, entry)
        if (match := _COMPANION.fullmatch(entry)) and match["clock"] not in in_use:
            held_path = lock_path(os.path.join(folder, match["clock"]))
            with contextlib.suppress(BlockingIOError), open(lock(held_path), "rb"):
                remove(path)
                remove(held_path)
        elif locations.CLOCK_NAME.fullmatch(entry) and os.path.islink(path):
            target = os.path.basename(os.path.realpath(path))
            if target in in_use or os.path.exists(path):
                links[entry] = target
            else:
                remove(path)
    return links


def read_header(path: str) -> Header | None:
    try:
        with open(path, "rb", opener=open_regular) as file:
            data = file.read(layout.HEADER.size)
    except OSError:
        return None
    return layout.unpack_header(data) if len(data) == layout.HEADER.size else None


@contextlib.contextmanager
def scratch(path: str, size: int) -> Iterator[BinaryIO]:
    """A new file beside `path`, which is removed unless it has been renamed."""
    fresh = _companion(path, "new")
    remove(fresh)
    try:
        with open(fresh, "x+b") as file:
            os.fchmod(file.fileno(), 0o644)
            # A hole that the file system could not fill later would be SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
            yield file
    finally:
        remove(fresh)


def _companion(path: str, suffix: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{suffix}")


def mark_retired(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "r+b", opener=open_regular) as file:
        set_retired(file)


def set_retired(file: BinaryIO) -> None:
    with contextlib.suppress(ValueError), mmap.mmap(file.fileno(), layout.HEADER.size) as memory:
        native.store_words(memory, layout.RETIRED_OFFSET, layout.WORD.pack(1))


def _map(path: str, size: int) -> mmap.mmap:
    with open(path, "r+b", opener=open_regular) as file:
        return mmap.mmap(file.fileno(), size)


def open_regular(path: str, flags: int) -> int:
    """A link is another clock's old name: its file is not ours to write."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
