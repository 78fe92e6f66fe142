"""Simulated traces whose true times are known, for testing the model's accuracy and bounds.

`tracegen` generates fixed scenarios and scores the answers that `phcsyncd replay` gives for them.
`targets` has the accuracy that each scenario must reach, and `recordings` adds scenarios from the
recorded steering of real time daemons.

`hosts` generates a different random host for each seed. `promises` checks every answer on such a
host against the documented guarantees, and `differences` checks the bound on the time between two
stamps.
"""
