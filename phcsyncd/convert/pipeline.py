"""Runs the `convert` command, from its checked options to its outputs.

`convert_files` decides which output each input goes to, opens them, and passes the inputs to the
converter for tables or for captures. It writes the chunks of bytes that the converter yields. A
file appears only when it is complete. For a pipe, the pipeline asks the converters whether their
times are still provisional, and buffers the chunks while they are.

`convert_typed_stamps` does the corresponding work for stamps on the command line, and returns their
answers for the command to print.

A mistake in the options that shows only once an input is open raises `OptionError`.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from phcsyncd.columns import read_column
from phcsyncd.convert.captures import CaptureClocks, CaptureConverter
from phcsyncd.convert.clocks import OpenStore, phc_name, store_for
from phcsyncd.convert.converter import Findings
from phcsyncd.convert.inputs import (
    InputFiles,
    InputPass,
    OpenedInput,
    naming_the_file,
    read_in_passes,
)
from phcsyncd.convert.output_names import OutputFormat, renamed
from phcsyncd.convert.outputs import Outputs, buffer_while, is_stream, refuse_terminal, write_chunks
from phcsyncd.convert.resolution import (
    ClockFacts,
    Resolution,
    ScaledStamps,
    StampFormat,
    check_unit,
    clock_facts,
)
from phcsyncd.convert.stamp_list import ClockAccess, StampList, through_socket, through_store
from phcsyncd.convert.tables import (
    ClockColumn,
    ConvertedColumn,
    InputTable,
    TableClocks,
    TableOptions,
    choose_writer,
    convert_tables,
)
from phcsyncd.convert.window import WindowOptions
from phcsyncd.errors import Error, InvalidStamp, NoSuchClock, OptionError, Unavailable
from phcsyncd.formats.codec import CaptureFormat, IntervalFormat, OutputChunk, TableFormat
from phcsyncd.formats.input_file import InputFile
from phcsyncd.formats.pcapng import MAGIC as PCAPNG_MAGIC
from phcsyncd.formats.registry import WRITERS
from phcsyncd.formats.table import DEFAULT_COLUMN, normalise_column_name
from phcsyncd.locations import split_identity, system_clock_named
from phcsyncd.reader.client import Client
from phcsyncd.reader.store import Store, counts_time
from phcsyncd.stamps import DottedTime, explain_time_is_not_count, parse_stamp_or_time, unpack

_CAPTURE_NEEDS_OWN_OUTPUT = (
    "{} is a capture, which can't share an output; give a folder as --output"
)


# Files


class ClockOptions(NamedTuple):
    """The options that say which clocks a file's stamps are on, and how they are written.

    They can be interpreted only when it is known whether the input is a table or a capture.
    """

    #: The result of `clocks.choose_opener`.
    open_store: OpenStore
    #: The values of --clock. Each is NAME, COLUMN=NAME or INTERFACE=NAME.
    names: Sequence[str]
    columns: Sequence[str]
    clock_column: str | None
    is_packed: bool
    table_options: TableOptions
    stamps_are: str | None
    all_hardware: bool

    def _names_by_key(self, what: str) -> dict[str, str]:
        """Return the clocks' names by their column or interface, with "" for the default.

        `what` is "column" or "interface", for the error message.
        """
        names = {key: name for key, _, name in (text.rpartition("=") for text in self.names)}
        if len(names) < len(self.names):
            raise OptionError(
                f"give --clock NAME once, and any {what} its own with --clock {what.upper()}=NAME"
            )
        return names

    def for_capture(self) -> CaptureClocks:
        """Open the clocks of a capture's interfaces, and refuse the options that are for tables."""
        if self.columns or self.is_packed or self.clock_column:
            raise OptionError("--column, --clock-column and --packed are not for captures")
        if (
            self.table_options.stamp_format.unit
            or self.table_options.stamp_format.resolution_ns is not None
        ):
            raise OptionError("--unit and --resolution are not for captures, which state both")
        stores = {
            key: self.open_store(name) for key, name in self._names_by_key("interface").items()
        }
        return CaptureClocks(stores, self.stamps_are, self.all_hardware)

    def for_table(self) -> TableClocks:
        """Work out which columns of a table are converted, and open the clock of each.

        The columns are those of --column, and those that have their own clock by --clock
        COLUMN=NAME. If there is a default clock but no --column, the default column is converted
        too.
        """

        def open_store(name: str) -> Store:
            return store_for(self.open_store, name, self.is_packed)

        own_clocks = self._names_by_key("column")
        default_clock = own_clocks.pop("", None)
        if default_clock is not None and self.clock_column:
            raise OptionError("give --clock NAME or --clock-column, but not both")
        keys = {normalise_column_name(key): key for key in own_clocks}
        columns = [
            c if c in own_clocks else keys.get(normalise_column_name(c), c) for c in self.columns
        ]
        has_default = default_clock is not None or bool(self.clock_column)
        if own_clocks and has_default and not columns and DEFAULT_COLUMN not in keys:
            columns = [DEFAULT_COLUMN]
        columns = list(dict.fromkeys([*columns, *own_clocks]))
        for column in () if has_default else set(columns) - own_clocks.keys():
            raise OptionError(f"the column {column} has no clock; give --clock {column}=NAME")
        names = [own_clocks.get(column, default_clock) for column in columns] or [default_clock]
        stores = [None if name is None else open_store(name) for name in names]
        check_unit(
            self.table_options.stamp_format,
            any(not store or counts_time(store) for store in stores),
        )
        by_row = ClockColumn(self.clock_column, open_store) if self.clock_column else None
        return TableClocks(columns, stores, by_row)


