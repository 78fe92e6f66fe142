"""Tests that the names in the user docs and the files of earlier releases keep working."""
