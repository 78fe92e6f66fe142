"""The history on disk: each clock's settled segments, and the host's bound to UTC.

The daemon appends both to day files, so that stamps can be converted months later and on another
machine. Files may be truncated, corrupt, copied or concatenated. A reader uses every valid record,
and keeps track of what is missing so that a stamp is never given the time of the wrong wrap.

Formats and writing:

- `day_log` is the append-only log of day files that both histories are written in.
- `records` is the format of the clocks' history, and its writer.
- `utc_records` is the format of the UTC history. `utc_history` writes and reads its files.
- `thinning` merges old days into long segments, and removes the oldest.
- `export` writes any part of a history as one portable file.
- `protection` recognises a history's files, so that no output replaces one.

Reading, from the files to one clock:

- `catalogue` lists the files under the user's paths, and opens them as a `History`.
- `scan` finds the runs of segments in one file. `runs` reads them, and tracks the lost records.
- `hosts` sorts the runs and the UTC periods by host.
- `resolver` finds the host and the device that a name means, with the index in `names`.
- `epochs` groups a device's runs into epochs, and finds the unrecorded time around them.

`alignment_file` is a separate format: the output of `phcsyncd align`. Converting stamps with any of
these is the job of `phcsyncd.reader`. docs/history.md describes the behaviour and the formats.
"""
