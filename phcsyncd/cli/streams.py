"""The standard streams, made safe against being closed, full or hung up."""

import errno
import io
import os
import sys
from typing import Any, TextIO


class _Closed(io.RawIOBase):
    """Stands for a stream that was closed at the start, which is a fault only if it is used."""

    def __init__(self, name: str, cure: str) -> None:
        self._message = f"{name} is closed; {cure}"
        # This takes the stream's number, so that no file gets it. Unlike /dev/null, it can't be
        # opened again as /dev/stdout.
        self._fd = os.eventfd(0, os.EFD_NONBLOCK)

    def fileno(self) -> int:
        return self._fd

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, _: Any) -> int:
        raise OSError(errno.EBADF, self._message)

    write = readinto


class _Results(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = "standard output"
            raise


class _Remarks(io.FileIO):
    """A message that can't be shown changes neither the work nor the exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def prepare_streams() -> None:
    """In order, as each new descriptor gets the lowest free number."""
    if sys.stdin is None:
        sys.stdin = io.TextIOWrapper(io.BufferedReader(_Closed("standard input", "name a file")))
    if sys.stdout is None:
        sys.stdout = _text(_Closed("standard output", "send it to a file or a pipe"), None)
    else:
        sys.stdout = _text(_Results(sys.stdout.fileno(), "w", closefd=False), sys.stdout)
    if sys.stderr is None:
        fd = os.open(os.devnull, os.O_WRONLY)
        os.set_inheritable(fd, True)
        sys.stderr = _text(_Remarks(fd, "w", closefd=False), None)
    else:
        sys.stderr = _text(_Remarks(sys.stderr.fileno(), "w", closefd=False), sys.stderr)


def finish_streams() -> None:
    """Forget what standard output can't take, or Python would try again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        sys.stdout = sys.stderr


def _text(raw: io.RawIOBase, like: TextIO | None) -> TextIO:
    """It is buffered even with PYTHONUNBUFFERED, as a raw stream may take part of a write."""
    if like is None:
        return io.TextIOWrapper(io.BufferedWriter(raw), errors="replace", line_buffering=True)
    by_line = bool(like.line_buffering or getattr(like, "write_through", False))
    return io.TextIOWrapper(io.BufferedWriter(raw), like.encoding, like.errors, None, by_line)
