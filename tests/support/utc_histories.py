"""Writes, reads and exports UTC histories, for tests of their stored format."""

import io

from phcsyncd.history.catalogue import History
from phcsyncd.history.export import export
from phcsyncd.history.utc_history import UtcWriter
from phcsyncd.utc.period import UtcPeriod
from phcsyncd.utc.reading import SyncState, SyncStatus, UtcTerms
from tests.support.histories import T0, S

DAY = 86_400 * S
FIRST_SERVER = SyncStatus("chrony", SyncState.SYNCHRONISED, "192.0.2.1", 2)
SECOND_SERVER = SyncStatus(
    "chrony", SyncState.HOLDOVER, "2001:db8:1234:5678:9abc:def0:1234:5678", 3
)


def steady(count, since_ns=T0, raw_ns=5 * S, length_ns=10 * S, boot_id="boot-a"):
    """Return `count` adjoining periods, each with a different bound.

    Every third period has the status SECOND_SERVER, and the others have FIRST_SERVER.
    """
    return [
        UtcPeriod(
            boot_id,
            raw_ns + i * length_ns,
            length_ns,
            since_ns + i * length_ns,
            since_ns + (i + 1) * length_ns,
            SECOND_SERVER if i % 3 == 2 else FIRST_SERVER,
            9000 + i,
            UtcTerms(i, 2000, 3000),
        )
        for i in range(count)
    ]


def record(state_dir, periods, host=""):
    """Append periods to the UTC history in `state_dir`, and return `state_dir`."""
    writer = UtcWriter(str(state_dir))
    writer.host = host
    for period in periods:
        writer.append(period)
    writer.close()
    return state_dir


def utc_of(paths, warn):
    """Return the UTC history in `paths` that was recorded without a host name."""
    history = History(paths, lambda _: None)
    return history.open_utc(warn).of([""])


def read(paths, *span, **options):
    """Return the periods of a UTC history, and the warnings about corruption in it."""
    damage = []
    return list(utc_of(paths, damage.append).periods(*span, **options)), damage


def export_with_utc(path):
    """Return the bytes of an export of a history's clocks and its UTC periods."""
    out, damage = io.BytesIO(), []
    blocks = [("", utc_of(path, damage.append).blocks())]
    export(History(path, damage.append).runs(), out, range(2**63), damage.append, blocks)
    return out.getvalue()
