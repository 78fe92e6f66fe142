"""The config's keys, with their types, limits and defaults.

`Config` is the whole file, `ClockConfig` is one [[clock]] table and `UtcConfig` is the [utc] table.
They are pydantic models. Their validators raise ValueError with a hint for the operator, and
load.py adds the file and the key.

The man page phcsyncd.toml(5) is generated from `Config`'s docstring and the fields' descriptions,
so those are written for operators. The generator appends each key's limits, choices and default,
unless the default is None.
"""

import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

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
    PHC_SUFFIX,
    UNSET_HOST,
    Address,
    is_valid_host_name,
    normalise_host_name,
    split_address,
)
from phcsyncd.model.burst import LEAST_KHZ, MOST_KHZ, Settings
from phcsyncd.sources.discovery import DiscoveryScope
from phcsyncd.sources.kind import ClockPlan, SourceKind
from phcsyncd.sources.registry import KINDS, PHC_KIND, STANDALONE, all_keys, companion_phc
from phcsyncd.units import NS_PER_S, parse_duration
from phcsyncd.utc.reading import NO_SOURCE
from phcsyncd.utc.registry import AUTO, DEFAULT_SOURCE, SOURCES
from phcsyncd.utc.source import SOURCE_KEYS, SYSTEM_CLOCK

MAX_CLOCKS = 256
MAX_PATTERNS = 256
MAX_READS_PER_SECOND = 100_000
#: A counter's wrap must last at least this many bursts, and at least this many seconds, which is
#: the time that a stamp may take to settle.
MIN_WRAP_BURSTS, MIN_WRAP_S = 16, 2
#: The environment variable that gives the default for `host`.
HOST_VARIABLE = "PHCSYNCD_HOST"


def parse_address(text: str) -> Address | None:
    """Parse the address for metrics. Return None for "off", and raise ValueError if invalid."""
    if text.lower() == "off":
        return None
    address = split_address(text)
    if address is None:
        raise ValueError('write HOST:PORT, such as "127.0.0.1:19588" or "[::1]:19588", or "off"')
    return address


def default_host() -> str:
    """Return the host's name in its history, for a config that does not set `host`.

    It is $PHCSYNCD_HOST if that is set, and otherwise the hostname. Raises Error if the variable is
    not a valid name.
    """
    if given := os.environ.get(HOST_VARIABLE):
        try:
            return normalise_host_name(given)
        except ValueError as error:
            raise Error(f"{HOST_VARIABLE} = {given!r:.64}: {error}") from None
    return host_from(os.uname().nodename)


def host_from(nodename: str) -> str:
    """Turn a hostname into a valid name for the history, replacing bad characters with `_`.

    The kernel accepts any 64 bytes as a hostname, and the daemon must start whatever they are.
    """
    return normalise_host_name(
        "".join(c if is_valid_host_name(c) else "_" for c in nodename) or UNSET_HOST
    )


def _matching(pattern: str, hint: str) -> AfterValidator:
    """Return a validator that fails with `hint` unless the whole text matches `pattern`."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(hint)
        return text

    return AfterValidator(check)


_Name = Annotated[str, _matching(r"[!-~]{1,128}", "write one name, in ASCII and with no spaces")]
_Node = Annotated[str, _matching(r"/[!-~]{1,127}", 'write a whole path, such as "/dev/ptp0"')]
#: One pattern of `exclude`. Separators are refused: a list inside one string would match nothing,
#: and the devices that it was meant to exclude would be read.
_Pattern = Annotated[
    str,
    _matching(
        r"(?!.*[,;|])[!-~]{1,128}",
        'give each shell pattern its own quotes, with no braces: ["eth1", "enp1s0v*"]',
    ),
]


class ConfigTable(BaseModel):
    """The base of every table in the config. Unknown keys and loose types are errors."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


# The registry of time daemons supplies the choices for [utc] source.
if TYPE_CHECKING:
    _UtcSourceName = str
