"""An NTP server whose time and stated error a test chooses.

A chronyd cannot serve as the truth in a guest, because it reads the system clock that the daemon
under test is steering. This server reads any clock, such as a PHC.
"""

import contextlib
import math
import socket
import struct
import time

from tests.support.time_daemons import StandIn

_PACKET = struct.Struct("!BBBbII4sQ8sQQ")
_SO_TIMESTAMP = 29
_SECONDS_FROM_1900_TO_1970 = 2_208_988_800


def _timestamp(time_ns):
    return ((time_ns << 32) // 10**9 + (_SECONDS_FROM_1900_TO_1970 << 32)) % 2**64


class NtpServer(StandIn):
    """Serves `read_ns()` plus `offset_ns` at stratum 1, and states `dispersion_ns` as its error.

    It is honest if the dispersion is at least the offset. A test may change the attributes while it
    runs, and it does not reply while `is_answering` is false.
    """

    def __init__(self, host, port=0, read_ns=time.time_ns, offset_ns=0, dispersion_ns=0):
        self.host, self.port, self._read_ns = host, port, read_ns
        self.offset_ns, self.dispersion_ns = offset_ns, dispersion_ns
        self.leap, self.is_answering, self.replies = 0, True, 0

    def start(self):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        # Linux patches its own code whenever the first socket asks for stamps or the last one
        # closes, as a client's does at every poll. QEMU 7.2 can crash a guest that does so often.
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        self._socket.bind((self.host, self.port))
        self.port = self._socket.getsockname()[1]
        return self._begin_serving()

    def _serve(self):
        while self._is_running:
            with contextlib.suppress(TimeoutError):
                request, client = self._socket.recvfrom(1500)
                if self.is_answering:
                    self._socket.sendto(self._reply(request), client)
                    self.replies += 1

    def _reply(self, request):
        """Return the reply. One reading is both its receive and its transmit time."""
        first = self.leap << 6 | request[0] & 0x38 | 4
        dispersion = math.ceil(self.dispersion_ns * 2**16 / 10**9)
        now = _timestamp(self._read_ns() + self.offset_ns)
        header = first, 1, request[2], -20, 0, dispersion, b"TEST"
        return _PACKET.pack(*header, now - 2**32, request[40:48], now, now)
