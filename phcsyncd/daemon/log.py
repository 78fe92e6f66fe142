"""The daemon's log: one line a message, and no floods."""

import logging
import os
import sys
import time
from typing import NamedTuple

from phcsyncd.errors import printable

#: Each topic may log this many lines at once, and then one in each period.
BURST_LINES, PERIOD_S = 10, 60

_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}


class _Ration(NamedTuple):
    lines: float
    at_s: float
    skipped: int


class _Limiter(logging.Filter):
    def __init__(self) -> None:
        self._topics: dict[str, _Ration] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        topic, now_s = getattr(record, "topic", record.name), time.monotonic()
        if topic is None:
            return True
        if topic not in self._topics:
            self._forget_quiet_topics(now_s)
        lines, then_s, skipped = self._topics.get(topic, (BURST_LINES, now_s, 0))
        lines = min(BURST_LINES, lines + (now_s - then_s) / PERIOD_S)
        spent = _Ration(lines - 1, now_s, 0)
        self._topics[topic] = spent if lines >= 1 else _Ration(lines, now_s, skipped + 1)
        record.skipped = skipped
        return lines >= 1

    def _forget_quiet_topics(self, now_s: float) -> None:
        """Clocks come and go, and their topics with them."""
        self._topics = {
            topic: ration
            for topic, ration in list(self._topics.items())
            if ration.skipped or now_s - ration.at_s < BURST_LINES * PERIOD_S
        }


class _Formatter(logging.Formatter):
    def __init__(self, to_journal: bool) -> None:
        super().__init__()
        self._to_journal = to_journal

    def format(self, record: logging.LogRecord) -> str:
        line = printable(record.getMessage())
        if skipped := getattr(record, "skipped", 0):
            line += f" ({skipped} earlier lines about this were left out)"
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, MemoryError | OSError):  # the host's trouble, and no bug of ours
            line += f": {printable(str(error)) or 'out of memory'}"
        elif record.exc_info:
            line += "\n" + self.formatException(record.exc_info)
        if self._to_journal:
            return f"<{_PRIORITIES.get(record.levelno, 3)}>{line}"
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        return f"{date} {level}{line}"


def start_log() -> None:
    """Records with the same `topic` share a limit, and a topic of None has none."""
    logging.raiseExceptions = False  # a line that can't be written is no cause for a traceback
    about = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    handler.addFilter(_Limiter())
    handler.setFormatter(
        _Formatter(os.environ.get("JOURNAL_STREAM") == f"{about.st_dev}:{about.st_ino}")
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler])
