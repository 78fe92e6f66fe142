"""The files in shared memory through which the daemon gives its results to readers.

There are two kinds, both in the runtime directory. Each clock has a *timeline*, which holds the
segments that map its counter to CLOCK_REALTIME. The host has one *UTC file*, which bounds how far
CLOCK_REALTIME is from UTC. Each file has one writer, and any number of readers that map it
read-only and take no lock.

    seqlock.py   How both kinds have their headers checked, and their states published and read.
    files.py     How both kinds are created, adopted after a restart, and retired.
    names.py     How a timeline stays with its device when names change.
    layout.py    The timeline's fields, and a consistent snapshot of them for Python readers.
    writer.py    The timeline's writer, with its ring of settled segments.
    utc.py       The UTC file's fields, its writer, and a reader of its latest poll.

The layouts are frozen. docs/shared-memory.md specifies them, and phcsync.h has the reader that
converts stamps.
"""
