"""Feeds random inputs to the C loops. PHCSYNCD_FUZZ_ROUNDS sets how many each group gets."""

import contextlib
import os
import random
from array import array

ROUNDS = int(os.environ.get("PHCSYNCD_FUZZ_ROUNDS", 3000))


def exact_buffer(data):
    """Return the bytes in a buffer with no spare capacity, so that a sanitizer sees any overrun."""
    return array("B", list(data))


def share_finished(fuzz):
    """Call `fuzz` ROUNDS times, and return the share of calls that raised no ValueError."""
    rng, finished = random.Random(1), 0
    for _ in range(ROUNDS):
        with contextlib.suppress(ValueError):
            fuzz(rng)
            finished += 1
    return finished / ROUNDS
