"""The config file. config/phcsyncd.toml shows every key."""

import codecs
import difflib
import re
import tomllib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from phcsyncd.errors import Error
from phcsyncd.model.burst import NS_PER_S, Counter, Settings
from phcsyncd.places import CLOCK_NAME, PHC_SUFFIX
from phcsyncd.sources.simulated import DEFAULT_KHZ

MAX_FILE_BYTES = 1 << 20
MAX_CLOCKS = 256
#: A counter must not wrap within this many bursts, nor within the time that it takes to settle.
LEAST_WRAP_BURSTS, LEAST_WRAP_S = 16, 2

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9A-Za-z:.%]+)\]|(?P<host>[\w.-]*)):(?P<port>[0-9]{1,5})")


def parse_address(text: str) -> tuple[str, int] | None:
    """Read HOST:PORT, or return None for "off"."""
    if text.lower() == "off":
        return None
    match = _ADDRESS.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        raise ValueError('write HOST:PORT, such as "127.0.0.1:19588", or "off"')
    return match["v6"] or match["host"], int(match["port"])


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class ClockConfig(_Table):
    name: str
    source: Literal["page", "verbs", "ptp", "cpu", "simulated"] | None = None
    device: Annotated[str, Field(pattern=r"^[!-~]{1,128}$")] | None = None
    ptp: Annotated[str, Field(pattern=r"^/[!-~]{1,127}$")] | None = None
    khz: Annotated[int, Field(ge=100, le=10**7)] | None = None
    drift_ppb: Annotated[int, Field(ge=-(10**8), le=10**8)] = 0
    bits: Annotated[int, Field(ge=16, le=64)] = 48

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
        has_device = self.source not in ("cpu", "simulated")
        if has_device and not self.device:
            raise ValueError("add `device`: an RDMA name, a netdev, a PCI address or /dev/ptpN")
        unfit = set() if has_device else {"device", "ptp"}
        unfit |= set() if self.source == "simulated" else {"drift_ppb", "bits"}
        if misplaced := sorted(unfit & self.model_fields_set):
            raise ValueError(f"`{misplaced[0]}` has no meaning for this source; remove it")
        if self.name.endswith(PHC_SUFFIX) and self.source not in (None, "ptp"):
            raise ValueError(f'a name that ends in {PHC_SUFFIX} is PHC time: use source = "ptp"')
        return self


class Config(_Table):
    holdover_seconds: Annotated[float, Field(gt=0, le=3600)] = 10
    allowance_ppm: Annotated[float, Field(ge=0, le=200_000)] = 5
    bursts_per_second: Annotated[float, Field(ge=1, le=128)] = 16
    metrics: str = "127.0.0.1:19588"
    history_days: Annotated[int, Field(ge=0, le=36_500)] = 14
    socket_mode: int = 0o666
    clock: Annotated[list[ClockConfig], Field(max_length=MAX_CLOCKS)] = []

    @property
    def settings(self) -> Settings:
        return Settings(
            interval_ns=round(NS_PER_S / self.bursts_per_second),
            holdover_ns=round(self.holdover_seconds * NS_PER_S),
            allowance_ppb=round(self.allowance_ppm * 1000),
        )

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
        least_s = max(LEAST_WRAP_S, LEAST_WRAP_BURSTS / self.bursts_per_second)
        names = [clock.name for clock in self.clock]
        for clock in self.clock:
            if names.count(clock.name) > 1:
                raise ValueError(f"two clocks are named {clock.name}; rename one")
            wrap_s = Counter(clock.khz or DEFAULT_KHZ, clock.bits, clock.bits).wrap_ns / NS_PER_S
            if clock.source == "simulated" and wrap_s < least_s:
                raise ValueError(
                    f"{clock.name} would wrap every {wrap_s:.3g} s, and the least is "
                    f"{least_s:g} s; raise `bits` or lower `khz`"
                )
        return self


def load_config(path: str | None) -> Config:
    if path is None:
        return Config()
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Error(f"can't read the config {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Error(f"{path} is over 1 MiB; is it the config file?")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
        return Config.model_validate(tomllib.loads(re.sub(r"\r\n?", "\n", text)))
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key also makes the real one missing; the misspelling is the cause.
        unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        raise Error(f"{path}: {'; '.join(map(_describe, (unknown or problems)[:5]))}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error}") from None


def _describe(problem: Any) -> str:
    place = problem["loc"]
    in_clock = len(place) > 1 and place[0] == "clock"
    prefix = f"[[clock]] number {place[1] + 1}: " if in_clock else ""
    key = str(place[-1]) if len(place) > 2 * in_clock else ""
    if problem["type"] == "extra_forbidden":
        return f"{prefix}unknown key `{key[:64]}`; {_suggest(key, in_clock)}"
    if problem["type"] == "missing":
        return f"{prefix}add `{key}`"
    if place == ("clock",) and problem["type"] == "list_type":
        return "write each clock as [[clock]], with double brackets"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{prefix}{key} = {problem['input']!r:.64}: {message}" if key else prefix + message


def _suggest(key: str, in_clock: bool) -> str:
    here, other = (ClockConfig, Config) if in_clock else (Config, ClockConfig)
    if key in other.model_fields:
        return "move it above the first [[clock]]" if in_clock else "move it under a [[clock]]"
    close = difflib.get_close_matches(key.lower(), here.model_fields, n=1)
    return (
        f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(here.model_fields)}"
    )
