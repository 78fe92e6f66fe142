"""Aligns hosts from the messages between them. docs/alignment.md has the method."""
