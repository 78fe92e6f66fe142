"""Tests and helpers that run only inside the lab's QEMU guest or container.

They step and steer clocks, load kernel modules and install system files, so never run them on a
host. The tests in tests/system start them. nics.py refuses to be imported outside the guest, and
units.py outside the guest or the container.
"""
