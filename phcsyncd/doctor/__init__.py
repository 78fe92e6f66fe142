"""Checks the devices, and a running daemon's answers, by readings of its own."""
