"""Tells the event loop when devices change, and never keeps it waiting for ethtool."""

import asyncio
import contextlib
from collections.abc import Callable

from phcsyncd.config.schema import Config
from phcsyncd.sources.device import Device, why_not_found
from phcsyncd.sources.discovery import guess
from phcsyncd.sources.survey import ETHTOOL_WAIT, Survey

#: A new config's survey is waited for this long, which spares most a plan without its devices.
FIRST_WAIT_S = 0.2


class Scout:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._survey: Survey | None = None
        self.devices: list[Device] = []
        #: Whether the config's devices have yet to be looked for.
        self.is_waiting = False

    def configure(self, config: Config) -> None:
        scope, loop = config.scope, asyncio.get_running_loop()

        def hand_over() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(self._take_result)

        if config.clock and not scope.named:
            self._survey = None
        elif self._survey is None or self._survey.scope != scope:
            self._survey = Survey(scope, hand_over)
        if self._survey and (devices := self._survey.current(FIRST_WAIT_S)) is not None:
            self.devices = devices
        self.is_waiting = bool(self._survey and self._survey.latest is None)

    def tick(self) -> None:
        if self._survey:
            self._survey.current()
            if self.is_waiting and not self.devices and (guessed := guess(self._survey.scope)):
                self.devices = guessed
                self._on_change()

    def stop(self) -> None:
        self._survey = None

    def why_missing(self, name: str) -> str:
        if self.is_waiting:
            return ETHTOOL_WAIT
        return why_not_found(name, self.devices, "waiting for it")

    def _take_result(self) -> None:
        devices = self._survey.latest if self._survey else None
        if devices is not None and (devices != self.devices or self.is_waiting):
            self.devices, self.is_waiting = devices, False
            self._on_change()
