"""Hardware in, readings out: one file a kind, behind the protocol in `base`."""
