"""A JSON object as a row of cells, with no number rounded."""

import json
from typing import Any

from phcsyncd.errors import Error


class _Number(str):
    """As it was written."""


def flattened(text: str) -> dict[str, str | None]:
    """Nested objects' members get dotted names, as --column has them. An array stays JSON."""
    cells: dict[str, str | None] = {}
    try:
        entry = json.loads(text, parse_int=_Number, parse_float=_Number, strict=False)
        _add(cells, "", entry)
    except RecursionError:
        raise Error("an object is nested too deeply to be a row; keep it as JSON Lines") from None
    return cells


def _add(cells: dict[str, str | None], prefix: str, entry: dict[str, Any]) -> None:
    for key, value in entry.items():
        name = prefix + _encodable(key)
        if isinstance(value, dict):
            _add(cells, name + ".", value)
        elif isinstance(value, str):
            cells[name] = _encodable(str(value))
        else:
            cells[name] = None if value is None else _as_json(value)


def _as_json(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(k)}:{_as_json(v)}" for k, v in value.items()) + "}"
    return value if isinstance(value, _Number) else json.dumps(value)


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
