"""The reports that commands make from users' files and from histories.

The functions here take a command's options and return its results. They print nothing: warnings go
to a function that the caller passes, and `phcsyncd.cli` prints the results.

For `latency`:

- `delays` turns two columns of a table into delays with bounds.
- `latency` reads the inputs, and makes the statistics and the plot, with `percentiles`.

For the `history` commands:

- `selection` chooses the hosts, clocks and span to work on, and exports them.
- `audit` checks the bound to UTC against a limit. `hours` parses `--hours`, and `audit_time`
  chooses the time that counts. `audit_page` writes `--report`, with `audit_plot`, `audit_style` and
  the hashes of `audit_inputs`. `audit_words` has the sentences that the page shares with the text.
- `events` makes the one list of a host's events. It merges what `clock_detector` finds in each
  clock with what `utc_detector` finds in the UTC history. `detectors` defines the events, and both
  detectors use `slews`.
- `overview` makes the summary of `info` and the plot, with the events of that same list.

`figures` has what all plots share. The two groups do not import each other, so `latency` starts
without loading the code for events.
"""
