"""Writes histories whose answers are easy to work out by hand.

By default the clock `nic` reads FIRST at the time T0, and ticks exactly every 4 ns. The files are
written by the daemon's own writer.
"""

import io

from phcsyncd.history.catalogue import History
from phcsyncd.history.export import export
from phcsyncd.history.records import Description, SegmentWriter
from phcsyncd.history.thinning import Retention
from tests.support.timelines import segment

S = 10**9
T0 = 1_700_000_000_123_456_789
FIRST = 10**12
NIC = Description("nic", "0000:03:00.0/cycles", "page", "boot-a", 250_000, 48, 48)
PHC = Description("nic.phc", "0000:03:00.0/phc", "ptp", "boot-a", 10**6, 63, 63, True)


def seconds(count, first=FIRST, time_ns=T0, count_ns=4, **fields):
    """Return `count` adjoining one-second segments of a counter that ticks every `count_ns`."""
    span = S // count_ns
    return [
        segment(first + i * span, time_ns + i * S, count_ns << 48, span, **fields)
        for i in range(count)
    ]


def write(state_dir, description, segments):
    """Append segments to a clock's history in `state_dir`, and return `state_dir`."""
    files = SegmentWriter(str(state_dir), description)
    files.append(segments)
    files.close()
    return state_dir


def write_nic(state_dir):
    """Write 100 s of history for `nic`, and for `nic.phc`, which keeps TAI."""
    write(state_dir, NIC, seconds(100, tai_offset_s=37))
    return write(state_dir, PHC, seconds(100, T0 + 37 * S, count_ns=1, tai_offset_s=37))


def time_of(stamp):
    """Return the true time of a stamp of the default `nic`."""
    return T0 + 4 * (stamp - FIRST)


def export_of(path, span_ns=range(2**63)):
    """Return the bytes that `history export` would write for a history."""
    out, damage = io.BytesIO(), []
    export(History(path, damage.append).runs(), out, span_ns, damage.append)
    return out.getvalue()


def as_day_file(folder, description, segments):
    """Return the bytes of a day file with these segments. Version 1.0.0 exported this format."""
    [path] = (write(folder, description, segments) / "history" / description.clock).iterdir()
    return path.read_bytes()


def thin_history(state_dir, history_days, now_ns, forget_days=None):
    """Thin and delete old days as the daemon does, but without pausing between steps."""
    for _ in Retention(str(state_dir)).steps(history_days, forget_days, now_ns):
        pass
