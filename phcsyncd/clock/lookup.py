"""Converts stamps from a store, onto any timescale. A stamp that gets no time raises nothing."""

import operator
from array import array
from itertools import chain

from phcsyncd.alignment.contents import Heading
from phcsyncd.answers import Found, Time, Times, find_all
from phcsyncd.clock.store import Store
from phcsyncd.errors import Error, NoSuchClock, TimescaleUnavailable, printable
from phcsyncd.native import Cursor, Search
from phcsyncd.places import PHC_SUFFIX

TIMESCALES = ("realtime", "tai", "phc", "utc")
#: These give the system clock's time, and differ only in what the bound is to.
SYSTEM_TIMESCALES = ("realtime", "utc")


def convert(
    store: Store,
    stamps: memoryview,
    near_ns: int | None = None,
    to: str = "realtime",
    *,
    within_ns: int | None = None,
    checked: bool = True,
) -> Times:
    cursor = _cursor_at(near_ns)
    search = _search_within(cursor, within_ns)._replace(checked=checked)
    return _convert(store, stamps, cursor, to, search).times


def convert_one(
    store: Store, stamp: int, near_ns: int | None, to: str = "realtime", *, checked: bool = True
) -> Time:
    return convert(store, memoryview(array("Q", [stamp])), near_ns, to, checked=checked)[0]


class Follower:
    """Converts an ordered log, batch by batch. Each stamp is sought near the last."""

    def __init__(
        self, store: Store, near_ns: int | None, to: str, within_ns: int | None = None
    ) -> None:
        self._store, self._to = store, to
        cursor = _cursor_at(near_ns)
        self._search = _search_within(cursor, within_ns)._replace(follow=True)
        #: Set it to go on from another place.
        self.cursor = cursor and cursor._replace(rate=store.rate())

    def convert(self, stamps: memoryview) -> Times:
        found = _convert(self._store, stamps, self.cursor, self._to, self._search)
        self.cursor = found.cursor
        return found.times


def _cursor_at(near_ns: int | None) -> Cursor | None:
    if near_ns is None:
        return None
    if not -(2**63) <= operator.index(near_ns) < 2**63:
        raise Error("near_ns must be nanoseconds since 1970, within 64 bits")
    return Cursor(operator.index(near_ns))


def _search_within(cursor: Cursor | None, within_ns: int | None) -> Search:
    anywhere = Search()
    if within_ns is None:
        return anywhere
    if cursor is None or (within_ns := operator.index(within_ns)) < 0:
        raise Error("within_ns is a distance from near_ns: give both, and make it 0 or more")
    return Search(
        earliest_ns=max(cursor.near_ns - within_ns, anywhere.earliest_ns),
        latest_ns=min(cursor.near_ns + within_ns, anywhere.latest_ns),
    )


def _convert(
    store: Store, stamps: memoryview, cursor: Cursor | None, to: str, search: Search
) -> Found:
    if to not in TIMESCALES:
        raise TimescaleUnavailable(f"unknown timescale {to!r}; choose realtime, tai, phc or utc")
    if store.aligned:
        check_timescale(store.aligned.heading, to)
    phc = phc_of(store) if to == "phc" else None

    def find(search: Search) -> Found:
        search = search._replace(tai=to == "tai", phc=phc.finder if phc else None)
        if to == "utc":
            return store.find_to_utc(lambda finder: find_all(finder, stamps, cursor, search))
        return find_all(store.finder, stamps, cursor, search)

    found = find(search)
    if found.refused:
        times = found.times
        moved = [each.recover(lambda: times.status.tobytes()) for each in {store, phc or store}]
        found = find(search) if any(moved) else found
    if to == "tai" and found.refused:
        found = find(_with_tai_settings(store, search))
    return found


def check_timescale(heading: Heading, to: str) -> None:
    """An alignment has only its own axis, which goes by the default's name."""
    if to != "realtime":
        raise TimescaleUnavailable(
            f"an alignment's times are {axis_of(heading)}, and can't be given as {to}; "
            "leave out --to (to=), or convert through the clock's own history instead"
        )


def axis_of(heading: Heading) -> str:
    reference = printable(heading.reference)
    if heading.is_realtime:
        return f"CLOCK_REALTIME on the host of {reference}"
    return f"nanoseconds of {reference}'s own counter"


def _with_tai_settings(store: Store, search: Search) -> Search:
    """They take some finding, so they are left until a stamp has been refused."""
    if not store.knows_tai():
        raise TimescaleUnavailable(
            "the kernel's TAI offset is unset, so TAI would really be UTC; have the time "
            "daemon set it (chrony: leapsectz; phc2sys: -a -r), or convert to realtime"
        )
    fields = array("q", chain.from_iterable(sorted(store.tai_settings())))
    return search._replace(tai_settings=fields.tobytes())


def phc_of(store: Store) -> Store:
    """The store whose stamps are this one's PHC time."""
    try:
        return store if store.is_phc() else store.phc()
    except NoSuchClock:
        raise TimescaleUnavailable(
            f"{store.name} has no PHC, which would be the clock {store.name}{PHC_SUFFIX}; "
            "convert to realtime"
        ) from None
