"""Bounds to UTC from a history, which is read only for the boots and days that stamps lie in."""

from collections.abc import Sequence
from functools import lru_cache, partial

from phcsyncd import native
from phcsyncd.answers import Times, boots_of, columns_of
from phcsyncd.history.stored_run import NS_PER_DAY
from phcsyncd.history.utc_history import UtcHistory
from phcsyncd.utc.table import BoundTable

#: A day's table takes about 140 kB.
KEPT_TABLES = 256
#: A stamp whose own bound spans more days, as a step of years gives it, gets no bound to UTC.
MOST_DAYS = 3
_BEFORE_ANY = native.Window(-1, 0, 0)


class RecordedUtc:
    def __init__(self, history: UtcHistory, boot_ids: Sequence[str]) -> None:
        """`boot_ids` are numbered as in the Archive."""
        self._table = lru_cache(KEPT_TABLES)(partial(_read_table, history, boot_ids))

    def widen(self, times: Times) -> None:
        columns, boots = columns_of(times), boots_of(times)
        fields = native.widen_by_rows(columns, boots, _BEFORE_ANY, b"", b"")
        while fields:
            table = self._table(window := native.Window(*fields))
            fields = native.widen_by_rows(columns, boots, window, table.since_ns, table.bound_ns)


def _read_table(history: UtcHistory, boot_ids: Sequence[str], window: native.Window) -> BoundTable:
    table, boot_id = BoundTable(), boot_ids[window.boot]
    if boot_id and window.last_day - window.first_day < MOST_DAYS:
        since_ns, until_ns = window.first_day * NS_PER_DAY, (window.last_day + 1) * NS_PER_DAY
        for period in history.periods(since_ns=since_ns, until_ns=until_ns, boots={boot_id}):
            table.add(period)
    return table
