"""Where one clock's segments are kept: shared memory, a history or an alignment."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from phcsyncd.alignment.contents import Heading
from phcsyncd.answers import Found
from phcsyncd.model.burst import Settings
from phcsyncd.model.gaps import EARLIEST_NS, LATEST_NS
from phcsyncd.model.segment import TaiSetting
from phcsyncd.native import Finder


class Extent(NamedTuple):
    """The ends of one run of a timeline."""

    first: int
    first_ns: int
    last: int
    last_ns: int
    epoch: int = 0
    #: The live line goes on from its end.
    is_open: bool = False


class Limits(NamedTuple):
    """How far in time a store's own window reaches, and for how long a stamp is fresh."""

    since_ns: int = EARLIEST_NS
    until_ns: int = LATEST_NS
    #: Only shared memory records it, so for any other store it is the default.
    holdover_ns: int = Settings().holdover_ns


class Aligned(NamedTuple):
    """What is known of an alignment's clock, beside its segments."""

    heading: Heading
    #: Why it has none, and the cure.
    reason: str


class Store(Protocol):
    """`lookup` converts stamps from any store, and `reader.Clock` is its public face."""

    name: str

    @property
    def aligned(self) -> Aligned | None:
        """None if its times are its own host's."""

    @property
    def finder(self) -> Finder:
        """Finds stamps in it. `recover` may replace it."""

    def recover(self, get_statuses: Callable[[], bytes]) -> bool:
        """Called when some answers are refusals. Return whether to try again."""

    def find_to_utc(self, find: Callable[[Finder], Found]) -> Found:
        """Have `find` convert a batch, and widen its bounds to UTC."""

    def phc(self) -> "Store":
        """The store of the same NIC's PHC. Raises NoSuchClock."""

    def is_phc(self) -> bool: ...

    def bits(self) -> tuple[int, int]:
        """How wide a stamp is, and how much of it counts before it wraps."""

    def tick_ns(self) -> int:
        """The longest that the counter shows one value, or 0 if that was not recorded."""

    def knows_tai(self) -> bool: ...

    def tai_settings(self) -> list[TaiSetting]: ...

    def rate(self) -> int:
        """A recent segment's rate, or 0."""

    def extents(self) -> list[Extent]: ...

    def limits(self) -> Limits: ...