class FileJob(NamedTuple):
    """All that `convert_files` needs to know, apart from where the output goes."""

    inputs: InputFiles
    clocks: ClockOptions
    #: The files of the histories and the alignment, which no output may replace.
    clock_paths: Sequence[str]
    allows_blank: bool
    #: Shows a line to the user. Each output's summary is passed to it as that output is finished.
    warn: Callable[[str], None]
    #: The value of --output-format, if that was given.
    output_format: OutputFormat | None = None


class FileOutcome(NamedTuple):
    """What went wrong in converting files, from which the command chooses its exit status."""

    #: Whether any stamp that should have a time got none.
    has_untimed: bool = False
    #: Whether any input was skipped because of an error, while the others went on to a folder.
    has_failed: bool = False


def convert_files(job: FileJob, output_path: str | None) -> FileOutcome:
    """Convert the inputs into one output, or each into its own file if the output is a folder.

    An `output_path` of None or "-" is standard output.
    """
    paths, output_path = job.inputs.paths, "-" if output_path is None else output_path
    outputs = Outputs(paths, job.clock_paths)
    if not _is_folder(output_path, len(paths)):
        outputs.reserve(output_path)
        return _convert_to_one_output(job, outputs, paths, output_path)
    in_folder = _outputs_in_folder(job, output_path)
    for path, output in in_folder:
        outputs.reserve(output, f"the output of {path}")
    outcomes = [_convert_or_warn(job, outputs, path, output) for path, output in in_folder]
    return FileOutcome(
        any(each.has_untimed for each in outcomes), any(each.has_failed for each in outcomes)
    )


def _outputs_in_folder(job: FileJob, folder: str) -> list[tuple[str, str]]:
    """Return each input with the path of its output in a folder.

    An output keeps its input's subfolders below the folder that all the inputs share.
    """
    inputs = job.inputs
    if "-" in inputs.paths:
        raise OptionError("standard input has no name to keep; give --output FILE")
    paths = {os.path.abspath(path): path for path in inputs.paths}
    common = os.path.commonpath(list(map(os.path.dirname, paths)))
    is_binary = bool(inputs.dialect.layout) or (inputs.format_name or "").startswith("u64")
    names = (renamed(os.path.relpath(path, common), job.output_format, is_binary) for path in paths)
    return [(p, os.path.join(folder, name)) for p, name in zip(paths.values(), names, strict=True)]


def _convert_or_warn(job: FileJob, outputs: Outputs, path: str, output: str) -> FileOutcome:
    """Convert one input into a folder. Report its error as a warning, so that the rest go on."""
    outputs.make_folder(os.path.dirname(output))
    try:
        return _convert_to_one_output(job, outputs, [path], output, f"{path}: ")
    except (NoSuchClock, Unavailable):
        raise  # every other input would fail in the same way
    except PermissionError as error:
        job.warn(f"{error.filename}: {error.strerror}")
    except Error as error:
        job.warn(str(error) if path in str(error) else f"{path}: {error}")
    return FileOutcome(has_failed=True)


