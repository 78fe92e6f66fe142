"""The config file, and the plan of clocks that follows from it."""
