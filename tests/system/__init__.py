"""Tests that need a real kernel, systemd, a container image or built packages.

The files here run on the host, as root. They build packages and images, or boot a QEMU guest or a
container and run tests from `inside` there. `pytest` leaves this folder out by default; `make
test-system` runs the tests that are not marked `release`.
"""
