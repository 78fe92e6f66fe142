"""Output files that appear whole or not at all, and never in an input's place."""

import contextlib
import errno
import os
import signal
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from phcsyncd.errors import Error

_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM)
_DESCRIPTORS = "/proc/self/fd"


@contextlib.contextmanager
def open_output(
    path: str | None, inputs: Iterable[str | None] = (), flag: str = "--output"
) -> Iterator[BinaryIO]:
    """None and "-" are standard output, and "-" among the inputs is standard input."""
    if path and path.endswith(os.sep):
        raise Error(f"{path} names a folder; give {flag} a file")
    is_stdout = path in (None, "-")
    target = _stat(1 if is_stdout else path)
    for name in filter(None, inputs):
        read = _stat(0 if name == "-" else name)
        if target and read and stat.S_ISREG(target.st_mode) and os.path.samestat(target, read):
            raise Error(f"the output would overwrite the input {name}; give another {flag}")
    if path is None or is_stdout:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif target and not stat.S_ISREG(target.st_mode):  # /dev/null or a pipe can't be renamed over
        with _explain_no_room(path, flag), open(path, "wb") as device:
            yield device
    else:
        with _explain_no_room(path, flag), _replace(os.path.realpath(path), target, flag) as file:
            yield file


@contextlib.contextmanager
def _replace(path: str, old: os.stat_result | None, flag: str) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path)
    scratch = os.path.join(folder, f".phcsyncd-{os.urandom(8).hex()}")
    with _exit_on_signals():
        try:
            fd, is_named = _create(scratch, stat.S_IMODE(old.st_mode) if old else 0o666, flag)
            with open(fd, "wb") as file:
                if old:
                    os.fchmod(fd, stat.S_IMODE(old.st_mode))
                yield file
                if not is_named:
                    file.flush()
                    # With a directory's descriptor, Python calls linkat, which follows the link.
                    os.link(f"{_DESCRIPTORS}/{fd}", scratch, src_dir_fd=fd)
            os.rename(scratch, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(scratch)


def _create(scratch: str, mode: int, flag: str) -> tuple[int, bool]:
    """Return a new file, and whether it has its name yet. Not even SIGKILL leaves one with none."""
    folder = os.path.dirname(scratch)
    if os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):  # NFS, for one, has no such files
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode), False
    try:
        return os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), True
    except OSError as error:
        raise Error(f"can't write in {folder}: {error.strerror}; give another {flag}") from None


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Leave by an exception, so that a scratch file is removed. What nohup ignores stays so."""
    numbers = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]

    def leave(number: int, _: object) -> None:
        for each in numbers:  # a shell passes the terminal's hang-up on, so it comes twice
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _explain_no_room(path: str, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise Error(f"{path}: {error.strerror}; make room, or give another {flag}") from None


def _stat(what: int | str | None) -> os.stat_result | None:
    try:
        return None if what is None else os.stat(what)
    except OSError:
        return None
