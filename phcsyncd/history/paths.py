"""The paths that a history is opened by, each of which may be HOST=PATH."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from phcsyncd import locations
from phcsyncd.errors import Unavailable, printable

CURE = "give an export or the daemon's state directory"

Paths = locations.StrPath | Iterable[locations.StrPath]


class Source(NamedTuple):
    path: str
    #: Whose it is said to be, whatever it has recorded; or "".
    host: str = ""

    def __str__(self) -> str:
        return f"{self.host}={self.path}" if self.host else self.path


def history_dir(state_dir: str) -> str:
    return os.path.join(state_dir, "history")


def utc_dir(state_dir: str) -> str:
    return os.path.join(state_dir, "utc")


def is_state_dir(path: str) -> bool:
    return os.path.isdir(history_dir(path)) or os.path.isdir(utc_dir(path))


def bare_paths(paths: Paths) -> list[str]:
    """Without any HOST=."""
    return list(dict.fromkeys(_parse(text).path for text in as_texts(paths)))


def sources_of(paths: Paths) -> list[Source]:
    """They are absolute, as files are opened again later, perhaps from another directory."""
    sources = [_parse(text) for text in as_texts(paths)]
    if not sources:
        raise Unavailable(f"the list of histories is empty; {CURE}")
    return [Source(path and str(Path(path).absolute()), host) for path, host in sources]


def with_state_dirs(sources: Iterable[Source]) -> Iterator[Source]:
    """Each, and where it is a folder of state directories, those too."""
    for source in sources:
        yield source
        if os.path.isdir(source.path) and not is_state_dir(source.path):
            names = sorted(name for name in os.listdir(source.path) if not name.startswith("."))
            inner = (os.path.join(source.path, name) for name in names)
            yield from (Source(path, source.host) for path in inner if is_state_dir(path))


def one_host(file: str, a: str, b: str) -> str:
    """The HOST= of a file that two sources hold."""
    if a and b and a != b:
        raise Unavailable(f"{file} is given both as {a}'s and as {b}'s; give it one HOST=")
    return a or b


@contextmanager
def explained_listing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"can't read the history in {error.filename}: {error.strerror}; {CURE}"
        ) from None


def as_texts(paths: Paths) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    return list(dict.fromkeys(os.fspath(path) for path in given))


def _parse(text: str) -> Source:
    host, is_parted, path = text.partition("=")
    if not is_parted or "/" in host or os.path.lexists(text):
        return Source(text)
    # A shell expands a ~ after the = only for some hosts' names.
    path = path if os.path.lexists(path) else os.path.expanduser(path)
    if not os.path.lexists(path):
        raise Unavailable(
            printable(f"can't read the history in {text}: neither that nor {path!r} exists; {CURE}")
        )
    try:
        return Source(path, locations.as_host(host))
    except ValueError as error:
        raise Unavailable(f"{host!r:.64} can't be the HOST of HOST=PATH; {error}") from None