else:
    _UtcSourceName = Literal[AUTO, *SOURCES, NO_SOURCE]


class UtcConfig(ConfigTable):
    """The [utc] table: which time daemon gives the host's bound to UTC."""

    source: _UtcSourceName = Field(
        default=AUTO,
        description="The time daemon, or the device, that is asked how far the system clock may "
        "be from UTC. auto asks those that it finds on the host, in the order below, until one is "
        "synchronised. If address is set, auto means chrony. With none, there is no bound to UTC.",
    )
    address: str | None = Field(
        default=None,
        description="Where the source is reached. "
        + " ".join(source.address.description for source in SOURCES.values() if source.address),
    )
    domain: Annotated[int, Field(ge=0, le=255)] = Field(
        default=0,
        description="The PTP domain, which must match domainNumber in ptp4l's config. For ptp4l "
        "only.",
    )
    clock: str | None = Field(
        default=None,
        description="The PHC that ptp4l steers, by its name or its NIC's in phcsyncd status, or "
        "CLOCK_REALTIME if ptp4l uses software timestamps. For ptp4l only. By default it is "
        "worked out from ptp4l's answers, so set it only if phcsyncd status asks for it.",
    )
    extra_ns: Annotated[int, Field(ge=0, le=10**12)] = Field(
        default=0,
        description="Nanoseconds added to every bound to UTC, for error that the time daemon "
        "cannot see, such as the reference clock's own error or an uncompensated antenna cable.",
    )
    smeared: bool | None = Field(
        default=None,
        description="Whether the source may smear or ignore leap seconds. true adds one second to "
        "every bound to UTC, and false adds nothing. By default the second is added within a day "
        "of a leap second that the system's table lists or the source announces.",
    )
    limit: str | None = Field(
        default=None,
        description="The widest bound to UTC that is allowed, such as 100us or 50ms. Time with a "
        "wider bound, or with none, is counted in phcsyncd_utc_breach_seconds_total. By default "
        "there is no limit.",
    )
    history_days: Annotated[int, Field(ge=0, le=36_500)] | None = Field(
        default=None,
        description="Whether the history of the bound to UTC is written: 0 turns it off, and any "
        "other number turns it on. By default it follows the top-level history_days. It is never "
        "thinned, and only forget_days removes its days.",
    )

    @property
    def limit_ns(self) -> int | None:
        return None if self.limit is None else parse_duration(self.limit)

    @field_validator("source", mode="before")
    @classmethod
    def _normalise_source(cls, name: Any) -> Any:
        """Accept `source` in any case, and the name of a source's program, such as "chronyd"."""
        if not isinstance(name, str):
            return name
        name = name.lower()
        return next((each.name for each in SOURCES.values() if each.program == name), name)

    @field_validator("limit", mode="before")
    @classmethod
    def _check_limit(cls, limit: Any) -> Any:
        """Check that `limit` is a duration with a unit, and more than nothing."""
        if not isinstance(limit, str):
            raise ValueError('write a duration in quotes and with its unit, such as "100us"')
        try:
            limit_ns = parse_duration(limit)
        except ValueError as error:
            raise ValueError(f"that {error}") from None
        if limit_ns == 0:
            raise ValueError("no bound is as small as that; remove the key to have no limit")
        return limit

    @field_validator("clock")
    @classmethod
    def _check_clock(cls, name: str) -> str:
        """Check the form of `clock`, and accept CLOCK_REALTIME in any case."""
        if not CLOCK_NAME.fullmatch(name):
            raise ValueError(f'name a PHC as `phcsyncd status` does, or write "{SYSTEM_CLOCK}"')
        return SYSTEM_CLOCK if name.upper() == SYSTEM_CLOCK else name

    @model_validator(mode="after")
    def _check_keys_fit_source(self) -> Self:
        """Check that the source has each key that is given, and that `address` suits it."""
        if self.source == NO_SOURCE:
            return self
        source = SOURCES.get(self.source, DEFAULT_SOURCE)
        for key in SOURCE_KEYS:
            if key in self.model_fields_set and not source.has_key(key):
                owners = " or ".join(f'"{s.name}"' for s in SOURCES.values() if s.has_key(key))
                raise ValueError(f"`{key}` is for source = {owners}; set that or remove it")
        if self.source == AUTO and (self.address or "").startswith("/"):
            raise ValueError(
                '`address` is a path, so say whose socket it is; for example, set source = "ptp4l"'
            )
        if source.address and self.address:
            source.address.parse(self.address)
        return self


