"""Tests that score the program's answers against simulated hosts whose true time is known.

A test belongs here if it generates a host or a fleet from a seed, runs a whole path through the
package on it (replay, alignment or conversion), and checks that the answers are accurate and within
their bounds. The simulators themselves are in tests/support. Exact checks of a single part belong
in tests/unit.
"""
