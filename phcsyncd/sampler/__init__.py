"""The process that drives one device's sources through their models into timelines."""
