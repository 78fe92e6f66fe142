"""Waits for a time daemon's replies, up to a deadline."""

import socket
import time
from collections.abc import Iterator

_LARGEST_BYTES = 1500


def replies(link: socket.socket, deadline_s: float) -> Iterator[bytes]:
    """Yield what arrives until CLOCK_MONOTONIC reaches the deadline, however much that is."""
    while (left_s := deadline_s - time.monotonic()) > 0:
        link.settimeout(left_s)
        try:
            yield link.recv(_LARGEST_BYTES)
        except TimeoutError:
            return
