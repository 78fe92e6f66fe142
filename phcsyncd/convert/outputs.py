"""Opens outputs so that they destroy nothing, and a command that fails leaves no wrong result.

Every command opens the files that it writes through `Outputs`, which has the one rule for them: an
output never replaces an input, another output or a history. `permissions` decides who may read it.

An output file is written under no name, or a temporary one, and gets its real name only when it is
complete. What is written to a pipe can't be recalled, so `buffer_while` keeps it back for as long
as it may still prove wrong. A terminal gets only text, with its control characters escaped.
"""

import codecs
import contextlib
import errno
import io
import os
import re
import signal
import stat
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import BinaryIO

from phcsyncd.convert import permissions
from phcsyncd.errors import Error, OptionError, printable
from phcsyncd.files import ExplainedFile, WriteError, temporary_file
from phcsyncd.formats.input_file import Compression, FileName, open_compressed
from phcsyncd.formats.text_encoding import decode_text
from phcsyncd.history import protection

#: The signals that would end the process without raising an exception. SIGINT already raises one.
_TERMINATING_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM)
_DESCRIPTORS = "/proc/self/fd"
#: Buffered output is kept in memory up to this size, and beyond it in a temporary file.
_MEMORY_BYTES = 1 << 20
#: The extensions of compressions and archives that can't be written.
_PACKED_SUFFIXES = (
    *(".7z", ".br", ".bz", ".bz3", ".bgz", ".bzip2", ".cab", ".cpio", ".deflate", ".lz", ".lz4"),
    *(".lzh", ".lzip", ".lzma", ".lzo", ".rar", ".snappy", ".sz", ".tar", ".taz", ".tbz", ".tbz2"),
    *(".tgz", ".tlz", ".txz", ".tzst", ".z", ".zip", ".zipx", ".zlib", ".zz"),
)
#: Matches the names of a process's open files. Those are added to, as standard output is.
_DESCRIPTOR_NAME = re.compile(r"/dev/(stdout|stderr|fd/[0-9]+)|/proc/[^/]+/fd/[0-9]+")
#: Matches what could control a terminal: control characters other than tabs and line ends, those
#: that reverse the direction of text, and the bytes of the 8-bit controls where they aren't UTF-8.
_CONTROL = re.compile(
    r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udc9f]|\r(?!\n)"
)


class Outputs:
    """The outputs of one command, which are checked against each other and against its inputs.

    A path of "-" is standard input or standard output. Files are compared by their inodes, so
    symbolic links and hard links make no difference.
    """

    def __init__(self, inputs: Iterable[str], clock_paths: Iterable[str] = ()) -> None:
        """Note what the command reads. `clock_paths` are its histories, alignment or config."""
        self._paths, clock_paths = list(inputs), list(clock_paths)
        #: The name of each input, and the name of each output's option, by the file's identity.
        self._inputs: dict[Hashable, str] = {}
        self._flags: dict[Hashable, str] = {}
        #: The paths of the finished outputs, by their identities.
        self._written: dict[Hashable, str] = {}
        self._readers: dict[str, permissions.Readers] = {}
        for path in (*self._paths, *clock_paths):
            file = 0 if path == "-" else path
            if (info := _stat(file)) and stat.S_ISREG(info.st_mode):
                self._inputs[_identity(file)] = path
                if readers := permissions.readers_of(file, info):
                    self._readers[path] = readers
        self._clock_readers = {self._readers[p] for p in clock_paths if p in self._readers}

    def reserve(self, path: str, flag: str = "--output") -> None:
        """Refuse an output that is an input or an earlier output. Call it once for each output.

        `flag` says what the output is, for messages.
        """
        if not path:
            raise Error(f"{flag} is empty; give it a file")
        if path.endswith(os.sep):
            raise Error(f"{path} names a folder; give {flag} a file")
        if (identity := _identity(1 if path == "-" else path)) is None:
            return
        if name := self._inputs.get(identity):
            raise Error(f"the output would overwrite the input {name}; give another output")
        if other := self._flags.get(identity):
            raise OptionError(f"{other} and {flag} are both {path}; give each a file of their own")
        self._flags[identity] = flag

    def make_folder(self, path: str) -> None:
        """Create a folder for outputs, unless it exists."""
        permissions.make_folders(path, set(self._readers.values()))

    @contextlib.contextmanager
    def open(
        self,
        path: str,
        flag: str = "--output",
        *,
        inputs: Iterable[str] | None = None,
        is_binary: bool = False,
        can_compress: bool = False,
        may_replace_export: Callable[[str], bool] | None = None,
    ) -> Iterator[BinaryIO]:
        """Open a reserved output. A file appears only if the context ends without an error.

        `inputs` are those that go into this output, if not all do. `can_compress` says that the
        caller compresses as the name asks. `may_replace_export` is asked about an export that is in
        the way.
        """
        _check_extension(path, flag, can_compress)
        with contextlib.ExitStack() as stack:
            out: BinaryIO
            if path == "-":
                out = sys.stdout.buffer
            elif is_stream(path):
                fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
                out = stack.enter_context(_buffered(fd, path, flag))
            else:
                # A file system that ignores letter case shows a collision only now.
                if other := self._written.get(_identity(path)):
                    raise Error(f"{path} would overwrite the output {other}; rename one input")
                _check_not_history(path, flag, may_replace_export)
                names = self._paths if inputs is None else inputs
                readers = {self._readers[name] for name in names if name in self._readers}
                out = stack.enter_context(_replace(path, readers | self._clock_readers, flag))
            if is_binary:
                refuse_terminal(out, flag)
            yield out
            out.flush()
        if not is_stream(path):
            self._written[_identity(path)] = path


