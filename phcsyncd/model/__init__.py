"""Bursts in, segments out. Pure: no I/O, threads or clock reads.

Two stages share CLOCK_MONOTONIC_RAW ("RAW"), which nothing steers: the counter against RAW, and
CLOCK_MONOTONIC against RAW. An offset is always a clock's nanoseconds less RAW's. Start at
`model.py`; docs/glossary.md has the words.
"""
