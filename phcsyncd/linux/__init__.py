"""Thin, typed wrappers of the kernel's interfaces. No policy."""
