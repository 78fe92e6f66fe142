"""`convert --input`: which output each file goes to, in what format, and on which clocks."""

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import click

from phcsyncd.cli import show
from phcsyncd.cli.held import once_sure
from phcsyncd.cli.inputs import Inputs, naming_the_file
from phcsyncd.cli.options import FAILED, NO_TIME_GIVEN
from phcsyncd.cli.output import open_output
from phcsyncd.cli.writing import choose_writer, write_pieces
from phcsyncd.convert.captures import CaptureClocks, Patch, convert_capture
from phcsyncd.convert.converter import Conversion, OpenStore, store_for
from phcsyncd.convert.groups import ClockColumn, TableClocks
from phcsyncd.convert.meaning import Meaning, check_unit
from phcsyncd.convert.tables import Table, convert_tables
from phcsyncd.convert.tally import Tally
from phcsyncd.errors import Error, NoSuchClock, Unavailable
from phcsyncd.formats.codec import CaptureFormat, Format, IntervalFormat, TableFormat
from phcsyncd.formats.input_file import InputFile, Name
from phcsyncd.formats.records import RAW_SUFFIXES
from phcsyncd.formats.registry import WRITERS
from phcsyncd.formats.table import DEFAULT_COLUMN, loosely
from phcsyncd.reader.store import Store

_JOINED = "{} is a capture, which can't share an output; give a folder as --output"

_Opened = tuple[InputFile, Format, Conversion]


class Clocks(NamedTuple):
    """What the options say of clocks, and of the stamps on them."""

    open_store: OpenStore
    #: Each NAME, or KEY=NAME.
    names: Sequence[str]
    columns: Sequence[str]
    clock_column: str | None
    is_packed: bool
    meaning: Meaning
    stamps_are: str | None
    all_hardware: bool

    def by_key(self, what: str) -> dict[str, str]:
        """The key of a bare name is ""."""
        names = {key: name for key, _, name in (text.rpartition("=") for text in self.names)}
        if len(names) < len(self.names):
            raise click.UsageError(
                f"give --clock NAME once, and any {what} its own with --clock {what.upper()}=NAME"
            )
        return names

    def for_capture(self) -> CaptureClocks:
        if self.columns or self.is_packed or self.clock_column:
            raise click.UsageError("--column, --clock-column and --packed are not for captures")
        if self.meaning.stated.unit or self.meaning.stated.resolution_ns is not None:
            raise click.UsageError("--unit and --resolution are not for captures, which state both")
        stores = {key: self.open_store(name) for key, name in self.by_key("interface").items()}
        return CaptureClocks(stores, self.stamps_are, self.all_hardware)

    def for_table(self) -> TableClocks:
        def open_store(name: str) -> Store:
            return store_for(self.open_store, name, self.is_packed)

        own = self.by_key("column")
        common = own.pop("", None)
        if common is not None and self.clock_column:
            raise click.UsageError("give --clock NAME or --clock-column, but not both")
        keys = {loosely(key): key for key in own}
        columns = [c if c in own else keys.get(loosely(c), c) for c in self.columns]
        has_common = common is not None or bool(self.clock_column)
        if own and has_common and not columns and DEFAULT_COLUMN not in keys:
            columns = [DEFAULT_COLUMN]
        columns = list(dict.fromkeys([*columns, *own]))
        for column in () if has_common else set(columns) - own.keys():
            raise click.UsageError(f"say whose stamps {column} holds: --clock {column}=NAME")
        names = [own.get(column, common) for column in columns] or [common]
        stores = [None if name is None else open_store(name) for name in names]
        check_unit(self.meaning.stated, any(not store or store.is_phc() for store in stores))
        by_row = ClockColumn(self.clock_column, open_store) if self.clock_column else None
        return TableClocks(columns, stores, by_row)


