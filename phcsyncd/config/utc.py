"""The config's [utc] table."""

import ipaddress
import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from phcsyncd.config.table import Address, Table, split_address
from phcsyncd.places import CLOCK_NAME, MAX_SOCKET_PATH_BYTES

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
