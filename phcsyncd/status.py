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
    UNSYNCHRONISED = 10
    UNALIGNED = 11

    @property
    def has_time(self) -> bool:
        return self <= Status.STEPPED


#: Each status as the socket, the commands and converted files spell it.
STATUS_WORDS: dict[int, str] = {status.value: status.name.lower() for status in Status}

#: Why a status has no time, and what to do about it.
ADVICE: dict[int, str] = {
    Status.AMBIGUOUS: "the counter showed this value more than once in the window, or may have; "
    "say when the event was (--near, --since and --until, or near_ns)",
    Status.NOT_READY: "the daemon has no trustworthy line yet; see `phcsyncd status`, "
    "and after an upgrade restart it; for an earlier stamp, give --history (open_history)",
    Status.STALE: "the daemon or the device has stopped; see `phcsyncd status`, "
    "for an earlier stamp, give --near (near_ns) or --history (open_history)",
    Status.OUT_OF_RANGE: "the stamp is zero, too wide, in the future, or from a time that is not "
    "kept; check that it is this clock's, and if it is old give --history (open_history)",
    Status.RETIRED: "the daemon no longer serves this clock; see `phcsyncd status`; "
    "for an earlier stamp, give --history (open_history)",
    Status.UNSYNCHRONISED: "the host had no bound to UTC then, or none is kept; have chrony or "
    "ptp4l follow a reference, and name it under [utc] in the config; `phcsyncd status` shows the "
    "present and `phcsyncd history events` the past; or convert to realtime",
    Status.UNALIGNED: "the alignment does not cover it, nor ever the first and last moments of its "
    "messages; align again, with messages from before and after that time that pass both ways "
    "between its host and the reference, or through other hosts",
}


class Cause(enum.IntEnum):
    """Why a stamp is out of range. Commands spell it in lower case."""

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


#: Each cause in words, and its cure.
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
    Cause.HALF_WRAP: "each time that is kept of it is over half a wrap from --near (near_ns); "
    "correct that, or give a --history (open_history) that covers it",
    Cause.BEYOND_WITHIN: "its time is outside the window, which --near and --within (within_ns), "
    "or --since and --until (since_ns, until_ns), or a file's last write gives; check those, and "
    "that it is this clock's; for an earlier boot, give --history (open_history)",
    Cause.OUTLIER: "it lies far from the stamps before and after it; check that its cell is whole",
    Cause.NO_TAI: "the kernel had no TAI offset then; convert it to realtime",
    Cause.NO_PHC: "the NIC's PHC has no timeline then; convert it to realtime, "
    "or give a --history (open_history) that has the PHC's",
}
