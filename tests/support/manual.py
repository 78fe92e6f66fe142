"""Compares what a command prints with what the manual shows for it.

The words must be the same. The numbers differ from run to run, so each is held to what the
manual's number is: a date must be today's, a counter's rate must be equal, a raw stamp must be
large, and a duration or a count must be of about the same size.
"""

import datetime
import re
import time

#: A measured figure may be this many times larger or smaller than the manual's.
_FACTOR = 100
_UNITS_NS = {"ns": 1, "µs": 10**3, "ms": 10**6, "s": 10**9}
_NUMBER = re.compile(
    r"""(?P<iso> \d{4}-\d\d-\d\dT[\d:.]+Z )
      | (?P<version> \d+\.\d+\.\d+ )
      | (?P<number> [-+]?\d+(\.\d+)? ) (\ (?P<unit> [nµm]?s | MHz )\b)? (\ +\#+)?""",
    re.VERBOSE,
)


def differences(printed, shown):
    """Return how a command's output departs from the manual's. The list is empty if it does not."""
    # An axis names the host and its boot. A fresh stamp may or may not have settled yet.
    printed, shown = (
        re.sub(r"realtime:[^,\s]*", "AXIS", text).replace("settled", "live")
        for text in (printed, shown)
    )
    if _NUMBER.sub("N", printed).split() != _NUMBER.sub("N", shown).split():
        return [f"the words differ:\n{printed}"]
    pairs = zip(_NUMBER.finditer(printed), _NUMBER.finditer(shown), strict=True)
    return [f"{got[0]} in place of {want[0]}" for got, want in pairs if not _is_like(got, want)]


def _is_like(got, want):
    if _date_s(want) is not None:
        return _date_s(got) is not None and abs(_date_s(got) - time.time()) < 3600
    if want["version"] or want["unit"] == "MHz" or not got["number"]:
        return got[0] == want[0]
    if bool(got["unit"]) != bool(want["unit"]):
        return False
    if not want["unit"] and float(want["number"]) >= 10**9:  # a raw stamp
        return float(got["number"]) >= 10**6
    return 1 / _FACTOR <= _size(got) / _size(want) <= _FACTOR


def _date_s(number):
    """Return the seconds since 1970 if the number is a date, or else None."""
    if number["iso"]:
        return datetime.datetime.fromisoformat(number["iso"]).timestamp()
    is_date = re.fullmatch(r"\d{19}|\d{10}\.\d+", number[0])
    return int(number[0][:10]) if is_date else None


def _size(number):
    """Return a figure's magnitude, raised by a floor so that figures near zero are alike."""
    unit_ns = _UNITS_NS.get(number["unit"], 1)
    floor = max(1000, unit_ns // 100) if number["unit"] else 100
    return abs(float(number["number"])) * unit_ns + floor
