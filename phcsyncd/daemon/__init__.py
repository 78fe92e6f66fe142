"""Supervision, the socket service, metrics and systemd."""
