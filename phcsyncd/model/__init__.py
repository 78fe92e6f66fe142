"""Bursts in, segments out. Pure: no I/O, threads or clock reads."""
