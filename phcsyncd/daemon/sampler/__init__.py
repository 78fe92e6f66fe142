"""The sampler: a process that reads one card's counters and writes their timelines.

The daemon runs one sampler for each card, so that a driver that hangs or crashes affects only that
card. At a steady rate, the sampler takes a burst: a few readings of a counter, each bracketed by
the system clock. The clock's model turns bursts into segments, which are published in shared
memory.

    __main__.py       The process's main loop, and the schedule of bursts.
    group.py          The clocks that share one counter: who joins, who leaves, and their reports.
    pipeline.py       One counter's path from burst to timelines.
    worker.py         One named clock: its source, and its timeline's file and locks.
    source_handle.py  Opens a clock's source, reopens it after a failure, and reads it.
    steps.py          Detects steps of the system clock that are hidden between two bursts.
    messages.py       The job that the daemon sends, and the reports that the sampler returns.

A sampler has one thread, and imports no third-party package, to keep it small and quick to start.
"""