# The registry of sources supplies the choices for `source`, and each source's own keys. Type
# checkers cannot follow that, so they see placeholders.
if TYPE_CHECKING:
    _KindName = str

    class _KindKeys(ConfigTable):
        """The keys of [[clock]] that belong to particular sources, such as `drift_ppb`."""

else:
    _KindName = Literal[*KINDS]
    _KindKeys = create_model(
        "_KindKeys",
        __base__=ConfigTable,
        **{
            key.name: (
                Annotated[int, Field(ge=key.least, le=key.most, description=key.description)],
                key.default,
            )
            for key in all_keys()
        },
    )


class _CommonKeys(ConfigTable):
    """The keys of [[clock]] that do not belong to any one source."""

    name: str = Field(
        description="The name by which commands and readers select the clock, such as nic0. It "
        "has up to 63 letters, digits, _ . and -. A clock whose name ends in .phc counts PHC "
        "nanoseconds, and not cycles.",
    )
    source: _KindName | None = Field(
        default=None,
        description="How the counter is read. By default, the daemon uses the best source that "
        "the device offers. cpu and simulated need no device.",
    )
    device: _Name | None = Field(
        default=None,
        description="The NIC, as an RDMA name (mlx5_0), a netdev (eth0), a PCI address "
        "(0000:03:00.0) or /dev/ptpN. Only the PCI address is sure to survive a reboot. The "
        "device may appear after the daemon has started.",
    )
    ptp: _Node | None = Field(
        default=None,
        description="The device's PTP clock, such as /dev/ptp0. Set it only if the daemon cannot "
        "find the clock by itself.",
    )
    khz: Annotated[int, Field(ge=LEAST_KHZ, le=MOST_KHZ)] | None = Field(
        default=None,
        description="The counter's nominal frequency in kHz, such as 156250. By default it is "
        "taken from the device.",
    )
    reads_per_second: Annotated[int, Field(ge=1, le=MAX_READS_PER_SECOND)] | None = Field(
        default=None,
        description="The most reads of the device in any second, so that ptp4l and chrony are "
        "not disturbed. The default depends on the driver: 300 where a read is cheap, and 20 or "
        "fewer where it is slow or the driver is unknown. Clocks that share a PHC share the "
        "lowest of their limits.",
    )
    cross_timestamps: bool | None = Field(
        default=None,
        description="Whether to read the clock by hardware cross-timestamps "
        "(PTP_SYS_OFFSET_PRECISE). With some drivers they delay other users of the clock or make "
        "their calls fail, so by default they are used only where they are known to be safe.",
    )


