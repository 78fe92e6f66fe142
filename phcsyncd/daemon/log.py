"""The daemon's log, with one line for each message and a rate limit for each topic.

The log goes to standard error. Under systemd each line carries its syslog priority, and elsewhere
it carries the time. A flapping device could flood the log, so each topic has a token bucket. The
next line that is logged for a topic says how many were dropped.
"""

import logging
import os
import sys
import time
from typing import NamedTuple

from phcsyncd.errors import printable

#: A topic may log BURST_LINES lines at once, and after that one line every PERIOD_S.
BURST_LINES, PERIOD_S = 10, 60

#: Any other level is logged with priority 3, an error.
_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}


class _TokenBucket(NamedTuple):
    """One topic's rate limit."""

    #: How many lines the topic could log at `updated_s`.
    tokens: float
    updated_s: float
    #: Lines dropped since the topic last logged one.
    skipped: int


class _RateLimiter(logging.Filter):
    """Drops the records of a topic that has exceeded its rate limit."""

    def __init__(self) -> None:
        self._topics: dict[str, _TokenBucket] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        """Return whether to log a record, and note on it how many earlier ones were dropped."""
        topic, now_s = getattr(record, "topic", record.name), time.monotonic()
        if topic is None:
            return True
        if topic not in self._topics:
            self._forget_quiet_topics(now_s)
        tokens, updated_s, skipped = self._topics.get(topic, (BURST_LINES, now_s, 0))
        tokens = min(BURST_LINES, tokens + (now_s - updated_s) / PERIOD_S)
        spent = _TokenBucket(tokens - 1, now_s, skipped=0)
        self._topics[topic] = spent if tokens >= 1 else _TokenBucket(tokens, now_s, skipped + 1)
        record.skipped = skipped
        return tokens >= 1

    def _forget_quiet_topics(self, now_s: float) -> None:
        """Delete the buckets that have refilled, so that removed clocks do not leak topics."""
        self._topics = {
            topic: bucket
            for topic, bucket in list(self._topics.items())
            if bucket.skipped or now_s - bucket.updated_s < BURST_LINES * PERIOD_S
        }


class _Formatter(logging.Formatter):
    """Formats a record for the journal or for a terminal."""

    def __init__(self, to_journal: bool) -> None:
        super().__init__()
        self._to_journal = to_journal

    def format(self, record: logging.LogRecord) -> str:
        """Return a record as one printable line, followed by a traceback only for a bug."""
        line = printable(record.getMessage())
        if skipped := getattr(record, "skipped", 0):
            line += f" ({skipped} earlier lines about this were left out)"
        error = record.exc_info[1] if record.exc_info else None
        # These errors are conditions of the host and not bugs, so they get no traceback.
        if isinstance(error, MemoryError | OSError):
            line += f": {printable(str(error)) or 'out of memory'}"
        elif record.exc_info:
            line += "\n" + self.formatException(record.exc_info)
        if self._to_journal:
            return f"<{_SYSLOG_PRIORITIES.get(record.levelno, 3)}>{line}"
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        return f"{date} {level}{line}"


def start_log() -> None:
    """Send the log to standard error, with rate limits.

    Records with the same `topic` attribute share a limit. The default topic is the logger's name,
    and a topic of None has no limit.
    """
    # A failure to write a line must not itself print a traceback.
    logging.raiseExceptions = False
    stderr = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    handler.addFilter(_RateLimiter())
    handler.setFormatter(
        _Formatter(os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}")
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler])