def _convert_to_one_output(
    job: FileJob, outputs: Outputs, paths: Sequence[str], output_path: str, prefix: str = ""
) -> FileOutcome:
    """Convert inputs into one output, and then report the summary, with `prefix` on each line."""
    inputs = job.inputs._replace(paths=paths)
    if output_path == "-" and sys.stdout.isatty():  # a progress bar would be mixed with the rows
        inputs = inputs._replace(progress=None)
    findings, is_capture = read_in_passes(inputs, partial(_write_output, job, outputs, output_path))
    if is_capture and findings.untimed:
        job.warn(f"{prefix}each packet that got no time is dated 1970-01-01")
    for line in findings.summary():
        job.warn(prefix + line)
    return FileOutcome(has_untimed=bool(findings.untimed))


def _write_output(
    job: FileJob, outputs: Outputs, output_path: str, input_pass: InputPass
) -> tuple[Findings, bool]:
    """Make one pass over the inputs, and write their converted contents to the output.

    Return the findings, and whether the input was a capture. The first input decides that, and also
    the output's default format.
    """
    paths, findings = input_pass.files.paths, Findings(job.allows_blank)
    wanted = OutputFormat.of(output_path, job.output_format)
    with (
        outputs.open(output_path, inputs=paths, can_compress=True) as out,
        contextlib.closing(input_pass.open_each(findings)) as opened,
        naming_the_file(findings),
    ):
        is_piped = is_stream(output_path) and output_path != os.devnull
        can_patch = not (is_piped or wanted.compression)
        file, codec, settings = first = next(opened)
        capture = None
        chunks: Iterator[OutputChunk]
        if isinstance(codec, CaptureFormat):
            _check_capture(file, wanted, len(paths), job.warn)
            refuse_terminal(out, "--output")
            capture = CaptureConverter(file, job.clocks.for_capture(), settings, findings)
            # There is no second input, but asking for one runs the final checks of the first.
            chunks = chain(capture.convert(codec, wanted.suffix, can_patch), (b"" for _ in opened))
        else:
            table_codec = _as_table(first).codec
            writer = choose_writer(file, table_codec, wanted, out, "--output", job.warn)
            # Taking the tables one by one exhausts `opened`, which runs each input's final checks.
            tables, clocks = map(_as_table, chain([first], opened)), job.clocks.for_table()
            chunks = convert_tables(tables, clocks, writer, findings, job.clocks.table_options)
        if is_piped:
            chunks = _final_chunks(chunks, input_pass, capture)
        write_chunks(chunks, out, wanted.compression, is_piped)
        if capture and can_patch and (patch := capture.header_patch()):
            offset, data = patch
            out.seek(offset)
            out.write(data)
    return findings, capture is not None


def _final_chunks(
    chunks: Iterable[OutputChunk], input_pass: InputPass, capture: CaptureConverter | None
) -> Iterator[OutputChunk]:
    """Yield the chunks for a pipe, each only when its times can no longer be refused."""

    def is_provisional() -> bool:
        return input_pass.is_provisional or bool(capture and capture.is_provisional)

    for chunk in buffer_while(is_provisional, chunks):
        input_pass.can_repeat = False  # a second pass would send these rows again
        yield chunk


def _is_folder(path: str, input_count: int) -> bool:
    """Return whether --output means a folder.

    It does if it is one, or ends in a slash. With several inputs, so does a new name that has no
    extension.
    """
    is_bare = path != "-" and not (os.path.lexists(path) or os.path.splitext(path)[1])
    return os.path.isdir(path) or path.endswith(os.sep) or (input_count > 1 and is_bare)


def _as_table(opened: OpenedInput) -> InputTable:
    """Return an opened input as a table, or refuse it if it is of another kind."""
    file, codec, settings = opened
    if isinstance(codec, TableFormat):
        return InputTable(file, codec, settings)
    raise Error(
        codec.no_wall_time
        if isinstance(codec, IntervalFormat)
        else _CAPTURE_NEEDS_OWN_OUTPUT.format(file.name)
    )


