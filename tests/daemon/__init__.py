"""Tests of the running service, and of the readers and clients that use it.

A test belongs here if it is about what `phcsyncd run` does. Most start a real daemon in a temporary
folder, with simulated clocks or the emulated NICs of tests/rigs. None sets or steers a clock: tests
that must do so belong in tests/system.
"""
