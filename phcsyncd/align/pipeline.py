"""Does the work of `phcsyncd align`, from the paths of its inputs to its finished outputs.

`run_alignment` opens the outputs, reads the tables, aligns the clocks, measures the delays and
writes the files. It prints nothing. Progress, and warnings about the input files, go to functions
that the caller provides. The report and its warnings are returned.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from phcsyncd.align import export
from phcsyncd.align.aligner import FleetAlignment, SendPoint, align
from phcsyncd.align.clocks import FleetClocks, StampKind
from phcsyncd.align.messages import Progress
from phcsyncd.align.report import AlignmentReport, build_report, empty_delays, plot, report_warnings
from phcsyncd.align.tables import MessageFiles
from phcsyncd.convert.converter import Findings
from phcsyncd.convert.inputs import ReadProgress
from phcsyncd.convert.outputs import Outputs
from phcsyncd.formats.input_file import Dialect
from phcsyncd.history import alignment_file
from phcsyncd.history.catalogue import History
from phcsyncd.history.runs import Warn
from phcsyncd.reports.figures import kind_of


class AlignRequest(NamedTuple):
    """What to align, and which files to write."""

    #: The tables of messages. "-" is standard input.
    paths: Sequence[str]
    dialect: Dialect
    #: The values of --sent and --stamps, which name a `SendPoint` and a `StampKind`.
    sent: str
    stamps: str
    history_paths: Sequence[str]
    #: The range of CLOCK_REALTIME for which the histories are used.
    span_ns: range
    #: The host or clock to align the others to, or None to choose one.
    reference: str | None
    #: Where to write the alignment file, the rows with their delays, and the plot, if at all.
    output_path: str | None
    delays_path: str | None
    plot_path: str | None


class AlignResult(NamedTuple):
    """What an alignment found, for the caller to show."""

    alignment: FleetAlignment
    report: AlignmentReport
    #: The notes on faulty rows, followed by the warnings about the stamps and about the result.
    warnings: list[str]


def run_alignment(
    request: AlignRequest, warn: Warn, read_progress: ReadProgress, stage_progress: Progress
) -> AlignResult:
    """Align the clocks in some tables of messages, and write the requested files.

    If this raises an error, none of the files appears.
    """
    findings, kind = Findings(), StampKind(request.stamps)
    # Several clocks may be read from one corrupt history file, which deserves only one warning.
    warn_once = functools.cache(warn)
    history = History(request.history_paths, warn_once) if request.history_paths else None
    clocks = FleetClocks(kind, history, request.span_ns, warn_once)
    outputs = Outputs(request.paths, history.files() if history else ())
    if request.delays_path != "-":
        outputs.reserve("-", "standard output")
    with contextlib.ExitStack() as stack:

        def open_if_given(path: str | None, flag: str, is_table: bool = False) -> BinaryIO | None:
            if not path:
                return None
            outputs.reserve(path, flag)
            opened = outputs.open(path, flag, is_binary=not is_table, can_compress=is_table)
            return stack.enter_context(opened)

        # The outputs are opened first, so that a mistake in a path does not waste the long work.
        alignment_out = open_if_given(request.output_path, "--output")
        delays_out = open_if_given(request.delays_path, "--delays", is_table=True)
        plot_out = open_if_given(request.plot_path, "--plot")

        files = stack.enter_context(
            MessageFiles(
                request.paths,
                request.dialect,
                is_rewritten=bool(delays_out),
                warn=warn,
                progress=read_progress,
            )
        )
        messages = files.read(findings, clocks.counts_time)
        alignment = align(
            messages, clocks, SendPoint(request.sent), request.reference, findings, stage_progress
        )
        delays = empty_delays(messages.statuses) if delays_out else None
        report = build_report(alignment, messages.statuses, delays, stage_progress)

        if alignment_out:
            contents = export.aligned_clocks(alignment, report, stage_progress)
            alignment_file.write(alignment_out, export.metadata_of(alignment), contents)
        if delays_out and delays:
            files.write_delays(delays_out, request.delays_path or "", delays)
        if plot_out:
            plot(alignment, report, plot_out, kind_of(request.plot_path or ""))
        # A full disk must show before any of the files gets its name.
        for out in filter(None, (alignment_out, delays_out, plot_out)):
            out.flush()
    warnings = [*findings.notes, *findings.warnings, *report_warnings(report, kind)]
    return AlignResult(alignment, report, warnings)
