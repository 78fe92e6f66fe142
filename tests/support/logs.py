"""Writes logs of stamps with given dates, and converts them in this process."""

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


class Done(NamedTuple):
    #: For each row, None or its time and its bound. There are no rows after a refusal.
    answers: list
    said: str

    @property
    def times_ns(self):
        return [answer and answer[0] for answer in self.answers]

    @property
    def choices(self):
        """The options that a refusal offers for each moment."""
        found = re.findall(r"(?:--history \S+ )?--near \S+Z(?: --until \S+Z)?", self.said)
        return [shlex.split(choice) for choice in found]


def run_convert(*arguments, input=None):
    done = CliRunner().invoke(command, list(map(str, arguments)), input=input)
    assert isinstance(done.exception, Error | SystemExit | None), done.exc_info
    said = done.stderr + (str(done.exception) if isinstance(done.exception, Error) else "")
    return done.stdout, said


def _answer(row, stem=""):
    time_ns = row[f"{stem}time_ns"]
    return (int(time_ns), int(row[f"{stem}bound_ns"])) if time_ns else None


def convert_stamps(stamps, *options):
    printed, said = run_convert(*options, "--json", *stamps)
    return Done(list(map(_answer, json.loads(printed)["times"])), said)


def save(path, text, written_ns):
    path.write_text(text)
    os.utime(path, ns=(written_ns, written_ns))
    return path


def as_text(stamps):
    return "stamp\n" + "".join(f"{stamp}\n" for stamp in stamps)


def convert_log(path, *options, column="stamp"):
    printed, said = run_convert(*options, "--resolution", "1ns", "--input", path)
    return Done([_answer(row, f"{column}_") for row in csv.DictReader(io.StringIO(printed))], said)
