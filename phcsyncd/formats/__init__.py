"""Codecs, which read stamps from users' files and write the files back with times added.

A codec knows nothing about clocks. It hands columns of integers to its caller, `phcsyncd.convert`,
and receives the answers. Files are streamed in batches, so memory use does not grow with their
size. One stamp in a CSV file takes this path:

1. `input_file.InputFile` decompresses the file if necessary, and yields chunks of whole lines.
2. `registry.recognise` looks at the first bytes and chooses the codec, here `delimited.CSV`.
3. The codec finds the delimiter, the header and the requested columns with `csv_layout`. It parses
   the stamp's cell into a uint64 of a `Column`, and yields that in a `codec.TableBatch`.
4. `convert.tables.convert_tables` converts the column with its clock. The times, bounds, statuses
   and axes come back as `fields.AddedCells`.
5. `rewriting.rewrite` inserts those cells into the batch's original bytes. If the format changes,
   it instead passes the batch's `fields` and the added cells to one of `registry.WRITERS`.

The other modules are:

- `codec`: the interface that every format implements.
- `table`: finding columns by name and parsing stamps, for all table formats.
- `cells` and `fields`: columns in memory, the added columns, and the inference of types.
- `text_encoding`: the one place that decides how bytes become text.
- `delimited`, `jsonl`, `pattern`, `records` and `arrow`: the table formats.
- `text_out` and `arrow_out`: the writers, for a table whose format changes.
- `pcap` and `pcapng`: packet captures, in which times replace the stamps.
- `wr_log`: a driver's log that holds only intervals.
- `trace`: the project's own recordings of clock readings, which are not in the registry.
"""
