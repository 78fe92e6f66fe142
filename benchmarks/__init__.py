"""The benchmarks that `make bench` runs.

Each module that `__main__` lists prints Markdown tables for docs/performance.md. A cost is measured
beside a baseline in the same run, so that their ratio depends little on the machine or its load.
`common` has the table printing, and the daemon that several benchmarks use.
"""
