"""Decodes Varlink calls, and encodes replies and errors.

A Varlink message is a JSON object followed by a NUL. A call names a method and may have parameters
and flags. See https://varlink.org. Any local user may send anything, so calls are validated
strictly, and an error quotes only a limited amount of the client's text.
"""

import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

CLOCKS, SERVICE = "io.phcsyncd.Clocks", "org.varlink.service"

#: What a method returns: one reply that is ready, or an iterator of replies that need a wait.
Replies = bytes | AsyncIterator[bytes]

#: Each string in an error is cut to this length, because it may be the client's own text.
_MAX_ECHO_CHARACTERS = 255


class VarlinkError(Exception):
    """An error to send to the client. `reply` is the encoded message."""

    def __init__(self, name: str, /, **parameters: Any) -> None:
        fields = {
            k: v[:_MAX_ECHO_CHARACTERS] if isinstance(v, str) else v for k, v in parameters.items()
        }
        self.reply = _encode({"error": name, "parameters": fields})


def invalid_parameter(name: str) -> VarlinkError:
    """Return the standard error for a parameter that is missing, unknown or invalid."""
    return VarlinkError(f"{SERVICE}.InvalidParameter", parameter=name)


@with_config(ConfigDict(strict=True))
class VarlinkCall(TypedDict):
    """A decoded call. Each method validates its own parameters."""

    method: str
    parameters: NotRequired[Annotated[dict[str, Any], Field(max_length=16)] | None]
    more: NotRequired[bool | None]
    oneway: NotRequired[bool | None]
    upgrade: NotRequired[bool | None]


@with_config(ConfigDict(strict=True))
class _Oneway(TypedDict):
    """The one field that is still read from a call that is otherwise invalid."""

    oneway: bool


_validate_call = TypeAdapter(VarlinkCall).validator.validate_json
_validate_oneway = TypeAdapter(_Oneway).validator.validate_json


def read_call(message: bytes) -> VarlinkCall | None:
    """Decode a call. Return None if it is `oneway`, and raise VarlinkError if it is invalid.

    A oneway call gets no reply even if it is invalid, because the client would take an error for
    the reply to its next call.
    """
    try:
        call: VarlinkCall = _validate_call(message)
    except ValidationError as error:
        if _is_oneway(message):
            return None
        raise validation_error(error) from None
    if call.get("oneway"):
        return None
    # Any reply other than an error would agree to switch to another protocol.
    if call.get("upgrade"):
        raise invalid_parameter("upgrade")
    return call


def _is_oneway(message: bytes) -> bool:
    """Return whether an invalid call nevertheless asks for no reply."""
    try:
        return bool(_validate_oneway(message)["oneway"])
    except ValidationError:
        return False


def validation_error(error: ValidationError) -> VarlinkError:
    """Return an InvalidParameter error that names the first field that failed validation."""
    location = error.errors(include_input=False, include_url=False)[0]["loc"]
    return invalid_parameter(str(next(iter(location), "message")))


def reply(*, continues: bool = False, **parameters: Any) -> bytes:
    """Encode a reply. `continues` tells the client that more replies will follow."""
    return _encode({"parameters": parameters} | ({"continues": True} if continues else {}))


def _encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\0"
