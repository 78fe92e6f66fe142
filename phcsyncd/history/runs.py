"""Finds the runs in history files, reading only their ends."""

import bisect
import mmap
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from phcsyncd import places
from phcsyncd.errors import Unavailable
from phcsyncd.history import records
from phcsyncd.history.records import RECORD_BYTES, Description
from phcsyncd.model.segment import Segment, unpack_segment

#: Is told, in a sentence, of each piece of damage that is met.
Complain = Callable[[str], None]

#: A file with no header is taken for a history only if one of its first records is sound.
_PROBED_RECORDS = 256


class Run(NamedTuple):
    """Consecutive segments of one epoch. The first and the last are sound."""

    path: str
    description: Description
    #: The number, in its file, of the first record.
    start: int
    memory: memoryview

    @property
    def length(self) -> int:
        return len(self.memory) // RECORD_BYTES

    @property
    def first(self) -> Segment:
        return unpack_segment(self.memory)

    @property
    def last(self) -> Segment:
        return unpack_segment(self.memory[-RECORD_BYTES:])

    def segments(self, complain: Complain) -> Iterator[Segment]:
        for i in range(self.length):
            record = _record(self.memory, i)
            if records.is_segment(record):
                yield unpack_segment(record)
            else:
                complain(damage(self.path, self.start + i))

    def before(self, time_ns: int) -> "Run | None":
        """The leading segments that end by then."""
        count = bisect.bisect(range(self.length), time_ns, key=self._end_ns)
        while count and not records.is_segment(_record(self.memory, count - 1)):
            count -= 1
        return self._replace(memory=self.memory[: count * RECORD_BYTES]) if count else None

    def _end_ns(self, i: int) -> int:
        while not records.is_segment(_record(self.memory, i)):
            i += 1
        return unpack_segment(_record(self.memory, i)).end_ns


def damage(path: str, number: int, count: int = 1) -> str:
    which = f"record {number} is" if count == 1 else f"records {number} to {number + count - 1} are"
    return f"{path}: {which} damaged, at byte {number * RECORD_BYTES}; the rest is still used"


def history_dir(state_dir: str) -> str:
    return os.path.join(state_dir, "history")


def day_files(folder: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if name.endswith(records.SUFFIX))
    return [os.path.join(folder, name) for name in names]


class History:
    """An export, a state directory, or any folder or file within one."""

    def __init__(self, path: places.StrPath, complain: Complain) -> None:
        self.path, self._complain = os.fspath(path), complain
        self._runs: dict[str, list[Run]] = {}
        try:
            self._folders = self._list(self.path)
        except OSError as error:
            raise Unavailable(
                f"can't read the history in {error.filename}: {error.strerror}; "
                "give an export or the daemon's state directory"
            ) from None

    def runs(self, clock: str | None = None) -> list[Run]:
        """Every run, or those recorded under one name, oldest file first."""
        found = []
        for folder, paths in self._folders.items():
            for path in paths if clock is None or folder in ("", clock) else ():
                if path not in self._runs:
                    self._runs[path] = self._read(path)
                found += self._runs[path]
        return [run for run in found if clock in (None, run.description.clock)]

    def clock_names(self) -> list[str]:
        return sorted({run.description.clock for run in self.runs()})

    def _list(self, path: str) -> dict[str, list[str]]:
        """The files of each clock's folder. Those under "" may hold any clock."""
        if not os.path.isdir(path):
            os.stat(path)
            return {"": [path]}
        if os.path.isdir(history_dir(path)):
            path = history_dir(path)
        names = [n for n in places.clock_names(path) if os.path.isdir(os.path.join(path, n))]
        return {"": day_files(path)} | {n: day_files(os.path.join(path, n)) for n in names}

    def _read(self, path: str) -> list[Run]:
        try:
            return read_runs(path, self._complain)
        except NotAHistory as error:
            if path == self.path:
                raise
            self._complain(str(error))
        except FileNotFoundError:
            pass  # expired since it was listed
        except OSError as error:
            raise Unavailable(f"can't read {path}: {error.strerror}") from None
        return []


class NotAHistory(Unavailable):
    pass


def read_runs(path: str, complain: Complain) -> list[Run]:
    """Walk back from the end: each segment's record names the first of its run."""
    memory = _map(path, complain)
    runs = []
    end = len(memory) // RECORD_BYTES
    while (last := _find_segment(memory, range(end - 1, 0, -1), path, complain)) is not None:
        start = max(1, min(records.run_start_of(_record(memory, last)), last))
        first = _find_segment(memory, range(start, last + 1), path, complain) or last
        description, end = _read_description(memory, start), start
        if description is None:
            complain(f"{path}: the run at record {start} has lost its description")
            description = Description(os.path.basename(os.path.dirname(os.path.abspath(path))))
        runs.append(
            Run(path, description, first, memory[first * RECORD_BYTES : (last + 1) * RECORD_BYTES])
        )
    return runs[::-1]


def _map(path: str, complain: Complain) -> memoryview:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = os.fstat(fd).st_size
        memory = memoryview(mmap.mmap(fd, size, prot=mmap.PROT_READ) if size else b"")
    finally:
        os.close(fd)
    header = _record(memory, 0)
    if records.is_sound(header) and header[:8] == records.MAGIC:
        _, version, _ = records.HEADER.unpack_from(header)
        if version > records.VERSION:
            raise Unavailable(f"{path} has format version {version}; upgrade phcsyncd to read it")
    elif not size and path.endswith(records.SUFFIX):
        pass  # just made, or made on a full disk
    elif any(records.is_sound(_record(memory, i)) for i in range(1, _PROBED_RECORDS)):
        complain(damage(path, 0))
    else:
        raise NotAHistory(f"{path} is not a phcsyncd history; give an export or a state directory")
    if torn := size % RECORD_BYTES:
        complain(f"{path}: its tail is torn, at byte {size - torn}; the rest is still used")
    return memory


def _record(memory: memoryview, number: int) -> memoryview:
    return memory[number * RECORD_BYTES : (number + 1) * RECORD_BYTES]


def _find_segment(memory: memoryview, numbers: range, path: str, complain: Complain) -> int | None:
    found, damaged = None, []
    for number in numbers:
        record = _record(memory, number)
        if records.is_segment(record):
            found = number
            break
        if not records.is_sound(record):
            damaged.append(number)
    if damaged:
        complain(damage(path, min(damaged), max(damaged) - min(damaged) + 1))
    return found


def _read_description(memory: memoryview, start: int) -> Description | None:
    """Gather the parts that precede a run, from whichever copy has each."""
    parts: dict[int, bytes] = {}
    total = -1
    for number in range(start - 1, max(start - 513, 0), -1):
        record = _record(memory, number)
        if not records.is_sound(record):
            continue
        if record[records.KIND_OFFSET] != records.DESCRIPTION_KIND:
            break
        if records.run_start_of(record) == start:
            text, _, index, total = records.DESCRIPTION_PART.unpack_from(record)
            parts[index] = text.rstrip(b"\0")
        if len(parts) == total:
            return Description.decode(b"".join(parts[i] for i in sorted(parts)))
    return None
