"""Prints the tables of docs/performance.md, for all of PARTS or for those named as arguments."""

import importlib
import sys

PARTS = (
    "readers",
    "system_clocks",
    "library",
    "daemon",
    "card",
    "files",
    "tables",
    "captures",
    "thinning",
    "utc",
    "accuracy",
    "align",
)

for part in sys.argv[1:] or PARTS:
    if part not in PARTS:
        sys.exit(f"choose from: {', '.join(PARTS)}")
    importlib.import_module(f"benchmarks.{part}").main()
    print()
