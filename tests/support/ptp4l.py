"""A stand-in for ptp4l, which replays the replies that were recorded from a real one."""

import contextlib
import functools
import json
import socket
import struct
import time
from pathlib import Path

from tests.support.harness import ROOT
from tests.support.time_daemons import StandIn


@functools.cache
def recorded_ptp4l(version="4.2"):
    """Return the replies that were recorded from a real ptp4l in domain 7, by scenario.

    The scenario "following" also holds what `pmc` printed, and the address of the port.
    """
    return json.loads((ROOT / "tests/data/ptp4l.json").read_text())[version]


class StandInPtp4l(StandIn):
    """Replays a real ptp4l's management replies on the Unix socket `path`.

    A test changes fields of the replies with `set`.
    """

    #: The fields that `set` accepts: name, data set, byte offset in the data set, `struct` layout.
    FIELDS = (
        ("ports", "DEFAULT_DATA_SET", 2, "!H"),
        ("steps", "CURRENT_DATA_SET", 0, "!H"),
        ("path_delay", "CURRENT_DATA_SET", 10, "!q"),
        ("clock_class", "PARENT_DATA_SET", 19, "B"),
        ("accuracy", "PARENT_DATA_SET", 20, "B"),
        ("grandmaster", "PARENT_DATA_SET", 24, "8s"),
        ("utc_offset_s", "TIME_PROPERTIES_DATA_SET", 0, "!h"),
        ("flags", "TIME_PROPERTIES_DATA_SET", 2, "B"),
        ("state", "PORT_DATA_SET", 10, "B"),
        ("log_delay_interval", "PORT_DATA_SET", 11, "b"),
        ("peer_delay", "PORT_DATA_SET", 12, "!q"),
        ("log_sync_interval", "PORT_DATA_SET", 22, "b"),
        ("has_grandmaster", "TIME_STATUS_NP", 38, "!i"),
        ("address", "CLOCK_DESCRIPTION", 15, "6s"),
        ("own_flags", "GRANDMASTER_SETTINGS_NP", 6, "B"),
        ("offset_ns", "TIME_STATUS_NP", 0, "!q"),
        ("ingress_ns", "TIME_STATUS_NP", 8, "!q"),
    )

    def __init__(self, path, scenario="following", version="4.2"):
        recorded = recorded_ptp4l(version)[scenario]["replies"]
        self.replies = {name: bytearray.fromhex(text) for name, text in recorded.items()}
        self.path, self.requests = str(path), []
        #: While true, a Sync message arrives in each interval, stamped by the steered clock.
        self.has_syncs, self.sync_interval_ns = scenario == "following", 10**6
        #: Returns the steered clock's value at a time of the system clock.
        self.steered = lambda time_ns: time_ns
        #: Like ptp4l, it ignores a request with another transportSpecific.
        self.transport = 0
        #: The states of further ports, whose replies are sent before the recorded port's.
        self.other_ports = ()
        #: While false, requests stay unread in the socket.
        self.is_reading = True
        #: A function from each correct reply to the datagrams to send in its place.
        self.manner = lambda reply: [reply]

    def set(self, **values):
        """Overwrite these FIELDS in the recorded replies."""
        for field, name, place, layout in self.FIELDS:
            if field in values:
                struct.pack_into(layout, self.replies[name], 54 + place, values.pop(field))
        assert not values, values

    def start(self):
        Path(self.path).unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.path)
        return self._begin_serving()

    def _serve(self):
        while self._is_running:
            with contextlib.suppress(OSError):  # no request came, or its sender has gone
                self._socket.recv(1, socket.MSG_PEEK)
                if not self.is_reading:
                    time.sleep(0.01)
                    continue
                request, client = self._socket.recvfrom(1500)
                self.requests.append(request)
                for reply in self._replies(request):
                    for sent in self.manner(reply):
                        self._socket.sendto(sent, client)

    def _replies(self, request):
        """Yield the replies for a request's domain and management ID, with its sequence ID."""
        if self.has_syncs:
            now_ns = time.time_ns()
            self.set(ingress_ns=self.steered(now_ns - now_ns % self.sync_interval_ns))
        for name, recorded in self.replies.items():
            wanted = self.transport, recorded[4], recorded[52:54]
            if (request[0] >> 4, request[4], request[52:54]) == wanted:
                reply = request[:1] + recorded[1:30] + request[30:32] + recorded[32:]
                if name == "PORT_DATA_SET":
                    yield from (reply[:64] + bytes([s]) + reply[65:] for s in self.other_ports)
                yield reply
