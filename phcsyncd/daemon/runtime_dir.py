"""The runtime directory: held against other daemons, and made again if it is lost."""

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

#: A second daemon that got the lock may yet be refused its state directory or its port, and end.
#: So we give way only when it has been there at this many checks in a row.
RIVAL_CHECKS = 3


class RuntimeDir:
    def __init__(self, path: str) -> None:
        self.path, self.clocks_dir = path, locations.clocks_dir(path)
        self._lock = DirectoryLock(path)
        self._fault = ""
        #: The text of each published file by its path, and the paths that have yet to be written.
        self._published: dict[str, str] = {}
        self._unwritten: set[str] = set()
        self._rival_checks = 0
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
        """Call this before changing anything in it. Raises OSError if it is not ours."""
        try:
            if self._lock.hold():
                _log.warning("%s or its lock was removed, and has been made again", self.path)
        except BlockingIOError:
            raise BlockingIOError(errno.EAGAIN, "another phcsyncd holds it", self.path) from None
        if not os.path.isdir(self.clocks_dir):
            os.makedirs(self.clocks_dir, exist_ok=True)

    def publish_config(self, text: str) -> None:
        self.publish(config_path(self.path), text)

    def publish(self, path: str, text: str) -> None:
        """Write a file for commands to read, and write it again if it is removed."""
        self._published[path] = text
        self._unwritten.add(path)
        with contextlib.suppress(OSError):  # the next check tries again, and tells of it
            self.hold()
            self._write_published()

    def check(self, *menders: Callable[[], None]) -> None:
        """Hold it, and have each mender put back what it lacks. Raises Error if we must end."""
        try:
            self.hold()
            for mend in (*menders, self._write_published):
                mend()
        except BlockingIOError:
            self._rival_checks += 1
            if self._rival_checks >= RIVAL_CHECKS:
                raise Error(
                    f"the lock of {self.path} was removed, and another phcsyncd has started there; "
                    "this one has given way"
                ) from None
        except OSError as error:
            self._tell(error.strerror or str(error))
        else:
            self._tell("")

    def _write_published(self) -> None:
        for path, text in self._published.items():
            if path in self._unwritten or not os.path.lexists(path):
                replace_file(path, text.encode())
                self._unwritten.discard(path)

    def _tell(self, fault: str) -> None:
        if fault and fault != self._fault:
            _log.warning(
                "can't make %s whole again: %s; open readers are still served, and it is tried "
                "each second; mend that, or restart the service",
                self.path,
                fault,
            )
        elif self._fault and not fault:
            _log.info("%s can be written again", self.path)
        self._fault, self._rival_checks = fault, 0
