"""`align`, once its options are checked: its stages, its outputs and its exit status."""

import contextlib
import sys
from typing import BinaryIO

from phcsyncd.align import outcome
from phcsyncd.align.aligner import Sent, align
from phcsyncd.align.clocks import Clocks, Kind
from phcsyncd.align.plot import plot
from phcsyncd.align.report import no_delays, survey
from phcsyncd.cli import align_report, history_options, progress, show
from phcsyncd.cli.align import Given
from phcsyncd.cli.align_files import MessageFiles
from phcsyncd.cli.options import NO_TIME_GIVEN
from phcsyncd.convert.converter import Findings
from phcsyncd.convert.outputs import open_output
from phcsyncd.formats.input_file import Dialect
from phcsyncd.history import alignment_file
from phcsyncd.history.catalogue import History
from phcsyncd.reports.figures import kind_of


def run(given: Given) -> int:
    """Return the exit status."""
    tally, complain, kind = Findings(), history_options.warn_once(), Kind(given.stamps_are)
    history = History(given.history_paths, complain) if given.history_paths else None
    clocks = Clocks(
        kind, history, history_options.span_of(given.since_ns, given.until_ns), complain
    )
    dialect = Dialect(given.delimiter, given.header_line, given.layout)
    with contextlib.ExitStack() as stack:

        def opened(path: str | None, flag: str) -> BinaryIO | None:
            read = [*given.paths, *(history.files() if history else ())]
            return stack.enter_context(open_output(path, read, flag)) if path else None

        # Before the long work, which a slip in a path would waste.
        out, delays_out = (
            opened(given.output_path, "--output"),
            opened(given.delays_path, "--delays"),
        )
        plot_out = opened(given.plot_path, "--plot")
        files = stack.enter_context(MessageFiles(given.paths, dialect, None, bool(delays_out)))
        messages = files.read(tally, clocks.counts_time)
        aligned = align(
            messages, clocks, Sent(given.sent or ""), given.reference, tally, progress.stage
        )
        delays = no_delays(messages.statuses) if delays_out else None
        report = survey(aligned, messages.statuses, delays, progress.stage)
        if out:
            contents = outcome.aligned_clocks(aligned, report, progress.stage)
            alignment_file.write(out, outcome.heading_of(aligned), contents)
        if delays_out and delays:
            files.write_delays(delays_out, given.delays_path or "", delays)
        if plot_out:
            plot(aligned, report, plot_out, kind_of(given.plot_path or ""))
    warnings = [*tally.notes, *tally.warnings, *align_report.warnings(report, kind)]
    if given.as_json:
        show.print_json(align_report.as_json(report, aligned, warnings))
    else:
        with contextlib.redirect_stdout(sys.stderr if given.delays_path == "-" else sys.stdout):
            align_report.print_report(report, aligned)
    for line in warnings:
        show.warn(line)
    return 0 if report.is_whole else NO_TIME_GIVEN
