"""Converts the stamps in users' files, and those typed on a command line, into times.

This package joins the codecs of `formats/`, which know no clock, to the stores of `reader/`, which
know no file. It imports no click and prints nothing. Its functions return what the user should be
told, or pass it to a function that the caller supplies.

A stamp is a raw reading of a NIC's counter or PHC. A store holds the mapping from one clock's
stamps to times. A batch is the group of rows that a codec reads at once; all the work is done a
batch at a time, so that the loops over rows run in C.

One stamp goes from a CSV cell to its answer like this:

1. `pipeline.convert_files` chooses the outputs. For each output, `pipeline._write_output` opens the
   inputs (`inputs.InputPass.open_each`) and the stores (`clocks.choose_opener`).
2. `tables.convert_tables` asks the CSV codec, `formats/delimited.py`, for batches. The cell's text
   has then become a 64-bit integer in a `Column`.
3. `tables.StampColumns.convert` finds the stamp's clock, and `resolution.ScaledStamps` applies
   --unit.
4. `converter.convert_batch` passes the stamps of all the batch's columns to `log.StampLog.convert`.
   A counter repeats its values, so this chooses the window: the span of time in which the stamp is
   sought. If that span is longer than one wrap of the counter, `unwrap.Unwrapper` narrows it by
   adding up the steps between stamps.
5. `unwrap.StampStream.convert` calls `reader.lookup.convert_in_window` with the stamp and its window. That
   returns the time, its error bound and its status.
6. `converter.Converter.answer` moves the time to the timescale of --to, or finds out why there is
   no time. The statuses are counted in `converter.Findings`.
7. `tables.with_final_bounds` widens the bound if the column's values are coarse, and `clocks.Axes`
   names the axis that the time is on.
8. `formats/rewriting.py` appends the time, the bound, the status and the axis to the row, and
   `outputs.write_chunks` writes the row to a file from `outputs.open_output`.
9. At the end of the input, `log.StampLog.finish` checks that the right wraps were chosen. If they
   were not, the input is read again or refused. Until then a file output has no name, and piped
   output is buffered.

A packet capture takes the same path, with `captures` in place of `tables`; `sent_packets` tells it
which packets the NIC did not stamp. Typed stamps go from `pipeline.convert_typed_stamps` to
`stamp_list`, which converts each independently of the others. `window` has the rules for windows
that files and typed stamps share.
"""
