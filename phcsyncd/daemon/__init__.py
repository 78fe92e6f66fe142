"""Supervision, the socket, metrics and systemd."""
