"""A stand-in for sfptpd, which replays the reply and the files of a real one."""

import contextlib
import itertools
import json
import os
import re
import socket
import time

from tests.support.harness import ROOT
from tests.support.time_daemons import StandIn

RECORDED = json.loads((ROOT / "tests/data/sfptpd.json").read_text())


def http_reply(lines):
    """Return the reply that has these entries, under the recorded header."""
    body = b"".join(line + b"\n" for line in lines)
    head = re.sub(r"Content-Length: \d+", f"Content-Length: {len(body)}", RECORDED["header"])
    return head.encode() + body


def entry_line(number, clock="system", **stats):
    """Return a recorded entry, with a time that `number` makes unique, and other figures."""
    fields = json.loads(RECORDED["locked"]["entries"][-1])
    fields["time"] += str(number)
    fields["clock-slave"]["name"] = clock
    fields["stats"] |= {key.replace("_", "-"): value for key, value in stats.items()}
    return json.dumps(fields, separators=(",", ":")).encode()


class StandInSfptpd(StandIn):
    """Serves `folder`/metrics.sock, and keeps the state files beside it.

    Each reply has 16 new entries, whose offsets alternate between 900 and 1000 ns.
    """

    def __init__(self, folder, scene="locked"):
        self.folder, self.path = folder, str(folder / "metrics.sock")
        self.clock, self.stats, self.requests = "system", {}, []
        self.is_answering = self.is_writing = True
        #: What is sent in place of a reply, if it is not None.
        self.reply = None
        self.broken_pipes = 0
        self._numbers = itertools.count()
        self.show(scene)

    def show(self, scene, *replacements):
        """Write a recorded scene's files, with each pair of old and new text replaced."""
        files = RECORDED[scene]["files"]
        for old, new in replacements:
            assert any(re.search(old, text) for text in files.values()), old
            files = {name: re.sub(old, new, text) for name, text in files.items()}
        for name, text in files.items():
            (self.folder / "next").write_text(text)
            (self.folder / "next").rename(self.folder / name)

    def start(self):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(self.path)
        self._socket.listen()
        return self._begin_serving()

    def _serve(self):
        while self._is_running:
            with contextlib.suppress(TimeoutError):
                self._answer(self._socket.accept()[0])

    def _answer(self, link):
        with link, link.makefile("rb") as request:
            self.requests.append(request.read().split(b"\r\n")[0])
            while self._is_running and not self.is_answering:
                time.sleep(0.01)
            if self.is_writing:
                os.utime(self.folder / "sync-instances")
            lines = [
                entry_line(n, self.clock, **{"offset": 900 + n % 2 * 100} | self.stats)
                for n in itertools.islice(self._numbers, 16)
            ]
            try:
                link.sendall(http_reply(lines) if self.reply is None else self.reply)
            except BrokenPipeError:
                self.broken_pipes += 1
