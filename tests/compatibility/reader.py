"""Keeps a clock open, and answers each stamp on standard input as reader.c does."""

import sys

import phcsyncd

with phcsyncd.open(sys.argv[2], runtime_dir=sys.argv[1]) as clock:
    for line in sys.stdin:
        [time] = clock.convert_many([int(line)])
        print(time.time_ns, time.bound_ns, int(time.status), time.epoch, flush=True)