class ClockConfig(_KindKeys, _CommonKeys):
    """One [[clock]] table: the common keys, followed by those of particular sources."""

    @property
    def plan(self) -> ClockPlan:
        """The clock's plan, without its device, which the planner fills in."""
        kind = KINDS[self.source] if self.source else SourceKind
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
            raise ValueError(
                "use up to 63 letters, digits, _ . and -, starting with a letter or a digit"
            )
        return name

    @model_validator(mode="after")
    def _check_keys_fit_source(self) -> Self:
        """Check that the keys and the name suit the source, and that a needed device is given."""
        has_device = self.source not in STANDALONE
        if has_device and not self.device:
            raise ValueError("add `device`: an RDMA name, a netdev, a PCI address or /dev/ptpN")
        inapplicable = (
            set() if has_device else {"device", "ptp", "reads_per_second", "cross_timestamps"}
        )
        inapplicable |= _KindKeys.model_fields.keys() - self.plan.options.keys()
        if misplaced := sorted(inapplicable & self.model_fields_set):
            raise ValueError(f"`{misplaced[0]}` has no meaning for this source; remove it")
        if self.name.endswith(PHC_SUFFIX) and self.source not in (None, PHC_KIND):
            raise ValueError(
                f'a name that ends in {PHC_SUFFIX} is PHC time: use source = "{PHC_KIND}", '
                f"or leave out {PHC_SUFFIX} to get it beside a clock that has a PHC"
            )
        if (phc := companion_phc(self.plan)) and not CLOCK_NAME.fullmatch(phc.name):
            raise ValueError(
                f"its PHC would be {phc.name}, which is over 63 characters; shorten `name`"
            )
        return self


