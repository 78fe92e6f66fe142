"""Where things are, and their names.

A place is the argument, else the variable, else the default.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

StrPath = str | os.PathLike[str]

CLOCK_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
PHC_SUFFIX = ".phc"
#: As for a name in the DNS.
MAX_HOST_BYTES = 253
#: What a machine calls itself until it is given a name.
UNSET_HOST = "localhost"
DEFAULT_RUNTIME_DIR = "/run/phcsyncd"
SOCKET_NAME = "phcsyncd.sock"
MAX_SOCKET_PATH_BYTES = 107


class DeviceCounter(NamedTuple):
    """One of a device's two counters."""

    device: str
    is_phc: bool

    @property
    def identity(self) -> str:
        return f"{self.device}/{'phc' if self.is_phc else 'cycles'}"


def split_identity(identity: str) -> DeviceCounter | None:
    """Return None for a counter that belongs to no device."""
    device, _, counter = identity.rpartition("/")
    is_known = device and counter in ("cycles", "phc")
    return DeviceCounter(device, counter == "phc") if is_known else None


def fits_host(text: str) -> bool:
    """HOST/CLOCK and HOST=PATH must part in one way only."""
    is_plain = text.isprintable() and set(text).isdisjoint("/= ")
    return is_plain and 0 < len(text.encode()) <= MAX_HOST_BYTES


def is_given_name(host: str) -> bool:
    """Whether a host has a name of its own, which can tell it from another."""
    return host.partition(".")[0] not in ("", UNSET_HOST)


def as_host(text: str) -> str:
    """Its accents are stored as those in a table's cells are read. Raises ValueError."""
    host = unicodedata.normalize("NFC", text)
    if not fits_host(host):
        raise ValueError(f"use 1 to {MAX_HOST_BYTES} bytes, with no /, =, space or control mark")
    return host


def runtime_dir(given: StrPath | None = None) -> str:
    return os.path.abspath(given or os.environ.get("PHCSYNCD_RUNTIME_DIR") or DEFAULT_RUNTIME_DIR)


def state_dir(given: StrPath | None = None) -> str:
    return os.path.abspath(given or os.environ.get("PHCSYNCD_STATE_DIR") or "/var/lib/phcsyncd")


def clocks_dir(runtime: str) -> str:
    return os.path.join(runtime, "clocks", "v1")


def utc_path(runtime: str) -> str:
    return os.path.join(runtime, "utc", "v1")


def config_path(runtime_dir: str) -> str:
    return os.path.join(runtime_dir, "config.json")


def addresses_path(runtime: str) -> str:
    return os.path.join(runtime, "addresses.json")


def clock_names(folder: str) -> list[str]:
    try:
        return sorted(filter(CLOCK_NAME.fullmatch, os.listdir(folder)))
    except OSError:
        return []


@contextmanager
def socket_address(runtime: str) -> Iterator[str]:
    """Yield a name for the socket that fits a sockaddr_un, however deep the directory lies."""
    path = os.path.join(runtime, SOCKET_NAME)
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH_BYTES:
        yield path
        return
    folder = os.open(runtime, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_NAME}"
    finally:
        os.close(folder)
