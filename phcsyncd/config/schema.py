"""The config's keys and their limits. The man page is made from them."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from phcsyncd.config.host import default_host
from phcsyncd.config.table import Address, Table, split_address
from phcsyncd.config.utc import SYSTEM_CLOCK, UtcConfig
from phcsyncd.model.burst import LEAST_KHZ, MOST_KHZ, NS_PER_S, Settings
from phcsyncd.places import CLOCK_NAME, PHC_SUFFIX, as_host
from phcsyncd.sources.discovery import Scope
from phcsyncd.sources.kind import ClockPlan, Kind
from phcsyncd.sources.registry import KINDS, PHC_KIND, STANDALONE, all_keys, phc_beside

MAX_CLOCKS = 256
MAX_PATTERNS = 256
MOST_READS_PER_SECOND = 100_000
#: A counter must not wrap within this many bursts, nor within the time that it takes to settle.
LEAST_WRAP_BURSTS, LEAST_WRAP_S = 16, 2


def _spelt(pattern: str, cure: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(cure)
        return text

    return AfterValidator(check)


_Name = Annotated[str, _spelt(r"[!-~]{1,128}", "write one name, in ASCII and with no spaces")]
_Node = Annotated[str, _spelt(r"/[!-~]{1,127}", 'write a whole path, such as "/dev/ptp0"')]
#: A list within one string would match nothing, and so leave its devices to be read.
_Pattern = Annotated[
    str,
    _spelt(
        r"(?!.*[,;|])[!-~]{1,128}",
        'give each shell pattern its own quotes, with no braces: ["eth1", "enp1s0v*"]',
    ),
]


def parse_address(text: str) -> Address | None:
    """Read HOST:PORT, or return None for "off"."""
    if text.lower() == "off":
        return None
    address = split_address(text)
    if address is None:
        raise ValueError('write HOST:PORT, such as "127.0.0.1:19588", or "off"')
    return address


if TYPE_CHECKING:
    _KindName = str

    class _KindKeys(Table): ...

else:
    _KindName = Literal[*KINDS]
    _KindKeys = create_model(
        "_KindKeys",
        __base__=Table,
        **{
            key.name: (
                Annotated[int, Field(ge=key.least, le=key.most, description=key.description)],
                key.default,
            )
            for key in all_keys()
        },
    )


class _CommonKeys(Table):
    name: str = Field(
        description="Up to 63 letters, digits, _ . and -. A name that ends in .phc counts PHC time."
    )
    source: _KindName | None = Field(
        default=None,
        description="How the counter is read. Left out, the best that the device offers.",
    )
    device: _Name | None = Field(
        default=None,
        description="An RDMA name, a netdev, a PCI address or /dev/ptpN. It may appear later.",
    )
    ptp: _Node | None = Field(
        default=None, description="The device's /dev/ptpN, if it can't be found."
    )
    khz: Annotated[int, Field(ge=LEAST_KHZ, le=MOST_KHZ)] | None = Field(
        default=None, description="The counter's nominal rate. Left out, the device's."
    )
    reads_per_second: Annotated[int, Field(ge=1, le=MOST_READS_PER_SECOND)] | None = Field(
        default=None,
        description="The most that the device may be read. Left out, its driver's budget.",
    )
    cross_timestamps: bool | None = Field(
        default=None,
        description="Whether to call PTP_SYS_OFFSET_PRECISE. Left out, only where that is "
        "known to be safe.",
    )


class ClockConfig(_KindKeys, _CommonKeys):
    """One [[clock]]: the keys that all have, then those that kinds of source bring."""

    @property
    def plan(self) -> ClockPlan:
        """All but the device, which the planner finds."""
        kind = KINDS[self.source] if self.source else Kind
        values = {key.name: getattr(self, key.name) for key in kind.keys}
        options = {name: value for name, value in values.items() if value is not None}
        khz = self.khz or kind.default_khz
        return ClockPlan(self.name, self.source, ptp_path=self.ptp, khz=khz, options=options)

    @field_validator("source", mode="before")
    @classmethod
    def _ignore_case(cls, source: Any) -> Any:
        return source.lower() if isinstance(source, str) else source

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not CLOCK_NAME.fullmatch(name):
            raise ValueError("use up to 63 letters, digits, _ . and -, with no mark at the start")
        return name

    @model_validator(mode="after")
    def _check_keys_fit_source(self) -> Self:
        has_device = self.source not in STANDALONE
        if has_device and not self.device:
            raise ValueError("add `device`: an RDMA name, a netdev, a PCI address or /dev/ptpN")
        unfit = set() if has_device else {"device", "ptp", "reads_per_second", "cross_timestamps"}
        unfit |= _KindKeys.model_fields.keys() - self.plan.options.keys()
        if misplaced := sorted(unfit & self.model_fields_set):
            raise ValueError(f"`{misplaced[0]}` has no meaning for this source; remove it")
        if self.name.endswith(PHC_SUFFIX) and self.source not in (None, PHC_KIND):
            raise ValueError(
                f'a name that ends in {PHC_SUFFIX} is PHC time: use source = "{PHC_KIND}", '
                f"or leave out {PHC_SUFFIX} to get it beside a clock that has a PHC"
            )
        if (phc := phc_beside(self.plan)) and not CLOCK_NAME.fullmatch(phc.name):
            raise ValueError(
                f"its PHC would be {phc.name}, which is over 63 characters; shorten `name`"
            )
        return self


class Config(Table):
    """The daemon's config is TOML. Under systemd it is /etc/phcsyncd.toml.

    Every key may be left out, but for a clock's name. SIGHUP makes the daemon read it again.
    """

    host: Annotated[str, AfterValidator(as_host)] = Field(
        default_factory=default_host,
        description="This host's name in its history. Left out, $PHCSYNCD_HOST, or the hostname.",
    )
    holdover_seconds: Annotated[float, Field(gt=0, le=3600)] = Field(
        default=10,
        description="How long answers go on after the newest burst, with a growing bound.",
    )
    allowance_ppm: Annotated[float, Field(ge=0, le=200_000)] = Field(
        default=5, description="The unseen change of rate that bounds cover."
    )
    bursts_per_second: Annotated[float, Field(ge=1, le=128)] = Field(
        default=16, description="How often each counter is read, if its device's budget allows."
    )
    metrics: str = Field(
        default="127.0.0.1:19588", description="Where Prometheus may scrape: HOST:PORT, or off."
    )
    history_days: Annotated[int, Field(ge=0, le=36_500)] = Field(
        default=14,
        description="How many days are kept at full detail; older ones are thinned. "
        "0 writes no history, and leaves what is there.",
    )
    forget_days: Annotated[int, Field(ge=1, le=36_500)] | None = Field(
        default=None,
        description="How many days of both histories are kept at all. Left out, none is removed.",
    )
    socket_mode: int = Field(
        default=0o666,
        description="Who may use the socket, in octal. Under systemd, SocketMode= decides instead.",
    )
    exclude: Annotated[list[_Pattern], Field(max_length=MAX_PATTERNS)] = Field(
        default=[],
        description="Shell patterns for devices that discovery leaves alone, by any of "
        "their names.",
    )
    clock: Annotated[list[ClockConfig], Field(max_length=MAX_CLOCKS)] = Field(
        default=[],
        description="With none, all that is discovered is served, and cpu. With any, only "
        "those and their PHCs.",
    )
    utc: UtcConfig = Field(default=UtcConfig(), description="Where the bound to UTC comes from.")

    @property
    def writes_utc_history(self) -> bool:
        """A config that asks for no history gets none of UTC either, unless it says so."""
        own_days = self.utc.history_days
        return bool(self.history_days if own_days is None else own_days)

    @property
    def settings(self) -> Settings:
        return Settings(
            interval_ns=round(NS_PER_S / self.bursts_per_second),
            holdover_ns=round(self.holdover_seconds * NS_PER_S),
            allowance_ppb=round(self.allowance_ppm * 1000),
        )

    @property
    def scope(self) -> Scope:
        """What discovery must look for."""
        named = tuple(clock.device for clock in self.clock if clock.device)
        return Scope(named, ask_all_but=None if self.clock else tuple(self.exclude))

    @field_validator("exclude", mode="before")
    @classmethod
    def _take_one_as_a_list(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns

    @field_validator("metrics")
    @classmethod
    def _check_metrics(cls, text: str) -> str:
        parse_address(text)
        return text

    @field_validator("socket_mode", mode="before")
    @classmethod
    def _read_mode(cls, mode: Any) -> Any:
        if isinstance(mode, str) and re.fullmatch(r"0?[0-7]{3}", mode):
            return int(mode, 8)
        # A decimal 660 is over 0o777, so that slip is caught.
        if not isinstance(mode, int) or not 0o600 <= mode <= 0o777:
            raise ValueError('write it in octal, as "0660" or 0o660')
        return mode

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.holdover_seconds * self.bursts_per_second < 2:
            raise ValueError("holdover_seconds must span two bursts; raise it or bursts_per_second")
        is_stated = "history_days" in self.model_fields_set
        if is_stated and self.forget_days and self.forget_days < self.history_days:
            raise ValueError(
                f"forget_days = {self.forget_days} would remove days that history_days = "
                f"{self.history_days} keeps at full detail; raise the one or lower the other"
            )
        least_s = max(LEAST_WRAP_S, LEAST_WRAP_BURSTS / self.bursts_per_second)
        names = [clock.name for clock in self.clock]
        steered = self.utc.clock or SYSTEM_CLOCK
        if names and {steered, steered.removesuffix(PHC_SUFFIX)}.isdisjoint([SYSTEM_CLOCK, *names]):
            raise ValueError(f"[utc] clock is {steered}, but no [[clock]] has that name; add one")
        for clock in self.clock:
            if names.count(clock.name) > 1:
                raise ValueError(f"two clocks are named {clock.name}; rename one")
            if (phc := phc_beside(clock.plan)) and phc.name in names:
                raise ValueError(
                    f"two clocks are named {phc.name}, as {clock.name} has a PHC of its own; "
                    "rename one"
                )
            kind = STANDALONE.get(clock.source or "")
            counter = kind.planned_counter(clock.plan) if kind else None
            if counter and (wrap_s := counter.wrap_ns / NS_PER_S) < least_s:
                raise ValueError(
                    f"{clock.name} would wrap every {wrap_s:.3g} s, and the least is "
                    f"{least_s:g} s; raise `bits` or lower `khz`"
                )
        return self
