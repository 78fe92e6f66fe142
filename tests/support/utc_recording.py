"""Writes a UTC history with chosen bounds, for tests of conversion to UTC."""

from phcsyncd import NO_BOUND
from phcsyncd.history.utc_history import UtcWriter
from phcsyncd.utc.period import UtcPeriod
from phcsyncd.utc.reading import SyncState, SyncStatus
from tests.support.histories import S

SYNCHRONISED_STATUS, UNKNOWN_STATUS = (
    SyncStatus("chrony", SyncState.SYNCHRONISED, "GPS", 1),
    SyncStatus("chrony", SyncState.UNKNOWN),
)
#: CLOCK_MONOTONIC_RAW at the start of the first period.
RAW_NS = 1000 * S


def record(state_dir, boot_id, since_ns, bounds_ns, length_ns=10 * S):
    """Write adjoining periods from `since_ns`, one for each bound.

    A period whose bound is NO_BOUND has an unknown synchronisation status.
    """
    writer = UtcWriter(str(state_dir))
    for i, bound_ns in enumerate(bounds_ns):
        at_ns, sync_status = (
            since_ns + i * length_ns,
            UNKNOWN_STATUS if bound_ns == NO_BOUND else SYNCHRONISED_STATUS,
        )
        raw_ns = RAW_NS + i * length_ns
        writer.append(
            UtcPeriod(boot_id, raw_ns, length_ns, at_ns, at_ns + length_ns, sync_status, bound_ns)
        )
    writer.close()
