"""JSON Lines. Each line keeps its bytes, and gains members before its closing brace."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from phcsyncd.answers import NO_TIME, Times
from phcsyncd.columns import WORDS
from phcsyncd.errors import Error
from phcsyncd.formats.codec import Batch, Reject, TableFormat, Wanted
from phcsyncd.formats.input_file import BOM, InputFile, split_lines
from phcsyncd.formats.table import (
    DEFAULT_COLUMN,
    SUFFIXES,
    TIME_SUFFIX,
    Doubt,
    NoSuchColumn,
    already_converted,
    find_column,
    parse_cells,
)

_MISSING = object()
_REPEATED = Doubt("its key comes twice, with different values; keep one")
#: A table's title may begin with a bracket too, as in "[2026-01-31] run 7".
_ARRAY = re.compile(rb'\[\s*(\{|\]\s*\Z|"?[0-9]+"?\s*(,|\]\s*\Z))')
_CURE = "write one whole object on each line, as `jq -c {}` does (before 1.7 it rounds stamps)"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry = dict(pairs)
    if len(entry) < len(pairs):
        entry.update([(key, _REPEATED) for key, value in pairs if value != entry[key]])
    return entry


# Numbers stay text, so that none is rounded on the way in.
_decode = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=str, strict=False
).decode


class _Lines:
    def __init__(self, file: InputFile, wanted: Wanted, reject: Reject) -> None:
        self._file, self._reject, self._is_rendered = file, reject, wanted.is_rendered
        self._wanted = list(dict.fromkeys(wanted.columns or [DEFAULT_COLUMN]))
        self._unseen = set(self._wanted)
        self._first_keys: list[str] | None = None
        self._bad_lines = 0

    def batches(self) -> Iterator[Batch]:
        if _ARRAY.match(self._file.opening):
            raise Error(f"{self._file.name} is one JSON array; " + _CURE.format("'.[]'"))
        number = 1
        for text in self._file.texts():
            lines = split_lines(text)
            yield self._batch(lines, number)
            number += len(lines)
        if self._first_keys is None and self._bad_lines:
            raise Error(f"{self._file.name} is not JSON Lines; " + _CURE.format("."))
        if self._first_keys is not None and self._unseen:
            raise NoSuchColumn(self._file.name, sorted(self._unseen), self._first_keys)

    def _batch(self, lines: list[str], first_number: int) -> Batch:
        cells: list[list[str | Doubt]] = [[] for _ in self._wanted]
        places = []
        for i, line in enumerate(lines):
            text = line if line.isascii() else self._file.readable(line).removeprefix(BOM)
            entry = _parse(text)
            if entry is not None:
                self._first_keys = list(entry) if self._first_keys is None else self._first_keys
                places.append(i)
                for column, name in zip(cells, self._wanted, strict=True):
                    column.append(self._cell(entry, name))
            elif text.strip():
                self._bad_lines += 1
                reason = f"line {first_number + i} is not a JSON object, and was left as it is"
                self._reject(reason, len(cells))

        def render(answers: Sequence[Times]) -> bytes:
            for name, times in zip(self._wanted, answers, strict=True):
                keys = [json.dumps(name + suffix) for suffix in SUFFIXES]
                for i, *answer in zip(
                    places, times.time_ns, times.bound_ns, times.status, strict=True
                ):
                    lines[i] = _extend(lines[i], keys, *answer)
            return self._file.encode("".join(lines))

        def where(row: int) -> str:
            return f"line {first_number + places[row]}"

        return Batch([parse_cells(column, where) for column in cells], render)

    def _cell(self, entry: dict[str, Any], name: str) -> str | Doubt:
        if self._is_rendered and name + TIME_SUFFIX in entry:
            raise already_converted(self._file.name, name + TIME_SUFFIX)
        value = self._member(entry, name)
        if value is _MISSING:
            return ""
        self._unseen.discard(name)
        if isinstance(value, str) or value is _REPEATED:
            return value
        return "" if value is None else type(value).__name__

    def _member(self, entry: Any, path: str) -> Any:
        """A dotted name leads into nested objects."""
        if not isinstance(entry, dict):
            return entry if entry is _REPEATED else _MISSING
        if path in entry:
            return entry[path]
        keys = list(entry)
        if (i := find_column(path, keys, self._file.name)) is not None:
            return entry[keys[i]]
        outer, dot, inner = path.partition(".")
        return self._member(self._member(entry, outer), inner) if dot else _MISSING


def _parse(line: str) -> dict[str, Any] | None:
    try:
        entry = _decode(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def _extend(line: str, keys: list[str], time_ns: int, bound_ns: int, status: int) -> str:
    """The time is a string, as on the socket: many JSON readers would round the number."""
    end = line.rindex("}")
    comma = "" if line[:end].rstrip().endswith("{") else ","
    time, bound = ("null", "null") if time_ns == NO_TIME else (f'"{time_ns}"', bound_ns)
    time_key, bound_key, status_key = keys
    members = f'{time_key}:{time},{bound_key}:{bound},{status_key}:"{WORDS[status]}"'
    return f"{line[:end]}{comma}{members}{line[end:]}"


def _recognises(file: InputFile) -> bool:
    is_json = file.opening.startswith(b"{") or bool(_ARRAY.match(file.opening))
    return is_json or file.suffix in (".jsonl", ".ndjson")


JSONL = TableFormat("jsonl", _recognises, lambda *given: _Lines(*given).batches(), is_text=True)
