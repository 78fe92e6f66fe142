"""Tests of the commands: their options, output, messages and exit statuses.

A test belongs here if it checks what a user of a command sees. Most run `phcsyncd` on input files
and histories that they write themselves, and a few use a daemon with simulated clocks. Tests of the
running service belong in tests/daemon, and tests of one module in tests/unit.
"""
