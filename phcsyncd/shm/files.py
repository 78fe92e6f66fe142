"""The life cycle of the shared files: creating, adopting, restoring and retiring them.

Timelines and the UTC file follow the same rules, which let readers keep a file mapped for as long
as they like:

- A file is allocated and initialised under a temporary name, and then renamed into place, so no
  reader sees it incomplete. It is never truncated, which would raise SIGBUS in its readers.
- A writer that restarts adopts the existing file if the header matches and the contents are valid.
- A file that is replaced or removed has its `retired` flag set, which tells readers to open the
  path again.

The second half of the module opens and locks timelines. names.py moves them when devices are
renamed.
"""

import contextlib
import fcntl
import mmap
import os
import re
from collections.abc import Callable, Container, Iterator
from typing import BinaryIO, TypeVar

from phcsyncd import locations, native
from phcsyncd.files import has_path, lock, remove
from phcsyncd.shm import layout
from phcsyncd.shm.layout import TIMELINE_FORMAT, TimelineHeader
from phcsyncd.shm.seqlock import RETIRED_OFFSET, WORD, HeaderT, SeqlockFormat
from phcsyncd.shm.writer import TimelineWriter, file_bytes

_T = TypeVar("_T")

#: Matches the hidden files beside a timeline: its sampler's lock, and an unfinished replacement.
_COMPANION = re.compile(rf"\.(?P<clock>{locations.CLOCK_NAME.pattern})\.(lock|new)")


# What timelines and the UTC file have in common


class SharedFile:
    """A shared file that is kept open, so that it can be restored or retired if it is deleted."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        """Open the file at `path`, or take ownership of `fd` if that is given."""
        self._path = path
        source = path if fd is None else fd
        self._file = open(source, "r+b", buffering=0, opener=open_regular)  # noqa: SIM115
        self._stat = os.fstat(self._file.fileno())

    @property
    def is_in_place(self) -> bool:
        """Whether the path still leads to this file."""
        return has_path(self._path, self._stat)

    @property
    def is_retired(self) -> bool:
        """Whether readers have been told to stop using this file."""
        return any(os.pread(self._file.fileno(), WORD.size, RETIRED_OFFSET))

    @property
    def size(self) -> int:
        """The file's present size. Touching a mapping beyond it raises SIGBUS."""
        return os.fstat(self._file.fileno()).st_size

    def fileno(self) -> int:
        return self._file.fileno()

    def map(self, size: int) -> mmap.mmap:
        """Map the first `size` bytes for writing. Raises ValueError if the file is shorter."""
        return mmap.mmap(self._file.fileno(), size)

    def check_room(self) -> None:
        """Raise the OSError that `restore` would, as when the file system is full."""
        with _scratch_file(self._path, self._stat.st_size):
            pass

    def restore(self) -> None:
        """Put a copy of the file at its path, and retire the original so that readers move over.

        The file's writer must have stopped, or the copy could be torn.
        """
        size = self._stat.st_size
        with _replacement(self._path, size, os.pread(self._file.fileno(), size, 0)):
            pass
        self.retire()

    def retire(self) -> None:
        """Tell readers to stop using this file, and unlink it if it is still in place."""
        _set_retired(self._file)
        if self.is_in_place:
            remove(self._path)

    def close(self) -> None:
        self._file.close()


def adopt(
    path: str,
    file_format: SeqlockFormat[HeaderT],
    wanted: HeaderT,
    size: int,
    load: Callable[[mmap.mmap], _T],
) -> tuple[SharedFile, _T] | None:
    """Take over the file that an earlier writer left, so that its readers need not reopen it.

    `load` is given the mapping, and raises ValueError if the contents are corrupt. Return the open
    file and the result of `load`, or None if the file is missing, incompatible or corrupt. For a
    timeline, `load` is `TimelineWriter`.
    """
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as undo:
        file = undo.enter_context(contextlib.closing(SharedFile(path)))
        memory = file.map(size)
        found = file_format.unpack_header(memory[: file_format.header_struct.size])
        if file_format.is_compatible(found, wanted):
            loaded = load(memory)
            undo.pop_all()
            return file, loaded
    return None


def create(
    path: str,
    file_format: SeqlockFormat[HeaderT],
    header: HeaderT,
    size: int,
    prepare: Callable[[mmap.mmap], _T],
) -> tuple[SharedFile, _T]:
    """Create a shared file, and retire any that it replaces.

    `prepare` is given the mapping, with only the header written, before any reader can open the
    file. Return the open file and the result of `prepare`. For a timeline, `prepare` is
    `TimelineWriter`.
    """
    with contextlib.ExitStack() as undo:
        with _replacement(path, size, file_format.header_struct.pack(*header)) as fresh:
            file = SharedFile(path, os.dup(fresh.fileno()))
            undo.callback(file.close)
            prepared = prepare(file.map(size))
        undo.pop_all()
    return file, prepared


