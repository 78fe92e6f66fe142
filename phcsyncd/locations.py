"""The paths of the daemon's files, and the rules for the names of clocks, counters and hosts.

The runtime directory holds the socket and the shared memory, and the state directory holds the
history. Each is taken from an explicit argument if there is one, then from an environment variable,
and otherwise from a default. The daemon and its readers both use this module, so they agree on
every path. The `v1` in a path is the version of the shared-memory layout.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

StrPath = str | os.PathLike[str]

#: A clock's name is also a file's name, so it has no slash and can't begin with a dot.
CLOCK_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
#: Appended to the name of a NIC's cycle counter, this names the same NIC's PTP hardware clock.
PHC_SUFFIX = ".phc"
#: The longest host name, which is the same as in the DNS.
MAX_HOST_BYTES = 253
#: The host name of a machine that has not been given one.
UNSET_HOST = "localhost"
DEFAULT_RUNTIME_DIR = "/run/phcsyncd"
SOCKET_NAME = "phcsyncd.sock"
#: The size of sun_path in struct sockaddr_un, less the terminating NUL.
MAX_SOCKET_PATH_BYTES = 107
#: HOST:PORT, where the host may be empty, or an IPv6 address in brackets.
_ADDRESS = re.compile(r"(?:\[(?P<v6>[\w:.%-]+)\]|(?P<host>[\w.-]*)):(?P<port>[0-9]{1,5})")


class Address(NamedTuple):
    """A network address, as HOST:PORT gives it."""

    host: str
    port: int


def split_address(text: str) -> Address | None:
    """Parse HOST:PORT. Return None if the text has another form."""
    match = _ADDRESS.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        return None
    return Address(match["v6"] or match["host"], int(match["port"]))


class DeviceCounter(NamedTuple):
    """One of a device's two counters: its PTP hardware clock (PHC), or its raw cycle counter."""

    device: str
    is_phc: bool

    @property
    def identity(self) -> str:
        """The string that identifies this counter in shared memory and in histories."""
        return f"{self.device}/{'phc' if self.is_phc else 'cycles'}"


def split_identity(identity: str) -> DeviceCounter | None:
    """Parse `DeviceCounter.identity`. Return None for a counter that belongs to no device."""
    device, _, counter = identity.rpartition("/")
    is_known = device and counter in ("cycles", "phc")
    return DeviceCounter(device, counter == "phc") if is_known else None


class SystemClock(NamedTuple):
    """One of the system's own clocks, which every daemon serves without being configured."""

    name: str

    @property
    def identity(self) -> str:
        """The kernel's name for the clock, which identifies it in shared memory and histories."""
        return f"CLOCK_{self.name.upper()}"

    @property
    def is_recorded(self) -> bool:
        """Whether a history holds its segments. CLOCK_REALTIME needs none."""
        return self != REALTIME

    @property
    def recorded_name(self) -> str:
        """Its name in a history's files, where a configured clock may have `name`."""
        return f"system.{self.name}"


REALTIME, MONOTONIC, MONOTONIC_RAW = map(SystemClock, ("realtime", "monotonic", "monotonic_raw"))
RECORDED_SYSTEM_CLOCKS = MONOTONIC, MONOTONIC_RAW
_SYSTEM_CLOCKS = {clock.name: clock for clock in (REALTIME, *RECORDED_SYSTEM_CLOCKS)}


def system_clock_named(name: str) -> SystemClock | None:
    """Return the system clock that a name spells, in any case and with or without CLOCK_.

    A configured clock of exactly that name comes first, so callers look for one before. The C
    header has the same rule.
    """
    return _SYSTEM_CLOCKS.get(name.lower().replace("-", "_").removeprefix("clock_"))


def system_clock_identified(identity: str) -> SystemClock | None:
    """Return the system clock that has an identity, or None for any other counter."""
    clock = system_clock_named(identity)
    return clock if clock and clock.identity == identity else None


def is_valid_host_name(text: str) -> bool:
    """Return whether text may be used as a host's name.

    A slash or an equals sign would make the arguments HOST/CLOCK and HOST=PATH ambiguous.
    """
    is_plain = text.isprintable() and set(text).isdisjoint("/= ")
    return is_plain and 0 < len(text.encode()) <= MAX_HOST_BYTES


def is_host_name_set(host: str) -> bool:
    """Return whether a host name can identify a host, unlike an empty name or `localhost`."""
    return host.partition(".")[0] not in ("", UNSET_HOST)


def normalise_host_name(text: str) -> str:
    """Return a host's name in Unicode form NFC, or raise ValueError if it is not a valid name.

    Host names in a table's cells are normalised in the same way, so accented names compare equal.
    """
    host = unicodedata.normalize("NFC", text)
    if not is_valid_host_name(host):
        raise ValueError(
            f"use 1 to {MAX_HOST_BYTES} bytes, with no /, =, space or control character"
        )
    return host


def runtime_dir(given: StrPath | None = None) -> str:
    """Return the absolute path of the directory that holds the socket and the shared memory."""
    return os.path.abspath(given or os.environ.get("PHCSYNCD_RUNTIME_DIR") or DEFAULT_RUNTIME_DIR)


def state_dir(given: StrPath | None = None) -> str:
    """Return the absolute path of the directory that holds the history."""
    return os.path.abspath(given or os.environ.get("PHCSYNCD_STATE_DIR") or "/var/lib/phcsyncd")


def clocks_dir(runtime: str) -> str:
    """Return the folder that holds each clock's shared-memory file."""
    return os.path.join(runtime, "clocks", "v1")


def system_clocks_dir(runtime: str) -> str:
    """Return the folder that holds the shared-memory files of the system's own clocks."""
    return os.path.join(runtime, "system", "v1")


def utc_path(runtime: str) -> str:
    """Return the path of the shared-memory file that holds the host's bound to UTC."""
    return os.path.join(runtime, "utc", "v1")


def leap_note_path(runtime: str) -> str:
    """Return the path at which the daemon notes the last leap second that was announced."""
    return os.path.join(runtime, "announced-leap")


def sysfs_path(*parts: str) -> str:
    """Return a path under /sys, or under $SYSFS_PATH, which replaces it as for libibverbs."""
    return os.path.join(os.environ.get("SYSFS_PATH") or "/sys", *parts)


def config_path(runtime_dir: str) -> str:
    """Return the path at which the daemon publishes the config that it last loaded."""
    return os.path.join(runtime_dir, "config.json")


def addresses_path(runtime: str) -> str:
    """Return the path at which the daemon logs the addresses of the host's network ports."""
    return os.path.join(runtime, "addresses.json")


def clock_names(folder: str) -> list[str]:
    """Return the sorted clock names in a folder, or an empty list if it can't be read."""
    try:
        return sorted(filter(CLOCK_NAME.fullmatch, os.listdir(folder)))
    except OSError:
        return []


@contextmanager
def socket_address(runtime: str) -> Iterator[str]:
    """Yield a path to the daemon's socket that is short enough for `bind` and `connect`.

    If the real path is too long, the directory is opened and reached through /proc/self/fd. That
    path is valid only inside the `with` block.
    """
    path = os.path.join(runtime, SOCKET_NAME)
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH_BYTES:
        yield path
        return
    folder = os.open(runtime, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_NAME}"
    finally:
        os.close(folder)
