"""The runtime directory: held against other daemons, and made again if it is lost."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable

from phcsyncd import places
from phcsyncd.config.published import config_path
from phcsyncd.errors import Error
from phcsyncd.linux.files import DirectoryLock, replace_file

_log = logging.getLogger(__name__)

#: A second daemon that got the lock may yet be refused its state directory or its port, and end.
#: So we give way only when it has been there at this many checks in a row.
RIVAL_CHECKS = 3


class RuntimeDir:
    def __init__(self, path: str) -> None:
        self.path, self.clocks_dir = path, places.clocks_dir(path)
        self._lock = DirectoryLock(path)
        self._fault = self._config_text = ""
        self._is_config_written = False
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
        self._config_text, self._is_config_written = text, False
        with contextlib.suppress(OSError):  # the next check tries again, and tells of it
            self.hold()
            self._mend_config()

    def check(self, *menders: Callable[[], None]) -> None:
        """Hold it, and have each mender put back what it lacks. Raises Error if we must end."""
        try:
            self.hold()
            for mend in (*menders, self._mend_config):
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

    def _mend_config(self) -> None:
        path = config_path(self.path)
        if not (self._is_config_written and os.path.lexists(path)):
            replace_file(path, self._config_text.encode())
            self._is_config_written = True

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
