"""Reads and validates the config file.

The file is decoded, parsed as TOML and checked against the pydantic models in `schema`. Each
validation error is reworded to say where in the file the mistake is and how to correct it.
"""

import difflib
import re
import tomllib

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from phcsyncd.daemon.config.schema import ClockConfig, Config, ConfigTable, UtcConfig
from phcsyncd.errors import Error
from phcsyncd.formats.text_encoding import decode_text

#: No real config is this large. The limit stops a wrong path, such as a log, from filling memory.
MAX_FILE_BYTES = 1 << 20
#: Where to put a key of each TOML table, for the hint about a key that is in the wrong place.
_TABLE_LOCATIONS: dict[type[ConfigTable], str] = {
    ClockConfig: "a [[clock]], and list every clock that you want served",
    UtcConfig: "[utc]",
}


def load_config(path: str | None) -> Config:
    """Return the config in the file at `path`, or the default config if `path` is None.

    An invalid file raises an Error that describes up to five of its mistakes.
    """
    if path is None:
        return Config()
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Error(f"can't read the config {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Error(f"{path} is over 1 MiB; is it the config file?")
    text = decode_text(data).text
    try:
        return Config.model_validate(tomllib.loads(re.sub(r"\r\n?", "\n", text)))
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key also makes the real one missing; the misspelling is the cause.
        unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        raise Error(
            f"{path}: {'; '.join(map(_describe_problem, (unknown or problems)[:5]))}"
        ) from None
    except (ValueError, RecursionError) as error:
        hint = "; if it is UTF-16 or UTF-32, save it as UTF-8" if "\0" in text else ""
        raise Error(f"{path} is not valid TOML: {error}{hint}") from None


def _describe_problem(problem: ErrorDetails) -> str:
    """Return one of pydantic's validation errors as a message in the terms of the TOML file."""
    table: type[ConfigTable]
    match problem["loc"]:
        case ("clock", int(index), *place):
            table, prefix = ClockConfig, f"[[clock]] number {index + 1}: "
        case ("utc",) if problem["type"] == "model_type":
            return "write [utc] on a line of its own, with single brackets, and its keys below"
        case ("utc", *place):
            table, prefix = UtcConfig, "[utc]: "
        case top_level:
            table, prefix, place = Config, "", list(top_level)
    key = str(place[0]) if place else ""
    if problem["type"] == "extra_forbidden":
        return f"{prefix}unknown key `{key[:64]}`; {_unknown_key_hint(key, table)}"
    if problem["type"] == "missing":
        return f"{prefix}add `{key}`"
    if problem["loc"] == ("clock",) and problem["type"] == "list_type":
        return "write each clock as [[clock]], with double brackets"
    if problem["type"] == "too_long":
        count, limit = problem["ctx"]["actual_length"], problem["ctx"]["max_length"]
        return f"`{key}` has {count} entries, and the most is {limit}; remove some"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{prefix}{key} = {problem['input']!r:.64}: {message}" if key else prefix + message


def _unknown_key_hint(key: str, current_table: type[ConfigTable]) -> str:
    """Return a hint for a key that `current_table` does not have.

    The hint names the table where the key belongs, or else a similar key, or else all valid keys.
    """
    if key in Config.model_fields:
        return f"move it above {'[utc] and ' * (current_table is UtcConfig)}the first [[clock]]"
    locations = [
        location for table, location in _TABLE_LOCATIONS.items() if key in table.model_fields
    ]
    if locations:
        return f"move it under {'; or under '.join(locations)}"
    close = difflib.get_close_matches(key.lower(), current_table.model_fields, n=1)
    return (
        f"did you mean `{close[0]}`?"
        if close
        else f"the keys are {', '.join(current_table.model_fields)}"
    )
