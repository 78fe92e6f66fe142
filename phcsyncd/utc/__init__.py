"""How far CLOCK_REALTIME may be from UTC, by what the host's time daemon says."""
