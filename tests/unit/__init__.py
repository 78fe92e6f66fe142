"""Tests of one part of the package at a time: a function, a class, a file format or the C code.

A test belongs here if it calls that part directly, with inputs that it builds itself, and can state
the expected result exactly. A few tests also run a command or a daemon, to check that the same
result arrives by that route. Tests that are mainly about a command belong in tests/cli, and those
about the running service in tests/daemon. Tests that score the whole program against a simulated
host or fleet belong in tests/simulation.
"""