def is_stream(path: str) -> bool:
    """Return whether an output is written in place, as a pipe or a device is, and not renamed."""
    if path == "-" or _DESCRIPTOR_NAME.fullmatch(path):
        return True
    info = _stat(path)
    return bool(info and not stat.S_ISREG(info.st_mode))


def refuse_terminal(out: BinaryIO, flag: str) -> None:
    """Refuse to write binary data to an output that is a terminal."""
    if out.isatty():
        raise OptionError(f"the output is binary; give {flag} FILE, or pipe it")


def _identity(file: str | int) -> Hashable:
    """Return a value that is equal for all names of one file, even if it does not exist yet.

    The result is None for a pipe or a device, in which nothing is replaced.
    """
    if info := _stat(file):
        return (info.st_dev, info.st_ino) if stat.S_ISREG(info.st_mode) else None
    return os.path.realpath(file) if isinstance(file, str) else None


def split_name(path: str) -> FileName:
    """Split a path as `FileName.of` does, but see the compression in a name like `log.gz.1` too."""
    if rotated := re.fullmatch(r"(.*?)((?:[.-][0-9]+)+)", path, re.DOTALL):
        name = FileName.of(rotated[1])
        if name.compression:
            return FileName.of(name.stem + name.suffix + rotated[2] + name.compressed_suffix)
        if name.suffix in _PACKED_SUFFIXES:
            return name
    return FileName.of(path)


def _check_extension(path: str, flag: str, can_compress: bool) -> None:
    """Refuse a name that promises a compression or an archive that would not be written."""
    name = split_name(path)
    if name.compression and not can_compress:
        raise Error(
            f"{path} would not be compressed, as phcsyncd reads such a file only plain; leave "
            f"{name.compressed_suffix} out of {flag}"
        )
    if name.suffix in _PACKED_SUFFIXES or FileName.of(name.stem + name.suffix).compression:
        hint = "end it in one of .gz, .zst, .xz and .bz2, or in none" if can_compress else ""
        raise Error(
            f"{path} can't be written as {name.suffix}{name.compressed_suffix}; "
            f"{hint or f'leave that out of {flag}'}"
        )


def _check_not_history(
    path: str, flag: str, may_replace_export: Callable[[str], bool] | None
) -> None:
    """Refuse an output that would take the place of a history, whoever's it is."""
    real = os.path.realpath(path)
    if protection.is_daemon_file(real):
        raise Error(
            f"{path} is for the daemon's history, which no output may overwrite; give "
            f"another {flag}"
        )
    if not os.path.exists(real):
        return
    name = FileName.of(real)
    is_compressed_history = name.compression and name.suffix in protection.SUFFIXES
    if not (is_compressed_history or protection.holds_history(real)):
        return
    if not (may_replace_export and may_replace_export(real)):
        unique = ", and this export's source lacks some of it" if may_replace_export else ""
        raise Error(
            f"the output would overwrite the history in {path}{unique}; give another {flag}, or "
            "remove that file first"
        )


