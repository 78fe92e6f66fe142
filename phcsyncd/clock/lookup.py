"""Converts stamps from a store, onto any timescale. A stamp that gets no time raises nothing."""

from array import array
from itertools import chain

from phcsyncd.alignment.contents import Heading
from phcsyncd.answers import Found, Time, Times, find_all
from phcsyncd.clock.store import Store
from phcsyncd.clock.windows import around
from phcsyncd.errors import NoSuchClock, TimescaleUnavailable, printable
from phcsyncd.native import Search, TimeWindow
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
    return convert_in(store, stamps, around(near_ns, within_ns), to, checked)


def convert_one(
    store: Store, stamp: int, near_ns: int | None, to: str = "realtime", *, checked: bool = True
) -> Time:
    return convert(store, memoryview(array("Q", [stamp])), near_ns, to, checked=checked)[0]


def convert_in(
    store: Store,
    stamps: memoryview,
    window: TimeWindow | None,
    to: str = "realtime",
    checked: bool = True,
) -> Times:
    """Convert stamps whose moments lie in a window. None is the store's own."""
    search = Search(checked=checked)
    if to not in TIMESCALES:
        raise TimescaleUnavailable(f"unknown timescale {to!r}; choose realtime, tai, phc or utc")
    if store.aligned:
        check_timescale(store.aligned.heading, to)
    phc = phc_of(store) if to == "phc" else None

    def find(search: Search) -> Found:
        search = search._replace(tai=to == "tai", phc=phc.finder if phc else None)
        if to == "utc":
            return store.find_to_utc(lambda finder: find_all(finder, stamps, window, search))
        return find_all(store.finder, stamps, window, search)

    found = find(search)
    if found.refused:
        times = found.times
        moved = [each.recover(lambda: times.status.tobytes()) for each in {store, phc or store}]
        found = find(search) if any(moved) else found
    if to == "tai" and found.refused:
        found = find(_with_tai_settings(store, search))
    return found.times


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
