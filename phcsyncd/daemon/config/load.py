"""Reads the config file, and names each mistake in it with its cure."""

import difflib
import re
import tomllib

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from phcsyncd.daemon.config.schema import ClockConfig, Config, Table, UtcConfig
from phcsyncd.errors import Error
from phcsyncd.formats.text_encoding import decode_text

MAX_FILE_BYTES = 1 << 20
_HOMES: dict[type[Table], str] = {
    ClockConfig: "a [[clock]], and list every clock that you want served",
    UtcConfig: "[utc]",
}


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
    text = decode_text(data).text
    try:
        return Config.model_validate(tomllib.loads(re.sub(r"\r\n?", "\n", text)))
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key also makes the real one missing; the misspelling is the cause.
        unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        raise Error(f"{path}: {'; '.join(map(_describe, (unknown or problems)[:5]))}") from None
    except (ValueError, RecursionError) as error:
        hint = "; if it is UTF-16 or UTF-32, save it as UTF-8" if "\0" in text else ""
        raise Error(f"{path} is not valid TOML: {error}{hint}") from None


def _describe(problem: ErrorDetails) -> str:
    table: type[Table]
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
        return f"{prefix}unknown key `{key[:64]}`; {_suggest(key, table)}"
    if problem["type"] == "missing":
        return f"{prefix}add `{key}`"
    if problem["loc"] == ("clock",) and problem["type"] == "list_type":
        return "write each clock as [[clock]], with double brackets"
    if problem["type"] == "too_long":
        count, most = problem["ctx"]["actual_length"], problem["ctx"]["max_length"]
        return f"`{key}` has {count} entries, and the most is {most}; remove some"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{prefix}{key} = {problem['input']!r:.64}: {message}" if key else prefix + message


def _suggest(key: str, here: type[Table]) -> str:
    if key in Config.model_fields:
        return f"move it above {'[utc] and ' * (here is UtcConfig)}the first [[clock]]"
    homes = [home for table, home in _HOMES.items() if key in table.model_fields]
    if homes:
        return f"move it under {'; or under '.join(homes)}"
    close = difflib.get_close_matches(key.lower(), here.model_fields, n=1)
    return (
        f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(here.model_fields)}"
    )
