"""Histories that tests write themselves, with a line that is easy to work out by hand."""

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
    """A segment for each second of a counter that ticks every `count_ns`."""
    span = S // count_ns
    return [
        segment(first + i * span, time_ns + i * S, count_ns << 48, span, **fields)
        for i in range(count)
    ]


def write(state_dir, description, segments):
    files = SegmentWriter(str(state_dir), description)
    files.append(segments)
    files.close()
    return state_dir


def write_nic(state_dir):
    """100 s of `nic`, and of `nic.phc` on TAI."""
    write(state_dir, NIC, seconds(100, tai_offset_s=37))
    return write(state_dir, PHC, seconds(100, T0 + 37 * S, count_ns=1, tai_offset_s=37))


def time_of(stamp):
    return T0 + 4 * (stamp - FIRST)


def export_of(path, span_ns=range(2**63)):
    """The bytes that `history export` would write."""
    out, damage = io.BytesIO(), []
    export(History(path, damage.append).runs(), out, span_ns, damage.append)
    return out.getvalue()


def as_day_file(folder, description, segments):
    """Those of a day file, which is also what 1.0.0 exported."""
    [path] = (write(folder, description, segments) / "history" / description.clock).iterdir()
    return path.read_bytes()


def thin_history(state_dir, history_days, now_ns, forget_days=None):
    """Do at once what the daemon does to the clocks' old days."""
    for _ in Retention(str(state_dir)).steps(history_days, forget_days, now_ns):
        pass
