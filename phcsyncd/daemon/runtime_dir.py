"""Locks the runtime directory, and restores its contents if they are removed.

A lock keeps a second daemon out of the directory. A cleaner or an operator may still remove the
directory, or files in it, while the daemon runs. Readers that have a timeline mapped keep working,
but new ones could not start. So once a second the daemon takes the lock again, and has each part
put back the files that it owns.
"""

import contextlib
import errno
import logging
import os
from collections.abc import Callable

from phcsyncd import locations
from phcsyncd.errors import Error
from phcsyncd.files import DirectoryLock, replace_file
from phcsyncd.locations import config_path

_log = logging.getLogger(__name__)

#: The daemon stops when another holds the lock at this many checks in a row. One check is not
#: enough, because the other daemon may yet be refused its state directory or its port, and exit.
MAX_LOCK_CONFLICTS = 3


class RuntimeDir:
    """The daemon's exclusive hold on its runtime directory.

    The constructor takes the lock. It raises Error if the directory is in use or cannot be used.
    """

    def __init__(self, path: str) -> None:
        self.path, self.clocks_dir = path, locations.clocks_dir(path)
        self._lock = DirectoryLock(path)
        self._fault = ""
        #: The text of each published file, by its path.
        self._published: dict[str, str] = {}
        #: The paths whose latest text has not been written yet.
        self._unwritten: set[str] = set()
        self._lock_conflicts = 0
        try:
            self.hold()
        except BlockingIOError:
            raise Error(
                f"another phcsyncd is already running in {path}; "
                "stop it, or give this one its own --runtime-dir and --state-dir"
            ) from None
        except OSError as error:
            raise Error(
                f"can't use {path}: {error.strerror}; "
                "give a directory of your own with --runtime-dir or PHCSYNCD_RUNTIME_DIR"
            ) from None

    def hold(self) -> None:
        """Make sure that the directory exists and that this daemon holds its lock.

        Call this before changing anything in the directory. Raises BlockingIOError if another
        daemon holds the lock, and OSError for any other failure.
        """
        try:
            if self._lock.hold():
                _log.warning("%s or its lock was removed, and has been made again", self.path)
        except BlockingIOError:
            raise BlockingIOError(errno.EAGAIN, "another phcsyncd holds it", self.path) from None
        if not os.path.isdir(self.clocks_dir):
            os.makedirs(self.clocks_dir, exist_ok=True)

    def publish_config(self, text: str) -> None:
        """Publish the config in use, for `doctor` and `record` to read."""
        self.publish(config_path(self.path), text)

    def publish(self, path: str, text: str) -> None:
        """Write a file for commands to read, and keep its text so that it can be restored."""
        self._published[path] = text
        self._unwritten.add(path)
        # The next `check` tries again, and logs the failure.
        with contextlib.suppress(OSError):
            self.hold()
            self._write_published()

    def check(self, *repairs: Callable[[], None]) -> None:
        """Take the lock again, then call each of `repairs` to restore files that are missing.

        A failure is logged, and the next check retries. Raises Error if another daemon has taken
        over the directory, in which case this one must stop. The daemon passes the `repair` methods
        of its listener, its UTC thread and its supervisor.
        """
        try:
            self.hold()
            for repair in (*repairs, self._write_published):
                repair()
        except BlockingIOError:
            self._lock_conflicts += 1
            if self._lock_conflicts >= MAX_LOCK_CONFLICTS:
                raise Error(
                    f"the lock of {self.path} was removed, and another phcsyncd has started there; "
                    "this daemon is stopping, and the other one carries on"
                ) from None
        except OSError as error:
            self._set_fault(error.strerror or str(error))
        else:
            self._set_fault("")

    def _write_published(self) -> None:
        """Write each published file that is out of date or missing."""
        for path, text in self._published.items():
            if path in self._unwritten or not os.path.lexists(path):
                replace_file(path, text.encode())
                self._unwritten.discard(path)

    def _set_fault(self, fault: str) -> None:
        """Record why a check failed, or "" if it passed, and log any change."""
        if fault and fault != self._fault:
            _log.warning(
                "can't make the missing files in %s: %s; readers that are already open still "
                "work, and the daemon retries each second; fix the cause, or restart the service",
                self.path,
                fault,
            )
        elif self._fault and not fault:
            _log.info("%s can be written again", self.path)
        self._fault, self._lock_conflicts = fault, 0
