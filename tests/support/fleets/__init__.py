"""Simulated fleets of hosts that exchange messages, for testing `phcsyncd align`.

`generator` simulates the clocks and the network. `recording` gives the hosts NICs and writes their
histories. `judging` runs the command, and compares its delays with the true ones.
"""
