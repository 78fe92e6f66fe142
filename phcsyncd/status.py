"""The status of an answer, and the advice that users get when a stamp has no time.

Every answer carries a `Status`. `OUT_OF_RANGE` has many possible reasons, so the reader can work
out a more specific `Cause` afterwards. The advice is shared by the command line and by Python's
exceptions, so it names each option with its Python equivalent in parentheses.
"""

import enum
from collections.abc import Iterable


class Status(enum.IntEnum):
    """How far an answer can be trusted, or why a stamp got no time.

    The daemon reads each counter in short bursts. These statuses come with a time and a bound:

    - SETTLED: the answer is final, because there are bursts on both sides of the stamp.
    - LIVE: the stamp is after the newest burst, so the answer may still be refined.
    - HOLDOVER: as LIVE, but the nearest burst is several intervals away.
    - STEPPED: the system clock was stepped near the stamp, and the bound covers the step.

    These come with no time:

    - AMBIGUOUS: the counter showed this value more than once, or may have.
    - NOT_READY: the daemon is starting, or the counter is stuck or has just jumped.
    - STALE: the newest burst is older than the holdover limit.
    - OUT_OF_RANGE: the stamp is zero, too wide, in the future, or from a time that is not kept.
    - RETIRED: the daemon has stopped serving this clock, or has replaced its file.
    - UNSYNCHRONISED: a bound to UTC was asked for, and the host had none at that time.
    - UNALIGNED: the alignment does not cover the stamp.

    The numbers are the same as in phcsync.h. Later versions may add statuses, so test `has_time`
    rather than listing them.
    """

    SETTLED = 1
    LIVE = 2
    HOLDOVER = 3
    STEPPED = 4
    AMBIGUOUS = 5
    NOT_READY = 6
    STALE = 7
    OUT_OF_RANGE = 8
    RETIRED = 9
    UNSYNCHRONISED = 10
    UNALIGNED = 11

    @property
    def has_time(self) -> bool:
        """Whether an answer with this status has a time and a bound."""
        return self <= Status.STEPPED


#: Each status as the socket, the commands and converted files spell it.
STATUS_WORDS: dict[int, str] = {status.value: status.name.lower() for status in Status}

#: For each status that has no time, the reason and what the user can do about it.
ADVICE: dict[int, str] = {
    Status.AMBIGUOUS: "the counter showed this value more than once in the window, or may have; "
    "say when the event was (--near, --since and --until, or near_ns)",
    Status.NOT_READY: "the daemon has no reliable fit for this clock yet; see `phcsyncd status`, "
    "and after an upgrade restart it; for an earlier stamp, give --history (open_history)",
    Status.STALE: "the daemon or the device has stopped; see `phcsyncd status`; "
    "for an earlier stamp, give --near (near_ns) or --history (open_history)",
    Status.OUT_OF_RANGE: "the stamp is zero, too wide, in the future, or from a time that is not "
    "kept; check that it is this clock's, and if it is old give --history (open_history)",
    Status.RETIRED: "the daemon no longer serves this clock; see `phcsyncd status`; "
    "for an earlier stamp, give --history (open_history)",
    Status.UNSYNCHRONISED: "the host had no bound to UTC then, or none is kept; have chrony or "
    "ptp4l follow a reference, and name it under [utc] in the config; `phcsyncd status` shows the "
    "present and `phcsyncd history events` the past; or convert to realtime",
    Status.UNALIGNED: "the alignment does not cover it, and never covers the very start or end of "
    "its messages; align again, with messages from before and after that time that pass both ways "
    "between its host and the reference, or through other hosts",
}


class Cause(enum.IntEnum):
    """The specific reason why a stamp is out of range. `CAUSE_ADVICE` explains each member.

    Commands print the member's name in lower case, as `cause` in their JSON.
    """

    ZERO = enum.auto()
    TOO_WIDE = enum.auto()
    SWAPPED = enum.auto()
    PACKED = enum.auto()
    FUTURE = enum.auto()
    TOO_OLD = enum.auto()
    AFTER_END = enum.auto()
    UNWATCHED = enum.auto()
    DAMAGED = enum.auto()
    HALF_WRAP = enum.auto()
    BEYOND_WITHIN = enum.auto()
    OUTLIER = enum.auto()
    NO_TAI = enum.auto()
    NO_PHC = enum.auto()
    NOT_A_DATE = enum.auto()


#: For each cause, its explanation and what the user can do about it.
CAUSE_ADVICE: dict[Cause, str] = {
    Cause.ZERO: "it is zero, which is what a NIC leaves where it made no stamp; "
    "check that stamps were asked for, and that the completion succeeded",
    Cause.TOO_WIDE: "it is too wide for this clock's counter; "
    "check that it is this clock's, and a raw count and not a time",
    Cause.SWAPPED: "with its byte order swapped it is {swapped}, which has a time; "
    "a completion's stamp is big-endian, so apply be64toh",
    Cause.PACKED: "it looks packed, as mlx5's seconds << 32 | nanoseconds; "
    "give --packed, or unpack it for the NIC's .phc clock",
    Cause.FUTURE: "it is in the future, as the counter has not come to it yet; "
    "check that it is this clock's; if it is from before a reboot or a reset, give --history "
    "(open_history)",
    Cause.TOO_OLD: "it is older than what is kept; give a --history (open_history) that goes "
    "back that far, and check any --near (near_ns is in nanoseconds)",
    Cause.AFTER_END: "it is after the history's end; export the history again, "
    "or convert through the daemon",
    Cause.UNWATCHED: "it is from a gap in what is kept; give a --history (open_history) that "
    "covers it, or export the rest; if the daemon or the device was down, it was not watched, and "
    "nothing can date it",
    Cause.DAMAGED: "its record in the history is damaged; use another copy or export",
    Cause.HALF_WRAP: "every recorded time that matches it is over half a wrap from --near "
    "(near_ns); correct that, or give a --history (open_history) that covers it",
    Cause.BEYOND_WITHIN: "its time is outside the window, which is set by --near and --within "
    "(within_ns), by --since and --until (since_ns, until_ns), or by a file's last write; check "
    "those, and that it is this clock's; for an earlier boot, give --history (open_history)",
    Cause.OUTLIER: "it lies far from the stamps before and after it; check that its cell is whole",
    Cause.NO_TAI: "the kernel had no TAI offset then; convert it to realtime",
    Cause.NO_PHC: "the NIC's PHC has no timeline then; convert it to realtime, "
    "or give a --history (open_history) that has the PHC's",
    Cause.NOT_A_DATE: "it is not a date in nanoseconds since 1970; multiply it, or give --unit; "
    "if it counts from the boot, as Java's nanoTime does, its clock is monotonic",
}


def status_to_code_table(words: Iterable[int]) -> bytes:
    """Return a table for `bytes.translate` that maps each status to its position in `words`."""
    statuses = bytes(words)
    return bytes.maketrans(statuses, bytes(range(len(statuses))))
