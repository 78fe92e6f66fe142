"""Output files that appear whole or not at all, and never in an input's place."""

import contextlib
import os
import signal
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from phcsyncd.errors import Error


@contextlib.contextmanager
def open_output(path: str | None, inputs: Iterable[str | None] = ()) -> Iterator[BinaryIO]:
    """None and "-" are standard output, and "-" among the inputs is standard input."""
    is_stdout = path in (None, "-")
    target = _stat(1 if is_stdout else path)
    for name in filter(None, inputs):
        read = _stat(0 if name == "-" else name)
        if target and read and stat.S_ISREG(target.st_mode) and os.path.samestat(target, read):
            raise Error(f"the output would overwrite the input {name}; give another --output")
    if path is None or is_stdout:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif target and not stat.S_ISREG(target.st_mode):  # /dev/null or a pipe can't be renamed over
        with open(path, "wb") as device:
            yield device
    else:
        with _replace(os.path.realpath(path), target) as file:
            yield file


@contextlib.contextmanager
def _replace(path: str, old: os.stat_result | None) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path)
    try:
        fd, scratch = tempfile.mkstemp(prefix=".phcsyncd-", dir=folder)
    except OSError as error:
        raise Error(f"can't write in {folder}: {error.strerror}; give another --output") from None
    umask = os.umask(0)
    os.umask(umask)
    # Leave by an exception, so that the scratch file is removed.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, stat.S_IMODE(old.st_mode) if old else 0o666 & ~umask)
            yield file
        os.rename(scratch, path)
    finally:
        signal.signal(signal.SIGTERM, handler)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)


def _stat(what: int | str | None) -> os.stat_result | None:
    try:
        return None if what is None else os.stat(what)
    except OSError:
        return None
