"""Whether there is a live line.

1. Only a TRUSTED line is published. In every other state, fresh stamps are `not_ready`.
2. Only an accepted burst earns trust. A checkpoint says nothing of the counter since.
3. Doubt withdraws the line: the source saw a jump, the counter is stuck, or a step is hidden. So
   does a pending burst, if the next does not refute it, or if the line may have been wrong for
   longer than `live` allows.
4. After a suspend the epoch is over, whatever the counter shows. It is kept only to be ended.
5. A change that a state's row does not list leaves the state as it is.
"""

import enum


class LineState(enum.IntEnum):
    NO_EPOCH = enum.auto()
    WITHDRAWN = enum.auto()
    TRUSTED = enum.auto()
    SUSPENDED = enum.auto()


class Change(enum.IntEnum):
    EPOCH_BEGAN = enum.auto()
    BURST_ACCEPTED = enum.auto()
    DOUBT = enum.auto()
    SUSPEND = enum.auto()
    EPOCH_ENDED = enum.auto()


TRANSITIONS = {
    LineState.NO_EPOCH: {
        Change.EPOCH_BEGAN: LineState.WITHDRAWN,
    },
    LineState.WITHDRAWN: {
        Change.BURST_ACCEPTED: LineState.TRUSTED,
        Change.SUSPEND: LineState.SUSPENDED,
        Change.EPOCH_ENDED: LineState.NO_EPOCH,
    },
    LineState.TRUSTED: {
        Change.DOUBT: LineState.WITHDRAWN,
        Change.SUSPEND: LineState.SUSPENDED,
        Change.EPOCH_ENDED: LineState.NO_EPOCH,
    },
    LineState.SUSPENDED: {
        Change.EPOCH_ENDED: LineState.NO_EPOCH,
    },
}
