"""Inputs that are read twice, and must be the same both times."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from typing import IO

from phcsyncd.cli.inputs import name_of, open_bytes
from phcsyncd.errors import Error
from phcsyncd.formats.input_file import CHUNK_BYTES


class Reread:
    """A pipe is first copied to a file that has no name, which `stack` closes."""

    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self._path = path
        self._copy: IO[bytes] | None = None
        if path == "-" or not stat.S_ISREG(os.stat(path).st_mode):
            self._copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            self._set_aside(self._copy)
        self._version = self._version_now()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        self.check()
        with open(
            self._copy.fileno() if self._copy else self._path, "rb", closefd=not self._copy
        ) as file:
            file.seek(0)
            yield file
        self.check()

    def check(self) -> None:
        """That all which has been read so far is as it was at first."""
        if self._version_now() != self._version:
            raise self.changed()

    def changed(self) -> Error:
        return Error(
            f"{name_of(self._path)} has changed since it was opened, and --delays must read it "
            "twice; align a copy, or wait until it is complete"
        )

    def _version_now(self) -> tuple[int, ...]:
        try:
            about = os.stat(self._copy.fileno() if self._copy else self._path)
        except FileNotFoundError:
            return ()
        # A program can put mtime back, but not ctime.
        return about.st_dev, about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns

    def _set_aside(self, copy: IO[bytes]) -> None:
        with open_bytes(self._path) as pipe:
            while chunk := pipe.read(CHUNK_BYTES):
                try:
                    while chunk:
                        chunk = chunk[copy.write(chunk) :]
                except OSError as error:
                    raise Error(
                        f"can't set {name_of(self._path)} aside for --delays: {error.strerror}; "
                        "set TMPDIR to a folder with room, or name a file"
                    ) from None