class Config(ConfigTable):
    """The daemon's config is a TOML file. Under systemd it is /etc/phcsyncd.toml.

    Every key is optional, except for a clock's name and, for hardware, its device. With an empty
    file, the daemon serves every clock that it discovers. SIGHUP makes the daemon read the file
    again. A burst, below, is one short series of readings of a counter and the system clock.
    """

    host: Annotated[str, AfterValidator(normalise_host_name)] = Field(
        default_factory=default_host,
        description="The name of this host in its history, by which other hosts' commands select "
        "its clocks. It should be unique, and should not change. By default it is "
        "$PHCSYNCD_HOST, or else the hostname.",
    )
    holdover_seconds: Annotated[float, Field(gt=0, le=3600)] = Field(
        default=10,
        description="How long new stamps still get a time after the counter was last read, as "
        "during a restart of the daemon or a fault of the device. The error bound grows "
        "meanwhile. Raise it, to 30 for example, to ride out longer outages. It must span two "
        "bursts.",
    )
    allowance_ppm: Annotated[float, Field(ge=0, le=200_000)] = Field(
        default=5,
        description="The largest change in the counter's frequency against the system clock, in "
        "parts per million, that error bounds cover before the daemon has measured it. Raise it "
        "if the time daemon changes the frequency abruptly. Bounds widen in proportion.",
    )
    bursts_per_second: Annotated[float, Field(ge=1, le=128)] = Field(
        default=16,
        description="How often each counter is sampled, if the device's reads_per_second allows. "
        "A higher rate tightens the bounds of fresh stamps, and costs more CPU time and more "
        "reads of the device.",
    )
    metrics: str = Field(
        default="127.0.0.1:19588",
        description="The address at which Prometheus metrics are served, as HOST:PORT, or off. "
        "An IPv6 address goes in brackets. Use :19588 to let other hosts scrape them, by IPv4 or "
        "IPv6. The option --metrics overrides this key.",
    )
    history_days: Annotated[int, Field(ge=0, le=36_500)] = Field(
        default=14,
        description="How many days of history before today are kept at full detail. Older days "
        "are thinned, which saves space and widens their bounds. 0 writes no history, and leaves "
        "existing files alone.",
    )
    forget_days: Annotated[int, Field(ge=1, le=36_500)] | None = Field(
        default=None,
        description="How many days of history before today are kept at all, such as 3650. It "
        "applies to the clocks' histories and to the UTC history. By default, nothing is ever "
        "removed.",
    )
    socket_mode: int = Field(
        default=0o666,
        description="The permissions of the daemon's socket, in octal. 0660 limits it to the "
        "daemon's user and group. When systemd passes the socket, its SocketMode= applies "
        "instead.",
    )
    exclude: Annotated[list[_Pattern], Field(max_length=MAX_PATTERNS)] = Field(
        default=[],
        description="Devices that discovery must not open, as shell patterns such as "
        '["enp1s0v*"]. A pattern may match an RDMA name, a netdev, a PCI address or ptpN. A '
        "device that a [[clock]] names is served regardless.",
    )
    clock: Annotated[list[ClockConfig], Field(max_length=MAX_CLOCKS)] = Field(
        default=[],
        description="Each [[clock]] table names one clock to serve. With no such table, the "
        "daemon serves every clock that it discovers, and cpu. With any, it serves only those "
        "clocks and their PHCs.",
    )
    utc: UtcConfig = Field(
        default=UtcConfig(),
        description="This table says where the bound between the system clock and UTC comes from.",
    )

    @property
    def writes_utc_history(self) -> bool:
        """Whether the UTC history is written. `history_days` decides, unless [utc] has its own."""
        own_days = self.utc.history_days
        return bool(self.history_days if own_days is None else own_days)

    @property
    def settings(self) -> Settings:
        """The config's limits, in the model's units."""
        return Settings(
            interval_ns=round(NS_PER_S / self.bursts_per_second),
            holdover_ns=round(self.holdover_seconds * NS_PER_S),
            allowance_ppb=round(self.allowance_ppm * 1000),
        )

    @property
    def scope(self) -> DiscoveryScope:
        """The devices that discovery must look for: those named, or all that are not excluded."""
        named = tuple(clock.device for clock in self.clock if clock.device)
        return DiscoveryScope(
            named, probe_cycles_except=None if self.clock else tuple(self.exclude)
        )

    @field_validator("exclude", mode="before")
    @classmethod
    def _accept_single_pattern(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns

    @field_validator("metrics")
    @classmethod
    def _check_metrics(cls, text: str) -> str:
        parse_address(text)
        return text

    @field_validator("socket_mode", mode="before")
    @classmethod
    def _read_mode(cls, mode: Any) -> Any:
        """Accept `socket_mode` as an octal string or an integer that lets the owner use it."""
        if isinstance(mode, str) and re.fullmatch(r"0?[0-7]{3}", mode):
            return int(mode, 8)
        # A mode written in decimal by mistake, such as 660, is above 0o777 and so is refused.
        if not isinstance(mode, int) or not 0o600 <= mode <= 0o777:
            raise ValueError('write it in octal, as "0660" or 0o660')
        return mode

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Check the rules that involve several keys or several clocks."""
        if self.holdover_seconds * self.bursts_per_second < 2:
            raise ValueError("holdover_seconds must span two bursts; raise it or bursts_per_second")
        is_history_days_set = "history_days" in self.model_fields_set
        if is_history_days_set and self.forget_days and self.forget_days < self.history_days:
            raise ValueError(
                f"forget_days = {self.forget_days} would remove days that history_days = "
                f"{self.history_days} keeps at full detail; raise forget_days or lower "
                "history_days"
            )
        min_wrap_s = max(MIN_WRAP_S, MIN_WRAP_BURSTS / self.bursts_per_second)
        names = [clock.name for clock in self.clock]
        steered = self.utc.clock or SYSTEM_CLOCK
        if names and {steered, steered.removesuffix(PHC_SUFFIX)}.isdisjoint([SYSTEM_CLOCK, *names]):
            raise ValueError(f"[utc] clock is {steered}, but no [[clock]] has that name; add one")
        for clock in self.clock:
            if names.count(clock.name) > 1:
                raise ValueError(f"two clocks are named {clock.name}; rename one")
            if (phc := companion_phc(clock.plan)) and phc.name in names:
                raise ValueError(
                    f"two clocks are named {phc.name}, as {clock.name} has a PHC of its own; "
                    "rename one"
                )
            kind = STANDALONE.get(clock.source or "")
            counter = kind.planned_counter(clock.plan) if kind else None
            if counter and (wrap_s := counter.wrap_ns / NS_PER_S) < min_wrap_s:
                raise ValueError(
                    f"{clock.name} would wrap every {wrap_s:.3g} s, but a wrap must last at least "
                    f"{min_wrap_s:g} s; raise `bits` or lower `khz`"
                )
        return self