def _check_capture(
    file: InputFile, wanted: OutputFormat, input_count: int, warn: Callable[[str], None]
) -> None:
    """Refuse an output that a capture can't be written to, and warn if its name is misleading."""
    suffix = wanted.suffix
    if input_count > 1:
        raise Error(_CAPTURE_NEEDS_OWN_OUTPUT.format(file.name))
    if suffix in WRITERS and (wanted.is_stated or suffix != file.suffix):
        hint = "--output-format pcapng" if wanted.is_stated else "--output FILE.pcapng"
        raise Error(
            f"{file.name} is a capture, and can't be a table; give {hint}, or first make a table "
            "with `tshark -T fields -e frame.time_epoch`"
        )
    if suffix == ".pcap" and wanted.is_stated and file.head.startswith(PCAPNG_MAGIC):
        raise Error(
            f"{file.name} is pcapng, whose interfaces and comments pcap can't hold; give "
            "--output-format pcapng, and make that pcap with `editcap -F nsecpcap`"
        )
    if suffix == ".pcap" and file.suffix == ".pcapng":
        warn("pcapng stays pcapng, whatever its name; `editcap -F nsecpcap` makes it pcap")


# Stamps on the command line

#: Opens the clock of typed stamps, by calling `open_stored_clock` or `open_live_clock`.
OpenClock = Callable[[], tuple[ClockAccess, ClockFacts]]


class TypedAnswers(NamedTuple):
    """The result of converting the stamps on a command line."""

    #: The stamps as they were typed, before any unit or --packed was applied.
    stamps: list[int]
    answers: StampList
    #: Says that the bounds were widened because the stamps are coarse, or is "".
    resolution_warning: str


def convert_typed_stamps(
    texts: Sequence[str],
    open_clock: OpenClock,
    stamp_format: StampFormat,
    stated: WindowOptions,
    to: str,
) -> TypedAnswers:
    """Parse and convert the stamps on a command line.

    They are treated as one short column, so --unit applies to them, and their bounds are widened if
    they are coarse. `open_clock` is called only after they have been parsed, so that a typing
    mistake is reported even if the daemon is down.
    """
    try:
        stamps = [parse_stamp_or_time(text) for text in texts]
        dotted = [stamp for stamp in stamps if isinstance(stamp, DottedTime)]
        if dotted and stamp_format.is_packed:
            raise InvalidStamp(explain_time_is_not_count(dotted[0]))
        unpacked = [unpack(stamp) for stamp in stamps] if stamp_format.is_packed else None
        access, clock = open_clock()
        if dotted and not clock.counts_time:
            raise InvalidStamp(explain_time_is_not_count(dotted[0]))
    except InvalidStamp as error:
        raise OptionError(str(error)) from None
    check_unit(stamp_format, clock.counts_time)
    resolution = Resolution(clock, stamp_format)
    column = read_column(stamps, lambda stamp: stamp, lambda row: f"stamp {row + 1}")
    scaled = ScaledStamps(column, resolution, stamp_format)
    if scaled.column.reasons:
        raise OptionError(scaled.column.reasons[0])
    answers = StampList(access, unpacked or list(scaled.column.values), stated, to)
    ConvertedColumn(scaled.column, answers.times, [(None, scaled)]).widen(has_table_ended=True)
    return TypedAnswers(stamps, answers, resolution.warning)


def open_stored_clock(
    open_store: OpenStore, name: str, is_packed: bool
) -> tuple[ClockAccess, ClockFacts]:
    """Open a clock of a history or an alignment, for `convert_typed_stamps`."""
    store = store_for(open_store, name, is_packed)
    return through_store(store), clock_facts(store)


def open_live_clock(
    client: Client, name: str, is_packed: bool, runtime_dir: str, settle: bool
) -> tuple[ClockAccess, ClockFacts]:
    """Open one of the daemon's clocks through its socket, for `convert_typed_stamps`."""
    clocks = client.list()
    names = {clock["name"]: clock["is_phc"] for clock in clocks}
    identities = {clock.get("identity") or "": clock["is_phc"] for clock in clocks}
    is_phc = names | {key: own for key, own in identities.items() if split_identity(key)}
    system_clock = None if name in is_phc else system_clock_named(name)
    if not (name in is_phc or system_clock):
        raise NoSuchClock(name, names)
    if is_packed:
        name = phc_name(name, lambda other: is_phc.get(other, False), bool(system_clock))
    access = through_socket(client, name, runtime_dir, settle)
    if access.store:
        return access, clock_facts(access.store)
    return access, ClockFacts(
        bool(system_clock) or is_phc[name], lambda: 0, access.coverage, system_clock=system_clock
    )
