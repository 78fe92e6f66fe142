"""Convert RDMA NIC stamps to wall-clock time, with an error bound.

A stamp is a raw reading of a hardware counter, such as a completion's timestamp. The phcsyncd
daemon measures each counter against the system clock and publishes the result. This package
converts stamps with that data, in any of four ways:

- `open` reads the daemon's shared memory, which is the fastest way to convert recent stamps.
- `connect` and `connect_async` ask the daemon over its socket.
- `open_history` reads what the daemon stored on disk, and needs no running daemon.
- `open_alignment` reads a file from `phcsyncd align`, which puts several hosts on one time axis.

One stamp converts to a `Time`, and a batch converts to `Times`. The names in `__all__` are the
whole public interface, and every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from phcsyncd.answers import NO_BOUND, NO_TIME, Time, Times
from phcsyncd.errors import (
    Error,
    InvalidStamp,
    NoSuchClock,
    NoTime,
    TimescaleUnavailable,
    Unavailable,
)
from phcsyncd.native import INCLUDE_DIR
from phcsyncd.reader.clock import Clock
from phcsyncd.reader.lookup import Stamp
from phcsyncd.reader.shared import open
from phcsyncd.stamps import unpack
from phcsyncd.status import Status

if TYPE_CHECKING:
    from phcsyncd.reader.alignment import Alignment, open_alignment
    from phcsyncd.reader.async_client import AsyncClient, connect_async
    from phcsyncd.reader.client import Client, connect
    from phcsyncd.reader.history import open_history

__version__ = "1.1.0"

__all__ = [
    "NO_BOUND",
    "NO_TIME",
    "Alignment",
    "AsyncClient",
    "Client",
    "Clock",
    "Error",
    "InvalidStamp",
    "NoSuchClock",
    "NoTime",
    "Stamp",
    "Status",
    "Time",
    "Times",
    "TimescaleUnavailable",
    "Unavailable",
    "connect",
    "connect_async",
    "get_include",
    "open",
    "open_alignment",
    "open_history",
    "unpack",
]

# These names are imported at first use, so that readers and samplers do not wait for slow imports
# such as asyncio.
_LAZY = {
    "AsyncClient": "reader.async_client",
    "connect_async": "reader.async_client",
    "Client": "reader.client",
    "connect": "reader.client",
    "Alignment": "reader.alignment",
    "open_alignment": "reader.alignment",
    "open_history": "reader.history",
}


def get_include() -> str:
    """Return the folder that holds phcsync.h, for a C compiler's `-I` option."""
    return INCLUDE_DIR


def __getattr__(name: str) -> Any:
    """Import the module that defines a public name in `_LAZY`, and return that name's value."""
    if name not in _LAZY:
        raise AttributeError(f"module 'phcsyncd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"phcsyncd.{_LAZY[name]}"), name)
