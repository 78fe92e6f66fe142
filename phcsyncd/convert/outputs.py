"""Opens outputs so that a command that fails leaves no partial or wrong result behind.

An output file is written under no name, or a temporary one, and gets its real name only when it is
complete. It is never allowed to replace one of the command's inputs. What is written to a pipe
can't be recalled, so `buffer_while` keeps it back for as long as it may still prove wrong.
"""

import contextlib
import errno
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, BinaryIO

from phcsyncd.errors import Error

if TYPE_CHECKING:
    from phcsyncd.formats.input_file import FileName

#: The signals that would end the process without raising an exception. SIGINT already raises one.
_TERMINATING_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM)
_DESCRIPTORS = "/proc/self/fd"
#: Buffered output is kept in memory up to this size, and beyond it in a temporary file.
_MEMORY_BYTES = 1 << 20


@contextlib.contextmanager
def open_output(
    path: str | None, inputs: Iterable[str | None] = (), flag: str = "--output"
) -> Iterator[BinaryIO]:
    """Open an output for writing bytes. A file appears only if the context ends without an error.

    A path of None or "-" is standard output. `inputs` has the paths that must not be overwritten,
    in which "-" is standard input. `flag` is the option that named the output, for messages.
    """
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
    """Give a temporary file, and rename it to `path` if the context ends without an error.

    `old` describes any file that is being replaced, whose permissions are kept.
    """
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".phcsyncd-{os.urandom(8).hex()}")
    with _exit_on_signals():
        try:
            fd, is_named = _create(temporary, stat.S_IMODE(old.st_mode) if old else 0o666, flag)
            with open(fd, "wb") as file:
                if old:
                    os.fchmod(fd, stat.S_IMODE(old.st_mode))
                yield file
                if not is_named:
                    file.flush()
                    # Passing `src_dir_fd` makes Python call linkat, which follows the link in /proc
                    # to the file. The path is absolute, so the descriptor itself is not used.
                    os.link(f"{_DESCRIPTORS}/{fd}", temporary, src_dir_fd=fd)
            os.rename(temporary, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _create(temporary: str, mode: int, flag: str) -> tuple[int, bool]:
    """Create a temporary file. Return its descriptor, and whether it has the name `temporary` yet.

    An unnamed file is preferred, because even SIGKILL can't leave one behind.
    """
    folder = os.path.dirname(temporary)
    if os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):  # NFS, for example, has no O_TMPFILE
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode), False
    try:
        return os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), True
    except OSError as error:
        raise Error(f"can't write in {folder}: {error.strerror}; give another {flag}") from None


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turn the terminating signals into `SystemExit`, so that a temporary file is removed.

    A signal that is ignored, as under nohup, stays ignored.
    """
    numbers = [
        number for number in _TERMINATING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL
    ]

    def exit_process(number: int, _: object) -> None:
        for each in numbers:  # a shell forwards the terminal's SIGHUP, so that arrives twice
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in numbers:
        signal.signal(number, exit_process)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _explain_no_room(path: str, flag: str) -> Iterator[None]:
    """Turn an error for a full disk, a quota or a size limit into one that names the fix."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise Error(f"{path}: {error.strerror}; make room, or give another {flag}") from None


def _stat(what: int | str | None) -> os.stat_result | None:
    """Return the status of a path or a descriptor, or None if it can't be had."""
    try:
        return None if what is None else os.stat(what)
    except OSError:
        return None


def write_chunks(
    chunks: Iterable[bytes | bytearray], out: BinaryIO, name: "FileName", is_piped: bool
) -> None:
    """Write chunks to an output, compressed if its name asks for that.

    An uncompressed pipe is flushed after each chunk, so that the next program gets the rows
    promptly.
    """
    from phcsyncd.formats.input_file import open_compressor  # `record` and `history` need no codec

    with contextlib.ExitStack() as stack:
        if name.compression:
            out = stack.enter_context(open_compressor(name.compression, out))
        for chunk in chunks:
            out.write(chunk)
            if is_piped and not name.compression:
                out.flush()


def buffer_while(
    is_provisional: Callable[[], bool], chunks: Iterable[bytes | bytearray]
) -> Iterator[bytes | bytearray]:
    """Yield the chunks in order, but none while `is_provisional` returns True.

    That function is asked after each chunk is made. The chunks that are still buffered are yielded
    when the source ends, and are discarded if it raises an exception.
    """
    import tempfile  # slow to load, and most commands that write a file don't need it

    with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as buffer:
        for chunk in chunks:
            if is_provisional():
                _append(buffer, chunk)
            else:
                yield from _drain(buffer)
                yield chunk
        yield from _drain(buffer)


def _append(buffer: IO[bytes], chunk: bytes | bytearray) -> None:
    """Add a chunk to the buffer, and explain a failure to write its temporary file."""
    try:
        buffer.write(chunk)
    except OSError as error:
        raise Error(
            "piped output must wait in a temporary file until its times are confirmed, but that "
            f"can't be written: {error.strerror}; give --output FILE, or set TMPDIR to a folder "
            "with room"
        ) from None


def _drain(buffer: IO[bytes]) -> Iterator[bytes]:
    """Yield all that is in the buffer, and leave the buffer empty."""
    if buffer.tell():
        buffer.seek(0)
        yield from iter(lambda: buffer.read(_MEMORY_BYTES), b"")
        buffer.seek(0)
        buffer.truncate()
