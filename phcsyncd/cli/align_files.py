"""`align`'s tables: the messages that it reads, and the same rows again with their delays."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import BinaryIO, Self

from phcsyncd.align.messages import Delays, Messages
from phcsyncd.align.tables import NAMES, STAMPS, Gatherer
from phcsyncd.cli import progress, show
from phcsyncd.convert import inputs
from phcsyncd.convert.converter import Findings
from phcsyncd.convert.inputs import RereadableInput
from phcsyncd.convert.outputs import write_chunks
from phcsyncd.convert.tables import choose_writer
from phcsyncd.errors import Error
from phcsyncd.formats.codec import CaptureFormat, TableFormat, TableRequest
from phcsyncd.formats.fields import DELAY_COLUMNS, AddedCells
from phcsyncd.formats.input_file import Dialect, FileName, InputFile
from phcsyncd.formats.records import U64, U64BE
from phcsyncd.formats.registry import recognise
from phcsyncd.formats.rewriting import ExtendedBatch, SchemaChecker, rewrite
from phcsyncd.formats.table import NoSuchColumn
from phcsyncd.native import bulk

_WANTED = TableRequest(
    STAMPS,
    True,
    labels=NAMES,
    other_names=[f"{name}_ns" for name in STAMPS],
    addition=DELAY_COLUMNS,
)
_NEEDED = "align needs the columns from, to, sent and received (or sent_ns and received_ns)"
_UNLIKE = "make them alike, or leave out --delays"


class MessageFiles:
    """Several files are one table, with their rows numbered on."""

    def __init__(
        self, paths: Sequence[str], dialect: Dialect, format_name: str | None, is_rewritten: bool
    ) -> None:
        self._paths, self._dialect, self._format_name = paths, dialect, format_name
        self._is_rewritten = is_rewritten
        self._stack = contextlib.ExitStack()
        #: Each file that is to be read again, and the number of the row after its last.
        self._kept: list[tuple[RereadableInput, int]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, tally: Findings, counts_time: Callable[[str], bool]) -> Messages:
        """`counts_time` says whether a name's stamps may be written as times."""
        inputs.check_paths(self._paths, show.warn)
        gatherer, shapes = Gatherer(tally, counts_time), SchemaChecker(_UNLIKE)
        wanted = _WANTED._replace(is_written=self._is_rewritten, is_read_again=True)
        for path in self._paths:
            kept = RereadableInput(path, self._stack) if self._is_rewritten else None
            with self._open(path, kept, tally) as (file, codec):
                # What is not even a row has no status to be counted by.
                for batch in codec.read(file, wanted, lambda why, _: tally.warn("no row", why)):
                    if kept:
                        shapes.check(file.name, batch.table_schema)
                    gatherer.add(batch)
            if kept:
                self._kept.append((kept, len(gatherer)))
        names = ", ".join(map(inputs.name_of, self._paths))
        if not len(gatherer):
            raise Error(f"{names:.200} has no rows; give a table with a row for each message")
        messages = gatherer.finish()
        if not messages.flows:
            why = "".join(f" ({note})" for note in tally.notes[:1])
            raise Error(
                f"no row of {names:.200} has two names and two stamps{why}; write each stamp as a "
                "whole number, never through a float"
            )
        return messages

    def write_delays(self, out: BinaryIO, output_path: str, delays: Delays) -> None:
        """After `read`. The path chooses the format and the compression."""
        name, is_to_stdout = FileName.of(output_path), output_path == "-"
        with self._open(self._paths[0], self._kept[0][0], Findings(), False) as (file, codec):
            writer = choose_writer(file, codec, name.suffix, is_to_stdout, "--delays", show.warn)
        wanted = _WANTED._replace(is_rendered=not writer)
        is_to_terminal = is_to_stdout and sys.stdout.isatty()
        with contextlib.closing(self._extended(wanted, delays, not is_to_terminal)) as batches:
            write_chunks(rewrite(batches, DELAY_COLUMNS, writer), out, name, is_piped=False)

    def _extended(
        self, wanted: TableRequest, delays: Delays, may_show_progress: bool
    ) -> Generator[ExtendedBatch, None, None]:
        shapes, end = SchemaChecker(_UNLIKE), 0
        for path, (kept, last_end) in zip(self._paths, self._kept, strict=True):
            with self._open(path, kept, Findings(), may_show_progress) as (file, codec):
                for batch in codec.read(file, wanted, lambda why, count: None):
                    kept.check()  # before each batch, as what went down a pipe can't be taken back
                    shapes.check(file.name, batch.table_schema)
                    start, end = end, end + batch.length
                    if end > last_end:
                        break
                    yield ExtendedBatch(file, codec, batch, [_added(delays, slice(start, end))])
            if end != last_end:
                raise kept.changed()

    @contextlib.contextmanager
    def _open(
        self,
        path: str,
        kept: RereadableInput | None,
        tally: Findings,
        may_show_progress: bool = True,
    ) -> Iterator[tuple[InputFile, TableFormat]]:
        tally.prefix = f"{inputs.name_of(path)}: " * (len(self._paths) > 1)
        with (
            inputs.naming_the_file(tally),
            kept.open() if kept else inputs.open_bytes(path) as stored,
            inputs.as_input(
                stored, path, self._dialect, progress.reading if may_show_progress else None
            ) as file,
        ):
            try:
                yield file, self._codec(file)
            except NoSuchColumn as error:
                fault = error if file.opening else f"{file.name} is empty"
                raise Error(f"{fault}; {_NEEDED}") from None
        tally.prefix = ""

    def _codec(self, file: InputFile) -> TableFormat:
        codec = recognise(file, self._format_name)
        if codec in (U64, U64BE):
            raise Error(
                f"{file.name} is read as raw stamps, but {_NEEDED}; for binary records give "
                "--layout, such as from:u2,to:u2,sent:u8,received:u8"
            )
        if not isinstance(codec, TableFormat):
            kind = "capture" if isinstance(codec, CaptureFormat) else codec.name
            raise Error(
                f"{file.name} is a {kind}, which has only one host's side; join the senders' and "
                f"the receivers' stamps in a table, as {_NEEDED}"
            )
        return codec


def _added(delays: Delays, rows: slice) -> AddedCells:
    columns = delays.delay_ns, delays.least_ns, delays.most_ns
    numbers = [bulk.view(column[rows].tobytes(), "q") for column in columns]
    return AddedCells(numbers, memoryview(delays.statuses[rows].tobytes()))
