"""Convert RDMA NIC stamps to wall-clock time, with an error bound.

The names in `__all__` are the whole public interface. Every module below is private.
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

# Loaded at first use, so that a reader or a sampler does not pay for asyncio and the like.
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
    """Return the folder that holds phcsync.h."""
    return INCLUDE_DIR


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'phcsyncd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"phcsyncd.{_LAZY[name]}"), name)
