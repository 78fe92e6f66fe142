"""`status --watch` on a real terminal."""

import fcntl
import os
import pty
import signal
import subprocess
import termios

import click

from tests.support.harness import COMMAND, wait_for


def test_each_frame_fits_the_terminal_as_it_is_resized(daemon):
    ours, theirs = pty.openpty()
    seen = bytearray()

    def last_frame():
        seen.extend(os.read(ours, 65536))
        frame, is_whole, _ = seen.rpartition(b"\x1b[H")[2].partition(b"\x1b[J")
        return click.unstyle(frame.decode()).splitlines() if is_whole else []

    def resize(rows, columns, last_words):
        termios.tcsetwinsize(ours, (rows, columns))
        lines = wait_for(lambda: (found := last_frame()) and last_words in found[-1] and found)
        assert len(lines) < rows and max(map(len, lines)) <= columns
        return lines

    termios.tcsetwinsize(ours, (24, 200))
    with subprocess.Popen(
        [*COMMAND, "status", "--watch"],
        stdin=theirs,
        stdout=theirs,
        env=daemon.env | {"TERM": "xterm", "PYTHONUTF8": "1"},
        start_new_session=True,
        preexec_fn=lambda: (
            fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            signal.signal(signal.SIGINT, signal.SIG_DFL),
        ),
    ) as process:
        try:
            assert resize(24, 200, "")[0].endswith("DRIFT TREND")
            heading, _ = resize(3, 30, "more lines")
            assert heading.startswith("CLOCK") and heading.endswith("...")
            os.write(ours, b"\x03")
            assert process.wait(30) == 0
        finally:
            process.kill()
    os.close(ours)
    os.close(theirs)
