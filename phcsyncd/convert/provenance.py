"""What a converted capture says of its conversion, and how that is noticed later.

pcapng says it in comments. Classic pcap has room only for a mark in its header.
"""

import re
from collections.abc import Mapping

from phcsyncd import __version__
from phcsyncd.clock.lookup import TIMESCALES
from phcsyncd.clock.store import Store
from phcsyncd.errors import Error, printable
from phcsyncd.formats.codec import Interface

#: It is written over where the output allows, so it is longer than any bound.
BOUND_TO_COME = "the worst bound is in the last block's comment"

_ON_INTERFACE = re.compile(r"Converted by phcsyncd \S+ from the clock (?P<clock>.+) to (?P<to>\w+)")
#: A mark is these letters, and then the first letter of the timescale.
_MARK_PREFIX = b"phc"
_UNNAMED = "that its pcap file did not name"


def mark_of(to: str) -> int:
    return int.from_bytes(_MARK_PREFIX + to[:1].encode(), "big")


def comments_of_mark(mark: int) -> list[str]:
    """Return the interface's comment that says the same as a pcap's mark, if it is one."""
    if not mark.to_bytes(4, "big").startswith(_MARK_PREFIX):
        return []
    to = next((to for to in TIMESCALES if mark_of(to) == mark), "unknown")
    return [f"Converted by phcsyncd earlier from the clock {_UNNAMED} to {to}"]


def clock_of(store: Store) -> str:
    """An aligned clock's times are another host's, so it says whose."""
    if not store.aligned:
        return store.name
    heading = store.aligned.heading
    assumed = ", with bounds that are only assumed" * heading.is_assumed
    return printable(f"{store.name:.400} (aligned to {heading.reference:.400}{assumed})")


def of_interface(clock: str, to: str) -> str:
    return f"Converted by phcsyncd {__version__} from the clock {clock} to {to}"


def of_capture(clocks: Mapping[str, str], to: str, bound: str) -> str:
    """`clocks` are by interface, or "" for all others."""
    names = ", ".join(
        f"{name} for interface {key}" if key else name for key, name in clocks.items()
    )
    return f"{of_interface(names, to)}; {bound}"


def worst(bound_ns: int) -> str:
    return f"worst bound {bound_ns} ns" if bound_ns >= 0 else "no packet got a time"


def refuse_converted(file_name: str, label: str, interface: Interface, store: Store) -> bool:
    """Refuse to convert an interface twice, unless it holds PHC time and `store` is a PHC.

    Return whether it is such an interface, all of whose times are known to be the PHC's.
    """
    earlier = [match for text in interface.comments if (match := _ON_INTERFACE.fullmatch(text))]
    if earlier and not (earlier[-1]["to"] == "phc" and store.is_phc()):
        clock, to = earlier[-1].group("clock", "to")
        if clock == _UNNAMED:
            raise Error(
                f"{file_name} is already converted, to {to:.16}; convert the original capture"
            )
        raise Error(
            f"interface {label} of {file_name} is already converted, from the clock "
            f"{clock:.80} to {to:.16}; convert the original capture, "
            "or give only its other interfaces a clock, with --clock INTERFACE=NAME"
        )
    return bool(earlier)
