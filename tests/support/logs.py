"""Writes logs of stamps with chosen modification times, and converts them in this process.

`convert` uses a log's modification time to decide which wrap of the counter its stamps belong to.
"""

import csv
import io
import json
import os
import re
import shlex
from typing import NamedTuple

from click.testing import CliRunner

from phcsyncd.cli.convert import command
from phcsyncd.errors import Error


class ConvertResult(NamedTuple):
    """The answers and the messages of one run of `convert`."""

    #: (time_ns, bound_ns) for each row, or None for a row with no time. The list is empty if the
    #: command refused the input.
    answers: list
    #: What the command printed on stderr, followed by its error message, if any.
    said: str

    @property
    def times_ns(self):
        return [answer and answer[0] for answer in self.answers]

    @property
    def choices(self):
        """The command-line options that a refusal suggests, as a list for each candidate time."""
        found = re.findall(r"(?:--history \S+ )?--near \S+Z(?: --until \S+Z)?", self.said)
        return [shlex.split(choice) for choice in found]


def run_convert(*arguments, input=None):
    """Run `convert`, and return its output and its messages. An unexpected exception fails."""
    done = CliRunner().invoke(command, list(map(str, arguments)), input=input)
    assert isinstance(done.exception, Error | SystemExit | None), done.exc_info
    messages = done.stderr + (str(done.exception) if isinstance(done.exception, Error) else "")
    return done.stdout, messages


def _answer(row, stem=""):
    """Return (time_ns, bound_ns) from a row whose keys begin with `stem`, or None."""
    time_ns = row[f"{stem}time_ns"]
    return (int(time_ns), int(row[f"{stem}bound_ns"])) if time_ns else None


def convert_stamps(stamps, *options):
    """Convert stamps that are given as command-line arguments."""
    printed, messages = run_convert(*options, "--json", *stamps)
    return ConvertResult(list(map(_answer, json.loads(printed)["times"])), messages)


def save(path, text, written_ns):
    """Write a file whose modification time is `written_ns`, and return its path."""
    path.write_text(text)
    os.utime(path, ns=(written_ns, written_ns))
    return path


def as_text(stamps):
    """Return CSV text with these stamps in one column, named `stamp`."""
    return "stamp\n" + "".join(f"{stamp}\n" for stamp in stamps)


def convert_log(path, *options, column="stamp"):
    """Convert a CSV file, and return the answers for one of its columns."""
    printed, messages = run_convert(*options, "--resolution", "1ns", "--input", path)
    return ConvertResult(
        [_answer(row, f"{column}_") for row in csv.DictReader(io.StringIO(printed))], messages
    )