class Job(NamedTuple):
    inputs: Inputs
    clocks: Clocks
    #: The histories and the alignment, which no output may replace.
    clock_paths: Sequence[str]
    allows_blank: bool

    def run(self, output_path: str | None) -> int:
        """Return the exit status."""
        paths = self.inputs.paths
        if output_path is None or not _is_folder(output_path, len(paths)):
            return self._convert(paths, output_path)
        outputs = self._outputs_in(output_path)
        statuses = {self._convert_apart(path, output) for path, output in outputs.items()}
        return FAILED if FAILED in statuses else max(statuses)

    def _outputs_in(self, folder: str) -> dict[str, str]:
        """Each keeps its name, and its folders below those that all the inputs share."""
        paths = self.inputs.paths
        if "-" in paths:
            raise click.UsageError("standard input has no name to keep; give --output FILE")
        common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
        outputs = {path: os.path.join(folder, os.path.relpath(path, common)) for path in paths}
        is_binary = self.inputs.dialect.layout or (self.inputs.format_name or "").startswith("u64")
        for path, name in zip(paths, map(Name.of, outputs.values()), strict=True):
            if is_binary or name.suffix in RAW_SUFFIXES:
                outputs[path] = f"{name.stem}{name.suffix}.csv{name.compressed_suffix}"
        reals = set(map(os.path.realpath, paths))
        for output in (o for o in outputs.values() if os.path.realpath(o) in reals):
            raise Error(f"the output would overwrite the input {output}; give another --output")
        return outputs

    def _convert_apart(self, path: str, output: str) -> int:
        """One input's fault does not cost the others."""
        os.makedirs(os.path.dirname(output), exist_ok=True)
        try:
            return self._convert([path], output, f"{path}: ")
        except (NoSuchClock, Unavailable):
            raise  # it would be every input's
        except PermissionError as error:
            show.warn(f"{error.filename}: {error.strerror}")
        except Error as error:
            show.warn(str(error) if path in str(error) else f"{path}: {error}")
        return FAILED

    def _convert(self, paths: Sequence[str], output_path: str | None, prefix: str = "") -> int:
        inputs = self.inputs._replace(paths=paths)
        return inputs.read(partial(self._write, output_path=output_path, prefix=prefix))

    def _write(self, inputs: Inputs, output_path: str | None, prefix: str) -> int:
        is_to_stdout = output_path in (None, "-")
        name, tally = Name.of(output_path or ""), Tally(self.allows_blank)
        is_to_terminal = is_to_stdout and sys.stdout.isatty()
        inputs, paths = inputs._replace(may_show_progress=not is_to_terminal), inputs.paths
        with (
            open_output(output_path, [*paths, *self.clock_paths]) as out,
            contextlib.closing(inputs.each(tally)) as opened,
            naming_the_file(tally),
        ):
            # A file appears only when it is whole, but what went down a pipe can't be taken back.
            is_piped = is_to_stdout or not out.seekable()
            patches: list[Patch] | None = None if is_piped or name.compression else []
            file, codec, how = first = next(opened)
            if isinstance(codec, CaptureFormat):
                _check_capture(file, name.suffix, len(paths), is_to_terminal)
                clocks = self.clocks.for_capture()
                pieces = convert_capture(file, codec, clocks, how, tally, name.suffix, patches)
                pieces = chain(pieces, (b"" for _ in opened))  # which judges the capture's log
            else:
                writer = choose_writer(
                    file, _as_table(first).codec, name.suffix, is_to_stdout, "--output"
                )
                tables = map(_as_table, chain([first], opened))
                table_clocks = self.clocks.for_table()
                pieces = convert_tables(tables, table_clocks, writer, tally, self.clocks.meaning)
            write_pieces(once_sure(pieces, tally) if is_piped else pieces, out, name, is_piped)
            for patch in patches or ():
                out.seek(patch.offset)
                out.write(patch.data)
        if isinstance(codec, CaptureFormat) and tally.untimed:
            show.warn(f"{prefix}each packet that got no time is dated 1970-01-01")
        for line in tally.summary():
            show.warn(prefix + line)
        return NO_TIME_GIVEN if tally.untimed else 0


def _is_folder(path: str, input_count: int) -> bool:
    """For several inputs, so is a new name that has no extension."""
    is_bare = path != "-" and not (os.path.lexists(path) or os.path.splitext(path)[1])
    return os.path.isdir(path) or path.endswith(os.sep) or (input_count > 1 and is_bare)


def _as_table(opened: _Opened) -> Table:
    file, codec, how = opened
    if isinstance(codec, TableFormat):
        return Table(file, codec, how)
    raise Error(
        codec.no_wall_time if isinstance(codec, IntervalFormat) else _JOINED.format(file.name)
    )


def _check_capture(file: InputFile, suffix: str, input_count: int, is_to_terminal: bool) -> None:
    if input_count > 1:
        raise Error(_JOINED.format(file.name))
    if is_to_terminal:
        raise click.UsageError("a capture is binary; give --output FILE, or pipe it")
    if suffix in WRITERS and suffix != file.suffix:
        raise Error(
            f"{file.name} is a capture, and can't be a table; give --output FILE.pcapng, or first "
            "make a table with `tshark -T fields -e frame.time_epoch`"
        )
    if suffix == ".pcap" and file.suffix == ".pcapng":
        show.warn("pcapng stays pcapng, whatever its name; `editcap -F nsecpcap` makes it pcap")
