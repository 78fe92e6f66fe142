"""What a source of UTC must provide: a description for the registry, and a client.

A source is a time daemon, or a device that knows its own distance from UTC. Its module defines one
`UtcSource`, and the config, `auto`, `doctor` and the audit take all that they need from that.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from phcsyncd.locations import MAX_SOCKET_PATH_BYTES
from phcsyncd.utc.reading import UtcReading

#: The keys of [utc] that only some sources have.
SOURCE_KEYS = "address", "domain", "clock"
#: The value of `clock` in [utc] which says that ptp4l uses software timestamps, and so steers the
#: system clock. linuxptp's own tools use the same name.
SYSTEM_CLOCK = "CLOCK_REALTIME"
#: The size of the receive buffer, which is larger than any reply that is expected.
_MAX_REPLY_BYTES = 1500


class NoReply(Exception):
    """A source gave no valid answer in time. The text names the source and gives a hint."""


class RequestRefused(Exception):
    """A time daemon answered a request with an error. The argument is the error's number."""


class UtcClient(Protocol):
    """Queries one source, and never changes anything in it."""

    def read(self, timeout_s: float) -> UtcReading:
        """Ask the source for its status, and wait up to `timeout_s` for the answer.

        This raises only NoReply, since a lost reply may be a passing fault. A definite failure,
        such as a daemon that is not running, is returned as a reading in the state UNKNOWN. Calls
        are usually a second apart, but any time may pass between two of them.
        """

    def close(self) -> None:
        """Release any socket that is kept between readings."""


class ClientSettings(NamedTuple):
    """What a client may need from the daemon and its config."""

    #: The daemon's runtime directory, in which a client may bind a socket for replies.
    runtime_dir: str
    #: The config's `address`, or None for the source's usual one.
    address: str | None = None
    domain: int = 0
    #: Whether `extra_ns` is set. The operator then vouches for error that the source cannot see.
    has_extra: bool = False


class AddressKey(NamedTuple):
    """What the config's `address` means for one source."""

    #: A sentence for the man page, which begins "For NAME it is".
    description: str
    #: Raises ValueError, with a hint for the operator, if the address does not suit the source.
    parse: Callable[[str], object]


class UtcSource(NamedTuple):
    """The description of one source of UTC."""

    #: The name in the config, the metrics and the history. It has at most 16 ASCII characters.
    name: str
    #: The name of the program or the driver, which the config accepts too.
    program: str
    #: Whether the source seems to be on this host. `auto` calls this once a second, so it only
    #: looks at files.
    is_present: Callable[[], bool]
    #: Creates the client. It does no I/O, and never fails.
    open: Callable[[ClientSettings], UtcClient]
    #: What the bound rests on that phcsyncd cannot check, as whole sentences, for `doctor` and for
    #: the audit's report.
    assumptions: tuple[str, ...]
    address: AddressKey | None = None
    #: The other SOURCE_KEYS that it has.
    more_keys: tuple[str, ...] = ()
    #: Whether it is a reference clock that knows its own error. Where there is one, it is asked in
    #: place of a time daemon that follows a reference clock.
    is_refclock: bool = False

    def has_key(self, key: str) -> bool:
        """Return whether one of SOURCE_KEYS means anything to this source."""
        return bool(self.address) if key == "address" else key in self.more_keys


def check_socket_path(path: str, program: str, example: str) -> None:
    """Raise ValueError unless the config's `address` can be the path of a Unix socket."""
    if not path.startswith("/") or "\0" in path or len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
        raise ValueError(
            f'`address` must be the whole path of {program}\'s socket, such as "{example}", '
            f"in at most {MAX_SOCKET_PATH_BYTES} bytes"
        )


def replies(link: socket.socket, deadline_s: float) -> Iterator[bytes]:
    """Yield each datagram that arrives until CLOCK_MONOTONIC reaches `deadline_s`.

    The deadline holds however many datagrams arrive.
    """
    while (left_s := deadline_s - time.monotonic()) > 0:
        link.settimeout(left_s)
        try:
            yield link.recv(_MAX_REPLY_BYTES)
        except TimeoutError:
            return
