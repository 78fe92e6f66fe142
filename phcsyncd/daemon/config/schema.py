"""The config's keys and their limits. The man page is made from them.

What the config's tables share.

What the host is called in its history, if the config does not say.

The config's [utc] table.
"""

import ipaddress
import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from phcsyncd.errors import Error
from phcsyncd.locations import (
    CLOCK_NAME,
    MAX_SOCKET_PATH_BYTES,
    PHC_SUFFIX,
    UNSET_HOST,
    as_host,
    fits_host,
)
from phcsyncd.model.burst import LEAST_KHZ, MOST_KHZ, Settings
from phcsyncd.sources.discovery import Scope
from phcsyncd.sources.kind import ClockPlan, Kind
from phcsyncd.sources.registry import KINDS, PHC_KIND, STANDALONE, all_keys, phc_beside
from phcsyncd.units import NS_PER_S

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9A-Za-z:.%]+)\]|(?P<host>[\w.-]*)):(?P<port>[0-9]{1,5})")


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Address(NamedTuple):
    host: str
    port: int


def split_address(text: str) -> Address | None:
    """Return None unless it is HOST:PORT."""
    match = _ADDRESS.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        return None
    return Address(match["v6"] or match["host"], int(match["port"]))


VARIABLE = "PHCSYNCD_HOST"


def default_host() -> str:
    if given := os.environ.get(VARIABLE):
        try:
            return as_host(given)
        except ValueError as error:
            raise Error(f"{VARIABLE} = {given!r:.64}: {error}") from None
    return host_from(os.uname().nodename)


def host_from(nodename: str) -> str:
    """The kernel takes any 64 bytes for a name, and the daemon must start with all of them."""
    return as_host("".join(c if fits_host(c) else "_" for c in nodename) or UNSET_HOST)


#: As `clock`, it says that ptp4l takes software stamps. linuxptp's own tools spell it so.
SYSTEM_CLOCK = "CLOCK_REALTIME"
CHRONY_ADDRESS = "127.0.0.1:323"
PTP4L_PATH = "/var/run/ptp4lro"


class UtcConfig(Table):
    source: Literal["auto", "chrony", "ptp4l", "none"] = Field(
        default="auto",
        description="The time daemon to ask. auto is chrony if address is set or "
        "/run/chrony exists.",
    )
    address: str | None = Field(
        default=None,
        description="chronyd's command port (127.0.0.1:323), or ptp4l's socket (/var/run/ptp4lro).",
    )
    domain: Annotated[int, Field(ge=0, le=255)] = Field(
        default=0, description="ptp4l's domainNumber."
    )
    clock: str | None = Field(
        default=None,
        description="The PHC that ptp4l steers, or CLOCK_REALTIME if it takes software stamps.",
    )
    extra_ns: Annotated[int, Field(ge=0, le=10**12)] = Field(
        default=0, description="Error that the source can't see. It is added to every bound."
    )
    smeared: bool = Field(
        default=False,
        description="Whether the source's servers smear leap seconds. It adds a second to "
        "every bound.",
    )
    history_days: Annotated[int, Field(ge=0, le=36_500)] | None = Field(
        default=None,
        description="0 writes no UTC history, and any other number writes one. Left out, the "
        "other history_days decides. Only forget_days removes its days.",
    )

    @property
    def chrony_address(self) -> Address:
        """Another host's chronyd would vouch for another clock, so it must be on the loopback."""
        address = split_address(self.address or CHRONY_ADDRESS)
        if address and address.host.lower() == "localhost":
            address = address._replace(host="127.0.0.1")
        if not (address and address.port and _is_loopback(address.host)):
            raise ValueError(
                "`address` must be this host's chronyd, as a loopback address and its cmdport, "
                f'such as "{CHRONY_ADDRESS}"; for a socket of ptp4l, set source = "ptp4l"'
            )
        return address

    @property
    def ptp4l_path(self) -> str:
        path = self.address or PTP4L_PATH
        is_long = len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES
        if not path.startswith("/") or "\0" in path or is_long:
            raise ValueError(
                f'`address` must be the whole path of ptp4l\'s socket, such as "{PTP4L_PATH}", '
                f"in at most {MAX_SOCKET_PATH_BYTES} bytes"
            )
        return path

    @field_validator("source", mode="before")
    @classmethod
    def _ignore_spelling(cls, source: Any) -> Any:
        return source.lower().replace("chronyd", "chrony") if isinstance(source, str) else source

    @field_validator("clock")
    @classmethod
    def _check_clock(cls, name: str) -> str:
        if not CLOCK_NAME.fullmatch(name):
            raise ValueError(f'name a PHC as `phcsyncd status` does, or write "{SYSTEM_CLOCK}"')
        return SYSTEM_CLOCK if name.upper() == SYSTEM_CLOCK else name

    @model_validator(mode="after")
    def _check_keys_fit_source(self) -> Self:
        if self.source == "ptp4l":
            _ = self.ptp4l_path
        elif self.source != "none":
            if misplaced := sorted({"domain", "clock"} & self.model_fields_set):
                raise ValueError(f'`{misplaced[0]}` is for source = "ptp4l"; set that or remove it')
            _ = self.chrony_address
        return self


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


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
