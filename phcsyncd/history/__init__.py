"""Settled segments on disk."""
