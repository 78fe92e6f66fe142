"""A private dbus-daemon, and a stand-in on it that replays what a real systemd-timesyncd said."""

import contextlib
import json
import subprocess
import time

from jeepney import MessageType, message_bus, new_method_return
from jeepney.io.blocking import open_dbus_connection

from tests.support.harness import ROOT, need
from tests.support.time_daemons import StandIn

RECORDED = json.loads((ROOT / "tests/data/timesyncd.json").read_text())
NAME = "org.freedesktop.timesync1"
_CONFIG = """<busconfig>
<listen>unix:path={folder}/bus</listen>
<servicedir>{folder}</servicedir>
<policy context="default">
<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>{rule}
</policy>
</busconfig>"""


@contextlib.contextmanager
def private_bus(folder, rule=""):
    """Run a bus at `folder`/bus, and yield its process.

    If it is asked to start timesyncd, it creates `folder`/started.
    """
    need("dbus-daemon")
    (folder / "bus.conf").write_text(_CONFIG.format(folder=folder, rule=rule))
    service = f"[D-BUS Service]\nName={NAME}\nExec=/usr/bin/touch {folder}/started\n"
    (folder / f"{NAME}.service").write_text(service)
    command = ["dbus-daemon", "--nofork", "--print-address", f"--config-file={folder}/bus.conf"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def recorded(name):
    """Return recorded properties, each as a D-Bus type and a value in the form that jeepney has."""

    def value(signature, data):
        is_struct = signature.startswith("(")
        return tuple(bytes(x) if isinstance(x, list) else x for x in data) if is_struct else data

    return {k: (v["type"], value(v["type"], v["data"])) for k, v in RECORDED[name].items()}


class StandInTimesyncd(StandIn):
    """Owns timesyncd's name on the bus at `path`, and answers with `properties`."""

    def __init__(self, path):
        self._path, self.properties, self.is_answering = path, recorded("slewed"), True
        self.set_message({10: 0, 11: 0, 8: 0, 9: 0, 3: 0, 13: 0})

    def set_message(self, changes):
        """Replace fields of NTPMessage, by their places."""
        signature, fields = self.properties["NTPMessage"]
        fields = tuple(changes.get(place, field) for place, field in enumerate(fields))
        self.properties = self.properties | {"NTPMessage": (signature, fields)}

    def exchange(self, later_ns=0, leap=0):
        """Replay the recorded exchange as if it had just ended, with the server `later_ns` on."""
        fields = recorded("slewed")["NTPMessage"][1]
        time.sleep((fields[11] - fields[8]) / 1e6)
        shift_us = time.time_ns() // 1000 - fields[11]
        changes = {place: fields[place] + shift_us for place in (8, 11)}
        changes |= {place: fields[place] + shift_us + later_ns // 1000 for place in (9, 10)}
        self.set_message(dict(enumerate(fields)) | changes | {0: leap})

    def start(self):
        self._connection = open_dbus_connection(f"unix:path={self._path}", auth_timeout=60)
        self._connection.send_and_get_reply(message_bus.RequestName(NAME))
        self._socket = self._connection.sock
        return self._begin_serving()

    def _serve(self):
        while self._is_running:
            with contextlib.suppress(TimeoutError, ConnectionError):
                call = self._connection.receive(timeout=0.05)
                if call.header.message_type == MessageType.method_call and self.is_answering:
                    self._connection.send(new_method_return(call, "a{sv}", (self.properties,)))
