"""The messages between clocks, gathered by direction, and the delays that are found for them."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Stamps: TypeAlias = NDArray[np.uint64]
Rows: TypeAlias = NDArray[np.uint32]
Statuses: TypeAlias = NDArray[np.uint8]


class Flow(NamedTuple):
    """The messages from one name to another, in the order of their rows."""

    sender: str
    receiver: str
    rows: Rows
    sent: Stamps
    received: Stamps


class Messages(NamedTuple):
    flows: list[Flow]
    #: For every row: 0 if it is in a flow, or else BLANK or INVALID.
    statuses: Statuses


class Delays(NamedTuple):
    """An item for every row. With no delay, all three numbers are NO_TIME."""

    delay_ns: Ints
    least_ns: Ints
    most_ns: Ints
    #: Keys of columns.DELAY_WORDS.
    statuses: Statuses
