"""Hardware in, readings out. Each kind of source is one file, and one line in `registry`."""
