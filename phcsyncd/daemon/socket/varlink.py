"""Varlink's messages: reading a call, and writing a reply or an error."""

import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

CLOCKS, SERVICE = "io.phcsyncd.Clocks", "org.varlink.service"

#: A reply that is ready, or those that will be.
Replies = bytes | AsyncIterator[bytes]

_MAX_ECHO = 255


class Refusal(Exception):
    """A Varlink error. A client's own text is cut short in it."""

    def __init__(self, name: str, /, **parameters: Any) -> None:
        fields = {k: v[:_MAX_ECHO] if isinstance(v, str) else v for k, v in parameters.items()}
        self.reply = _encode({"error": name, "parameters": fields})


def invalid_parameter(name: str) -> Refusal:
    return Refusal(f"{SERVICE}.InvalidParameter", parameter=name)


@with_config(ConfigDict(strict=True))
class Call(TypedDict):
    method: str
    parameters: NotRequired[Annotated[dict[str, Any], Field(max_length=16)] | None]
    more: NotRequired[bool | None]
    oneway: NotRequired[bool | None]
    upgrade: NotRequired[bool | None]


@with_config(ConfigDict(strict=True))
class _Oneway(TypedDict):
    oneway: bool


_validate_call = TypeAdapter(Call).validator.validate_json
_validate_oneway = TypeAdapter(_Oneway).validator.validate_json


def read_call(message: bytes) -> Call | None:
    """Return None if it wants no reply. Even an error would be taken for the next call's reply."""
    try:
        call: Call = _validate_call(message)
    except ValidationError as error:
        if _is_oneway(message):
            return None
        raise refusal_for(error) from None
    if call.get("oneway"):
        return None
    if call.get("upgrade"):  # any reply but an error would be consent to leave Varlink
        raise invalid_parameter("upgrade")
    return call


def _is_oneway(message: bytes) -> bool:
    try:
        return bool(_validate_oneway(message)["oneway"])
    except ValidationError:
        return False


def refusal_for(error: ValidationError) -> Refusal:
    place = error.errors(include_input=False, include_url=False)[0]["loc"]
    return invalid_parameter(str(next(iter(place), "message")))


def reply(*, continues: bool = False, **parameters: Any) -> bytes:
    return _encode({"parameters": parameters} | ({"continues": True} if continues else {}))


def _encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\0"
