"""Drives sources and models into timelines: in a process for each device, or from a trace."""
