"""Tests of the project around the package: its docs, examples, builds and test suite.

A test belongs here if it checks something that ships beside the Python code, such as a manual page,
an example, the shared library or an install from source. The tests of the extension points and the
mutation tests are here too, because they work on a copy of the tree.
"""
