"""What a converted pcapng says of its conversion, in comments, and how that is noticed later."""

import re
from collections.abc import Mapping, Sequence

from phcsyncd import __version__
from phcsyncd.clock.store import Store
from phcsyncd.errors import Error, printable

#: It is written over where the output allows, so it is longer than any bound.
BOUND_TO_COME = "the worst bound is in the last block's comment"

_ON_INTERFACE = re.compile(r"Converted by phcsyncd \S+ from the clock (?P<clock>.+) to (?P<to>\w+)")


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


def refuse_converted(file_name: str, label: str, comments: Sequence[str], store: Store) -> None:
    """PHC time is still a stamp, of the PHC's clock."""
    earlier = [match for comment in comments if (match := _ON_INTERFACE.fullmatch(comment))]
    if earlier and not (earlier[-1]["to"] == "phc" and store.is_phc()):
        raise Error(
            f"interface {label} of {file_name} is already converted, from the clock "
            f"{earlier[-1]['clock']:.80} to {earlier[-1]['to']:.16}; convert the original capture, "
            "or give only its other interfaces a clock, with --clock INTERFACE=NAME"
        )