@contextlib.contextmanager
def _replace(given: str, readers: set[permissions.Readers], flag: str) -> Iterator[BinaryIO]:
    """Give a temporary file, and rename it to `given` if the context ends without an error.

    `readers` has the readers of each input that is not public.
    """
    path = os.path.realpath(given)
    temporary = os.path.join(os.path.dirname(path), f".phcsyncd-{os.urandom(8).hex()}")
    old = _stat(path)
    with _exit_on_signals():
        try:
            fd, is_named = _create(temporary, 0o600 if old or readers else 0o666, flag)
            with _buffered(fd, given, flag) as file:
                if old or readers:
                    _set_access(fd, given, old, readers, flag)
                yield file
                if not is_named:
                    # Passing `src_dir_fd` makes Python call linkat, which follows the link in /proc
                    # to the file. The path is absolute, so the descriptor itself is not used.
                    with _explained(given, flag):
                        os.link(f"{_DESCRIPTORS}/{fd}", temporary, src_dir_fd=fd)
            with _explained(given, flag):
                os.rename(temporary, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _set_access(
    fd: int, path: str, old: os.stat_result | None, readers: set[permissions.Readers], flag: str
) -> None:
    """Give a new file its permissions and the owner of any `old` file at `path`, or refuse."""
    try:
        if old:
            permissions.copy_ownership(fd, path, old)
        mode = old.st_mode & 0o777 if old else permissions.without_umask(0o666)
        permissions.set_mode(fd, mode, readers)
    except OSError as error:
        problem = "replaced and keep its owner and group" if old else "as private as its input"
        hint = "remove it first, or give" if old else "give"
        raise Error(f"{path} can't be {problem}: {error.strerror}; {hint} another {flag}") from None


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
def _buffered(fd: int, path: str, flag: str) -> Iterator[BinaryIO]:
    """Give a file for a descriptor, whose errors name `path`, and close the descriptor at the end.

    After an error the buffer is discarded, so that a second error does not hide the first.
    """
    with ExplainedFile(fd, "w", partial(_write_error, path, flag)) as raw:
        file = io.BufferedWriter(raw)
        yield file
        with _explained(path, flag):  # NFS may report a full disk only when the file is closed
            file.close()


@contextlib.contextmanager
def _explained(path: str, flag: str) -> Iterator[None]:
    """Blame any `OSError` on the output at `path`."""
    try:
        yield
    except OSError as error:
        raise _write_error(path, flag, error) from None


def _write_error(path: str, flag: str, error: OSError) -> OSError | WriteError:
    """Return an error that names the output, and for a full disk or a size limit also the fix."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return WriteError(f"{path}: {error.strerror}; make room, or give another {flag}")
    return OSError(error.errno, error.strerror, path)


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


def _stat(file: int | str) -> os.stat_result | None:
    """Return the status of a path or a descriptor, or None if it can't be had."""
    try:
        return os.stat(file)
    except OSError:
        return None


def write_chunks(
    chunks: Iterable[bytes | bytearray],
    out: BinaryIO,
    compression: Compression | None,
    is_piped: bool,
) -> None:
    """Write chunks to an output. Call `refuse_terminal` first, unless they are plain text.

    An uncompressed pipe is flushed after each chunk, so that the next program gets the rows
    promptly.
    """
    if out.isatty():
        chunks = _escaped(chunks)
    with contextlib.ExitStack() as stack:
        if compression:
            out = stack.enter_context(open_compressed(compression, out, "wb"))
        for chunk in chunks:
            out.write(chunk)
            if is_piped and not compression:
                out.flush()


def _escaped(chunks: Iterable[bytes | bytearray]) -> Iterator[bytes]:
    """Yield chunks of text for a terminal: in UTF-8, and with their control characters escaped."""

    def escape(text: str) -> bytes:
        text = _CONTROL.sub(lambda found: printable(found[0]).replace("udc", "x"), text)
        return text.encode("utf-8", "replace" if encoding.is_wide else encoding.errors)

    decoder, held = None, ""
    for chunk in filter(None, chunks):
        if decoder is None:
            encoding = decode_text(bytes(chunk[:4]).ljust(4)).file_encoding
            decoder = codecs.getincrementaldecoder(encoding.name)(encoding.errors)
        # A CR waits for the next chunk, which shows whether it is a part of a line end.
        text = held + decoder.decode(chunk)
        held = "\r" * text.endswith("\r")
        yield escape(text.removesuffix(held))
    if decoder:
        yield escape(held + decoder.decode(b"", final=True))


def buffer_while(
    is_provisional: Callable[[], bool], chunks: Iterable[bytes | bytearray]
) -> Iterator[bytes | bytearray]:
    """Yield the chunks in order, but none while `is_provisional` returns True.

    That function is asked after each chunk is made. The chunks that are still buffered are yielded
    when the source ends, and are discarded if it raises an exception.
    """
    with contextlib.ExitStack() as stack:
        memory = io.BytesIO()
        buffer: BinaryIO = memory
        for chunk in chunks:
            if not is_provisional():
                yield from _drain(buffer)
                yield chunk
                continue
            if buffer is memory and memory.tell() + len(chunk) > _MEMORY_BYTES:
                purpose = "piped output, which waits until its times are confirmed"
                buffer = stack.enter_context(temporary_file(purpose))
                buffer.writelines(_drain(memory))
            buffer.write(chunk)
        yield from _drain(buffer)


def _drain(buffer: BinaryIO) -> Iterator[bytes]:
    """Yield all that is in the buffer, and leave the buffer empty."""
    if buffer.tell():
        buffer.seek(0)
        yield from iter(lambda: buffer.read(_MEMORY_BYTES), b"")
        buffer.seek(0)
        buffer.truncate()
