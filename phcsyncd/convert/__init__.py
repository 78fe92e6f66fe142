"""Converts the stamps in users' files, and those typed on a command line, into times.

This package joins the codecs of `formats/`, which know no clock, to the stores of `reader/`, which
know no file. It imports no click and prints nothing. Its functions return what the user should be
told, or pass it to a function that the caller supplies.

A stamp is a raw reading of a NIC's counter or PHC. A store holds the mapping from one clock's
stamps to times. A batch is the group of rows that a codec reads at once; all the work is done a
batch at a time, so that the loops over rows run in C.

One stamp goes from a CSV cell to its answer like this:

1. `cli/convert.py` calls `clocks.choose_opener`, which decides whether clocks come from an
   alignment, a history or the daemon. It passes the result to `pipeline.convert_files`.
2. For each output, `pipeline._write_output` opens the inputs with `inputs.InputPass.open_each`, and
   the stores with `pipeline.ClockOptions.for_table`.
3. `tables.convert_tables` asks the CSV codec, `formats/delimited.py`, for batches. The cell's text
   has then become a 64-bit integer in a `Column`.
4. `tables.StampColumns.convert` finds the stamp's clock, and `resolution.ScaledStamps` applies
   --unit. `converter.convert_columns` passes all the batch's columns to `log.StampLog.convert`.
5. A counter repeats its values, so `StampLog` chooses a window: the span of time in which the stamp
   is sought. With no window options, that is at first all that the host has recorded. It hands over
   to `unwrap.Unwrapper`, which narrows the window by adding up the distances between consecutive
   stamps, in two cases: a start was stated and the window is longer than a wrap, or a lookup has
   answered AMBIGUOUS and there is a time to count from.
6. Either way, `unwrap.StampStream.convert` calls `reader.lookup.convert_in_window`. That calls
   `answers.convert_with_finder`, which enters C at `finder_convert_into` in `native/finder.c`.
7. `convert_batch`, in `native/batch.c`, calls `find_line` in `native/lines.c`. That goes
   through the pointer `Finder.find`, to `timeline_find` for shared memory or to `archive_find` for
   a history or an alignment. `archive_find` chooses the wrap with `search` if there is a window and
   with `find_unique` if not, and reads the segment with `locate_in_archive` and `locate_in_file`.
8. `convert_on_line` calculates the time from the segment, and `add_piece` records the error bound
   and the status. `expand_pieces` turns those into columns when Python first reads them.
9. Those times are on CLOCK_REALTIME. For another --to, `converter.Converter.answer` converts the
   stamp again in the same window. It also finds out why any stamp got no time. The statuses are
   counted in `converter.Findings`.
10. `tables.with_final_bounds` widens the bound if the column's values are coarse.
    `tables._added_cells` gathers the time, the bound, the status and the axis (see `clocks`).
11. `formats.rewriting.rewrite` gives those cells to the batch's `RowText.with_cells`, which inserts
    them into the row through `insert_cells` in `native/bulk/rows.c`.
    `outputs.write_chunks` writes the row to a file from `outputs.Outputs.open`.
12. When `open_each` is asked for the next input, it calls `log.StampLog.finish`, which checks that
    the right wraps were chosen. If they were not, the input is read again or refused. Until then a
    file output has no name, and piped output is buffered.

A packet capture takes the same path, with `captures` in place of `tables`; `sent_packets` tells it
which packets the NIC did not stamp. Typed stamps go from `pipeline.convert_typed_stamps` to
`stamp_list`, which converts each independently of the others. `window` has the rules for windows
that files and typed stamps share.
"""
