"""Finds the files, and the sections of exports, that hold a UTC history."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from phcsyncd import locations
from phcsyncd.errors import Unavailable
from phcsyncd.history import records, utc_files, utc_records
from phcsyncd.history.paths import (
    Source,
    explained_listing,
    history_dir,
    one_host,
    utc_dir,
    with_state_dirs,
)
from phcsyncd.history.scan import NotAHistory, Scan
from phcsyncd.history.stored_run import Complain, opened
from phcsyncd.history.utc_records import Found, Section, find_in_section

EARLIEST_NS, LATEST_NS = -(2**63), 2**63 - 1


class Part(NamedTuple):
    """What is read at one go."""

    path: str
    size_bytes: int
    read: Callable[[], list[Found]]
    #: Parts that have the same are one host's.
    group: Hashable
    #: None of its periods has a span outside these times.
    since_ns: int = EARLIEST_NS
    until_ns: int = LATEST_NS
    #: It has no periods, and those times are the span that an export was asked for.
    is_asked: bool = False
    #: Its HOST=, if it was given one.
    host: str = ""

    def found(self) -> list[Found]:
        with _explained(self.path):
            return self.read()
        return []


def find_parts(sources: Sequence[Source], complain: Complain) -> list[Part]:
    named = {source.path for source in sources}
    parts: list[Part] = []
    # The growing period is read first. If it is closed meanwhile, a day's file has it.
    for is_open in (True, False):
        for path, host in list_files(sources):
            if (os.path.basename(path) == utc_files.OPEN_NAME) == is_open:
                with _explained(path):
                    found = _parts_of(path, path in named, complain)
                    parts += (part._replace(host=host) for part in found)
    return parts


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass  # expired since it was listed
    except OSError as error:
        raise Unavailable(f"can't read {path}: {error.strerror}") from None


def list_files(sources: Iterable[Source]) -> Iterable[Source]:
    """Each that may hold periods, once."""
    real = functools.cache(os.path.realpath)
    files: dict[tuple[str, str], Source] = {}
    with explained_listing():
        for source in with_state_dirs(sources):
            for path in _files_in(source.path):
                key = real(os.path.dirname(path)), os.path.basename(path)
                earlier = files.get(key, source)
                files[key] = Source(path, one_host(path, earlier.host, source.host))
    return files.values()


def _files_in(path: str) -> list[str]:
    if not os.path.isdir(path):
        os.stat(path)
        return [path]
    if os.path.isdir(history_dir(path)):
        folders = [utc_dir(path), history_dir(path)]
    else:
        folders = [path, *(os.path.join(path, name) for name in locations.clock_names(path))]
    return [
        os.path.join(folder, name)
        for folder in filter(os.path.isdir, folders)
        for name in sorted(os.listdir(folder))
        if name.endswith((utc_records.SUFFIX, records.SUFFIX))
    ]


def _parts_of(path: str, is_named: bool, complain: Complain) -> list[Part]:
    (folder, name), size = os.path.split(path), os.stat(path).st_size
    if name == utc_files.OPEN_NAME:
        return [Part(path, size, utc_files.read_open(path, complain).copy, folder)]
    if name.endswith(utc_records.SUFFIX):
        day = utc_files.day_of(name)
        read = functools.partial(utc_files.read_closed, path, complain)
        return [Part(path, size, read, folder, *(() if day is None else utc_files.reach_of(day)))]
    try:
        with opened(path) as fd:
            sections = Scan(path, fd, complain).sections
    except NotAHistory as error:
        if is_named:
            raise
        complain(str(error))
        return []
    return [_part_for(path, section, complain) for section in sections]


def _part_for(path: str, section: Section, complain: Complain) -> Part:
    size = section.length * records.RECORD_BYTES

    def read() -> list[Found]:
        with opened(path) as fd:
            return find_in_section(os.pread(fd, size, section.offset), path, section, complain)

    group = path, section.whose or section.offset
    return Part(path, size, read, group, *(section.reach or ()))._replace(is_asked=not size)
