"""What the config's tables share."""

import re
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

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
