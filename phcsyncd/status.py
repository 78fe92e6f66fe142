"""The status of an answer."""

import enum


class Status(enum.IntEnum):
    """How far an answer can be trusted. The numbers are phcsync.h's, and the set may grow."""

    SETTLED = 1
    LIVE = 2
    HOLDOVER = 3
    STEPPED = 4
    AMBIGUOUS = 5
    NOT_READY = 6
    STALE = 7
    OUT_OF_RANGE = 8
    RETIRED = 9

    @property
    def has_time(self) -> bool:
        return self <= Status.STEPPED


#: Each status as the socket, the commands and converted files spell it.
STATUS_WORDS: dict[int, str] = {status.value: status.name.lower() for status in Status}

#: Why a status has no time, and what to do about it.
ADVICE: dict[int, str] = {
    Status.AMBIGUOUS: "the counter showed this value more than once; "
    "say roughly when the event was (--near, or near_ns)",
    Status.NOT_READY: "the daemon has no trustworthy line yet; see `phcsyncd status`",
    Status.STALE: "the daemon or the device has stopped; see `phcsyncd status`, "
    "or give --near (near_ns) for an earlier stamp",
    Status.OUT_OF_RANGE: "the stamp is zero, too wide, in the future, or from a time that is not "
    "kept; check that it is this clock's",
    Status.RETIRED: "the daemon no longer serves this clock; see `phcsyncd status`",
}
