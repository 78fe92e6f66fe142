"""Takes the SHA-256 of each file that an audit reads, over the very bytes that it audited.

A daemon may be writing meanwhile. Its UTC files are read whole, so each is hashed as it is first
read, and later reads are cut to the same bytes. Exports and the clocks' files are read in pieces.
They are hashed afterwards, and must not have changed, though a clock's day file may have grown.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from phcsyncd.errors import Error
from phcsyncd.files import file_version
from phcsyncd.history import records, utc_records
from phcsyncd.history.catalogue import History
from phcsyncd.history.protection import is_daemon_file
from phcsyncd.history.resolver import SelectedHost
from phcsyncd.history.runs import open_for_reading

_CHUNK_BYTES = 1 << 20


class InputHash(NamedTuple):
    """The SHA-256 of a file's first `size_bytes`, which were all of it when it was read."""

    path: str
    size_bytes: int
    sha256: str


class InputHasher:
    """Hashes a history's files. Create it before they are read, and pass it as their `OnRead`."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._hashes: dict[str, InputHash] = {}
        #: The version of each file before the audit read any.
        self._versions = {path: _version(path) for path in history.files()}

    def __call__(self, path: str, data: bytes) -> bytes:
        """Hash a UTC file at its first reading, and return the same bytes at any later one."""
        known = self._hashes.get(path)
        if known and _version(path) == self._versions.get(path):
            return data
        data = data[: known.size_bytes] if known else data
        found = InputHash(path, len(data), hashlib.sha256(data).hexdigest())
        if self._hashes.setdefault(path, found) != found:
            raise _changed_error(path)
        return data

    def finish(self, hosts: list[SelectedHost] | None) -> list[InputHash]:
        """Return the hashes of the UTC files that were read, and of some hosts' other files.

        With None, all other files are hashed, even those in which nothing was valid.
        """
        audited_bytes: dict[str, int] = {}
        for run in self._history.all_runs():
            end = run.offset + run.length * records.RECORD_BYTES
            audited_bytes[run.path] = max(audited_bytes.get(run.path, 0), end)
        paths = {path for path, version in self._versions.items() if version} | set(audited_bytes)
        if hosts:
            paths = {run.path for host in hosts for run in host.all_runs}
            paths.update(*(host.utc.files | host.utc.files_with_span for host in hosts))
        others = (path for path in paths if not path.endswith(utc_records.SUFFIX))
        found = (self._hash_afterwards(path, audited_bytes.get(path, 0)) for path in others)
        return sorted([*self._hashes.values(), *found])

    def _hash_afterwards(self, path: str, audited_bytes: int) -> InputHash:
        """Hash a whole file, or else as much of a growing day file as the audit saw."""
        with contextlib.suppress(FileNotFoundError):
            found = _hash_file(path, None)
            if _version(path) == self._versions.get(path):
                return found
            if path.endswith(records.SUFFIX) and is_daemon_file(path):
                found = _hash_file(path, audited_bytes)
                if found.size_bytes == audited_bytes:
                    return found
        raise _changed_error(path)


def _version(path: str) -> tuple[int, ...] | None:
    """Return a value that changes whenever a file does, or None if the file is gone."""
    with contextlib.suppress(FileNotFoundError):
        return file_version(path)
    return None


def _hash_file(path: str, most_bytes: int | None) -> InputHash:
    digest, size_bytes = hashlib.sha256(), 0
    for chunk in _chunks(path, 2**63 if most_bytes is None else most_bytes):
        digest.update(chunk)
        size_bytes += len(chunk)
    return InputHash(path, size_bytes, digest.hexdigest())


def _chunks(path: str, left_bytes: int) -> Iterator[bytes]:
    with open_for_reading(path) as fd:
        while chunk := os.read(fd, min(left_bytes, _CHUNK_BYTES)):
            left_bytes -= len(chunk)
            yield chunk


def _changed_error(path: str) -> Error:
    return Error(f"{path} changed during the audit, so no report was written; run it again")
