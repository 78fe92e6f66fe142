"""Runs the command line for `python -m phcsyncd`, exactly as the `phcsyncd` script does."""

from phcsyncd.cli import main

main()
