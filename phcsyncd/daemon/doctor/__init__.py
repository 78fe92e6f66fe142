"""The checks behind `phcsyncd doctor`, which tests a host's devices and its daemon's answers.

The doctor reads the hardware itself, in its own process, so its results do not depend on the
daemon's model. `devices` finds out what each device offers and whether its sources agree. `answers`
compares a running daemon's answers with fresh readings. `report` runs both, checks the config and
the bound to UTC, and collects the results for `cli/service.py` to print. `findings` has what the
checks share.
"""