def retire(path: str) -> None:
    """Tell the readers of the file at `path` that it is out of use, and unlink it."""
    _mark_retired(path)
    remove(path)


def open_regular(path: str, flags: int) -> int:
    """Open a path without following a symbolic link or blocking on a FIFO.

    A link is the old name of a renamed clock, so its target belongs to another writer.
    """
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


@contextlib.contextmanager
def _replacement(path: str, size: int, start: bytes) -> Iterator[BinaryIO]:
    """Yield a new file that begins with `start`. On success, rename it over the file at `path`.

    The old file is retired first, so that a crash between the two steps cannot leave readers
    waiting on a file that has neither a name nor a writer.
    """
    with _scratch_file(path, size) as file:
        file.write(start)
        file.flush()
        yield file
        _mark_retired(path)
        os.rename(file.name, path)


@contextlib.contextmanager
def _scratch_file(path: str, size: int) -> Iterator[BinaryIO]:
    """Yield a new file of `size` bytes beside `path`, and remove it unless it has been renamed."""
    fresh = _companion(path, "new")
    remove(fresh)
    try:
        with open(fresh, "x+b") as file:
            os.fchmod(file.fileno(), 0o644)
            # Allocate every page now. In a sparse file, a store would raise SIGBUS once the file
            # system was full.
            os.posix_fallocate(file.fileno(), 0, size)
            yield file
    finally:
        remove(fresh)


def _companion(path: str, suffix: str) -> str:
    """Return the path of a hidden file beside `path`, such as `.eth0.lock`."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{suffix}")


def _mark_retired(path: str) -> None:
    """Set the `retired` flag of the file at `path`, if there is one that can be written."""
    with contextlib.suppress(OSError), open(path, "r+b", opener=open_regular) as file:
        _set_retired(file)


def _set_retired(file: BinaryIO) -> None:
    """Set the `retired` flag with an atomic store, unless the file is too short for a header."""
    with contextlib.suppress(ValueError), mmap.mmap(file.fileno(), layout.HEADER.size) as memory:
        native.store_words([memory], RETIRED_OFFSET, WORD.pack(1))


# The directory of timelines


def open_writer(path: str, wanted: TimelineHeader) -> TimelineWriter:
    """Return a writer for the timeline at `path`.

    An existing file is adopted if it is valid, and is for the same counter and the same boot.
    Otherwise it is replaced.
    """
    arguments = path, TIMELINE_FORMAT, wanted, file_bytes(wanted), TimelineWriter
    file, writer = adopt(*arguments) or create(*arguments)
    file.close()  # The writer needs only its mapping.
    # A file that an earlier release wrote lacks this flag. Setting it in place keeps the ring.
    native.store_words([writer.memory], layout.CARRY_OFFSET, WORD.pack(wanted.may_lack_carry))
    return writer


def read_header(path: str) -> TimelineHeader | None:
    """Return a timeline's header, unvalidated, or None if the file is unreadable or too short."""
    try:
        with open(path, "rb", opener=open_regular) as file:
            data = file.read(layout.HEADER.size)
    except OSError:
        return None
    return layout.unpack_header(data) if len(data) == layout.HEADER.size else None


def lock_path(path: str) -> str:
    """Return the path of the lock file that a timeline's sampler holds."""
    return _companion(path, "lock")


def claim(path: str) -> BinaryIO | None:
    """Lock the timeline file itself, which excludes other writers even if the lock file is deleted.

    Return the open file that holds the lock, or None if the timeline cannot be opened. Raises
    BlockingIOError if another process has claimed it. This is a POSIX record lock, so it ends when
    this process closes any descriptor of the file.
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
    # Any reader can take a shared lock and so block the exclusive one, which must not stop the
    # daemon. Only a writer can hold an exclusive lock and so block the shared one above.
    with contextlib.suppress(OSError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


def sweep(folder: str, in_use: Container[str]) -> None:
    """Remove the locks and temporary files of clocks that are not in `in_use`.

    A lock that a sampler still holds is left alone.
    """
    for entry in os.listdir(folder):
        if (match := _COMPANION.fullmatch(entry)) and match["clock"] not in in_use:
            held_path = lock_path(os.path.join(folder, match["clock"]))
            with contextlib.suppress(BlockingIOError), open(lock(held_path), "rb"):
                remove(os.path.join(folder, entry))
                remove(held_path)
