"""The daemon's config, and the plan of clocks that follows from it.

schema.py defines the keys and validates their values. load.py reads a TOML file into that schema,
and turns errors into messages for the operator. planner.py combines a config with the discovered
devices, to decide which clocks are served, by which sampler and at what rate.
"""
